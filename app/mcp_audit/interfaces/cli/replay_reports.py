"""The options that `replay` and `diff` share: what may differ, and where the report goes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mcp_audit.base.errors import AuditError
from mcp_audit.interfaces.cli.options import json_option, stacked
from mcp_audit.interfaces.cli.output import print_json, write_report

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.features.replay.report import Line

_ENDINGS = {".xml": "junit", ".json": "json"}
comparison_options = stacked(
    click.option(
        "--ignore", metavar="PATH", multiple=True, help="Do not compare this, such as 'elapsed' or 'rows[*].id'."
    ),
    click.option("--mask", metavar="REGEX", multiple=True, help=r"Let this part of a text vary, such as 'in \d+ ms'."),
    click.option("--strict", is_flag=True, help="Count current times, fresh UUIDs and issued ids as differences."),
    click.option("--carry", metavar="NAME", multiple=True, help="This argument holds a value that the server issued."),
    click.option(
        "--format",
        "form",
        type=click.Choice(("text", "junit", "json"), case_sensitive=False),
        help="[default: by FILE's ending, else text]",
    ),
    click.option("-o", "--output", metavar="FILE", help="Write the report here, and print it as text too."),
    json_option,
)


class Report:
    def __init__(
        self, settings: "Settings", command: str, inputs: list[str], given: dict[str, Any], runs: Iterable[str] = ()
    ) -> None:
        """Takes its options out of `given`. `runs` is a server's command, whose files are inputs too."""
        from mcp_audit.features.exports.destination import report_destination

        self._command, self._inputs = command, inputs
        form, output, as_json = given.pop("form"), given.pop("output"), given.pop("as_json")
        self._path = report_destination(settings, output, [*inputs, *runs])
        self.form = form or ("json" if as_json else _ENDINGS.get(Path(output or "").suffix.lower(), "text"))
        self.takes_stdout = self.form != "text" and self._path is None

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """A CI system would otherwise show an earlier run's report, or none."""
        try:
            yield
        except AuditError as error:
            from mcp_audit.features.replay.junit import of_error

            if self.form == "junit":
                write_report(self._path, of_error(self._command, " ".join(self._inputs), str(error)))
            raise

    def write(self, found: object, lines: list["Line"], junit: Callable[[], bytes]) -> None:
        from mcp_audit.record.store.views import json_line

        if self.form == "junit":
            write_report(self._path, junit())
        elif self.form == "json" and self._path:
            write_report(self._path, json_line(found))
        elif self.form == "json":
            print_json([found])
        elif self._path:
            write_report(self._path, "".join(f"{text}\n" for text, _ in lines).encode())
        if not self.takes_stdout:
            print_lines(lines)


def print_lines(lines: Iterable["Line"], err: bool = False) -> None:
    click.echo("\n".join(click.style(text, fg=colour) for text, colour in lines), err=err)
