"""Completion, as real shells ask for it."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import COMMAND

BASH = """eval "$(mcp-audit completion bash)"
compopt() { echo "$2"; }
COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _mcp_audit_completion mcp-audit; printf '%s\\n' "${COMPREPLY[@]}"
"""
# zsh completes only in a terminal, so the functions that would show the suggestions print them here.
ZSH = """compdef() { completer=$1 }; _describe() { print -l -- ${(P)3} }; compadd() { print -l -- ${(P)5} }
eval "$(mcp-audit completion zsh)"
words=("$@"); CURRENT=$#; $completer
"""
FISH = 'mcp-audit completion fish | source; complete --do-complete "$argv"'
SHELLS = {"bash": ["-c", BASH, "bash"], "zsh": ["-fc", ZSH, "zsh"], "fish": ["--no-config", "-c", FISH, "--"]}


@pytest.fixture
def suggest(tmp_path):
    (program := tmp_path / "mcp-audit").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    program.chmod(0o755)

    def ask(shell, *words):
        if not shutil.which(shell):
            pytest.skip(f"Needs {shell}")
        environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        command = [shell, *SHELLS[shell], "mcp-audit", *words]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path, timeout=60)
        assert done.stderr == ""
        return [line.partition("\t")[0].partition(":")[0] for line in done.stdout.splitlines() if line]

    return ask


@pytest.mark.parametrize("shell", SHELLS)
def test_commands_options_and_choices_are_completed(suggest, shell):
    assert suggest(shell, "insp") == ["inspect"]
    assert suggest(shell, "call", "echo", "--tar") == ["--target"]
    assert suggest(shell, "check", "--format", "sa") == ["sarif"]


def test_a_path_is_left_to_the_shell_and_an_unknown_command_is_no_error(suggest):
    assert suggest("bash", "calls", "--config", "") == ["default"]
    assert suggest("bash", "inspect", "--", "python", "ser") == ["default"]
    assert suggest("bash", "diff", "s1", "") == ["default"]
    assert suggest("bash", "nonsense", "--x") == []


def test_names_in_a_list_are_completed(suggest):
    assert suggest("bash", "check", "--fail-on", "error,dr") == ["error,drift"]
    assert suggest("bash", "stats", "--by", "m") == ["method", "month"]


def test_completing_a_name_imports_no_command():
    asking = {"_MCP_AUDIT_COMPLETE": "bash_complete", "COMP_WORDS": "mcp-audit ", "COMP_CWORD": "1"}
    command = [sys.executable, "-X", "importtime", *COMMAND[1:]]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | asking, timeout=60)
    assert "plain,replay" in done.stdout
    assert "mcp_audit.record" not in done.stderr
