"""Estimates how many tokens a text takes in a model's context. It needs no vocabulary, and so no download."""

import re
from typing import Final

BYTES_PER_TOKEN: Final = 4

_ENCODED: Final = re.compile(r"(?<![A-Za-z0-9+/])(?=[A-Za-z+/]*[0-9])[A-Za-z0-9+/]{64,}")
"""Base64 and hex, in which a tokenizer finds no words."""
_TOKENS_PER_ENCODED_CHARACTER: Final = 0.67
_WIDE: Final = r"\u3040-\u9fff\uac00-\ud7af"
"""Chinese, Japanese and Korean."""
_PIECES: Final = (
    (r"[A-Z]?[a-z]{1,10}|[A-Z]{1,4}(?![a-z])", 1.04),
    (r"[0-9]{1,3}", 1.2),
    (r"(?![_./-][A-Za-z])[!-/:-@\[-`{-~]{1,4}", 0.95),
    (r"\s{2,}", 1.0),
    (f"[{_WIDE}]", 0.62),
    (rf"[^\W\x00-\x7f{_WIDE}]", 0.3),
    (r"[^\w\x00-\x7f]", 1.0),
)
"""The pieces that tokenizers cut text into, and the tokens that each takes on average. They are slow to compile."""


def in_text(text: str) -> int:
    rest = _ENCODED.sub("", text)
    encoded = (len(text) - len(rest)) * _TOKENS_PER_ENCODED_CHARACTER
    return round(encoded + sum(re.subn(pattern, "", rest)[1] * tokens for pattern, tokens in _PIECES))


def in_bytes(size: int) -> int:
    """A rougher estimate, for totals of which only the size is known."""
    return -(-size // BYTES_PER_TOKEN)
