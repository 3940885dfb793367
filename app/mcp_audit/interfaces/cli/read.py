"""`sessions`, `calls`, `show`, `tail` and `stats`."""

from __future__ import annotations

import shlex
import shutil
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from mcp_audit.base import text
from mcp_audit.base.text import printable
from mcp_audit.interfaces.cli import options
from mcp_audit.interfaces.cli.completion import list_of
from mcp_audit.interfaces.cli.options import TAKES_FILTER, Command, json_option, limit_option, with_settings
from mcp_audit.interfaces.cli.output import (
    moment,
    on_record,
    print_fields,
    print_json,
    print_list_note,
    print_table,
    status_text,
)

if TYPE_CHECKING:
    from collections.abc import Sequence

    from mcp_audit.base.settings import Settings
    from mcp_audit.record.opening import OpenRecord
    from mcp_audit.record.store.views import Call, CallDetail, Figures, Frame, Session, SessionDetail

_ARROWS = {"c2s": "->", "s2c": "<-", None: "  "}
_FILTER_HELP = "A FILTER is terms such as tool:search* status:error since:2h -caller:ci, or plain text. Times are UTC."


def _list_command(limit: Command) -> Command:
    command = click.command(context_settings=TAKES_FILTER, epilog=_FILTER_HELP)
    return options.stacked(command, options.filter_argument, limit, json_option, with_settings)


async def _note_earlier_pending(record: OpenRecord, query: str) -> None:
    """A call that hangs for long enough drops out of `since:`, and the list would then look clear."""
    from msgspec.structs import replace

    wanted = record.filter(query)
    if start := next((term for term in wanted.terms if term.key == "since" and not term.negated), None):
        others = (term for term in wanted.terms if term.key != "since" or term.negated)
        pending = record.filter("status:pending -method:subscriptions/listen").terms
        earlier = replace(wanted, terms=(*others, *pending, replace(start, negated=True)))
        if count := await record.count_calls(earlier):
            click.echo(f"Still pending from before this period: {count:,}. Leave out since: to see them.", err=True)


def _empty_note(things: str, query: str) -> str:
    return f"No {things} match the filter." if query else f"No {things} yet. Record some with: mcp-audit demo"


@_list_command(limit_option())
def sessions(settings: Settings, query: str, limit: int, as_json: bool) -> None:
    """List sessions, newest first."""
    from mcp_audit.record.search import matches

    async def list_sessions(record: OpenRecord) -> None:
        page = await matches.in_sessions(record, query, await record.sessions(query, limit or 10**9))
        (print_json if as_json else _print_sessions)(page.items)
        print_list_note(record, "sessions", len(page.items), bool(page.next_cursor), _empty_note("sessions", query))

    on_record(settings, list_sessions)


def _print_sessions(found: list[Session]) -> None:
    print_table(
        ("ID", "STARTED", "SERVER", "TRANSPORT", "VERSION", "CLIENT", "CALLER", ">CALLS", ">ERRORS", "NOTES"),
        (
            (
                *(each.id, moment(each.started_at), each.server, each.transport, each.protocol_version),
                *(each.client, each.caller, each.calls, each.errors, _matched_text(each) or _session_notes(each)),
            )
            for each in found
        ),
    )


def _session_notes(session: Session) -> str:
    notes = {
        "imported": session.imported,
        "open": not session.ended_at,
        "inferred": session.inferred,
        "filtered": session.filter,
        f"replay of {session.replay_of}": session.replay_of,
    }
    return ", ".join(note for note, applies in notes.items() if applies)


@_list_command(limit_option())
def calls(settings: Settings, query: str, limit: int, as_json: bool) -> None:
    """List calls, newest first."""
    from mcp_audit.record.search import matches

    async def list_calls(record: OpenRecord) -> None:
        left, cursor, found = limit or sys.maxsize, None, 0
        while left and (cursor or not found):
            page = await matches.in_calls(record, query, await record.calls(query, min(left, 5000), cursor))
            (print_json if as_json else _print_calls)(page.items)
            left, cursor, found = left - len(page.items), page.next_cursor, found + len(page.items)
            if not page.items:
                break
        print_list_note(record, "calls", found, cursor is not None, _empty_note("calls", query))
        await _note_earlier_pending(record, query)

    on_record(settings, list_calls)


