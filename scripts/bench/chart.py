"""Draw the proxy benchmark.

python scripts/bench/proxy.py --also mitmproxy --json | python scripts/bench/chart.py > docs/images/cpu.svg
"""

import json
import sys
from collections.abc import Iterator

COLOURS = {"nginx": "#9aa3ad", "mcp-audit": "#e8590c", "mitmproxy": "#4c78a8"}
WIDTH, LEFT, LONGEST, ROW, TOP = 720, 150, 430, 22, 48


def shapes(table: dict[str, dict[str, dict[str, float]]]) -> Iterator[str]:
    most = max(rows[who]["x_nginx"] for rows in table.values() for who in COLOURS)
    yield '<text x="16" y="26" font-weight="bold">CPU per call, as a multiple of a bare nginx relay</text>'
    for group, (work, rows) in enumerate(table.items()):
        top = TOP + group * (len(COLOURS) + 1) * ROW
        yield f'<text x="16" y="{top + 13}" font-weight="bold">{work}</text>'
        for index, (who, colour) in enumerate(COLOURS.items()):
            y, ratio = top + index * ROW, rows[who]["x_nginx"]
            length = ratio / most * LONGEST
            yield f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{who}</text>'
            yield f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="{ROW - 5}" fill="{colour}"/>'
            yield f'<text x="{LEFT + length + 6:.0f}" y="{y + 13}">{ratio:.1f}x, {rows[who]["cpu_us"]:,.0f} µs</text>'


if __name__ == "__main__":
    measured = json.load(sys.stdin)
    size = f'width="{WIDTH}" height="{TOP + len(measured) * (len(COLOURS) + 1) * ROW - ROW // 2}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1b1f24">')
    print(f'<rect {size} fill="#fff"/>', *shapes(measured), "</svg>", sep="\n")
