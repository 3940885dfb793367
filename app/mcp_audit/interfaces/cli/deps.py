"""`mcp-audit deps`."""

import signal
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.base.text import printable
from mcp_audit.interfaces.cli.options import with_settings
from mcp_audit.interfaces.cli.output import write_report

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.features.deps.report import DependencyReport
    from mcp_audit.features.deps.sources import Source


@click.command()
@click.argument("source")
@click.option(
    "--advisories",
    "dumps",
    metavar="ZIP",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Read this OSV dump and do not ask the service. Repeat it for each ecosystem.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["markdown", "json", "sarif"], case_sensitive=False),
    help="[default: json or sarif if the output file ends so, else markdown]",
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the report to this file.")
@click.option(
    "--fail-on",
    type=click.Choice(["critical", "high", "moderate", "medium", "low"], case_sensitive=False),
    help="Exit 1 if a vulnerability is at least this severe, or unrated. Exit 2 if the audit is incomplete.",
)
@click.option("--exclude", multiple=True, metavar="PATH", help="Leave out this folder or file. Repeat it for more.")
@click.option("--omit-dev", is_flag=True, help="Leave out what only development needs.")
@click.option("--ignore", metavar="ID", multiple=True, help="Ignore the advisory with this id or alias. Repeatable.")
@click.option(
    "--ignore-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Read ignored advisories from this file.  [default: the project's .mcp-audit-ignore.toml]",
)
@click.option(
    "--find-upgrades/--no-find-upgrades",
    default=None,
    help="Search the package registry for upgrades.  [default: on, unless --advisories is given]",
)
@with_settings
def deps(
    settings: "Settings",
    source: str,
    dumps: tuple[Path, ...],
    form: str | None,
    output: Path | None,
    fail_on: str | None,
    omit_dev: bool,
    exclude: tuple[str, ...],
    ignore: tuple[str, ...],
    ignore_file: Path | None,
    find_upgrades: bool | None,
) -> None:
    """Report the known vulnerabilities of a server and its dependencies. Nothing is installed or run.

    \b
    SOURCE is one of:
      a folder                  .
      a lock or an SBOM         pnpm-lock.yaml   bom.json
      a git URL                 https://github.com/OWNER/REPO/tree/BRANCH/FOLDER
                                git@HOST:REPO.git#REF:FOLDER
      a published package       npm:NAME[@VERSION]   pypi:NAME[==VERSION]
      a recorded stdio server   its name, if npx or uvx started it
    """
    from mcp_audit.features.deps import markdown, sarif, sources
    from mcp_audit.features.deps.audit import AuditOptions, advisories_for, audit
    from mcp_audit.features.exports.destination import report_destination

    output = report_destination(settings, output, [source, *dumps, ignore_file])
    options = AuditOptions(
        not omit_dev, ignore, ignore_file, not dumps if find_upgrades is None else find_upgrades, exclude
    )

    async def work() -> "DependencyReport":
        found = sources.parse(source) or await _recorded(settings, source)
        return await audit(source, found, advisories_for(settings, dumps), _progress, options)

    report = _run(work())
    renderers = {"json": type(report).as_json, "sarif": sarif.render}
    render = renderers.get(form or (output.suffix[1:].lower() if output else ""), markdown.render)
    incomplete = bool(fail_on and report.failures)
    if incomplete:
        click.echo(printable(report.incomplete()), err=True)
    if write_report(output, render(report).encode()):
        click.echo(f"{printable(report.headline())} The report is in {output}.", err=True)
    if incomplete:
        sys.exit(2)
    if fail_on:
        _gate(report, fail_on)


def _run(work: Coroutine[Any, Any, "DependencyReport"]) -> "DependencyReport":
    """Run so that being terminated, like Ctrl-C, still stops npm and removes the temporary folders."""
    import asyncio

    async def stoppable() -> "DependencyReport":
        task = asyncio.create_task(work)
        if sys.platform != "win32":
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return asyncio.run(stoppable())
    except (asyncio.CancelledError, KeyboardInterrupt):
        raise AuditError("The audit was stopped before it had a result.") from None


async def _recorded(settings: "Settings", name: str) -> "Source":
    """What the latest stdio session of a recorded server ran."""
    from mcp_audit.features.deps.launchers import launched
    from mcp_audit.features.deps.sources import FORMS, without_credentials
    from mcp_audit.filters import quote
    from mcp_audit.record.opening import open_store

    if not name.strip() or name.startswith((".", "~")) or Path(name).is_absolute():
        raise AuditError(f"There is no folder '{name}'. Check the path.")
    async with open_store(settings) as record:
        known = await record.names("server")
        if name not in known:
            hint = f" As for recorded servers: {suggestion(name, known)}" if known else ""
            raise AuditError(
                f"Found nothing to audit at '{without_credentials(name)}'. Give a recorded server, {FORMS}.{hint}"
            )
        cursor = None
        while True:
            page = await record.sessions(f"server:{quote(name)}", cursor=cursor)
            for session in page.items:
                if (session.server, session.transport) == (name, "stdio"):
                    detail = await record.session(session.id)
                    return launched(detail.command or [], Path(detail.cwd or ""))
            if not (cursor := page.next_cursor):
                raise AuditError(f"'{name}' was not recorded over stdio, so its package is unknown. Give {FORMS}.")


async def _progress(_done: int, message: str) -> None:
    if sys.stderr.isatty():
        click.echo(f"{printable(message)}...", err=True)


def _gate(report: "DependencyReport", word: str) -> None:
    from mcp_audit.features.deps.severity import level_named, reaches

    threshold = level_named(word)
    if failing := [each.severity for each in report.vulnerabilities if reaches(each.severity, threshold)]:
        unrated = failing.count("unknown")
        click.echo(f"Failed: {len(failing) - unrated} rated {threshold} or worse, {unrated} with no rating.", err=True)
        sys.exit(1)
