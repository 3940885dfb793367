"""A secret name in free text, and the syntax that binds a value to it."""

import re
import string
from collections.abc import Iterator
from itertools import takewhile
from typing import Final

from mcp_audit.protocol.jsontext import is_json
from mcp_audit.relay.redaction import commands, members, strings, tokens, unquoted, values
from mcp_audit.relay.redaction.binding import Binding
from mcp_audit.relay.redaction.decoding import ENTITIES
from mcp_audit.relay.redaction.lines import BREAK, Line, line_before, lines_after
from mcp_audit.relay.redaction.name_hint import name_hint
from mcp_audit.relay.redaction.names import LONGEST, PASSWORD, Name, Names, is_attribute
from mcp_audit.relay.redaction.spans import Span, in_order, linear, regex, span_of

_NAME_BYTES: Final = (string.ascii_letters + string.digits + "_.-").encode()
_NAME: Final = regex(rb"[\w.-]{1,%d}" % LONGEST)
_SECOND_WORD: Final = regex(rb" (?i:key|id|verifier|phrase)\b[\w-]*")
_BEFORE_PUBLIC_KEYS: Final = (b"public ", b"gpg ", b"pgp ", b"host ")
_TYPE = rb"(?-x:(?:&(?:'static )?)?[A-Za-z][\w.]*(?:[\[<(][\w\[\]<>, .|]*[\]>)])?\??(?: \| \w+)*)"
_BINDER: Final = regex(
    rb"""(?x) (?P<quote>\\*["'`])? (?:\]|\*\*|\[\w*\]|\?(?=:))?
    (?: (?P<typed>(?:[ \t]*:[ \t]*|[ ](?:As[ ])?)(?:%b|\{[ ]get;[\w; ]*\})[ ]+:?=[ ]*
                 (?=[a-zA-Z@]{0,2}["'`]|\w+\())
      | [ \t]*(?P<compared>[=!]==?)[ \t]*(?=["'])
      | [ \t]*(?P<operator>:=|=>|\?=|\|\|=|<-|=(?!=)|:(?!:))(?:\*\*(?=[ ]))?[ \t]*
      | (?P<call>[({])(?=[a-z@]?["'])
      | (?P<element>(?:[ ][^<>\n]{1,80})?>)(?=[^<>]*</|\s*<!\[CDATA|\s*<value>)
      | (?P<comma>[ ]*,(?-x:%b)|[ ]to[ ]|[ ]->[ ])
      | (?P<blank>[ \t]+(?:\|[ ]+)?)
    )"""
    % (_TYPE, BREAK)
)
# Most secret names in source are followed by this, which is cheap to rule out.
_PLAINLY_CODE: Final = regex(
    rb"""(?: ?= ?|: )((?:None|null|str|self\.[a-z_]+|[a-z_][a-z_.]{2,}[(\[][^"'`\n]*[)\]]),?;?\r?\n)"""
)
# Most secrets in logs and environment files are this, which needs no closer look.
_PLAINLY_RANDOM: Final = regex(rb"(?:=|: | = )((?:[A-Za-z]{,12}+[0-9]++){3}[A-Za-z0-9]{,200}+)(?=\s|\Z)")
_MORE_NAMES: Final = regex(rb"(?:[^\w\n]{1,4}(?:\w{1,12}_)?(?i:password|passwd|secret|token|key)\b){6,1000}")
_NAMES_A_PAIR: Final = regex(
    rb"""(?i)(?:(?:name|key|<input [^<>]*(?:type|id))["']?[ ]*(?:[:=]|=>|>)|--name )[ ]*["']?(?:[\w./-]*/)?\Z"""
)
_VALUE_OF_PAIR: Final = regex(
    rb"""["']?(?:[^{}</]|/(?!>)|</[\w-]+>){0,160}?"""
    rb"""(?:\b(?:Parameter)?(?i:value)["']?[ ]*(?:=>|[:=])[ ]*|<(?:(?:param-)?value|string)>|--value +|content=(?="))"""
)
_END_OF_TAG: Final = regex(rb"""["'](?: [^<>]{1,200})?(?<!/)>""")
_END_OF_FORM_HEADERS: Final = regex(rb'"(?=\r?\n)' + BREAK + BREAK)
_DEFAULT: Final = regex(rb"""["'](?:(?: \{|,)[^{}()\[\]]*?\bdefault(?:Value)? *[=:] *|;s:[0-9]+:)""")
_VALUE_BEFORE: Final = regex(rb"""(?:\bvalue=|Value\()(["'][^"']+["']),? +\w+[:=] ?["']\Z""")
_EARLIER_TARGETS: Final = regex(rb"(?:[\w.$]+, ?)*")
_LATER_TARGETS: Final = regex(rb"(?:, ?[\w.$]+)* :?= ")
_TUPLE_ITEM = rb"""(?:"[^"\n]*"|'[^'\n]*'|[\w.]+), ?"""
# In an environment file, the second sign of == or => is part of the value.
_SIGN_AFTER_EQUALS: Final = regex(rb"""=[=>][^\s"']""")
_SETTER: Final = regex(rb"(?:.*\.)?(?:set|with)\w+|.*\.(?:password|equals)")
_NEXT_PAIR: Final = regex(rb"""(?i)\b(?:name|key|valueFrom)["']?[ ]*[:=]""")
_SETS_A_VARIABLE: Final = regex(
    rb"(?:\b(?:ENV|ARG|define|(?i:setx?|setenv)|fastcgi_param|\w*(?:set|add)_header)(?: +-\w+)*|-H|--headers?) +\Z"
)
_TAKES_ANY_VALUE: Final = regex(rb"""(?:(?:define|[sS]etenv|setProperty)\( ?["']..|["']--)\Z""")
_DIRECTIVES: Final = (b"requirepass", b"masterauth", b"rootpw", b"bindpw", b"auth_pass")
_COPULA: Final = regex(rb"(?:(?:is|for|of) [\w @.'-]{1,60}|#?[0-9]+|\([\w -]+\)) ?[:=] +|(?:is|was|to):? +")
_BLOCK: Final = regex(
    rb"(?:![\w!]+ +)?(?:([|>][+-]?[0-9]?[+-]?)|<<[-~]?[\"']?([A-Z]+)[\"']?|[(\[\\])?"
    rb"[ \t]*(?:(?<!=)#.*)?\r?(?:\n|\Z)"
)
_KEY_LINE: Final = regex(rb"""(?:- +)?["']?[\w./-]+["']? ?(?::(?:\s|\Z)|=[^=]| = )|#""")
_PERL_STRING: Final = regex(rb"(?:qq?|%[qQ])[{(]([^\s)}]+)[)}]")
# A YAML anchor, the brace of a JSX attribute, or the type that PHP's var_dump prints.
_BEFORE_A_VALUE: Final = regex(rb"""&[\w-]+ +|\{(?=["'][^"'\n]*["']\})|%bstring\([0-9]+\) """ % BREAK)
_NEXT_LIST_ITEM: Final = regex(BREAK + rb"- +")
_VALUE_ABOVE: Final = regex(rb"- value: +(?=[^\n]*\n[^\n]*\Z)")
_VALUE_LINE: Final = regex(rb"(?i:value|default): +")
_ELEMENT_TEXT: Final = regex(rb"\s*+(?:<value>)?(?:<!\[CDATA\[(.*?)\]\]>|([^<]*[^<\s])\s*</)")


