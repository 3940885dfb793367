"""`completion`, and what click needs to complete our commands."""

import re
from collections.abc import Callable, Iterable

import click
from click.shell_completion import get_completion_class

VARIABLE = "_MCP_AUDIT_COMPLETE"
"""The shell's script sets it, and then runs the program for its suggestions."""
_NAMES_A_FILE = re.compile(r"\b(FILE|PATH(?!=)|ZIP|COMMAND)\b")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and file names in a shell.

    \b
    bash, in ~/.bashrc:                  eval "$(mcp-audit completion bash)"
    zsh, in ~/.zshrc after compinit:     eval "$(mcp-audit completion zsh)"
    fish, in ~/.config/fish/config.fish: mcp-audit completion fish | source
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "mcp-audit", VARIABLE).source().encode())


def list_of(names: Callable[[], Iterable[str]]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Completes the last name in a list with commas."""

    def complete(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
        head, comma, last = typed.rpartition(",")
        return [head + comma + name for name in names() if name.startswith(last) and name not in head.split(",")]

    return complete


def complete_files(command: click.Command) -> None:
    """Many options take a path as plain text, since it may also be a URL. Their help shows which."""
    for parameter in command.params:
        if parameter.type is click.STRING and _NAMES_A_FILE.search(parameter.metavar or parameter.human_readable_name):
            parameter.type = click.Path()
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        complete_files(subcommand)
