"""`replay`, `diff` and `mock`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from mcp_audit.base.errors import AuditError, CredentialsNeededError
from mcp_audit.interfaces.cli import sources
from mcp_audit.interfaces.cli.confirm import confirm, yes_option
from mcp_audit.interfaces.cli.options import header_pairs, pairs, with_settings
from mcp_audit.interfaces.cli.output import on_record, print_json
from mcp_audit.interfaces.cli.replay_reports import Report, comparison_options, print_lines

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.features.replay import Options, Ready
    from mcp_audit.features.replay.running import Replayed

_HEADER_ADVICE = "Give the header with --header 'NAME: VALUE'."


@click.command()
@click.argument("some_id", metavar="ID|FILE")
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--target", metavar="URL|NAME", help="Send to this URL or configured server, not to the recorded one.")
@click.option("--set", "edits", metavar="PATH=VALUE", multiple=True, help="Change an argument of the call.")
@click.option("--secret", "secrets", metavar="FINGERPRINT=VALUE", multiple=True, help="Supply a redacted value.")
@click.option("--header", "headers", metavar="'NAME: VALUE'", multiple=True, help="Add to each request.")
@click.option("--timeout", metavar="TIME", help="The longest wait for each answer. [default: 60s]")
@comparison_options
@click.option("--accept", is_flag=True, help="Write the new results into FILE.")
@click.option("--dry-run", is_flag=True, help="Only show what would be sent.")
@yes_option
@with_settings
def replay(
    settings: "Settings", some_id: str, command: tuple[str, ...], accept: bool, dry_run: bool, yes: bool, **given: Any
) -> None:
    """Send a call or a whole session again, and compare the results. Exits 1 if they differ, or cannot be compared.

    This repeats side effects, so it asks first. A COMMAND is run as the server in place of the recorded one.
    """
    from mcp_audit.features.replay import accepting, junit, plan, report
    from mcp_audit.features.replay.planning import NothingToReplayError

    if command and "--" not in sys.argv:  # Else a second id would be run as a program.
        raise AuditError(f"replay takes one ID, and got {command[0]!r} too. To run a command, put -- before it.")
    output, is_file = Report(settings, "replay", [some_id], given, command), not sources.is_id(some_id)

    def planned(options: "Options") -> "Ready":
        try:
            ready = on_record(settings, lambda record: plan(record, found_id, options, local=True, command=command))
        except NothingToReplayError as error:
            raise (NothingToReplayError(some_id, "view") if is_file else error) from None
        ready.plan.id = some_id if is_file else ready.plan.id
        return ready

    with output.noting_errors():
        options = _options(**given)
        settings, found_id = click.get_current_context().with_resource(sources.one_session(settings, some_id))
        file = accepting.SessionFile(some_id if is_file else "") if accept else None
        ready = planned(options)
        if dry_run and output.form == "json":
            print_json([ready.plan])
        else:
            print_lines(report.plan_lines(ready.plan), err=not dry_run)
        if not (dry_run or yes) and sys.stdin.isatty():
            ready = _with_typed_secrets(ready, planned)
        if ready.plan.missing:
            raise AuditError("Nothing was sent: the record lacks what is named above.")
        if dry_run:
            return
        replayed = _send(settings, ready, yes)
    outcome = replayed.outcome
    if is_file:
        outcome.session_id = None  # It is in the temporary record only.
    output.write(outcome, report.outcome_lines(outcome), lambda: junit.of_replay(outcome))
    if outcome.needs_credentials:
        click.echo(_HEADER_ADVICE, err=True)
    if file is None:
        sys.exit(int(outcome.differs))
    accepted, left = file.accept(settings, ready, replayed)
    print_lines(report.accepted_lines(some_id, accepted, left), err=output.takes_stdout)
    sys.exit(int(left > 0))


@click.command()
@click.argument("before", metavar="SESSION|FILE")
@click.argument("after", metavar="SESSION|FILE")
@comparison_options
@click.option(
    "--latency",
    metavar="TIME|off",
    default="100ms",
    show_default=True,
    help="Report a latency that doubled or halved, and moved by at least this.",
)
@with_settings
def diff(settings: "Settings", before: str, after: str, latency: str, **given: Any) -> None:
    """Compare two sessions: their tools, and the status, result and latency of like calls. Exits 1 if they differ."""
    from mcp_audit.base import times
    from mcp_audit.features import replay
    from mcp_audit.features.replay import junit

    output = Report(settings, "diff", [before, after], given)
    with output.noting_errors(), sources.sessions(settings, before, after) as (source, [first, second]):
        least = None if latency.strip().lower() == "off" else times.parse_duration(latency) / 1000
        found = on_record(source, lambda record: replay.diff(record, first, second, replay.Tolerance(**given), least))
    if source is not settings:
        found.before, found.after = before, after
    output.write(found, replay.report.diff_lines(found), lambda: junit.of_diff(found))
    sys.exit(int(found.differs))


@click.command()
@click.argument("session_id", metavar="SESSION|FILE")
@click.option("--listen", metavar="ADDR", help="Serve HTTP here, such as 7100. [default: serve stdio]")
@click.option("--allow-host", "allow_hosts", metavar="NAME", multiple=True, help="Also answer to this Host.")
@click.option("--allow-origin", "allow_origins", metavar="URL", multiple=True, help="Also serve this browser Origin.")
@with_settings
def mock(settings: "Settings", session_id: str, listen: str | None, **allowed: tuple[str, ...]) -> None:
    """Play the server's part of a recorded session to a real client."""
    from mcp_audit.features.replay.mock import http, script, stdio

    if session_id == "-" and not listen:
        raise AuditError("Standard input cannot hold both the file and the client's messages. Add --listen 7100.")
    with sources.one_session(settings, session_id) as (source, found_id):
        played = on_record(source, lambda record: script.read(record, found_id))
    if not sources.is_id(session_id):
        played.session.id = session_id
    if listen:
        http.serve(settings, played, listen, announce=lambda text: click.echo(text, err=True), **allowed)
        return
    if sys.stdin.isatty():
        click.echo(f"Serving {session_id} on stdin and stdout. For HTTP, add --listen 7100.", err=True)
    stdio.serve(played)


