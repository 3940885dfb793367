"""`risks` and `dismiss`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from mcp_audit.base.text import printable
from mcp_audit.interfaces.cli.options import TAKES_FILTER, filter_argument, json_option, limit_option, with_settings
from mcp_audit.interfaces.cli.output import on_record, print_json, print_list_note

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.record.opening import OpenRecord


@click.command(context_settings=TAKES_FILTER)
@filter_argument
@limit_option()
@json_option
@with_settings
def risks(settings: Settings, query: str, limit: int, as_json: bool) -> None:
    """List open risk findings with their evidence. An empty list is no guarantee against prompt injection."""
    from mcp_audit.features.checks.wording import diff_lines
    from mcp_audit.record.findings.queries import findings

    async def run(record: OpenRecord) -> None:
        page = await findings(record, query, limit or 10**9, kind="risk")
        if as_json:
            print_json(page.items)
        else:
            for each in page.items:
                times = f", and {each.count - 1:,} more" if each.count > 1 else ""
                click.secho(printable(f"{each.id}  {each.rule}  {each.server}  call {each.call_id}{times}"), bold=True)
                click.echo("\n".join([f"  {printable(each.message)}", *diff_lines(each.diff, "  ")]))
        nothing = "No risk was found. That is no guarantee against prompt injection."
        print_list_note(record, "risks", len(page.items), bool(page.next_cursor), nothing)

    on_record(settings, run)


@click.command()
@click.argument("finding_id", metavar="ID")
@click.option("--reason", metavar="TEXT", required=True, help="Why it is harmless. This is recorded.")
@with_settings
def dismiss(settings: Settings, finding_id: str, reason: str) -> None:
    """Dismiss a risk finding. It comes back if its text changes."""
    from mcp_audit.base.users import local_user
    from mcp_audit.record.findings.risks import dismissal

    done = on_record(settings, lambda record: dismissal.dismiss(record, finding_id, local_user(), reason))
    click.echo(printable(f"Dismissed {done.rule} on {done.server}."))
