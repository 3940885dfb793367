"""Keeps the secrets in what a user typed out of error messages and the access log."""

import re
from collections.abc import Collection, Iterable
from typing import Final

from mcp_audit.record.search.fingerprints import FingerprintKeys
from mcp_audit.relay.redaction.redactor import MARKED_VALUE, MARKER
from mcp_audit.relay.redaction.values import is_random

HIDDEN: Final = "[hidden]"
WORD: Final = re.compile(r"[\w+/.-]{20,}=*")
MIXED_CASE: Final = re.compile(rf"(?=.*[0-9])(?=.*[a-z])(?=.*[A-Z]){WORD.pattern}")

_PIECE: Final = re.compile(r"[\w+/.-]{8,}")
_LONGEST_PREFIX: Final = 64


def hide_secrets(text: str, keys: FingerprintKeys, *, random_words: bool = True) -> str:
    """Beyond what redaction finds, hides a key that follows other letters, and words that look generated."""

    def hide(found: re.Match[str]) -> str:
        word = found[0]
        endings = "\n".join(word[start:] for start in range(1, min(len(word), _LONGEST_PREFIX)))
        return HIDDEN if (random_words and _looks_generated(word)) or keys.redact(endings) != endings else word

    redacted = keys.redact(text)
    if MARKER.findall(redacted) != MARKER.findall(text):
        text = MARKED_VALUE.sub(HIDDEN, redacted)
    return WORD.sub(hide, text)


def _looks_generated(word: str) -> bool:
    """Paths do not, nor names that are mostly words, such as `getUserProfileByNameV2`."""
    in_words = sum(map(len, re.findall("[A-Z]?[a-z]{3,}", word)))
    if word[0] in "/." or in_words >= 0.7 * len(word):
        return False
    return bool(MIXED_CASE.fullmatch(word)) and is_random(word.encode())


def hide_in_error(message: str, typed: Iterable[str], keys: FingerprintKeys, known: Collection[str] = ()) -> str:
    """Only what was typed is judged. Redacting the whole message would take our own words for a password's value."""
    for text in sorted(set(typed), key=len, reverse=True):
        safe = text
        for secret in filter(None, known):
            safe = safe.replace(secret, HIDDEN)
        if (safe := hide_secrets(safe, keys)) == text:
            continue
        message = message.replace(repr(text), repr(safe)).replace(text, safe)
        for piece in _PIECE.findall(message):  # It may quote only a part, or in lower case.
            bare = piece.rstrip(".")
            if bare.lower() in text.lower() and bare.lower() not in safe.lower():
                message = message.replace(bare, HIDDEN)
    return message
