"""`export`."""

from __future__ import annotations

import sys
from contextlib import aclosing
from typing import IO, TYPE_CHECKING

import click

from mcp_audit.features import exports
from mcp_audit.features.exports import FORMATS, Format, Tally
from mcp_audit.interfaces.cli.options import TAKES_FILTER, filter_argument, with_settings
from mcp_audit.interfaces.cli.output import on_record, open_output
from mcp_audit.interfaces.cli.progress import progress_bar

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.record.opening import OpenRecord

_INFERRED = (
    "{} has no session id, so it may hold several runs of its client. To take one, add since: and until: to the filter."
)


@click.command(context_settings=TAKES_FILTER)
@filter_argument
@click.option(
    "--format",
    "format_name",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    help="[default: what FILE's name ends in, else jsonl]",
)
@click.option("--output", "-o", metavar="FILE", default="-", help="Where to write. [default: standard output]")
@click.option("--frames", "by_frame", is_flag=True, help="Write only the frames that match, not their whole calls.")
@with_settings
def export(settings: Settings, query: str, format_name: str | None, output: str, by_frame: bool) -> None:
    """Write the calls that match, oldest first.

    A filter with kind: or dir: picks single frames in jsonl, jsonrpc and structured.

    \b
    jsonl       every frame, as the API gives it
    jsonrpc     every message, as it was sent
    structured  typed events, for log shippers
    csv         one call a row, for spreadsheets
    har         requests and replies, for a browser's network panel
    html        a report in one file
    otlp        one OpenTelemetry span a call
    """
    chosen = FORMATS[format_name] if format_name else exports.format_of_file(output)
    with open_output(settings, output) as file:
        tally = on_record(settings, lambda record: _write(record, query, chosen, file, by_frame))
    if tally.incomplete:
        click.echo(
            f"Messages left out because they were cut or erased: {tally.incomplete}. jsonl lists them.", err=True
        )
    if sys.stderr.isatty() and (output != "-" or not tally.done):
        destination = "" if output == "-" else f" to {output}"
        click.echo(f"Exported {tally.done:,} {chosen.unit}{destination}.", err=True)


async def _write(record: OpenRecord, query: str, chosen: Format, file: IO[bytes], by_frame: bool) -> Tally:
    from mcp_audit.features.exports.payloads import for_terminal

    tally, on_terminal = Tally(), file.isatty()
    pieces = exports.write(record, query, chosen.name, tally, by_frame=by_frame)
    # Through a pipe, the output may well reach the same terminal as the bar.
    shown = sys.stderr.isatty() and not on_terminal and file.seekable()
    counted = shown and not record.filter(query).reads_payloads  # Counting text matches would double the search.
    total = await exports.count(record, query, chosen.name, by_frame=by_frame) if counted else None
    with progress_bar(f"Exporting {chosen.unit}", shown) as advance:
        async with aclosing(pieces):
            async for piece in pieces:
                file.write(for_terminal(piece) if on_terminal else piece)
                advance(tally.done, total)
    file.flush()
    if "session" in record.filter(query).keys:
        for session in (await record.sessions(query)).items:
            if session.inferred:
                click.echo(_INFERRED.format(session.id), err=True)
    return tally
