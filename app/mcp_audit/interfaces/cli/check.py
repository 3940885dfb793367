"""`check` and `baseline`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.interfaces.cli.completion import list_of
from mcp_audit.interfaces.cli.options import TAKES_FILTER, json_option, with_settings
from mcp_audit.interfaces.cli.output import moment, on_record, print_fields, print_json, print_table, write_report
from mcp_audit.interfaces.cli.sources import files_and_filter_argument, record_of

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.features.checks import Baseline
    from mcp_audit.record.opening import OpenRecord

_FORMATS = ("text", "junit", "sarif", "json")
_ENDINGS = {".xml": "junit", ".sarif": "sarif", ".json": "json"}
_FILE = click.Path(path_type=Path, readable=False)


def _words(option: str, values: tuple[str, ...]) -> list[str]:
    """An empty value is refused: an unset variable in a CI script must not switch a gate off."""
    lists = [[word.strip() for word in value.split(",") if word.strip()] for value in values]
    if not all(lists):
        raise AuditError(f"{option} is empty. Give one or more names, separated by commas.")
    return list(dict.fromkeys(word for words in lists for word in words))


def _gates(values: tuple[str, ...]) -> list[str]:
    from mcp_audit.features.checks.gates import GATES, NOT_IN_ALL

    names = [word.lower() for word in _words("--fail-on", values)] or ["all"]
    if unknown := [name for name in names if name not in (*GATES, "all", "none")]:
        raise AuditError(f"--fail-on has no {unknown[0]!r}. {suggestion(unknown[0], (*GATES, 'all', 'none'))}")
    return [gate for gate in GATES if gate in names or ("all" in names and gate not in NOT_IN_ALL)]


def _gate_names() -> tuple[str, ...]:
    from mcp_audit.features.checks.gates import GATES

    return *GATES, "all", "none"


def _tools(option: str, values: tuple[str, ...]) -> list[str]:
    from mcp_audit.features.checks.tool_names import filter_value

    return [filter_value(option, word) for word in _words(option, values)]


@click.command(context_settings=TAKES_FILTER)
@files_and_filter_argument
@click.option(
    "--fail-on",
    metavar="LIST",
    multiple=True,
    shell_complete=list_of(_gate_names),
    help="Gates, such as error,drift, or none. all leaves out risk and lint. [default: all]",
)
@click.option("--max-duration", metavar="TIME", help="Fail if a call takes longer, such as 2s.")
@click.option(
    "--expect-tool", metavar="NAME", multiple=True, help="Fail unless this tool is called. Takes * and commas."
)
@click.option("--forbid-tool", metavar="NAME", multiple=True, help="Fail if this tool is called. Takes * and commas.")
@click.option(
    "--baseline", "baseline_path", metavar="FILE", type=_FILE, help="Judge drift by a file from `baseline -o`."
)
@click.option(
    "--format", "form", type=click.Choice(_FORMATS, case_sensitive=False), help="[default: by FILE's ending, else text]"
)
@click.option("-o", "--output", metavar="FILE", type=_FILE, help="Write the report here, and print it as text too.")
@with_settings
def check(
    settings: "Settings",
    query: str,
    files: list[str],
    fail_on: tuple[str, ...],
    max_duration: str | None,
    expect_tool: tuple[str, ...],
    forbid_tool: tuple[str, ...],
    baseline_path: Path | None,
    form: str | None,
    output: Path | None,
) -> None:
    """Exit 1 if the calls that FILTER picks show errors, violations or drift, or if it picks none.

    With a FILE, or - for standard input, it checks that session file in place of the record.
    """
    from mcp_audit.base import times
    from mcp_audit.features.checks import gates, reports
    from mcp_audit.features.exports.destination import report_destination

    output = report_destination(settings, output, [*files, baseline_path])
    limit = None if max_duration is None else times.parse_duration(max_duration)
    options = gates.CheckOptions(
        fail_on=_gates(fail_on),
        max_duration=limit,
        expect_tools=_tools("--expect-tool", expect_tool),
        forbid_tools=_tools("--forbid-tool", forbid_tool),
        baseline=baseline_path,
        needs_tool_lists="drift" in map(str.lower, _words("--fail-on", fail_on)),
    )
    with record_of(settings, files) as source:
        report = on_record(source, lambda record: gates.check(record, query, options), gate=True)
    for gate in report.gates:
        for problem in gate.problems:
            problem.in_file = bool(files)
    if write_report(output, reports.FORMATS[form or _format_for(output)](report)):
        click.echo(reports.text(report), nl=False)
    raise SystemExit(0 if report.passed else 1)


def _format_for(path: Path | None) -> str:
    name = path.name.lower() if path else ""
    return "sarif" if name.endswith(".sarif.json") else _ENDINGS.get(Path(name).suffix, "text")


@click.command()
@click.argument("server", required=False)
@click.option("--accept", is_flag=True, help="Make the server, as it was last seen, its own baseline.")
@click.option("--digest", metavar="TEXT", help="Accept only if the changes are still those shown with this digest.")
@click.option("-o", "--output", metavar="FILE", type=_FILE, help="Write the baseline, for `check --baseline`.")
@json_option
@with_settings
def baseline(
    settings: "Settings", server: str | None, accept: bool, digest: str | None, output: Path | None, as_json: bool
) -> None:
    """Show how SERVER's tools differ from its baseline. Without SERVER, list all baselines."""
    from mcp_audit.features import checks
    from mcp_audit.features.checks import baseline_file
    from mcp_audit.features.exports.destination import report_destination
    from mcp_audit.record.findings.tools.baselines import baseline_states

    path = report_destination(settings, output, ())
    if accept and server is None:
        raise AuditError("--accept needs a server's name. List them with: mcp-audit baseline")

    async def work(record: "OpenRecord") -> tuple[list["Baseline"], bytes]:
        if server is None:
            found = await checks.baselines(record)
        else:
            found = [await (checks.accept(record, server, digest) if accept else checks.baseline(record, server))]
        return found, baseline_file.dump(await record.database.read(baseline_states, server)) if output else b""

    found, content = on_record(settings, work, gate=True)
    if output and not accept and (changed := [each.server for each in found if each.changes]):
        raise AuditError(
            f"{changed[0]!r} differs from its baseline. Review it with: mcp-audit baseline SERVER, and --accept it."
        )
    if output and not write_report(path, content):
        return
    if as_json:
        print_json(found)
    elif server is not None:
        _show(found[0], accept)
    elif found:
        rows = [
            (each.server, len(each.tools), moment(each.set_at), moment(each.accepted_at), each.open_findings)
            for each in found
        ]
        print_table(("SERVER", ">TOOLS", "SET", "ACCEPTED", ">FINDINGS"), rows)
    else:
        click.echo("There is no baseline yet. A server gets one when a client lists its tools.", err=True)