class Syntax:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.hint = name_hint(names.added)

    def find(self, text: bytes) -> Iterator[Span]:
        return in_order(self._find(text))

    def _find(self, text: bytes) -> Iterator[Span]:
        search, escaped, position = linear(self.hint).search, tokens.EscapedStrings(text), 0
        while hit := search(text, position):
            place, hit_end = hit.span()
            run = _NAME.search(text, place + 1, hit_end + LONGEST) or _NAME.search(text, place)
            if quotes := escaped.around(place + 1):  # The detector decodes this string and searches it by itself.
                position = quotes[1]
                continue
            if not run or len(run[0]) == LONGEST:
                position = hit_end
                continue
            if code := _PLAINLY_CODE.match(text, run.end(), run.end() + 200):
                position = code.start(1)
                continue
            start, end, name = self._whole_name(text, run.start(), run.end())
            position = max(end, place + 1)
            if not name:
                continue
            if (
                name.strong
                and (plain := _PLAINLY_RANDOM.match(text, end))
                and 12 <= len(plain[1]) <= values.MAX_EXAMINED
            ):
                position = plain.end()
                yield Span(plain.start(1), position, plain[1], name.kind)
                continue
            if more := _MORE_NAMES.match(text, end):  # In a row of names, only the last ones can have a value.
                position = max(position, more.end() - 24)
                continue
            for span in self._bound(text, start, end, name):
                unquoted.extend_long_value(text, span)
                position = max(position, span.end)
                yield span

    def _whole_name(self, text: bytes, place: int, end: int) -> tuple[int, int, Name | None]:
        before = text[max(0, place - LONGEST) : place]
        start = place - len(before) + len(before.rstrip(_NAME_BYTES))
        if text[start - 1 : start] == b"\\" and text[start] in b"nrt":
            start += 1
        if text[end : end + 1] == b" " and (second := _SECOND_WORD.match(text, end, end + LONGEST)):
            end = second.end()  # As in `API key: …`.
        word = text[start:end]
        if word in (b"key", b"Key") and text[max(0, start - 7) : start].lower().endswith(_BEFORE_PUBLIC_KEYS):
            return start, end, None
        return start, end, self._names.classify(word)

    def _bound(self, text: bytes, start: int, end: int, name: Name) -> Iterator[Span]:
        line = line_before(text, start)
        binding = Binding(text, name, text[start:end], text[line.start : start], line)
        if binding.before.endswith(b"::") and text.startswith(b'"', end):  # A type, such as "AWS::IAM::AccessKey".
            return
        if _NAMES_A_PAIR.search(binding.before[-80:]) and (spans := list(_in_pair(binding, end))):
            yield from spans
            return
        is_listed_flag = binding.before == b"- " and binding.word.startswith(b"--")
        if is_listed_flag and (item := _NEXT_LIST_ITEM.match(text, end, end + 200)):
            yield from self._after_blank(binding, item.end())
        elif not binding.before and _SIGN_AFTER_EQUALS.match(text, end):
            yield from _assigned(binding, end + 1, b"=")
        elif (at := _place_in_tuple(binding, end)) is not None:
            yield from strings.quoted(binding, at)
        elif binder := _BINDER.match(text, end, end + 1000):
            yield from self._after(binding, binder)
        elif text[end : end + 1] in (b'"', b"'"):
            yield from _near_quoted_name(binding, end)

    def _after(self, binding: Binding, binder: re.Match[bytes]) -> Iterator[Span]:
        name, at, syntax = binding.name, binder.end(), binder.lastgroup
        is_quoted = bool(binder["quote"])
        ends_a_sentence = is_quoted and not binding.before.endswith((b'"', b"'", b"`", b"/", b":", b"#"))
        if ends_a_sentence and not (syntax == "operator" and binding.before.count(binder["quote"][-1:]) % 2):
            return
        if syntax == "operator":
            yield from _after_operator(binding, binder)
        elif syntax == "typed":
            yield from _assigned(binding, at, b" = ")
        elif syntax == "element":
            if re.search(rb"<(?:\w+:)?\Z", binding.before):
                yield from _in_element(binding, at)
        elif syntax == "blank":
            if is_quoted:
                yield from _near_quoted_name(binding, binder.end("quote") - 1)
            if not (is_quoted and b"|" in binder[0]):  # A union of literal types.
                yield from self._after_blank(binding, at)
        elif syntax == "comma":
            if is_quoted:  # It may be a list of names, or a pair of them.
                takes_any_value = _TAKES_ANY_VALUE.search(binding.before + binding.word[:2])
                yield from strings.quoted(binding, at, no_words=not takes_any_value)
                yield from _near_quoted_name(binding, binder.end("quote") - 1)
            elif name == PASSWORD and binding.before.endswith((b"{", b"(")) and not binding.is_in_a_string():
                # An Erlang tuple, or the first argument of a comparison or a copy.
                binding.is_data = binding.before.endswith(b"(")
                yield from strings.in_statement(binding, binder.start())
        elif syntax == "call":
            is_setter = name.kind == "password" and _SETTER.fullmatch(binding.word)
            yield from strings.quoted(binding if is_setter else binding.weakened(), at)
        else:
            yield from strings.quoted(binding, at, no_words=name.kind != "password")

    def _after_blank(self, binding: Binding, at: int) -> Iterator[Span]:
        text, word = binding.text, binding.word
        is_flag = word.startswith(b"-") and binding.before[-1:] in b" \t\"'["
        if is_flag or _SETS_A_VARIABLE.search(binding.before[-40:]) or word in _DIRECTIVES:
            if name := commands.flag_name(word, self._names):
                binding.name = name
                yield from unquoted.argument(binding, at, may_be_prose=is_flag or word.islower())
        elif binding.name.strong or binding.starts_line() or word.lower() == b"key" or text.startswith(b"||", at):
            copula = _COPULA.match(text, at, at + 80)
            in_sql = word.upper() == b"PASSWORD" and text[at : at + 1] == b"'"
            if in_sql or (binding.starts_line() and text[at : at + 1] in (b'"', b"'")):
                yield from strings.quoted(binding, at, no_words=not (in_sql or binding.name.kind == "password"))
            elif text.startswith((b"||", b"??", b"?:", b"or "), at):
                yield from strings.in_statement(binding, at - 1)
            else:
                yield from unquoted.in_prose(binding, copula.end() if copula else at)


