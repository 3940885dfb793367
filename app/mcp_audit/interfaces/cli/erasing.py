"""`erase`, `redact`, `reindex` and `prune`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from mcp_audit.base import times
from mcp_audit.base.errors import AuditError
from mcp_audit.base.users import local_user
from mcp_audit.interfaces.cli.confirm import confirm, yes_option
from mcp_audit.interfaces.cli.options import TAKES_FILTER, filter_argument, with_settings
from mcp_audit.interfaces.cli.output import on_whole_record

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.record.opening import OpenRecord
    from mcp_audit.record.retention.erasure import Erased
    from mcp_audit.record.retention.limits import Limits


_dry_run = click.option("--dry-run", is_flag=True, help="Only say what would go.")


@click.command(context_settings=TAKES_FILTER)
@filter_argument
@click.option("--caller", metavar="NAME", help="Erase a person: their payloads, mentions of them, and their name.")
@click.option("--reason", help="Kept in the chain: a ticket's number, say, and nothing personal.")
@_dry_run
@yes_option
@with_settings
def erase(settings: Settings, query: str, caller: str | None, reason: str | None, dry_run: bool, yes: bool) -> None:
    """Remove matching payloads for good.

    A matching call loses its request, its answer, their headers and whatever was derived from them. Who called which
    tool, when and with what status stays, and the chain still verifies.
    """
    from mcp_audit.record.evidence import entries
    from mcp_audit.record.retention import erasure
    from mcp_audit.record.store import health

    if caller is not None:
        if query:
            raise AuditError("--caller erases all of a person, and takes no filter. Give one or the other.")
        return on_whole_record(settings, lambda record: _erase_person(record, caller, reason, dry_run, yes))

    async def run(record: OpenRecord) -> None:
        job = erasure.Erasure(record, query, reason=reason)
        if query.strip('"').casefold() in map(str.casefold, await record.names("caller")):
            click.secho("That is a caller. To erase their own calls and their name too, use --caller.", fg="yellow")
        if set_aside := await record.database.read(health.count_set_aside):
            click.secho(f"{health.set_aside_notice(set_aside)}. Until then, tool: does not match them.", err=True)
        if not ((found := await job.count()).frames or found.other_rows):
            click.echo("No payload matches." if found.kept_in else "Nothing matches.")
            if len(record.filter(query).terms) > 1:
                click.echo("All terms must match the same call. To erase either of two texts, write a,b.")
            _print_kept(found.kept_in, "the text")
            # Pruned data, or data from an interrupted erasure, no longer matches but may still be in the files.
            if not dry_run and (yes or await record.database.read(entries.erasure_unfinished)):
                await erasure.scrub(record)
        elif _confirmed("erase", str(found), dry_run, yes):
            _print_erased(await job.run(), settings, shared_database=record.database.path is None)

    return on_whole_record(settings, run)


async def _erase_person(record: OpenRecord, name: str, reason: str | None, dry_run: bool, yes: bool) -> None:
    from mcp_audit.record.retention.person import PersonErasure
    from mcp_audit.record.retention.removal import counted

    job = await PersonErasure.of(record, name, reason)
    if _confirmed("erase", str(await job.count()), dry_run, yes):
        erased = await job.run()
        click.echo(f"Erased {erased}. The record now calls them {erased.pseudonym}.")
        if erased.own.pending:
            click.echo(f"Some calls are still pending. Afterwards, run: mcp-audit erase caller:{erased.pseudonym}")
        if erased.as_structure:
            kept = f"Kept {counted(erased.as_structure, 'call')} in which the name is only a JSON key or type"
            click.secho(f"{kept}. To see them, run: mcp-audit calls word:NAME", fg="yellow")
        _print_kept(erased.kept_in, "the name")
        _print_other_copies(record.settings, shared_database=record.database.path is None)


def _print_erased(erased: Erased, settings: Settings, shared_database: bool) -> None:
    from mcp_audit.record.retention.removal import counted

    click.echo(f"Erased {erased}.")
    if erased.pending:
        click.echo(f"Still pending: {counted(erased.pending, 'call')}. Erase their answers once they have come.")
    if erased.shared:
        click.echo(
            f"Kept for frames outside the filter, which carried the same bytes: {counted(erased.shared, 'payload')}."
        )
    click.echo("Kept: times, sizes, statuses, ids, and the names of servers, callers, methods and tools.")
    _print_kept(erased.kept_in, "the text")
    _print_other_copies(settings, shared_database)


def _print_kept(columns: list[str], what: str) -> None:
    if columns:
        click.secho(f"Names and ids are kept, and these still hold {what}: {', '.join(columns)}.", fg="yellow")


def _print_other_copies(settings: Settings, shared_database: bool) -> None:
    logs = f"log files such as {settings.log.file}" if settings.log.file else "log files"
    more = ", PostgreSQL's write-ahead log and standbys, the journals of nodes that are down" if shared_database else ""
    click.echo(f"Beyond reach: {logs}, exports, backups, traces sent elsewhere, disk snapshots{more}.")


@click.command()
@click.option("--dry-run", is_flag=True, help="Only count what would be redacted.")
@yes_option
@with_settings
def redact(settings: Settings, dry_run: bool, yes: bool) -> None:
    """Apply today's redaction to what is stored.

    Secrets that an earlier version or earlier settings missed become markers. The chain records that, and still
    verifies.
    """
    from mcp_audit.interfaces.cli.progress import progress_bar
    from mcp_audit.record.evidence import entries
    from mcp_audit.record.retention import erasure
    from mcp_audit.record.retention.redaction import Redaction

    async def run(record: OpenRecord) -> None:
        job = Redaction(record, _configured_secrets(settings))
        with progress_bar("Reading") as show:
            found = await job.count(show)
        if not (found.frames or found.other_rows):
            click.echo("Nothing more to redact.")
            if not dry_run and await record.database.read(entries.erasure_unfinished):
                await erasure.scrub(record)
        elif _confirmed("redact secrets in", str(found), dry_run, yes):
            with progress_bar("Redacting") as show:
                done = await job.run(show)
            click.echo(f"Redacted secrets in {done}. They were stored in clear until now, so replace them.")
            _print_kept(done.kept_in, "a secret")
            _print_other_copies(settings, shared_database=record.database.path is None)

    on_whole_record(settings, run)


@click.command()
@with_settings
def reindex(settings: Settings) -> None:
    """Index the events that were set aside.

    Exits 1 if any still cannot be indexed. List them with: mcp-audit export method:recorder/set_aside
    """
    from mcp_audit.record.retention import reindexing
    from mcp_audit.record.retention.removal import counted

    done = on_whole_record(settings, lambda record: reindexing.reindex(record, local_user()))
    click.echo(f"Indexed {counted(done.indexed, 'event')}." if done.indexed or done.failed else "Nothing is set aside.")
    if done.probes:
        click.echo(f"Corrected {counted(done.probes, 'probe')} that 0.1.0 had stored as errors.")
    if done.failed:
        click.echo(f"Still set aside: {counted(len(done.failed), 'event')}, from frame {min(done.failed)} on.")
        sys.exit(1)


def _configured_secrets(settings: Settings) -> set[str]:
    """The credentials and callers' keys in the settings, which the proxy redacts by their value."""
    from mcp_audit.relay.http.config import ProxyConfig

    return ProxyConfig(settings).secrets if settings.servers or settings.target else set()


