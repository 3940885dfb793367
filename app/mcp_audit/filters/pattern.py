"""Values with `*` wildcards."""

from msgspec import Struct


class Pattern(Struct, frozen=True):
    pieces: tuple[str, ...]
    """The literal text around the wildcards."""

    def matches(self, text: str) -> bool:
        if len(self.pieces) == 1:
            return text == self.pieces[0]
        first, *middle, last = self.pieces
        if not text.startswith(first):
            return False
        position = len(first)
        for piece in middle:
            if (found := text.find(piece, position)) < 0:
                return False
            position = found + len(piece)
        return text.endswith(last, position)

    def folded(self) -> "Pattern":
        return Pattern(tuple(piece.casefold() for piece in self.pieces))

    def __str__(self) -> str:
        return "*".join(self.pieces)
