"""`inspect` and `call`."""

import sys
from collections import defaultdict
from typing import IO, TYPE_CHECKING, Any

import click

from mcp_audit.base import text
from mcp_audit.base.errors import AuditError
from mcp_audit.base.text import printable
from mcp_audit.interfaces.cli.options import header_pairs, json_option, stacked, with_settings
from mcp_audit.interfaces.cli.output import on_record, print_fields, print_json, print_table
from mcp_audit.protocol.constants import STATELESS_VERSION
from mcp_audit.protocol.eras import HANDSHAKE_VERSIONS

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.features.replay.inspection.connecting import Target
    from mcp_audit.features.replay.inspection.views import CallOutcome, Cost, Entry, Inspection, Remark

_LONGEST_CELL = 100
_LONGEST_WAIT = 86_400


class TakesServerCommand(click.Command):
    """Passes the words after `--` as `command`. click would add them to the other arguments."""

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        if rest and not ctx.resilient_parsing:
            ctx.fail(
                f"Got an extra argument, {rest[0]!r}. Put -- before a server's command, as in: -- python server.py"
            )
        ctx.params["command"] = args[end + 1 :]
        ctx.meta["has_command"] = end < len(args)
        return rest

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if ctx.resilient_parsing and ctx.meta.get("has_command"):  # The shell completes its words as file names.
            return [click.Argument(["command"], nargs=-1, type=click.Path())]
        return super().get_params(ctx)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


_server_options = stacked(
    click.option("--header", "-H", "headers", metavar="'NAME: VALUE'", multiple=True, help="Add to each request."),
    click.option("--name", help="The server's name in the record."),
    click.option(
        "--protocol",
        type=click.Choice([*HANDSHAKE_VERSIONS, STATELESS_VERSION]),
        help="The revision to ask for. [default: the newest that the server speaks]",
    ),
    json_option,
    with_settings,
)


@click.command(cls=TakesServerCommand)
@click.argument("address", metavar="[URL|NAME]", required=False)
@click.option("--timeout", metavar="TIME", default="30s", show_default=True, help="The longest wait for each answer.")
@_server_options
def inspect(settings: "Settings", as_json: bool, **server: Any) -> None:
    """List a server's tools, prompts and resources, with their cost in context and findings about them.

    Give a URL, the NAME of a configured server, or -- and a COMMAND. Exits 2 if a list could not be read.
    """
    from mcp_audit.features.replay.inspection import listing

    target = _target("a URL", **server)
    found = on_record(settings, lambda record: listing.inspect(record, target), gate=True)
    if as_json:
        print_json([found])
    else:
        _print_inspection(found)
    if found.errors:
        raise AuditError(" ".join(found.errors))


@click.command(cls=TakesServerCommand)
@click.argument("tool")
@click.argument("words", metavar="[NAME=VALUE]...", nargs=-1)
@click.option("--target", "address", metavar="URL|NAME", help="The server's URL, or a configured server.")
@click.option("--arguments", "file", metavar="FILE", type=click.File("rb"), help="Arguments as JSON; - is stdin.")
@click.option("--no-check", is_flag=True, help="Send the call even if it does not fit the server's tool list.")
@click.option("--answer", "answers", metavar="NAME=VALUE", multiple=True, help="Answer a question of the server's.")
@click.option("--accept", is_flag=True, help="Accept the server's questions, with their defaults.")
@click.option("--timeout", metavar="TIME", default="60s", show_default=True, help="The longest wait for each answer.")
@_server_options
def call(
    settings: "Settings",
    tool: str,
    words: tuple[str, ...],
    file: IO[bytes] | None,
    no_check: bool,
    answers: tuple[str, ...],
    accept: bool,
    as_json: bool,
    **server: Any,
) -> None:
    """Call one tool, and print its result. Exits 1 if the tool fails, and 2 if no answer comes.

    Each VALUE gets the type that the tool's schema gives it. NAME:=JSON sends the JSON as it is.
    """
    from mcp_audit.features.replay.inspection import calling
    from mcp_audit.features.replay.inspection.questions import Answers

    target = _target("--target URL", **server)
    wanted = calling.ToolCall(tool, words, _read_arguments(file), Answers(answers, accept), check=not no_check)
    outcome = on_record(settings, lambda record: calling.call(record, target, wanted), gate=True)
    if as_json:
        print_json([outcome])
    else:
        _print_outcome(outcome)
    sys.exit(int(outcome.status != "ok" or bool(outcome.unanswered)))


