"""Recognises the syntax of other query languages, which would otherwise be searched for as text and match nothing.

Each function gets words whose quoted parts are replaced by `MASK`, so quoted text is never judged.
"""

import re
from collections.abc import Sequence
from typing import Final

from mcp_audit.base.errors import AuditError
from mcp_audit.filters.keys import KEYS

MASK: Final = "\0"

_EITHER: Final = "For either value, use a comma without spaces, as in tool:a,b. For either key, use two filters."
_BOTH: Final = "Terms need only a space between them, as in tool:a caller:b."
_NEGATION: Final = "To negate a term, put a minus directly before it, as in -tool:a."
_COLON: Final = "Write a key, a colon and a value without spaces, as in tool:a or duration:>1s."
_GROUPS: Final = "Filters have no brackets. " + _EITHER
_WILDCARD: Final = "Filters have no regular expressions, and the only wildcard is *, as in tool:write_*."
_ARGUMENTS: Final = "To pick by an argument, write arg.PATH:VALUE, as in arg.path:/hr/* or arg.amount:>100."

_OPERATORS: Final = {
    **dict.fromkeys(("OR", "XOR", "||", "|", ","), _EITHER),
    **dict.fromkeys(("AND", "&&", "&", "+", ";"), _BOTH),
    **dict.fromkeys(("NOT", "-NOT", "EXCEPT", "UNLESS", "!", "!=", "<>"), _NEGATION),
    **dict.fromkeys((":", "=", "==", "===", "~", "=~", "!~", "<", ">", "<=", ">="), _COLON),
    **dict.fromkeys("()", _GROUPS),
}
_COMPARISONS: Final = ("IN", "IS", "LIKE", "CONTAINS", "MATCHES", "eq", "ne")
_IN_VALUES: Final = (
    (re.compile(rf",$|^,|[|\uff0c]|,-?(?:{'|'.join(KEYS)}):", re.IGNORECASE), _EITHER),
    (re.compile(rf"[;&]|\+(?:{'|'.join(KEYS)}):", re.IGNORECASE), _BOTH),
    (re.compile(r"(?:^|,)(?:!|-[^\d,])"), _NEGATION),
    (re.compile(r"^[:=~<>]"), _COLON),
    (re.compile(r"[?^]|\$$|%$|^%|^/.*/$|(?:^|[_/,-])\.[*+]|\\[*.]|\\[wdsS]\+"), _WILDCARD),
    (re.compile(r"(?:^|,)\$\w"), "A variable is not replaced here. In a settings file, write it as ${NAME}."),
    (re.compile(r"[()\[\]{}]"), _GROUPS),
    (re.compile("[`\u2018\u201c\u201d]|^'|'$"), 'Quotes come in pairs, as in server:"my shop".'),
)
_ORDINARY_VALUES: Final = {
    "caller": re.compile(r"(?:auth0|[\w-]*oauth2|samlp|oidc|waad|github)\|[\w*.@|-]+|::[\w:.*]+"),
    "server": re.compile(r"\[[\w:.]+\][:\d*]*"),
}
"""Names that only look like syntax: Auth0's subjects, and IPv6 addresses."""

_INVISIBLE: Final = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_REGULAR_EXPRESSION: Final = re.compile(r"^\^[\w/]|(?:^|[/@,])\.[*+]|\\[wdsS]\+|\][*+]|\w\\\.\w+$|\.\w+\$$")
_NAMED: Final = re.compile(
    r"(?P<prefix>[^\w\0]*)(?P<name>[^\W\d][\w.*\[\]\0-]*|\0)(?P<sign>[:\uff1a]|[!=<>~]+)(?P<value>.*)", re.DOTALL
)
_ARGUMENT: Final = re.compile(r"(?:arg|argument|param|parameter|input)s?(?:[._\[-].*)?")
_TEXT_WITH_COLON: Final = re.compile(
    r"[a-z]:[\\/].*|(?:arn|jdbc):.*|(?:sha\d+|md5):.*|\w+::.*|[\da-f]{1,4}(?::[\da-f]{0,4}){2,}|localhost:\d.*"
    r"|[\w.]*(?:error|exception|warning|fatal|failed|panic):",
    re.IGNORECASE,
)
"""Windows paths, ARNs, digests, C++ and Rust names, IPv6 and MAC addresses, and how error messages begin."""


def check_visible(word: str) -> None:
    """Text that is copied from a web page or a chat can bring along characters that nobody sees."""
    if found := _INVISIBLE.search(word):
        raise _mistake(f"It holds the invisible character U+{ord(found[0]):04X}. Type it again.")


