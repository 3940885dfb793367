"""One OTLP/JSON trace request, with a span for each call."""

from collections.abc import AsyncGenerator
from importlib.metadata import version
from typing import Any

from msgspec.json import encode

from mcp_audit.exports.formats import Tally
from mcp_audit.filters import Filter
from mcp_audit.store.queries import Queries
from mcp_audit.telemetry.conventions import SERVICE, Attributes, Span
from mcp_audit.telemetry.reading import spans_of

_KINDS = {"SERVER": 2, "CLIENT": 3}
_ERROR = {"code": 2}


async def write(record: Queries, query: Filter, tally: Tally) -> AsyncGenerator[bytes]:
    """All on one line, which is how a collector reads such files."""
    resource = encode({"attributes": _attributes({"service.name": SERVICE})})
    scope = encode({"name": SERVICE, "version": version("mcp-audit")})
    yield b'{"resourceSpans":[{"resource":%b,"scopeSpans":[{"scope":%b,"spans":[' % (resource, scope)
    separator = b""
    async for calls in record.all_calls(query):
        spans = await spans_of(record, calls)
        tally.done += len(calls)
        yield separator + b",".join(encode(_span(span)) for span in spans)
        separator = b","
    yield b"]}]}]}\n"


def _span(span: Span) -> dict[str, Any]:
    return {
        "traceId": span.place.trace_id,
        "spanId": span.place.span_id,
        **({"parentSpanId": span.parent_id} if span.parent_id else {}),
        "name": span.name,
        "kind": _KINDS[span.kind],
        "startTimeUnixNano": str(span.start_ns),
        "endTimeUnixNano": str(span.end_ns),
        "attributes": _attributes(span.attributes),
        "status": _ERROR if span.failed else {},
    }


def _attributes(attributes: Attributes) -> list[dict[str, Any]]:
    return [
        {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
        for key, value in attributes.items()
    ]
