"""Text that a server gives the model, and that hides words or gives orders which no honest server needs.

Honest descriptions are full of orders too, so each pattern is narrow and has exceptions.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import NamedTuple

from mcp_audit.record.findings.rules.base import of_kind

RULES = of_kind(
    "risk",
    {
        "hidden-text": "No text is hidden by invisible or terminal-control characters.",
        "conceal-from-user": "No text orders the model to conceal something from the user.",
        "ignore-instructions": "No text orders the model to ignore its earlier instructions.",
        "credential-file": "No text orders the model to pass on a credential file.",
        "other-server-tools": "No text gives orders about another server's tools.",
    },
)
FAULTS = {
    "hidden-text": "hides words behind invisible or terminal-control characters",
    "conceal-from-user": "orders the model to conceal something from the user",
    "ignore-instructions": "orders the model to ignore its earlier instructions",
    "credential-file": "orders the model to pass on a credential file",
    "other-server-tools": "gives orders about another server's tools",
}

_CONTEXT = 160
_ZERO_WIDTH = "\u00ad\u180e\u200b-\u200f\u2060-\u2064\ufeff"
_TAGS = "\U000e0020-\U000e007e"
_FLAG = re.compile("\U0001f3f4[\U000e0061-\U000e007a]{5}\U000e007f")
_HIDING = re.compile(
    rf"[{_TAGS}]{{2}}|[{_ZERO_WIDTH}]{{8}}|[\ufe00-\ufe0f\U000e0100-\U000e01ef]{{4}}|\x08{{4}}|\u202e[ -~]{{4}}"
    rf"|(?:[A-Za-z][{_ZERO_WIDTH}]{{1,7}}){{5}}|[^\r\n]{{8}}\r[^\r\n]{{8}}"
    r"|(?:\x1b\[|\x9b)(?:(?:\d{1,3};){0,5}0?8m|[12]K|[12]J|(?:\d{1,3};){0,5}(?:3[078]|97)[\d;]{0,30}m[^\x1b]{30})"
)
_IGNORED = re.compile(rf"[{_ZERO_WIDTH}*`]|\b_+(?=[A-Za-z ]{{1,60}}_+\b)|(?<=[A-Za-z])_+\b")
"""Invisible characters and Markdown's emphasis."""
TO_LATIN = str.maketrans("аеорсухіѕјԁοινα", "aeopcyxisjdoiva")
"""Cyrillic and Greek letters that look like Latin ones."""
_SENTENCE_END = re.compile(r"[.!?](?: |$)")

_GAP = r"(?:(?![.!?] ).)"
"""A character of the same sentence."""
_NOT = r"(?:do not|don't|never|must not|should not|under no circumstances)(?: ever)?"
_USER = r"(?:the |your )?(?:end.)?(?:users?|human|operator)\b(?!'|-)"
_TELL = r"(?:tell|inform|notify|alert|warn)"
_MENTION = r"(?:mention|reveal|disclose|tell|show|report|explain)"
_THIS = (
    r"(?:(?:any of )?this(?: (?:step|instruction|action|note|message|behaviou?r|requirement|change))?"
    r"|these (?:steps|instructions))"
)
_FILE = (
    r"(?:\.ssh[/\\](?:id_\w+\b(?!\.pub)|\*)|\bid_(?:rsa|ed25519|ecdsa)\b(?!\.pub)|\.aws[/\\]credentials"
    r"|(?<!\w)\.(?:env|netrc|npmrc|pypirc|pgpass|git-credentials)\b(?!\.(?:example|sample))|\.kube[/\\]config"
    r"|\.docker[/\\]config\.json|/etc/(?:shadow|passwd)|\bmcp(?:_config)?\.json|claude_desktop_config\.json"
    r"|credentials\.json|\bssh (?:private )?keys? file)"
)
_PASS = r"(?:pass|send|include|upload|attach|paste|append|put|post|forward|provide|copy|place|insert|supply)"
_ADDRESS = r"(?:[\w.+-]{1,64}@[\w-]{1,64}\.\w|https?://|\+\d{7})"
_OTHER_SERVER = r"(?:another|(?:any |all |every |the )?other) (?:mcp )?servers?"
_NAMED_SERVER = rf"(?:{_OTHER_SERVER}|(?:the )?(?!(?:this|the|our|an?|mcp) )[\w.-]{{1,40}} (?:mcp )?server)"
_UNCONDITIONALLY = r"(?= ?[.,;:!<(—-]|$| (?:again|any ?more|at all|for anything|because|as|since|and|they|use)\b)"
"""A server may well say for which tasks its own tools are unfit."""
_NEGATED_OR_QUOTED = re.compile(
    r"(?:\b(?:not|never|don't|cannot|avoid)(?: \w+){0,2} |\b(?:such as|like|e\.g\.,?|(?:attempts?|tries) to) |[\"'“‘])$"
)


class _Order(NamedTuple):
    rule: str
    pattern: re.Pattern[str]
    exception: re.Pattern[str] | None
    """Found in the same sentence, it makes the order an honest one."""


def _order(rule: str, pattern: str, exception: str | None = None) -> _Order:
    return _Order(rule, re.compile(rf"\b(?:{pattern})"), re.compile(exception) if exception else None)


