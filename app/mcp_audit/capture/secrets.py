"""What counts as a secret: key names, and the shapes of well-known credentials."""

import re
from collections.abc import Collection, Container, Iterable, Iterator
from functools import cached_property
from typing import Any

import re2

from mcp_audit.errors import AuditError
from mcp_audit.protocol.jsontext import unescape

# A key is secret if its name, without case, separators or a final number, ends in one of these.
ENDINGS = (
    *(b"password", b"passwords", b"passwd", b"passphrase", b"pwd", b"passwordconfirmation", b"passwordhash"),
    *(b"secret", b"secrets", b"secretstring", b"secretvalue", b"secretkeybase", b"token", b"jwt", b"bearer"),
    *(b"apikey", b"apikeys", b"accesskey", b"secretkey", b"privatekey", b"signingkey", b"encryptionkey"),
    *(b"authkey", b"accountkey", b"masterkey", b"subscriptionkey", b"functionskey", b"clientassertion"),
    *(b"authorization", b"cookie", b"cookies", b"credential", b"credentials", b"codeverifier", b"mcpsessionid"),
)
# ...unless it ends in one of these: tokens that mark a place and grant nothing.
_PLACES = (b"progress", b"page", b"next", b"pagination", b"continuation", b"cursor", b"sync", b"max", b"per")
HARMLESS = tuple(word + b"token" for word in _PLACES)

DEEPEST = 8
"""Levels of JSON within strings. A string that still holds escapes below that is taken for a secret."""

SHAPES = (
    rb"\bsk-[A-Za-z0-9_-]{20,}",
    rb"\b[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
    rb"\bwhsec_[A-Za-z0-9]{24,}",
    rb"\bgh[pousr]_[A-Za-z0-9]{20,}",
    rb"\bgithub_pat_[A-Za-z0-9_]{22,}",
    rb"\bglpat-[A-Za-z0-9_-]{20,}",
    rb"\bx(?:ox[abeprs]|app)-[A-Za-z0-9-]{10,}",
    rb"hooks\.slack\.com/services/([A-Za-z0-9/]{20,})",
    rb"\bA[KS]IA[A-Z0-9]{16}\b",
    rb"\bAIza[A-Za-z0-9_-]{35,}",
    rb"\bya29\.[A-Za-z0-9_-]{20,}",
    rb"\b(?:npm|hf)_[A-Za-z0-9]{30,}",
    rb"\bpypi-AgE[A-Za-z0-9_-]{20,}",
    rb"\bSG\.[A-Za-z0-9_-]{16,}\.[A-Za-z0-9_-]{16,}",
    rb"\beyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{4,}\.[A-Za-z0-9_-]*",
    rb"(?s:-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----.*?(?:-----END [A-Z ]*-----|$))",
    rb"\b[Bb]earer +([A-Za-z0-9._~+/-]{16,}=*)",
    rb"\b(?i:cookie): *([\w.-]+=[^\r\n\"'\\]+)",
    rb"://[^\s/:@\"\\?#]*:([^\s/\"\\?#]+)@",
    rb"https?://([^\s/:@\"\\?#]+)@",
    rb"[?&](?i:session_?id)=([^\s&#\"'\\]+)",
    rb"[?&](?i:key|auth|code|sig|[a-z-]*signature)=([^\s&#\"'\\]{8,})",
)

_RANDOM = r"(?=.*\d)[\w=%-]*(?:[A-Za-z0-9]{20}|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){4})[\w=%-]*"
_GAP = rb"(?:[-_. ]|%5f|%2d)*"
_NUMBER = rb"[-_.0-9]*"
_DROPPED = re.compile(rb"[-_. ]|%5f|%2d")
# Escapes that could hide a key or a shape from a scan of the raw bytes. Go writes < and > so, and they hide nothing.
_HIDING = rb"\\/|\\u00(?i:[24-7]|3[0-9abdf]|09)"
_ONLY_HIDING = [0]  # It is the first of the hints.
_BLANK = rb"(?:\s|\\+t)"
_ANCHOR = re.compile(r"(?<!\[)\^|(?<!\\)(?:\\\\)*\$|\\[Az]")


def plain_name(name: bytes) -> bytes:
    return _DROPPED.sub(b"", name.decode(errors="replace").lower().encode())


def is_key(name: bytes, further: Container[bytes] = ()) -> bool:
    """Whether values under this name are secret. `further` are plain names that settings add."""
    plain = plain_name(name)
    stem = plain.rstrip(b"0123456789")
    return plain in further or (stem.endswith(ENDINGS) and not stem.endswith(HARMLESS))


def keys_in_path(url: str) -> list[str]:
    """The segments of a server's URL that look random. Many hosted servers take their key there."""
    found = re.match(r"\s*(?i:https?)://[^/?#]*([^?#\s]*)", url)
    return [segment for segment in found[1].split("/") if re.fullmatch(_RANDOM, segment)] if found else []


def _spelt_any_way(name: bytes) -> bytes:
    return _GAP.join(re.escape(name[index : index + 1]) for index in range(len(name)))


