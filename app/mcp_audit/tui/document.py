"""Text to scroll and search."""

import re
from collections.abc import Sequence
from itertools import islice

from mcp_audit.tui.layout import Block, Layout, Place
from mcp_audit.tui.paint import Line, Painted
from mcp_audit.tui.window import Edge


class Document(Painted):
    DEFAULT_CSS = "Document { height: 1fr; width: 1fr; }"

    blocks: Sequence[Block] = ()
    top: Place = (0, 0)
    position = ""
    """How far down the screen's last row is, for the status line."""
    _pattern: re.Pattern[str] | None = None
    _found: Place | None = None

    @property
    def _wrapped(self) -> Layout:
        return Layout(self.blocks, (self.size.width or self.app.size.width) - 2)

    def show(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.redraw()

    def draw(self, width: int, height: int) -> Sequence[Line]:
        layout = self._wrapped
        rows = list(islice(layout.rows(self.top), height + 1))
        if len(rows) < height and self.top > (0, 0):
            self.top = layout.back(layout.end, height)
            rows = list(islice(layout.rows(self.top), height))
        more = len(rows) > height
        self.position = f"{int(layout.share(rows[-1].place) * 100)}%" if more else "end" * (self.top > (0, 0))
        return [layout.line(row, self._pattern) for row in rows[:height]]

    def move(self, steps: int) -> None:
        self._show_from(self._wrapped.forward(self.top, steps) if steps > 0 else self._wrapped.back(self.top, -steps))

    def go(self, edge: Edge) -> None:
        self._show_from((0, 0) if edge == "top" else self._wrapped.end)

    def hop(self, backwards: bool) -> None:
        """Go to the next or the previous heading."""
        headings = [(number, 0) for number, block in enumerate(self.blocks) if block.ground == "band"]
        earlier = max((place for place in headings if place < self.top), default=(0, 0))
        self._show_from(
            earlier if backwards else min((place for place in headings if place > self.top), default=self.top)
        )

    def search(self, text: str) -> None:
        self._pattern = re.compile(re.escape(text), re.IGNORECASE) if text else None
        self._found = None

    def find(self, backwards: bool = False) -> bool:
        """Bring the next match into view. False if there is none."""
        start = self._found or (self.top[0], self.top[1] - 1)
        found = self._wrapped.find(self._pattern, start, backwards) if self._pattern else None
        if found:
            self._show_from(self._wrapped.back((found[0], found[1] + 1), 3))
            self._found = found
        return found is not None

    def _show_from(self, place: Place) -> None:
        self.top, self._found = place, None
        self.redraw()