def _print_calls(found: list[Call]) -> None:
    print_table(
        (">ID", "STARTED", "SESSION", "SERVER", "CALLER", "CALL", "STATUS", ">TIME", "DETAIL"),
        (
            (
                *(call.id, moment(call.started_at), call.session_id, call.server, call.caller),
                *(call.label, call.status, _time(call), _matched_text(call) or call.error or call.waiting or call.uri),
            )
            for call in found
        ),
    )


def _matched_text(row: Session | Call | Frame) -> str | None:
    match = getattr(row, "match", None)
    return f"{match.before}{match.text}{match.after}" if match else None


def _time(call: Call) -> str:
    if call.duration_ms is None:
        return text.duration((datetime.now(UTC) - call.started_at).total_seconds() * 1000) + "+"
    return text.duration(call.duration_ms)


@click.command()
@click.argument("some_id", metavar="ID")
@json_option
@with_settings
def show(settings: Settings, some_id: str, as_json: bool) -> None:
    """Show a call (such as 42) with its frames, or a session (such as s7) with its calls."""

    async def print_one(record: OpenRecord) -> None:
        from mcp_audit.record.store.views import CallDetail

        found = await record.call_or_session(some_id)
        if as_json:
            print_json([found])
        elif isinstance(found, CallDetail):
            _print_call(found)
        else:
            _print_session(found)
            async for batch in record.all_calls(f"session:{found.id}"):
                click.echo()
                _print_calls(batch)

    on_record(settings, print_one)


def _print_call(call: CallDetail) -> None:
    print_fields(
        {
            "Call": call.id,
            "Method": " ".join(filter(None, (call.method, call.tool, call.subject))),
            "Status": call.status + (f" ({call.waiting})" if call.waiting else ""),
            "Error": call.error,
            "HTTP status": call.http_status,
            "Server": call.server,
            "Caller": call.caller,
            "Session": call.session_id,
            "Started": call.started_at.isoformat(" ", "milliseconds"),
            "Duration": _time(call),
            "First byte": text.duration(call.first_byte_ms),
            **call.common_facts(),
        }.items()
    )
    for frame in call.frames:
        offset = text.duration((frame.at - call.started_at).total_seconds() * 1000)
        marks = " (redacted)" if frame.redacted else ""
        if frame.truncated:
            marks += f" (cut from {text.size(frame.size)})"
        click.echo()
        click.secho(
            printable(f"{_ARROWS[frame.direction]} {frame.kind} {frame.method or ''} +{offset}{marks}"), bold=True
        )
        if frame.head:
            click.secho(printable(frame.head, keep="\n"), dim=True)
        if body := frame.pretty():
            click.echo(printable(body, keep="\n\t"))


def _print_session(session: SessionDetail) -> None:
    own_name = f"({session.server_name})" if session.server_name else None
    how = f"by {session.identity}, {'verified' if session.verified else 'not verified'}"
    how = "as the file says, not verified" if session.imported else how
    print_fields(
        {
            "Session": f"{session.id} (inferred)" if session.inferred else session.id,
            "Imported": "from a file; this recorder did not see the traffic" if session.imported else None,
            "Server": " ".join(filter(None, (session.server, own_name, session.server_version))),
            "Target": session.target or (session.command and shlex.join(session.command)),
            "Transport": " ".join(filter(None, (session.transport, session.protocol_version))),
            "Client": " ".join(filter(None, (session.client, session.client_version))),
            "Caller": session.caller and f"{session.caller} ({how})",
            "Started": moment(session.started_at),
            "Ended": moment(session.ended_at),
            "Calls": f"{session.calls}, of which {session.errors} failed",
            "Kept only": session.filter,
            "Replay of": session.replay_of,
            "Client can": bytes(session.client_capabilities).decode().removesuffix("null"),
            "Server can": bytes(session.server_capabilities).decode().removesuffix("null"),
        }.items()
    )


