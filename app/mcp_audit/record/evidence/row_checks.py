"""Checks the rows that no link leads to: sessions, pending calls, calls without frames, templates and indexes."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Table, and_, exists, func, select

from mcp_audit.record.evidence import mutable_rows, seal
from mcp_audit.record.evidence.frame_checks import reporting_bad_utf8
from mcp_audit.record.evidence.mutable_rows import Fault
from mcp_audit.record.evidence.report import VerificationReport
from mcp_audit.record.store import sql
from mcp_audit.record.store.schema import blobs, calls, frames, sessions
from mcp_audit.record.store.schema.templates import frame_rows, templates
from mcp_audit.record.store.sql import Condition

_PAGE = 1000


def check(connection: Connection) -> VerificationReport:
    report = VerificationReport()
    with reporting_bad_utf8(report, 0, "A row holds text that is not UTF-8."):
        for page in _pages(connection, sessions):
            report.add(*mutable_rows.session_faults(connection, page).values())
        for page in _pages(connection, calls, calls.c.end_frame_id.is_(None)):
            report.add(*mutable_rows.pending_faults(connection, page).values())
        report.add(*_unsealed_calls(connection))
        if sql.is_sqlite(connection):
            report.add(*_unsafe_templates(connection), *_damaged_tables(connection))
    return report


def _unsealed_calls(connection: Connection) -> Iterator[Fault]:
    of_call = frames.c.call_id == calls.c.id
    ended = exists().where(frames.c.id == calls.c.end_frame_id, of_call, mutable_rows.flagged(seal.ENDS))
    opened = exists().where(of_call, mutable_rows.flagged(seal.OPENS))
    for claim, sealing_frame in ((calls.c.end_frame_id, ended), (calls.c.subject, opened)):
        for number in connection.scalars(select(calls.c.id).where(claim.is_not(None), ~sealing_frame).limit(_PAGE)):
            yield Fault(0, f"The row of call {number} is not as any frame sealed it.")


def _unsafe_templates(connection: Connection) -> Iterator[Fault]:
    """A template is deleted once no frame of one session uses it from `id` to `last_frame`. Others would lose text."""
    in_range = frame_rows.c.id.between(templates.c.id, templates.c.last_frame).label("in_range")
    joined = frame_rows.join(templates, templates.c.id == frame_rows.c.template_id)
    uses = select(*frame_rows.c["template_id", "session_id"], in_range).select_from(joined).distinct().subquery()
    is_unsafe = (func.count() > 1) | (func.count(uses.c.session_id).filter(uses.c.in_range) == 0)
    unsafe = select(uses.c.template_id).group_by(uses.c.template_id).having(is_unsafe)
    for number in connection.scalars(unsafe.limit(_PAGE)):
        yield Fault(0, f"Template {number} is used outside its session or its range of frames: pruning is unsafe.")


def _damaged_tables(connection: Connection) -> Iterator[Fault]:
    """Readers find rows through indexes, and may take values from them. So each must agree with its table."""
    for table in (sessions, calls, frame_rows, templates, blobs):
        if (finding := connection.exec_driver_sql(f"PRAGMA integrity_check({table.name})").scalar()) != "ok":
            cause = str(finding).splitlines()[-1]
            yield Fault(0, f"The table {table.name} or one of its indexes is damaged: {cause}.")


def _pages(connection: Connection, table: Table, *where: Condition) -> Iterator[Condition]:
    after: list[Any] = []
    query = select(table.c.id).where(*where).order_by(table.c.id).limit(_PAGE)
    while ids := connection.scalars(query.where(*after)).all():
        yield and_(table.c.id.between(ids[0], ids[-1]), *where)
        after = [table.c.id > ids[-1]]
