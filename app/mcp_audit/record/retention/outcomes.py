"""Corrects how stored calls ended. Their frames get new seals, which an entry ties to the chain."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, exists, select, update

from mcp_audit.protocol import outcome
from mcp_audit.protocol.constants import FAILURES
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.pairing.names import clean
from mcp_audit.protocol.rows import CallRow
from mcp_audit.record.evidence import entries, mutable_rows, resealing, seal
from mcp_audit.record.evidence.entries import Amendment
from mcp_audit.record.evidence.links import Rows
from mcp_audit.record.retention import removal
from mcp_audit.record.store import rollups
from mcp_audit.record.store.schema import calls

_CORRECTED = ("status", "error", "duration_us", "response_bytes")


def answered_late(connection: Connection, batch: Batch) -> Iterator[CallRow]:
    """The calls that ended as `unanswered` and whose final answers the batch holds, as they should have ended."""
    for seen in batch.parsed:
        frame, message = seen.frame, seen.message
        if frame.kind != "resp" or frame.status or not message:
            continue
        waiting = select(calls).where(
            calls.c.session_id == frame.session_id,
            calls.c.id == frame.call_id if frame.call_id else calls.c.started_at <= frame.at,
            calls.c.rpc_id == frame.rpc_id,
            calls.c.direction != frame.direction,
        )
        row = connection.execute(waiting.order_by(calls.c.id.desc()).limit(1)).first()
        is_final = message.result.result_type not in ("input_required", "task") and message.result.task is None
        if row and row.status == "unanswered" and is_final:
            call, (status, error) = CallRow(*row), outcome.of_response(message)
            frame.call_id, frame.method = call.id, call.method
            call.status, call.error = status, error and clean(error, 500)
            call.duration_us, call.response_bytes = max(0, frame.at - call.started_at), call.response_bytes + frame.size
            yield call


def refused_probes(connection: Connection) -> list[CallRow]:
    """Version 0.1.0 stored a probe that an older server refused or ignored as a failure. They are given corrected."""
    later = calls.alias()
    fell_back = exists().where(
        later.c.session_id == calls.c.session_id,
        later.c.id > calls.c.id,
        later.c.method == "initialize",
        later.c.status == "ok",
    )
    refused = (calls.c.status == "http_error") | ((calls.c.status == "rpc_error") & calls.c.error.is_not(None))
    ignored = (calls.c.status == "unanswered") & fell_back
    failed = connection.execute(select(calls).where(calls.c.method == "server/discover", refused | ignored))
    return [
        replace(call, status="unsupported", error=None)
        for call in (CallRow(*row) for row in failed)
        if call.status == "unanswered"
        or outcome.of_probe((call.status, call.error), call.http_status) == outcome.UNSUPPORTED
    ]


def correct(corrected: list[CallRow], entry: Amendment, connection: Connection, batch: Batch) -> None:
    """Store the outcomes of these finished calls, and update the statistics and their sessions' counts."""
    before = Rows.load(connection, [call.end_frame_id for call in corrected if call.end_frame_id])
    after, errors = Rows({}, {}, before.blobs), Counter[str]()
    for call in corrected:
        if (frame := before.frames.get(call.end_frame_id or 0)) and (stored := before.calls.get(call.id)):
            new = replace(stored, **{name: getattr(call, name) for name in _CORRECTED})
            new.error = None if seal.flags_of(frame) & seal.ERASED else new.error
            after.frames[frame.id], after.calls[call.id] = replace(frame, status=new.status), new
            errors[call.session_id] += (new.status in FAILURES) - (stored.status in FAILURES)
    if not after.calls:
        return
    resealing.store(connection, batch, entries.CORRECT, entry, before, after, after.frames)
    rollups.change_outcomes(connection, [before.calls[number] for number in after.calls], after.calls.values())
    changes = [{"number": new.id} | {name: getattr(new, name) for name in _CORRECTED} for new in after.calls.values()]
    connection.execute(update(calls).where(calls.c.id == bindparam("number")), changes)
    entries.report_altered(batch, mutable_rows.altered_sessions(connection, errors, sealed_only=True))
    for session in removal.load_sessions(connection, errors):
        removal.reseal(batch, replace(session, errors=session.errors + errors[session.id]), session.last_at)
