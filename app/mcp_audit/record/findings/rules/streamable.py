"""Rules about HTTP heads."""

import re
from collections.abc import Iterator
from functools import lru_cache

from mcp_audit.protocol.constants import STATELESS_VERSION
from mcp_audit.protocol.headers import header, plain_value
from mcp_audit.record.findings.rules.base import Fault

NAMED_METHODS = frozenset({"tools/call", "prompts/get", "resources/read"})
"""Those that Mcp-Name is about, and that may be answered with input_required."""
STRICT_VERSION = "2025-06-18"
"""From here on: a version header, no batches, and no use of undeclared capabilities."""

_JUDGED = re.compile(r"\n(?:accept|mcp-protocol-version|mcp-method|mcp-name): .*")
_TOKEN_IN_URL = re.compile(r"[^\n]*[?&]access_token=")
_LONGEST_CACHED = 4096


def request_faults(
    head: str, method: str | None, name: str | None, stated: str | None, agreed: str | None
) -> tuple[Fault, ...]:
    """`stated` is the version in `_meta`, and `agreed` that of a Streamable HTTP handshake; empty if in doubt."""
    small = len(head) + len(name or "") + len(stated or "") < _LONGEST_CACHED
    if small:
        return _cached_faults(_judged_lines(head), method, name, stated, agreed)
    return _cached_faults.__wrapped__(head, method, name, stated, agreed)


@lru_cache(256)
def _judged_lines(head: str) -> str:
    """The head without the headers that no rule reads, such as a trace's, which differ from call to call."""
    start, line_break, _ = head.partition("\n")
    return start + line_break + "".join(_JUDGED.findall(head))


@lru_cache(4096)
def _cached_faults(
    head: str, method: str | None, name: str | None, stated: str | None, agreed: str | None
) -> tuple[Fault, ...]:
    found: list[Fault] = []
    if _TOKEN_IN_URL.match(head):
        found.append(("token-in-url", "A request has an access_token in its query string."))
    if not head.startswith("POST ") or "\n" not in head:
        return tuple(found)
    version = header(head, "mcp-protocol-version")
    if (stated or agreed) and not _accepts_both(head):
        found.append(("missing-header", "Accept does not list both application/json and text/event-stream."))
    if stated:
        found += _mirror_header_faults(head, {"MCP-Protocol-Version": stated, "Mcp-Method": method, "Mcp-Name": name})
    elif stated is None and version == STATELESS_VERSION and method != "initialize":
        found.append(("missing-meta", "A request's _meta lacks the protocol version that its header names."))
    elif agreed and agreed >= STRICT_VERSION and version is None and method != "initialize":
        found.append(("missing-header", "A request lacks the MCP-Protocol-Version header."))
    return tuple(found)


def _accepts_both(head: str) -> bool:
    accept = ",".join(re.findall(r"\naccept: (.*)", head)).lower()
    both = re.search(r"application/(json|\*)", accept) and re.search(r"text/(event-stream|\*)", accept)
    return bool(both) or "*/*" in accept or "[redacted:" in accept


def _mirror_header_faults(head: str, wanted: dict[str, str | None]) -> Iterator[Fault]:
    for name, value in wanted.items():
        if value is None:
            continue
        if (sent := header(head, name.lower())) is None:
            yield "missing-header", f"A request lacks the {name} header."
        elif "[redacted:" not in sent + value and plain_value(sent.strip(" \t").encode()) != value.encode():
            yield "header-mismatch", f"The {name} header contradicts the body."


@lru_cache(256)
def is_message_type(content_type: str | None) -> bool:
    kind = (content_type or "").partition(";")[0].strip().lower()
    return kind in ("application/json", "text/event-stream") or "[redacted:" in kind
