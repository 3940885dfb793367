"""Checks frames against their links."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, select
from sqlalchemy.exc import DBAPIError

from mcp_audit.record.evidence import entries, links
from mcp_audit.record.evidence.mutable_rows import Fault
from mcp_audit.record.evidence.report import VerificationReport
from mcp_audit.record.evidence.seal import Link
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import sessions

Window = list[Link]


def check(connection: Connection, window: Window) -> VerificationReport:
    """A report with the counts and faults of the window's frames alone."""
    report, first, last = VerificationReport(), window[0].first_frame, window[-1].last_frame
    with reporting_bad_utf8(
        report, first, f"One of frames {first} to {last}, or its call, holds text that is not UTF-8."
    ):
        rows, results = links.examine(connection, window, deep=True)
        for result in results:
            report.add(*result.faults)
            report.erased += result.erased
            report.removed += result.removed
            report.rewritten += len(result.resealed)
        report.frames = len(rows.frames)
        report.add(*_missing_sessions(connection, rows))
        noted = [frame.id for frame in rows.frames.values() if frame.method == entries.ALTERED]
        for number, (_, entry) in entries.load(connection, noted).items():
            report.add(Fault(number, f"Frame {number} reports a change made outside mcp-audit: {entry.reason}"))
    return report


@contextmanager
def reporting_bad_utf8(report: VerificationReport, frame: int, problem: str) -> Iterator[None]:
    """SQLite stores any bytes as text. The recorder never does."""
    try:
        yield
    except DBAPIError as error:
        if "UTF-8" not in str(error.orig):
            raise
        report.add(Fault(frame, problem))


def _missing_sessions(connection: Connection, rows: links.Rows) -> Iterator[Fault]:
    named = {frame.session_id: frame.id for frame in reversed(rows.frames.values()) if frame.session_id}
    texts = [name for name in named if isinstance(name, str)]
    present = connection.scalars(select(sessions.c.id).where(sql.among(connection, sessions.c.id, texts)))
    for name in named.keys() - set(present):
        yield Fault(named[name], f"Frame {named[name]} is of session {name}, whose row is missing.")