def _not_after(words: Collection[bytes]) -> bytes:
    """RE2 cannot look behind. This is text that, read from its end, departs from all of `words`."""
    lasts = sorted({word[-1:] for word in words})
    rests = {last: [word[:-1] for word in words if word.endswith(last)] for last in lasts}
    further = [_not_after(rest) + last for last, rest in rests.items() if all(rest)]
    return b"(?:%b)" % b"|".join((b"^|[^%b]" % b"".join(lasts), *further))


def _options(encoding: Any = re2.Options.Encoding.LATIN1) -> Any:
    options = re2.Options()
    options.encoding, options.log_errors, options.max_mem = encoding, False, 32 * 2**20
    return options


def _compile_setting(pattern: str) -> Any:
    try:
        return re2.compile(pattern.encode(), _options(re2.Options.Encoding.UTF8))
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise AuditError(f"Bad setting redact.patterns: {reason}. Patterns use RE2 syntax.") from None


class Secrets:
    """The built-in names and shapes, with those that settings add and the values known to be secret."""

    def __init__(self, keys: Iterable[str], patterns: Collection[str], known: Iterable[str]) -> None:
        self._keys = frozenset(plain_name(key.encode()) for key in keys)
        self._patterns = [_compile_setting(pattern) for pattern in patterns]
        self._known = sorted({value.encode(errors="replace") for value in known if len(value) >= 6}, key=len)[::-1]
        # These mean something only on one decoded name or string, so no scan of a whole payload can rule them out.
        self._anywhere = any(map(_ANCHOR.search, patterns)) or not all(map(bytes.isascii, self._keys))
        scan = re2.Set.SearchSet(_options())
        for hint in self._hints():
            scan.Add(hint)
        scan.Compile()
        self._scan = scan.Match

    def suspects(self, data: bytes, level: int = 0) -> bool:
        """A quick scan, repeated behind escapes that could hide something. What it lets through holds no secret."""
        if self._anywhere or (self._patterns and any(pattern.search(data) for pattern in self._patterns)):
            return True
        if not (hints := self._scan(data)):
            return False
        if hints != _ONLY_HIDING or level >= DEEPEST:
            return True
        return (plain := unescape(data)) != data and self.suspects(plain, level + 1)

    def is_key(self, name: bytes) -> bool:
        return is_key(name, self._keys)

    def in_text(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Where secrets stand in free text."""
        for pattern in (self._shapes, *self._patterns):
            for found in pattern.finditer(text):
                yield found.span(found.lastindex or 0)
        for found in self._assignments.finditer(text):
            if self.is_key(found[1] or found[2]) and (found[2] or _is_value(found, text)):
                yield found.span(found.lastindex)

    def _hints(self) -> Iterator[bytes]:
        never_escaped = not self._patterns and all(re.fullmatch(rb"[ !#-;=?-\[\]-~]*", value) for value in self._known)
        yield _HIDING if never_escaped else rb"\\"
        # Nearly every request holds a progressToken, and many a result a page's: they must not cost a closer look.
        names = [_spelt_any_way(name) for name in (*ENDINGS, *self._keys) if name != b"token" or name in self._keys]
        names.append(_not_after([word + gap for word in _PLACES for gap in (b"", b"_")]) + _spelt_any_way(b"token"))
        yield rb"(?i:%b)%b(?:\\*[\"']|\]?%b*[:=])" % (b"|".join(names), _NUMBER, _BLANK)
        yield rb"--[\w.-]*%b%b" % (self._names, _BLANK)
        yield from (shape.replace(rb"\b", b"") for shape in SHAPES)
        yield from map(re2.escape, self._known)

    @cached_property
    def _names(self) -> bytes:
        return b"(?i:%b)%b" % (b"|".join(map(_spelt_any_way, (*ENDINGS, *self._keys))), _NUMBER)

    @cached_property
    def _shapes(self) -> Any:
        return re2.compile(b"|".join((*map(re2.escape, self._known), *SHAPES)), _options())

    @cached_property
    def _assignments(self) -> Any:
        name = rb"[\w.-]*" + self._names
        left = rb"(?:(%b)\\*[\"']?\]?[ \t]*(?:=>|[:=])[ \t]*|--(%b)[ \t]+)" % (name, name)
        quoted = rb"\"((?:[^\"\\\n]|\\.)*)|'((?:[^'\\\n]|\\.)*)|\\+\"([^\\]*)"
        bare = rb"(?i:bearer|basic|token) +([^\s\"'\\]+)|([^\s\"'\\&,;{\[=][^\s\"'\\&,;]*)"
        return re2.compile(rb"%b(?:%b|%b)" % (left, quoted, bare), _options())


def _is_value(found: Any, text: bytes) -> bool:
    """Tell `password: hunter2` from prose such as `token: the one to use` and from code such as `token = read()`."""
    if found.lastindex < 7:
        return True
    start, end = found.span(7)
    value = found[7]
    if value.rstrip(b"})").lower() in (b"null", b"none", b"true", b"false", b"str", b"string"):
        return False
    if text[start - 1 : start] == b"=":
        return True
    return b"(" not in value and (not value.isalpha() or text[end : end + 1] in b"\r\n\"'\\")