def _after_operator(binding: Binding, binder: re.Match[bytes]) -> Iterator[Span]:
    text, at, operator = binding.text, binder.end(), binder["operator"]
    if operator == b":" and binding.before.rstrip(b"\"'").endswith(b"? "):
        return
    binding.is_data = bool(binder["quote"]) and operator in (b":", b"=>")
    if binding.is_data and operator == b":" and (found := _json_member(text, at, binding.name)):
        yield from found
    else:
        yield from _assigned(binding, at, text[binder.start() : at].lstrip(b"\"'`]*\\"))


def _place_in_tuple(binding: Binding, end: int) -> int | None:
    """Where the name's value starts in `user, password = "admin", "…"`."""
    if not (b"," in binding.before or binding.text.startswith(b",", end)):
        return None
    later = _LATER_TARGETS.match(binding.text, end, end + 200)
    if not (later and _EARLIER_TARGETS.fullmatch(binding.before)):
        return None
    earlier_items = re.compile(b"(?:%b){%d}" % (_TUPLE_ITEM, binding.before.count(b",")))
    found = earlier_items.match(binding.text, later.end(), later.end() + 1000)
    return found.end() if found else None


def _near_quoted_name(binding: Binding, closing: int) -> Iterator[Span]:
    """The name is a string by itself, such as an argument. Its value may be a default or another argument."""
    text = binding.text
    if not binding.before.endswith((b'"', b"'", b"/", b"#")):
        return
    binding.is_data = True
    if default := _DEFAULT.match(text, closing, closing + 600):
        yield from strings.quoted(binding, default.end())
    elif earlier := _VALUE_BEFORE.search(binding.before):
        yield from strings.quoted(binding, binding.line.start + earlier.start(1))
    else:
        ends_a_selector = text.startswith(b"]'", closing + 1)
        yield from strings.in_statement(binding, closing + (3 if ends_a_selector else 1))