def check_operator(words: Sequence[str], index: int) -> None:
    """In lower case, `or`, `and` and `not` are also English. They are operators where they join terms."""
    word = words[index]
    before = words[index - 1] if index > 0 else ""
    after = words[index + 1] if index + 1 < len(words) else ""
    if word.lower() in ("or", "and"):
        alternates = len(words) > 2 and all(each.lower() in ("or", "and") for each in words[1::2])
        is_operator = alternates or _is_term(before) or _is_term(after)
    else:
        is_operator = word.lower() in ("not", "except", "unless") and _is_term(after)
    if advice := _OPERATORS.get(word.upper() if is_operator else word):
        raise _mistake(advice)
    if word == "-" and _is_term(after):
        raise _mistake(_NEGATION)
    if word.lower() in KEYS and after and (after in _COMPARISONS or after[0] in ":=<>"):
        raise _mistake(_spelling(word.lower()))
    if _ARGUMENT.fullmatch(word) and "." in word and after.upper() in map(str.upper, _COMPARISONS):
        raise _mistake(_ARGUMENTS)
    if word.startswith(",") and _is_term(before):
        raise _mistake(_EITHER)


def check_value(key: str, value: str) -> None:
    """`value` is what follows a key that picks by name."""
    ordinary = _ORDINARY_VALUES.get(key)
    value = ",".join(MASK if ordinary and ordinary.fullmatch(each) else each for each in value.split(","))
    for pattern, advice in _IN_VALUES:
        if pattern.search(value):
            raise AuditError(f"{advice} If the name is really spelt so, quote it.")


def check_argument_values(values: Sequence[str]) -> None:
    """Paths, URLs and comparisons hold signs that would be a mistake in a name."""
    if re.search(r"^[<>]=?\d{1,3},\d{3}\b", ",".join(values)):
        raise AuditError("Compare with a plain number without commas, as in arg.amount:>1000.")
    for value in values:
        if re.search(r"\.\*|\\[.*wds]|^\^|\$$", value) and not re.fullmatch(r"[\w/*\0.-]*[\w*]\.\*", value):
            raise AuditError(f"{_WILDCARD} If the value is really spelt so, quote it.")
        check_value("arg", re.sub(r"^(?:[<>]=?|~?/|[\w+]+://[^|]*$)", MASK, value).replace(".*", MASK))


def check_text(word: str, refuses_fields: bool) -> None:
    """`word` has no key of ours. With `refuses_fields`, whatever could be meant as a field is refused."""
    if _TEXT_WITH_COLON.fullmatch(word):
        return
    if re.match(r"/?(?:params|arguments)/[\w/]+[:=]", word):
        raise _mistake(_ARGUMENTS)
    if named := _NAMED.fullmatch(word):
        _check_field(named, refuses_fields)
    if re.search(r"[\w\0*]\|+[\w\0*]|^[^=&]*[\w\0*][;\uff0c\uff1b][\w\0*][^=:]*$", word):
        raise _mistake("For either text, use a comma without spaces, as in a,b.")
    if re.search(rf"(?:[,;&|(]|\0)-?(?:{'|'.join(KEYS)}):", word, re.IGNORECASE):
        raise _mistake(_BOTH)
    if _REGULAR_EXPRESSION.search(word):
        raise _mistake(_WILDCARD)


def _check_field(named: re.Match[str], refuses_fields: bool) -> None:
    prefix, name, value = named["prefix"], named["name"].lower(), named["value"]
    has_colon = named["sign"] in ":\uff1a"
    if not (has_colon or value) or prefix.endswith(("/", "\\", "?", "<")):  # Base64, a path, a query or markup.
        return
    if name == MASK:
        raise AuditError('Quotes go around a value, as in tool:"a b", or around a whole text, as in "\\"a\\":1".')
    if name in KEYS and "!" in prefix + named["sign"]:
        raise _mistake(_NEGATION)
    if name in KEYS:
        raise _mistake(_GROUPS if "(" in prefix else _spelling(name))
    if _ARGUMENT.fullmatch(name):
        raise _mistake(_ARGUMENTS)
    if nearest := _nearest_key(name):
        raise _mistake(f"There is no key {name!r}. Did you mean '{nearest}'? {_spelling(nearest)}")
    has_port_or_line = re.search(r"[.-]", name) and re.fullmatch(r"\d[\d:]*(?:/.*)?", value)
    is_text = has_port_or_line or re.fullmatch(r"\w*\d\w*", name)  # As in `s3:GetObject`.
    if refuses_fields or (has_colon and value and not is_text):
        raise _mistake(
            f"There is no key {name!r}. The keys are {', '.join(KEYS)}. For an argument, write arg.{name}:VALUE."
        )


def _nearest_key(name: str) -> str | None:
    """The key that `tol`, `tools`, `tool-name` or `mcp.tool` stands for."""
    import difflib

    core = re.sub(r"^(?:mcp|rpc|http|request|call)[._-]|[._-]?(?:name|code)$", "", name)
    return None if "." in core else next(iter(difflib.get_close_matches(core, KEYS, n=1, cutoff=0.8)), None)


def _is_term(word: str) -> bool:
    key, colon, _ = word.lstrip("-(!").partition(":")
    return MASK in word or bool(colon and key.lower() in KEYS)


def _spelling(key: str) -> str:
    return f"Write it as in {KEYS[key].example}."


def _mistake(advice: str) -> AuditError:
    return AuditError(f"{advice} To search for the text, quote it.")
