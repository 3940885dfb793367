"""A report in one file. It holds no script and loads nothing, and its own policy forbids both."""

import base64
import hashlib
import html
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from datetime import UTC, datetime
from importlib.resources import files

from mcp_audit.base import text
from mcp_audit.features.exports.formats import Tally
from mcp_audit.features.exports.payloads import as_text
from mcp_audit.filters import Filter
from mcp_audit.protocol.constants import FAILURES
from mcp_audit.record.store.call_frames import CallFrames, calls_with_previews
from mcp_audit.record.store.lookups import output_outside_calls
from mcp_audit.record.store.queries import Queries
from mcp_audit.record.store.views import NULL, Call, Figures, Frame, Stats

PREVIEW = 64_000
_SENDERS = {"c2s": "Client → server", "s2c": "Server → client", None: "Recorder"}
_KINDS = {"req": "request", "resp": "response", "notif": "notification", "http": "HTTP", "invalid": "unreadable"}
_FIGURES = ("Calls", "Errors", "Pending", "p50", "p95", "p99", "Sent", "Received")
_COLUMNS = ("Id", "Started", "Server", "Caller", "Call", "Status", "Time", "Detail")


async def write(record: Queries, query: Filter, tally: Tally) -> AsyncGenerator[bytes]:
    yield _opening(await record.secret_search.hide(query.text), await record.stats(query)).encode()
    count = 0
    async for batch in calls_with_previews(record, query, PREVIEW):
        count += len(batch)
        tally.done += len(batch)
        yield "".join(map(_call, batch)).encode()
    yield b"</div></section>"
    async for piece in _other_output(record, query):
        yield piece.encode()
    yield f"<footer>End of report. Calls listed: {count:,}.</footer></body></html>\n".encode()


def _escaped(value: object, keep: str = "") -> str:
    return html.escape(text.printable("" if value is None else str(value), keep))


def _elements(tag: str, values: Iterable[object]) -> str:
    return "".join(f"<{tag}>{_escaped(value)}</{tag}>" for value in values)


def _block(content: str) -> str:
    return "<pre>\n" + _escaped(content.replace("\r\n", "\n"), "\n\t") + "</pre>"


def _opening(filter_text: str, stats: Stats) -> str:
    style = files(__package__).joinpath("report.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    scope = f"Calls that match <code>{_escaped(filter_text)}</code>" if filter_text else "All calls"
    tiles = zip(_FIGURES, _figures(stats.total), strict=True)
    tools = (_elements("td", (row.server, row.tool or row.method, *_figures(row))) for row in stats.items)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>MCP traffic report</title><style>{style}</style></head>
<body><h1>MCP traffic report</h1>
<div class="faint">{scope}. Written by mcp-audit on {datetime.now(UTC):%Y-%m-%d at %H:%M}. Times are UTC.
{"" if stats.exact else "Percentiles are estimates."}</div>
<dl class="tiles">{"".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in tiles)}</dl>
<h2>Tools and methods</h2>
<div class="card"><table><tr>{_elements("th", ("Server", "Tool or method", *_FIGURES))}</tr>
{"".join(f"<tr>{cells}</tr>" for cells in tools)}</table></div>
<section><h2>Calls</h2><input type="checkbox" id="failures"> <label for="failures">Only failures</label>
<div class="card"><div class="heading">{_elements("span", _COLUMNS)}</div>
"""


def _figures(figures: Figures) -> list[str]:
    return [
        *(f"{count:,}" for count in (figures.calls, figures.errors, figures.pending)),
        *(text.duration(time) or "-" for time in (figures.p50_ms, figures.p95_ms, figures.p99_ms)),
        *map(text.size, (figures.request_bytes, figures.response_bytes)),
    ]


def _call(detail: CallFrames[Frame]) -> str:
    call, failed = detail.call, detail.call.status in FAILURES
    description = call.error or call.subject or _arguments(detail)
    before = (call.id, f"{call.started_at:%Y-%m-%d %H:%M:%S}", call.server, call.caller, call.tool or call.method)
    status = _escaped(call.status)
    summary = (
        f'{_elements("span", before)}<span class="{"bad" if failed else status}">{status}</span>'
        f'<span>{text.duration(call.duration_ms)}</span><span class="faint">{_escaped(description[:200])}</span>'
    )
    rest = f'<p class="faint">{detail.left_out:,} more frames are in the jsonl export.</p>' if detail.left_out else ""
    return (
        f'<details class="{"call failed" if failed else "call"}" id="call-{call.id}"><summary>{summary}</summary>'
        f'<div class="inside">{_facts(call)}{"".join(_frame(frame, call) for frame in detail.frames)}{rest}</div>'
        "</details>\n"
    )


def _arguments(detail: CallFrames[Frame]) -> str:
    return detail.frames[0].gist() if detail.call.tool and detail.frames else ""


def _facts(call: Call) -> str:
    facts = {
        "Method": call.method,
        "Tool": call.tool,
        "Subject": call.subject,
        "Server": call.server,
        "Session": call.session_id,
        "Caller": call.caller,
        "Trace": call.trace_id,
        "Error": call.error,
    }
    shown = (f'<span class="faint">{name}</span> {_escaped(value)}' for name, value in facts.items() if value)
    return f"<p>{' · '.join(shown)}</p>"


def _frame(frame: Frame, call: Call) -> str:
    notes = (
        _KINDS.get(frame.kind, frame.kind),
        "+" + text.duration(max(0, (frame.at - call.started_at).total_seconds() * 1000)),
        frame.size and text.size(frame.size),
        frame.redacted and "redacted",
        frame.truncated and "cut short",
        frame.size and frame.payload == NULL and "payload removed",
    )
    parts = [f'<p><b>{_SENDERS[frame.direction]}</b> <span class="faint">{_escaped(_joined(notes))}</span></p>']
    if frame.head:
        start, _, headers = frame.head.partition("\n")
        parts.append(f"<details><summary><code>{_escaped(start)}</code></summary>{_block(headers)}</details>")
    if content := frame.pretty():
        # Indenting deeply nested JSON would make it hundreds of times as long.
        parts.append(_block(content if len(content) < 8 * len(frame.payload) else as_text(frame)))
    return "".join(parts)


def _joined(notes: Iterable[object]) -> str:
    return " · ".join(str(note) for note in notes if note)


async def _other_output(record: Queries, query: Filter) -> AsyncIterator[str]:
    """What a server printed beside its messages often says why a call failed."""
    opening = "<h2>Standard error and unreadable output</h2><pre>"
    async for batch in output_outside_calls(record, query, PREVIEW):
        yield opening + "".join(
            f'<span class="faint">{frame.at:%Y-%m-%d %H:%M:%S} {_escaped(frame.server)} {frame.session_id}</span> '
            + _escaped(as_text(frame).rstrip(), "\n\t")
            + (" … cut short\n" if frame.truncated else "\n")
            for frame in batch
        )
        opening = ""
    yield "" if opening else "</pre>"