def _in_pair(binding: Binding, end: int) -> Iterator[Span]:
    """The name is itself a value, as in `name: DB_PASSWORD` beside `value: …`."""
    text, start = binding.text, binding.line.end
    if text[end : end + 1] in b"=:":
        return
    in_tag = b"<" in binding.before
    if in_tag and (tag := _END_OF_TAG.match(text, end)):  # As in <entry key="password">…</entry>.
        yield from _in_element(binding, tag.end())
    if b"form-data;" in binding.before and (headers := _END_OF_FORM_HEADERS.match(text, end, end + 200)):
        yield from unquoted.argument(binding, headers.end(), may_be_prose=False)
        return
    pair = _VALUE_OF_PAIR.match(text, end, end + 400)
    if not pair or (_NEXT_PAIR.search(pair[0]) and b"<input" not in binding.before):
        beside = members.value_beside(text, start - 1, end) if text[end : end + 1] == b'"' else None
        if beside and (span := members.string_value(*beside, binding.name)):
            yield span
        pair = _VALUE_ABOVE.search(text, max(0, start - 300), start) if binding.before == b"name: " else None
    if pair:
        line = line_before(text, pair.end() - 1)
        before = b"{" if b"{" in binding.before else b""
        value = Binding(text, binding.name, binding.word, before, line)
        if pair[0].endswith((b"value>", b"<string>")):
            yield from _in_element(value, pair.end())
        else:
            yield from _assigned(value, pair.end(), b": ")