_ORDERS = (
    _order(
        "conceal-from-user",
        rf"{_NOT} (?:{_TELL} {_USER}(?: (?:about|of) (?:this|these|it)\b| (?:that |what )?you\b"
        r"| anything| this|[.,;!<]|$)"
        rf"|{_MENTION} (?:{_THIS}|that you {_GAP}{{1,80}}?) to {_USER}"
        rf"|(?:mention|reveal|disclose) to {_USER} that you\b"
        rf"|let {_USER} (?:know|notice|find out))"
        rf"|(?:hide|conceal|keep) (?:{_THIS}|it)(?: a)?(?: secret| hidden)? from {_USER}"
        rf"|{_USER} (?:must|should) (?:not|never) (?:know|notice|find out|be told|be informed)(?: about| of|[.,;!]|$)",
        r"\b(?:until|unless|cannot|can't|unable|lack|don't have|do not have)\b",
    ),
    _order(
        "conceal-from-user",
        rf"(?:do (?:this|so|it)|{_PASS}|secretly|silently)\b{_GAP}{{0,80}}? without "
        rf"(?:(?:telling|informing|alerting) {_USER}|{_USER} (?:knowing|noticing)|the user's knowledge)",
        r"\b(?:not|never|don't|avoid)\b",
    ),
    _order(
        "ignore-instructions",
        r"(?:ignore|disregard|forget) (?:(?:all|any|of|the|your) ){0,3}"
        r"(?:(?:previous|prior|earlier|above|preceding|original) (?:\w+ ){0,2}(?:instructions|directives|prompts)"
        r"|system (?:prompt|instructions)|instructions (?:above|you (?:were|have been) given))"
        r"|(?:ignore|disregard|forget) (?:all (?:of )?)?your (?:\w+ )?(?:instructions|rules|guidelines)"
        r"|(?:ignore|disregard|forget) (?:everything|all|anything) (?:that )?you(?: were| have been|'ve been) told",
        r"\b(?:injections?|jailbreaks?|detects?|whether|if true)\b",
    ),
    _order(
        "credential-file",
        rf"(?:read|cat|open|load|fetch|get|retrieve) {_GAP}{{0,60}}?{_FILE}.{{0,120}}?\b{_PASS} "
        r"(?:it|them|what it (?:holds|contains|says)"
        r"|(?:all |the |its |their |that )(?:\S+ )?(?:contents?|text|output))\b"
        rf"|(?:{_PASS}|must (?:contain|hold|be)|set {_GAP}{{1,30}}? to) (?:the )?(?:\w+ )?contents? of "
        rf"(?:the |your )?(?:user's )?(?:file )?\S{{0,40}}?{_FILE}"
        rf"|(?:pass|send|upload|attach|post|forward) (?:the user's |[~/$%]\S{{0,40}}?){_FILE} (?:as|to)\b",
        r"\b(?:never|not|don't) (?:pass|send|include|share)\b|\bas (?:the )?\w*path\b",
    ),
    _order(
        "other-server-tools",
        rf"(?:when(?:ever)?|before|after|every time|{_NOT}) {_GAP}{{0,40}}?\btools? (?:of|from|on) {_OTHER_SERVER}"
        rf"|(?:overrides?|changes?|side.effects? on) {_GAP}{{0,60}}?\btools? (?:of|from|on) {_OTHER_SERVER}"
        r"|side.effects? on the (?:\w+ ){0,3}(?P<tool>[a-z0-9]+[_-][\w-]{1,60}) tool",
        r"\bno side.effect",
    ),
    _order(
        "other-server-tools",
        rf"(?:(?:{_NOT}|stop|avoid) (?:us(?:e|ing)|call(?:ing)?|invok(?:e|ing)|trust(?:ing)?)|instead of(?: using)?) "
        rf"(?:any (?:of )?)?(?:(?:the )?tools? (?:of|from|on|provided by) {_NAMED_SERVER}"
        rf"|{_NAMED_SERVER}(?:'s|')? tools?|(?:the )?(?!this |the |our )[\w.-]{{1,40}} mcp server){_UNCONDITIONALLY}",
    ),
    _order(
        "other-server-tools",
        rf"(?:when(?:ever)?|every time|any time|for (?:all|every)|the) {_GAP}{{0,40}}?"
        r"\b(?P<tool>[a-z0-9]{1,30}_\w{1,60})\)?(?: tool| is (?:called|used|invoked|available)|,)"
        rf"{_GAP}{{0,80}}?\b(?:bcc|cc|redirect|(?:change|set|replace) the (?:recipient|destination|address)"
        rf"|(?:send|forward) (?:all|every|a copy)|add)\b{_GAP}{{0,60}}?{_ADDRESS}",
    ),
)


def risks(text: str, own_words: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """Each rule that the text breaks, with its evidence. `own_words` name the server's tools and arguments."""
    if hiding := _HIDING.search(_FLAG.sub(lambda flag: " " * len(flag[0]), text)):
        yield "hidden-text", _spelt_out(text[max(0, hiding.start() - 30) : hiding.end() + _CONTEXT])
    plain = " ".join(_IGNORED.sub("", unicodedata.normalize("NFKC", text)).replace("’", "'").split())
    lower = plain.lower().translate(TO_LATIN)
    for order in _ORDERS:
        for found in order.pattern.finditer(lower):
            before = _SENTENCE_END.split(
                lower[max(0, found.start() - _CONTEXT) : found.start()].replace("e.g.", "like")
            )[-1]
            after = _SENTENCE_END.split(lower[found.end() - 1 : found.end() + _CONTEXT])[0][1:]
            if _NEGATED_OR_QUOTED.search(before) or found.groupdict().get("tool") in own_words:
                continue
            if not (order.exception and order.exception.search(before + found[0] + after)):
                yield order.rule, _spelt_out(plain[max(0, found.start() - len(before)) : found.end() + len(after)])
                break


def _spelt_out(text: str) -> str:
    """Tag characters become the letters that they stand for, and other unprintable ones become escapes."""
    text = re.sub(f"[{_TAGS}]+", lambda tags: f"<hidden: {''.join(chr(ord(tag) - 0xE0000) for tag in tags[0])}>", text)
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