def _show(found: "Baseline", accepted: bool) -> None:
    import shlex

    from mcp_audit.features.checks.wording import diff_lines, shown

    print_fields(
        {
            "Server": found.server,
            "Set": moment(found.set_at) or "No tool list has been seen.",
            "Accepted": moment(found.accepted_at),
            "Tools": ", ".join(found.tools),
        }.items()
    )
    labelled = [("Since undone or replaced: ", each) for each in found.superseded]
    for label, change in labelled + [("", each) for each in found.changes]:
        click.secho(f"\n{label}{shown(change.message)}", bold=True)
        for line in diff_lines(change.diff, "  "):
            click.secho(line, fg={"    - ": "red", "    + ": "green"}.get(line[:6]))
    name, count = shown(shlex.quote(found.server)), len(found.changes)
    accept = f"mcp-audit baseline --accept {name} --digest {found.digest}"
    if accepted:
        dismissed = f" Dismissed {len(found.superseded)} since undone or replaced." if found.superseded else ""
        click.echo(f"\nAccepted {count} change{'' if count == 1 else 's'}.{dismissed}")
    elif found.changes:
        click.echo(f"\nIf all of this is meant: {accept}")
    elif found.open_findings:
        click.echo(f"\nIt matches its baseline again. To dismiss this: {accept}")
    else:
        click.echo("\nIt matches its baseline.")