@click.command()
@click.option("--older-than", metavar="AGE|DATE", help="Remove what is older, such as 30d or 2026-03-01.")
@click.option("--max-size", metavar="SIZE", help="Remove the oldest until the rest fits, such as 5GB.")
@click.option("--payloads-only", is_flag=True, help="Apply the limits to payloads, and keep calls and frames.")
@click.option("--session", metavar="ID", help="Remove this session instead.")
@_dry_run
@yes_option
@with_settings
def prune(
    settings: Settings,
    older_than: str | None,
    max_size: str | None,
    payloads_only: bool,
    session: str | None,
    dry_run: bool,
    yes: bool,
) -> None:
    """Remove old traffic.

    Without a limit, applies the retention settings. The chain records what went, and still verifies.
    """
    from mcp_audit.record.retention import limits as retention
    from mcp_audit.record.retention import space
    from mcp_audit.record.retention.pruning import delete_session

    if session is not None and (older_than is not None or max_size is not None or payloads_only):
        raise click.UsageError("Give --session alone. To keep its calls without payloads, use: erase session:ID")

    async def remove_session(record: OpenRecord) -> None:
        if _confirmed("remove", str(await delete_session(record, session or "", dry_run=True)), dry_run, yes):
            click.echo(f"Removed {await delete_session(record, session or '')}.")

    async def remove_old(record: OpenRecord) -> None:
        limits = _limits(settings, older_than, max_size, payloads_only)
        if not (found := await retention.count(record, limits)):
            click.echo("Nothing to remove.")
        elif _confirmed("remove", str(found) if limits.size is None else f"about {found}", dry_run, yes):
            click.echo(f"Removed {await retention.apply(record, limits, local_user())}.")
            await space.compact(record.database)

    on_whole_record(settings, remove_old if session is None else remove_session)


def _limits(settings: Settings, older_than: str | None, max_size: str | None, payloads_only: bool) -> Limits:
    from mcp_audit.base.settings.values import parse_size
    from mcp_audit.record.retention.limits import Limits

    if older_than is None and max_size is None:
        if payloads_only or (limits := Limits.of(settings.retention)) == Limits():
            raise AuditError("Say what to remove, with --older-than, --max-size or --session.")
        return limits
    before = None if older_than is None else times.parse_period(older_than, times.now())[0] - 1
    if before is not None and before > times.now():
        raise AuditError(f"{older_than!r} is still to come. Give a date in the past, or an age such as 30d.")
    size = None if max_size is None else parse_size(max_size)
    return Limits(payloads_before=before, payloads_size=size) if payloads_only else Limits(before, size)


def _confirmed(verb: str, what: str, dry_run: bool, yes: bool) -> bool:
    if dry_run or not yes:
        click.echo(f"This would {verb} {what}.")
    if not dry_run:
        confirm("That cannot be undone. Go ahead?", yes)
    return not dry_run
