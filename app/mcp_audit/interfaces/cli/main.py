"""The table of commands. Each is imported only when it runs, so that help and the shim start at once."""

import importlib
import keyword
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mcp_audit.base import streams
from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.interfaces.cli.options import SETTINGS, FilterGroup

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Section, then each command's module in this package and its summary. The function has the command's name.
COMMANDS = {
    "Record": {
        "http": ("http", "Record HTTP servers through a reverse proxy."),
        "reload": ("http", "Have the running proxy read its settings again."),
        "stdio": ("stdio", "Record a stdio server; short form: mcp-audit -- COMMAND."),
        "wrap": ("wrap", "Put the shim into MCP clients' settings."),
        "unwrap": ("wrap", "Take it out again."),
        "demo": ("demo", "Record sample traffic, to look around."),
        "mcp": ("mcp", "Serve agent trails and the dependency audit over MCP."),
    },
    "Read": {
        "view": ("view", "Open the terminal viewer; short form: mcp-audit."),
        "sessions": ("read", "List sessions."),
        "calls": ("read", "List calls."),
        "show": ("read", "Show a call or a session."),
        "tail": ("read", "Follow frames as they pass."),
        "stats": ("read", "Count calls, errors and latency for each tool."),
        "trails": ("trails", "List agent trails, or report on one."),
        "secrets": ("secrets", "List redacted secrets, and who saw them."),
        "follow": ("follow", "Show where a call's data came from and went."),
        "export": ("export", "Write the record in another format."),
        "import": ("importing", "Take session files, mcpsnoop logs or HAR into the record."),
        "serve": ("serve", "Serve the web page, API and metrics without a proxy."),
        "token": ("serve", "Print the admin token."),
    },
    "Act": {
        "inspect": ("inspect", "List and lint a server's tools."),
        "call": ("inspect", "Call one tool of a server."),
        "replay": ("replay", "Send a call or a session again, and compare."),
        "diff": ("replay", "Compare two sessions."),
        "mock": ("replay", "Serve a recorded session to a real client."),
        "check": ("check", "Fail on errors, violations or drift, for CI."),
        "baseline": ("check", "Show or accept changes to a server's tools."),
        "risks": ("risks", "List risk findings, with their evidence."),
        "dismiss": ("risks", "Dismiss a risk finding, with a reason."),
        "rules": ("rules", "Try rules on recorded calls: rules test."),
        "approvals": ("approvals", "Show the calls that wait for approval."),
        "approve": ("approvals", "Let a waiting call run, once."),
        "deny": ("approvals", "Refuse a waiting call."),
        "deps": ("deps", "Audit a server's dependencies."),
    },
    "Keep": {
        "verify": ("evidence", "Check that the record is unaltered."),
        "checkpoint": ("evidence", "Print the signed head of the chain."),
        "erase": ("erasing", "Remove matching payloads for good."),
        "redact": ("erasing", "Apply today's redaction to what is stored."),
        "reindex": ("erasing", "Index the events that were set aside."),
        "prune": ("erasing", "Remove old traffic."),
        "backup": ("copying", "Copy a live SQLite record."),
        "copy": ("copying", "Copy the record to another database."),
    },
    "Shell": {"completion": ("completion", "Print the completion script for bash, zsh or fish.")},
}
MODULES = {name: module for section in COMMANDS.values() for name, (module, _) in section.items()}
_GATES = ("call", "check", "deps", "diff", "reindex", "replay", "verify")
"""The commands whose exit status is a result."""
_TYPED = "mcp_audit.typed"


class Commands(FilterGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        is_completing = ctx and ctx.resilient_parsing
        if cmd_name not in MODULES:
            if is_completing:
                return click.Command(cmd_name)
            ctx.fail(f"No such command {cmd_name!r}. {suggestion(cmd_name, MODULES)}")
        module = importlib.import_module(f"mcp_audit.interfaces.cli.{MODULES[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name)
        if is_completing:
            from mcp_audit.interfaces.cli.completion import complete_files

            complete_files(command)
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """From the table. click would import every command for its summary."""
        from click.shell_completion import CompletionItem

        rows = (row for section in COMMANDS.values() for row in section.items())
        names = [CompletionItem(name, help=summary) for name, (_, summary) in rows if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_TYPED] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Left to click, it would exit 1, which stands for a finding.
            ctx.exit(130)
        except AuditError as error:
            error.args = (_without_secrets(ctx, str(error)),)
            raise
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            raise click.UsageError(_without_secrets(ctx, error.format_message()), error.ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(10), summary) for name, (_, summary) in section.items()])


def _without_secrets(context: click.Context, message: str) -> str:
    """An error may quote an argument, and that may be a token which was pasted in the wrong place."""
    from mcp_audit.base.settings import Settings, load
    from mcp_audit.record.access_log import own_keys
    from mcp_audit.record.search.fingerprints import FingerprintKeys
    from mcp_audit.record.search.typed_secrets import hide_in_error

    typed = context.meta[_TYPED]
    with suppress(AuditError, OSError):
        settings = context.meta.get(SETTINGS) or load()
        return hide_in_error(message, typed, FingerprintKeys(settings), own_keys(settings))
    return hide_in_error(message, typed, FingerprintKeys(Settings(home=Path(os.devnull))))  # The settings are at fault.


@click.group(cls=Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mcp-audit")
@click.pass_context
def cli(context: click.Context) -> None:
    """The flight recorder for Model Context Protocol traffic."""
    if context.invoked_subcommand in _GATES:
        streams.go_on_after_closed_pipe()
    if context.invoked_subcommand:
        return
    if sys.stdin.isatty() and sys.stdout.isatty():
        context.invoke(cli.get_command(context, "view"))
    else:
        click.echo(context.get_help())