def _target(
    usage: str,
    address: str | None,
    command: list[str],
    headers: tuple[str, ...],
    name: str | None,
    protocol: str | None,
    timeout: str,
) -> "Target":
    from mcp_audit.base import times
    from mcp_audit.features.replay.inspection.connecting import Target

    if bool(address) == bool(command):
        raise AuditError(f"Name one server: give either {usage}, or -- and its command.")
    if not 0 < (seconds := times.parse_duration(timeout) / times.SECOND) <= _LONGEST_WAIT:
        raise AuditError("The timeout must be more than nothing and at most a day.")
    return Target(address, command, header_pairs(headers), name, protocol, seconds)


def _read_arguments(file: IO[bytes] | None) -> dict[str, Any]:
    import json

    from mcp_audit.features.replay.inspection.arguments import finite

    try:
        value = json.load(file, parse_int=finite, parse_float=finite, parse_constant=finite) if file else {}
    except (ValueError, RecursionError) as error:
        raise AuditError(f"The file of --arguments is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise AuditError("The file of --arguments must hold one JSON object.")
    return value


def _print_inspection(found: "Inspection") -> None:
    lists = {
        "tools": (found.tools, "TOOL", "ARGUMENTS"),
        "prompts": (found.prompts, "PROMPT", "ARGUMENTS"),
        "resources": (found.resources, "RESOURCE", "URI"),
        "resource_templates": (found.resource_templates, "TEMPLATE", "URI"),
    }
    print_fields(
        {
            "Server": " ".join(filter(None, (found.server_name, found.server_version))),
            "Protocol": f"{found.protocol_version} over {found.transport}",
            "Recorded as": f"{found.server}, session {found.session_id}",
            "Instructions": found.instructions and _cost(found.totals["instructions"]),
            **{
                heading.capitalize() + "s": f"{len(entries):,}, taking {_cost(found.totals[name])}" if entries else 0
                for name, (entries, heading, _) in lists.items()
            },
        }.items()
    )
    for entries, heading, detail in lists.values():
        if entries:
            click.echo()
            print_table((heading, ">BYTES", ">EST. TOKENS", detail, "DESCRIPTION"), map(_row, entries))
    _print_findings(found.findings)


def _row(entry: "Entry") -> tuple[str, ...]:
    from mcp_audit.features.replay.inspection.report import summary

    cells = (each if len(each) <= _LONGEST_CELL else each[: _LONGEST_CELL - 1] + "…" for each in summary(entry))
    return entry.name[: 2 * _LONGEST_CELL], f"{entry.bytes:,}", f"{entry.tokens_estimate:,}", *cells


def _print_findings(findings: list["Remark"]) -> None:
    """Each message once, with the tools that it is about."""
    alike = defaultdict[tuple[str, str, str], list["Remark"]](list)
    for each in findings:
        alike[each.kind, each.rule, each.message].append(each)
    click.secho(f"\n{len(findings) or 'No'} finding{'s' * (len(findings) != 1)}", bold=True)
    for (kind, rule, message), group in alike.items():
        label = click.style(f"{kind} {rule}", fg="yellow" if kind in ("lint", "drift") else "red")
        click.echo(f"\n{label}: {printable(message)}")
        for each in group:
            if line := ": ".join(filter(None, (each.tool, ", ".join(each.diff)))):
                click.echo(f"  {printable(line[:500])}")


def _print_outcome(outcome: "CallOutcome") -> None:
    """Only the result goes to standard output, so that it can be piped."""
    from mcp_audit.features.replay.inspection import report

    if outcome.error is not None:
        click.echo(printable(report.error_text(report.loaded(outcome.error)), keep="\n\t"), err=True)
    for block in report.result_blocks(report.loaded(outcome.result)) if outcome.result is not None else ():
        click.echo(printable(block.removesuffix("\n"), keep="\n\t"))
    for note in outcome.unanswered:
        click.echo(printable(note), err=True)
    took = text.duration(outcome.duration_ms)
    click.secho(f"Call {outcome.call_id}: {outcome.status} in {took}, {_cost(outcome)}", dim=True, err=True)


def _cost(cost: "Cost | CallOutcome") -> str:
    return f"{cost.bytes:,} bytes, an estimated {cost.tokens_estimate:,} tokens"