@_list_command(limit_option(10, "How many earlier frames to begin with."))
def tail(settings: Settings, query: str, limit: int, as_json: bool) -> None:
    """Follow frames as they pass, until interrupted."""
    from mcp_audit.record.search import matches
    from mcp_audit.record.store.views import Page

    async def follow(record: OpenRecord) -> None:
        preview, newest = None if as_json else 2000, await record.last_frame_id()
        show_frames = print_json if as_json else _print_frames
        if limit:
            earlier = await record.frames(query, limit, str(newest + 1), newest_first=True, preview=preview)
            show_frames((await matches.in_frames(record, query, earlier)).items[::-1])
        async for batch in record.follow(query, after=newest, preview=preview):
            if batch:
                show_frames((await matches.in_frames(record, query, Page(batch, None))).items)

    with suppress(KeyboardInterrupt):
        on_record(settings, follow)


def _print_frames(frames: list[Frame]) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 400
    for frame in frames:
        what = " ".join(filter(None, (frame.method, frame.tool)))
        start = printable(
            f"{frame.at:%H:%M:%S.%f}"[:-3] + f" {frame.server or '-'} {_ARROWS[frame.direction]} {frame.kind:<6} {what}"
        )
        ends = frame.kind == "resp" and frame.status and frame.status != "pending"
        outcome = f" {status_text(frame.status)} {text.duration(frame.duration_ms)}" if ends and frame.status else ""
        room = max(0, width - len(start) - len(click.unstyle(outcome)) - 2)
        gist = printable(_matched_text(frame) or frame.gist())
        shown = gist if len(gist) <= room else gist[: max(0, room - 1)] + "…"
        click.echo(f"{start}{outcome} {click.style(shown, dim=True)}")


def _groupings() -> tuple[str, ...]:
    from mcp_audit.record.store.statistics import GROUPINGS

    return GROUPINGS


@_list_command(limit_option(None, "The most tools to list."))
@click.option(
    "--by",
    metavar="LIST",
    shell_complete=list_of(_groupings),
    help="Group by any of server, method, tool, caller, client, day and month.",
)
@click.option("--format", "form", type=click.Choice(["table", "json", "csv"], case_sensitive=False), default="table")
def stats(settings: Settings, query: str, limit: int | None, as_json: bool, by: str | None, form: str) -> None:
    """Count calls, errors and latency for each tool and method, or for each group."""
    as_json = as_json or form == "json"

    async def list_groups(record: OpenRecord) -> None:
        from mcp_audit.features.exports import csv

        report = await record.report(query, "server,method,tool" if by is None else by)
        count, report.items = len(report.items), report.items[: limit or None]
        if as_json:
            print_json(report.items)
        elif form == "csv":
            click.echo(csv.of_report(report), nl=False)
        elif count:
            named = [([getattr(row, name) for name in report.by], row) for row in report.items]
            _print_figures(report.by, named, report.total)
        things = "groups" if count else "calls"
        print_list_note(record, things, len(report.items), len(report.items) < count, _empty_note(things, query))

    async def list_tools(record: OpenRecord) -> None:
        await _note_earlier_pending(record, query)
        found = await record.stats(query)
        items = found.items[: limit or None]
        if as_json:
            print_json(items)
        elif items:
            named = [([item.server, item.tool or item.method], item) for item in items]
            _print_figures(["server", "call"], named, found.total)
        things = "tools" if items else "calls"
        print_list_note(record, things, len(items), len(items) < len(found.items), _empty_note(things, query))

    on_record(settings, list_tools if by is None and form != "csv" else list_groups)


def _print_figures(by: Sequence[str], rows: Sequence[tuple[Sequence[str | None], Figures]], total: Figures) -> None:
    total_row = [*[""] * (len(by) - 1), "total"], total
    print_table(
        (*map(str.upper, by), ">CALLS", ">ERRORS", ">PENDING", ">P50", ">P95", ">P99", ">RECEIVED", ">EST. TOKENS"),
        (
            (
                *(*names, figures.calls, figures.errors, figures.pending),
                *map(text.duration, (figures.p50_ms, figures.p95_ms, figures.p99_ms)),
                text.size(figures.response_bytes),
                f"{figures.response_tokens_estimate:,}",
            )
            for names, figures in (*rows, total_row)
        ),
    )
