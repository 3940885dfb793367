"""Checks that `names` lists every name in use. Filters look there, so deleting a name would hide its traffic."""

from sqlalchemy import Connection, select

from mcp_audit.record.evidence.mutable_rows import Fault
from mcp_audit.record.evidence.report import VerificationReport
from mcp_audit.record.store.schema import calls, frames, names, sessions

_COLUMNS = (*sessions.c["server", "caller", "client"], *calls.c["caller", "method", "tool"], frames.c.method)
_MOST_FAULTS = 1000


def check(connection: Connection) -> VerificationReport:
    missing = set[tuple[str, str]]()
    for column in _COLUMNS:
        listed = select(names.c.name).where(names.c.field == column.name)
        found = connection.scalars(select(column).where(column != "").except_(listed).limit(_MOST_FAULTS))
        missing.update((column.name, name) for name in found)
    report = VerificationReport()
    for field, name in sorted(missing):
        report.add(Fault(0, f"The {field} {name} is missing from the table names, so filters do not find its traffic."))
    return report