def _with_typed_secrets(ready: "Ready", planned: Callable[["Options"], "Ready"]) -> "Ready":
    """Asking keeps a secret out of the shell's history and the list of processes."""
    from msgspec.structs import replace

    from mcp_audit.features.replay import report

    options, typed = ready.options, {"secrets": dict(ready.options.secrets), "headers": dict(ready.options.headers)}
    if not (wanted := report.wanted_values(ready.plan)):
        return ready
    try:
        for each in wanted:
            if value := click.prompt(each.question, "", hide_input=True, show_default=False, err=True):
                typed[each.option][each.name] = value
    except click.Abort:
        raise AuditError("Nothing was sent.") from None
    return planned(replace(options, **typed))


def _send(settings: "Settings", ready: "Ready", yes: bool) -> "Replayed":
    from mcp_audit.features.replay import running

    if ready.plan.command_from_file:
        _confirm_command()
    else:
        confirm("Send this? Its side effects happen again.", yes)
    try:
        return on_record(settings, lambda record: running.run_in_detail(record, ready), topic="access/replay")
    except KeyboardInterrupt:  # Left to click, it would exit 1, which stands for a difference.
        raise AuditError("The replay was interrupted. See what it had sent with: mcp-audit calls") from None
    except CredentialsNeededError as error:
        raise AuditError(f"{error} {_HEADER_ADVICE}") from None


def _confirm_command() -> None:
    if not sys.stdin.isatty():
        raise AuditError(
            "Nothing was run: --yes does not cover a command that comes from a file. "
            "If you trust it, give it yourself after --, or run this in a terminal."
        )
    confirm("This command comes from a file, and can do anything that you can. Run it?", yes=False)


def _options(
    target: str | None,
    edits: tuple[str, ...],
    secrets: tuple[str, ...],
    headers: tuple[str, ...],
    timeout: str | None,
    **tolerance: Any,
) -> "Options":
    from mcp_audit.base import times
    from mcp_audit.features.replay import Options

    return Options(
        target=target,
        set=edits,
        secrets=pairs(secrets, "=", "--secret takes FINGERPRINT=VALUE."),
        headers=header_pairs(headers),
        timeout=None if timeout is None else times.parse_duration(timeout) / times.SECOND,
        **tolerance,
    )
