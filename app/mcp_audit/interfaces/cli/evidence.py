"""`verify` and `checkpoint`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mcp_audit.base import text
from mcp_audit.interfaces.cli.options import with_settings
from mcp_audit.interfaces.cli.output import moment, on_whole_record, open_output, print_json

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.record.evidence.report import Trust, VerificationReport
    from mcp_audit.record.opening import OpenRecord

Paths = tuple[Path, ...]

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.option("--checkpoint", "checkpoints", type=_FILE, multiple=True, help="Heads that the chain must pass through.")
@click.option("--public-key", "key_files", type=_FILE, multiple=True, help="Trust no keys but those in this file.")
@click.option("--proof", type=_FILE, help="Verify this exported session, and not the record.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
@with_settings
def verify(settings: Settings, checkpoints: Paths, key_files: Paths, proof: Path | None, as_json: bool) -> None:
    """Check that the record is unaltered.

    Names the first bad entry and exits 1 if a frame, call or session was changed, removed, inserted or reordered.
    Keep a checkpoint elsewhere to also detect a cut tail or a wholesale rewrite.
    """
    from msgspec.structs import replace

    from mcp_audit.record.evidence import keys, verification

    given = {"public_keys": keys.read_public_keys(key_files), "checkpoints": keys.read_checkpoints(checkpoints)}

    def trust() -> Trust:
        return replace(verification.local_trust(settings), **given)

    if proof:
        from mcp_audit.record.evidence.offline import verify_proof

        report = verify_proof(proof, replace(trust(), sole=False))
    else:
        report = _verify_record(settings, trust)
    if as_json:
        print_json([report])
    else:
        _print_report(report, "proof" if proof else "record")
    sys.exit(0 if report.ok else 1)


def _verify_record(settings: Settings, trust: Callable[[], Trust]) -> VerificationReport:
    """`trust` is called once the journals are indexed, since a new state folder gets its key then."""
    from mcp_audit.base.tuning import tune_for_throughput
    from mcp_audit.interfaces.cli.progress import progress_bar
    from mcp_audit.record.evidence import schema_checks, verification, workers

    async def altered_schema(record: OpenRecord) -> VerificationReport | None:
        """Asked before the journals are indexed, since that may fail on such a schema, or lose their events."""
        report = await record.database.read(schema_checks.check)
        return None if report.ok else report

    async def run(record: OpenRecord) -> VerificationReport:
        tune_for_throughput()
        with progress_bar("Verifying") as show:
            return await verification.verify(record, trust(), show, forked)

    with workers.fork() as forked:
        return on_whole_record(settings, run, altered_schema)


def _print_report(report: VerificationReport, noun: str) -> None:
    from mcp_audit.record.retention.removal import Removal, counted

    if not report.ok:
        click.secho(f"The {noun} does not verify: {counted(report.fault_count, 'fault')}.", fg="red", bold=True)
        for number, fault in enumerate(report.faults):
            click.echo(f"  {'Then: ' if number else 'First:'} {text.printable(fault.problem)}")
        if unlisted := report.fault_count - len(report.faults):
            click.echo(f"  And {unlisted:,} more.")
    elif not report.nodes:
        click.echo("The record is empty: there is nothing to verify.")
    else:
        whole = Removal(report.sessions, report.calls, report.frames)
        click.secho(f"The {noun} verifies: {whole}, last signed {moment(report.signed_at)} UTC.", fg="green")
        if report.erased or report.removed:
            click.echo(f"Accounted for: {counted(report.erased, 'frame')} erased, {report.removed:,} removed.")
        if report.rewritten:
            click.echo(
                f"Rewritten by erase, redact or reindex since first sealed: {counted(report.rewritten, 'frame')}."
            )
        if report.checkpoints:
            click.echo(f"The chain passes through {counted(report.checkpoints, 'checkpoint')}.")
    for warning in report.warnings:
        click.secho(text.printable(warning), fg="yellow", err=True)


@click.command()
@click.option("--public-key", is_flag=True, help="Print the nodes' public keys instead, as PEM.")
@click.option("--session", metavar="ID", help="Export this session instead, with what verifies it offline.")
@click.option("--checkpoint", "checkpoints", type=_FILE, multiple=True, help="With --session: reach these heads.")
@click.option("--output", "-o", metavar="FILE", default="-", help="Write to this file. [default: standard output]")
@with_settings
def checkpoint(settings: Settings, public_key: bool, session: str | None, checkpoints: Paths, output: str) -> None:
    """Print the signed head of the chain, one line for each node.

    Keep it where those who can change the record cannot, and give it to verify --checkpoint.
    """
    from mcp_audit.record.evidence import keys, proof, verification
    from mcp_audit.record.store.views import json_line

    if (public_key and session is not None) or (checkpoints and session is None):
        raise click.UsageError("Give --public-key alone, and --checkpoint only with --session.")

    async def run(record: OpenRecord) -> None:
        with open_output(settings, output) as file:
            if session is not None:
                async for piece in await proof.write(record, session, keys.read_checkpoints(checkpoints)):
                    file.write(piece)
                return
            for head in await verification.checkpoint(record):
                file.write(keys.pem(head.public_key).encode() if public_key else json_line(head))

    on_whole_record(settings, run)
