"""The fingerprints under which a value may have been recorded. Nothing here stores or logs the value."""

import base64
import re
from functools import cached_property
from urllib.parse import quote, quote_plus, unquote

from msgspec.structs import replace

from mcp_audit.base.settings import Settings, state
from mcp_audit.relay.redaction.redactor import MARKER, Redactor, normalise

KEY_FILE = "redaction.key"

# Version 0.1.0 fingerprinted a secret together with whatever stood next to it in the same word or JSON string.
_SCHEMES = ("Bearer", "Basic", "Token", "ApiKey", "Api-Key", "Key", "Bot", "OAuth", "SSWS", "DPoP")
_BEFORE = (
    *(f"{case(scheme)} " for scheme in _SCHEMES for case in (str, str.lower, str.upper)),
    "Bearer  ",
    " ",
    "base64:",
)
_AFTER = (*".:!?)]}>`*|/ \n", "\r\n", "...", "…", "。", ").", ".)", "))", "})", "}}", "}]", "]}", "\x1b[0m", "\x1b[m")
_AROUND = (
    ("`", "`"),
    ("(", ")"),
    ("<", ">"),
    ("{", "}"),
    ("-", "}"),  # As in ${NAME:-value}.
    ("*", "*"),
    ("**", "**"),
    ("“", "”"),
    ('"', '"'),
    ("'", "'"),
    ('["', '"]'),
    ('["Bearer ', '"]'),
)
_TAGS = ("p", "code", "pre", "td", "li", "div", "span", "b")
_COOKIES = (
    "session",
    "sessionid",
    "session_id",
    "sid",
    "connect.sid",
    "JSESSIONID",
    "PHPSESSID",
    "token",
    "auth",
    "jwt",
)
_MEMBERS = ("token", "access_token", "accessToken", "key", "api_key", "apiKey", "password", "secret", "value")
_SHORTEST_SHAPE = 12


def marker(fingerprint: str) -> str:
    return f"[redacted:{fingerprint}]"


def fingerprints_in(text: str) -> list[str]:
    return [found[-13:-1] for found in MARKER.findall(text)]


def spellings(value: str) -> set[str]:
    """The texts that redaction may have taken for the secret, today or in an earlier version."""
    import html  # Only a search for text needs its table of entities.

    plain = normalise(value.encode(errors="replace")).decode(errors="replace")
    found = {value, plain, quote(plain, safe=""), quote(plain), quote_plus(plain), unquote(plain)}
    found |= {re.split("[&,;]", plain)[0], plain.replace("\n", "\r\n"), plain.replace("\n", "\\n")}
    found |= {plain.rstrip(".,;"), html.unescape(plain)}
    for credentials in (plain, f"{plain}:"):  # HTTP Basic: `user:password`, or a key without a password.
        encoded = base64.b64encode(credentials.encode()).decode()
        found |= {encoded, f"Basic {encoded}"}
    found.update(before + plain for before in _BEFORE)
    found.update(plain + after for after in _AFTER)
    found.update(left + plain + right + stop for left, right in _AROUND for stop in ("", "."))
    found.update(f"{plain}</{tag}>" for tag in _TAGS)
    found.update(f"{name}={plain}" for name in _COOKIES)
    found.update(f'{{"{name}":{gap}"{plain}"}}' for name in _MEMBERS for gap in ("", " "))
    return found - {""}


class FingerprintKeys:
    """The keys that are at hand: the one in the settings, and the state folder's. It never makes a key."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.is_configured = bool(settings.redact.fingerprint_key)
        keys = [settings.redact.fingerprint_key] if settings.redact.fingerprint_key else []
        if (settings.home / KEY_FILE).exists():
            keys.append(state.secret(settings, KEY_FILE))
        self._keys = keys
        self._hashers = [self._redactor(key, enabled=False) for key in keys]
        self.checks = {hasher.fingerprint(b"") for hasher in self._hashers}
        """Each key's fingerprint of nothing, which is what a run notes of its key when it starts."""

    def candidates(self, value: str) -> set[str]:
        """A fingerprint or a marker also stands for itself."""
        texts = [text.encode(errors="replace") for text in spellings(value)]
        found = {hasher.fingerprint(text) for hasher in self._hashers for text in texts}
        if len(value) >= _SHORTEST_SHAPE:  # Only a part of it may have been replaced, such as a URL's password.
            found.update(*(fingerprints_in(detector.text(value)) for detector in self._detectors))
        return found.union(fingerprints_in(value), fingerprints_in(marker(value.lower())))

    def redact(self, text: str) -> str:
        return self._detectors[0].text(text)

    @cached_property
    def _detectors(self) -> list[Redactor]:
        return [self._redactor(key, enabled=True) for key in self._keys or ["no key"]]

    def _redactor(self, key: str, enabled: bool) -> Redactor:
        redact = replace(self._settings.redact, fingerprint_key=key, enabled=enabled)
        return Redactor(replace(self._settings, redact=redact))