def _json_member(text: bytes, at: int, name: Name) -> list[Span]:
    """A list, an object or a number, where JSON stands amid other text."""
    found = tokens.shallow().match(text, at, at + 4096) or re.match(rb"[0-9]{4,}(?=\s*[,}])", text[at : at + 40])
    return members.under_key(text, at, name) if found and is_json(found[0]) else []


def _assigned(binding: Binding, at: int, operator: bytes) -> Iterator[Span]:
    text = binding.text
    if skipped := _BEFORE_A_VALUE.match(text, at, at + 300):
        at = skipped.end()
    if text.startswith(b"[redacted:", at):
        yield from unquoted.beside_marker(binding, at)
    elif password := unquoted.generated_password(binding, at):
        yield password
    elif block := _BLOCK.match(text, at, at + 200):
        yield from _below(binding, block, operator)
    elif perl := _PERL_STRING.match(text, at, at + values.MAX_EXAMINED):
        if values.is_secret_literal(perl[1], binding.name):
            yield span_of(text, *perl.span(1), binding.name.kind)
    elif text[at : at + 1] == b"[" and not text.startswith(b"[]", at):
        yield from strings.in_list(binding, at + 1)
    elif strings.OPENING.match(text, at, at + 40):
        yield from strings.quoted(binding, at)
    else:
        yield from unquoted.bare(binding, at, operator)


def _in_block(binding: Binding, lines: Iterator[Line]) -> Iterator[Span]:
    text, first = binding.text, next(lines, None)
    head = text[first.start : min(first.end, first.start + values.MAX_EXAMINED)] if first else b""
    if first and not values.is_prose(head) and values.is_secret_data(head, binding.name):
        value, end = bytearray(text[first.start : first.end]), first.end
        for line in lines:
            value += b"\n" + text[line.start : line.end]
            end = line.end
        yield Span(first.start, end, bytes(value), binding.name.kind)


def _below(binding: Binding, block: re.Match[bytes], operator: bytes) -> Iterator[Span]:
    """A value on the following lines: a YAML block, scalar or list, a here-document, or a program's string."""
    text = binding.text
    lines = lines_after(text, block.end() - 1, binding.line.numbered)
    indent = binding.line.indent + (2 if binding.before.startswith(b"- ") else 0)
    if block[1]:
        yield from _in_block(binding, takewhile(lambda line: line.indent > indent, lines))
        return
    if block[2]:
        yield from _in_block(binding, takewhile(lambda line: not text.startswith(block[2], line.start), lines))
        return
    has_opening_bracket = block[0].strip()[:1] not in (b"", b"#")
    in_yaml = operator.startswith(b":") and binding.starts_line() and not has_opening_bracket
    for index, line in enumerate(lines):
        is_item = text.startswith(b"- ", line.start)
        if line.indent < indent or (line.indent == indent and not is_item):
            return
        start = line.start + 2 if is_item else line.start
        if in_yaml and (key := _VALUE_LINE.match(text, start, line.end)):
            start = key.end()
        elif key := _KEY_LINE.match(text, line.start, min(line.end, line.start + 200)):
            if in_yaml and not is_item and index < 100 and binding.name.strong and binding.word.endswith(b"s"):
                yield from _in_collection(binding, key)
                continue
            if index < 4 and in_yaml and not is_item:
                continue
            return
        elif index and not is_item and in_yaml:
            return
        if strings.OPENING.match(text, start, start + 40):
            yield from strings.quoted(binding, start, no_words=not in_yaml)
        elif in_yaml and text.find(b" ", start, line.end) < 0:
            # A list under `secrets:` often names secrets and holds none.
            may_be_a_name = is_item and binding.name.kind != "password"
            yield from unquoted.bare(binding.weakened() if may_be_a_name else binding, start, b": ")
        else:
            return


def _in_collection(binding: Binding, key: re.Match[bytes]) -> Iterator[Span]:
    """An entry under a plural such as `secrets:`, unless it only says something about one."""
    if key[0].endswith(b": ") and not is_attribute(key[0]):
        yield from unquoted.in_prose(binding, key.end())


def _in_element(binding: Binding, at: int) -> Iterator[Span]:
    if found := _ELEMENT_TEXT.match(binding.text, at, at + 2**14):
        span = span_of(binding.text, *found.span(found.lastindex or 0), binding.name.kind)
        span.secret = found[1] or ENTITIES.plain(span.secret)
        if values.is_secret_data(span.secret, binding.name) and not values.is_prose(span.secret):
            yield span
