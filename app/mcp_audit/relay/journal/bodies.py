"""Turns a payload into what the journal holds: redacted first, then cut to the limit."""

import json
import logging
import re
from typing import Literal

from mcp_audit.protocol.events import Body
from mcp_audit.protocol.lines import MARGIN, PAYLOAD_LIMIT
from mcp_audit.protocol.outline import outline
from mcp_audit.relay.redaction.redactor import Redactor

log = logging.getLogger("mcp_audit")

is_wide_text = re.compile(
    rb"(?:\xff\xfe|\0{0,2}\xfe\xff)[^\0]*+\0|\0{0,3}[\t-~]\0{1,3}[\t-~]\0|\0{1,3}[\t-~]\0{1,3}[\t-~]"
).match
"""Whether a payload starts like UTF-16 or UTF-32, which some servers accept or write. It is recorded in UTF-8."""


def make_body(
    redactor: Redactor,
    data: bytes,
    size: int | None = None,
    event_id: str | None = None,
    kind: Literal["stderr", "invalid", "http"] | None = None,
) -> Body:
    """A size without data stands for a payload that is left out."""
    size = len(data) if size is None else size
    event_id = event_id and redactor.event_id(event_id)
    try:
        if is_wide_text(data):
            data = data.decode(json.detect_encoding(data), "replace").encode()
        if size <= PAYLOAD_LIMIT and (data or not size):
            kept, secrets = redactor.redact(data)
            return Body(kept, size, kept is not data, False, b"", event_id, kind, secrets)
        if data:
            head = data[: PAYLOAD_LIMIT + MARGIN]
            kept, secrets = redactor.redact(head)
            cut = kept[: min(PAYLOAD_LIMIT, max(0, len(kept) - (MARGIN if size > len(head) else 0)))]
            return Body(cut, size, kept is not head, True, redactor.payload(outline(data)), event_id, kind, secrets)
    except Exception as error:
        log.error("A payload could not be redacted (%s) and is left out of the record.", type(error).__name__)
    return Body(b"", size, True, True, b"", event_id, kind)
