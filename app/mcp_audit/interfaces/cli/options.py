"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from mcp_audit.base.errors import AuditError

Command = Callable[..., Any]

SETTINGS = "mcp_audit.settings"
"""Where `with_settings` leaves the settings in the context's `meta`."""


def with_settings(command: Command) -> Command:
    """Add `--db` and `--config`, and pass the loaded settings as the first argument."""

    @functools.wraps(command)
    def run(db: str | None, config: str | None, **arguments: Any) -> Any:
        from mcp_audit.base.settings import load

        settings = click.get_current_context().meta[SETTINGS] = load(db=db, config=config)
        return command(settings, **arguments)

    return store_options(run)


def stacked(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


store_options = stacked(
    click.option(
        "--db", metavar="PATH|URL", help="A SQLite file or a PostgreSQL URL. [default: audit.db in the state folder]"
    ),
    click.option("--config", metavar="FILE", help="The settings file. [default: config.toml in the state folder]"),
)

recording_options = stacked(
    click.option("--name", help="The server's name in the record."),
    store_options,
    click.option(
        "--on-record-failure",
        type=click.Choice(["refuse", "forward"], case_sensitive=False),
        help="What becomes of traffic that cannot be recorded. [default: refuse]",
    ),
    click.option("--log-file", metavar="PATH", help="Also write frames to this file."),
    click.option(
        "--log-format",
        type=click.Choice(["jsonl", "jsonrpc", "structured"], case_sensitive=False),
        help="The log file's format. [default: jsonl]",
    ),
    click.option("--log-overwrite", is_flag=True, default=None, help="Empty the log file at start."),
)
"""For commands that record. Each value goes to `settings.load` under its own name."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print one API object a line.")


def limit_option(default: int | None = 50, text: str = "The most to list; 0 for all.") -> Callable[[Command], Command]:
    kind = click.IntRange(0, 10**9)
    return click.option("--limit", "-n", type=kind, default=default, show_default=True, metavar="N", help=text)


def pairs(texts: tuple[str, ...], between: str, usage: str) -> dict[str, str]:
    if not all(between in text for text in texts):
        raise AuditError(usage)
    return {name.strip(): value for name, _, value in (text.partition(between) for text in texts)}


def header_pairs(texts: tuple[str, ...]) -> dict[str, str]:
    return pairs(texts, ":", "--header takes 'Name: value'.")


TAKES_FILTER = {"ignore_unknown_options": True}
"""Context settings for a command with `filter_argument`, so that `-tool:x` is a term and not an option."""


class FilterGroup(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and any(parameter.name == "query" for parameter in command.params):
            # click would read the filter term `-tool:x` as `-t -o ol:x`. With a space before it, it stays a term.
            options = {option for parameter in command.params for option in parameter.opts}
            rest = [f" {word}" if _is_negated_term(word, options) else word for word in rest]
        return name, command, rest


def _is_negated_term(word: str, options: set[str]) -> bool:
    """`-n5` is an option with its value. `-oout.csv` and `-dry-run` could be either."""
    excluding = f"To exclude text, write '-\"{word[1:]}\"'."
    if f"-{word.partition('=')[0].lower()}" in options:
        raise AuditError(f"{word} could be an option or a filter. For the option, write -{word}. {excluding}")
    if "-n" in options and re.fullmatch(r"-n\d+", word):
        return False
    if "-o" in options and re.fullmatch(r"-o[^:\s]*[./][^:\s]*", word):
        raise AuditError(f"{word} could be an option or a filter. For a file, write -o {word[2:]}. {excluding}")
    return re.fullmatch(r"-[^-].+", word, re.DOTALL) is not None


def joined_filter(_context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]) -> str:
    if unknown := [word for word in words if word.startswith("--")]:
        raise click.NoSuchOption(unknown[0])
    return " ".join(map(str.strip, words))


filter_argument = click.argument("query", metavar="[FILTER]...", nargs=-1, callback=joined_filter)
