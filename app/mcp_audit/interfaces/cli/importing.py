"""`import`."""

from typing import TYPE_CHECKING

import click

from mcp_audit.base.text import printable
from mcp_audit.interfaces.cli.options import json_option, with_settings
from mcp_audit.interfaces.cli.output import on_record, print_json

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings

_OUTCOMES = {
    "imported": "Imported {} as {}.",
    "replaced": "Imported {} as {}, in place of a shorter copy.",
    "skipped": "Skipped {}: the record already holds it as {}.",
}


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@json_option
@with_settings
def import_(settings: "Settings", files: tuple[str, ...], as_json: bool) -> None:
    """Take session files, mcpsnoop logs or HAR archives into the record; - is standard input.

    Their sessions are marked as imported, and redacted again. If one file is broken, none is imported.
    """
    from mcp_audit.features.session_files import importing, reading

    captures = [capture for file in dict.fromkeys(files) for capture in reading.read(file)]
    results = on_record(settings, lambda record: importing.import_captures(record, captures), gate=True)
    if as_json:
        print_json(results)
        return
    for each in sorted(results, key=lambda each: each.outcome == "skipped"):  # A copy follows what it is a copy of.
        line = _OUTCOMES[each.outcome].format(f"a session of {each.server} from {each.file}", ", ".join(each.sessions))
        lost = " It may be incomplete: its recorder lost frames." if each.incomplete else ""
        click.echo(printable(line + lost))
