"""`wrap` and `unwrap`, on files as clients and people write them."""

import json
import os
import subprocess
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit.features.wrapping import clients, documents, editing
from mcp_audit.features.wrapping.files import FileChange
from tests.support import cli

SHIM = "/opt/my tools/mcp-audit"
JSON_WITH_COMMENTS = """{
\t// "command": "not this",
\t"servers": {
\t\t"files": {"command": "npx", "args": [ /* yes */ "-y", "files//x",], },
\t\t"bare": {
\t\t\t"command": "C:\\\\bin\\\\serv\\u00e9.exe" // no args
\t\t},
\t\t"empty": {"args": [], "command": "a"},
\t\t"empty after": {"command": "a", "args": []},
\t\t"remote": {"url": "https://example.com/mcp"},
\t},
}"""
TOML = """# command = "not this"
model = 'o' # [mcp_servers.x]
started = 1979-05-27 07:32:00Z
notes = '''
[mcp_servers.y]
'''
[[profiles]]
a = [1.5, [true]]
[mcp_servers]
inline = { command = "a" }
dotted.command = 'C:\\bin\\b.exe'
[mcp_servers."my files"]
  command = "npx"   # the launcher
  args = [
    "-y", # always
    "files",
  ]
[mcp_servers.last]
command = "c" # no args"""


def commands(text, is_toml):
    found = {}
    for name, server in clients.servers(documents.parse(text, is_toml)):
        if "command" in server.members:
            arguments = server.members.get("args", documents.Value(items=[])).items
            found[name] = [server.members["command"].string, *(each.string for each in arguments)]
    return found


@pytest.mark.parametrize(("name", "text"), [("mcp.json", JSON_WITH_COMMENTS), ("config.toml", TOML)])
@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_wrapping_changes_only_commands_and_unwrapping_restores_the_bytes(tmp_path, name, text, start, line_end):
    original, is_toml = (start + text.replace("\n", line_end)).encode(), name.endswith("toml")
    (path := tmp_path / name).write_bytes(original)
    FileChange(path, SHIM, ()).write()
    before = commands(text, is_toml)
    assert len(before) == 4
    expected = {key: [SHIM, "stdio", "--name", key, "--", *words] for key, words in before.items()}
    assert commands(path.read_bytes().decode(), is_toml) == expected
    assert line_end == "\n" or b"\n" not in path.read_bytes().replace(b"\r\n", b"")
    assert not FileChange(path, SHIM, ()).is_needed
    FileChange(path, None, ()).write()
    assert path.read_bytes() == original


@given(
    st.dictionaries(st.text(min_size=1).filter(lambda name: name != "--"), st.none() | st.lists(st.text()), min_size=1),
    st.sampled_from([None, 2]),
    st.sampled_from([None, 4]),
)
def test_unwrapping_keeps_what_a_client_rewrote_in_between(arguments, indent, later_indent):
    def changed(text, edit):
        outcomes = [edit(text, name, server) for name, server in clients.servers(documents.parse(text, False))]
        return editing.apply(text, [each for outcome in outcomes for each in outcome.edits])

    servers = {
        name: {"command": "run"} | ({} if words is None else {"args": words}) for name, words in arguments.items()
    }
    text = json.dumps({"projects": {"/p": {"mcpServers": servers}}}, indent=indent)
    wrapped = changed(text, lambda text, name, server: editing.wrap(text, False, name, server, SHIM))
    assert changed(wrapped, lambda text, _, server: editing.unwrap(text, False, server)) == text
    rewritten = json.dumps(json.loads(wrapped) | {"theme": "dark"}, indent=later_indent)
    result = json.loads(changed(rewritten, lambda text, _, server: editing.unwrap(text, False, server)))
    assert result["theme"] == "dark"
    assert commands(json.dumps(result), False) == commands(text, False)


def test_the_commands_find_files_ask_first_and_keep_links_and_permissions(tmp_path, monkeypatch):
    for name in ("XDG_CONFIG_HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".cursor").mkdir()
    (tmp_path / ".codex").mkdir()
    (codex := tmp_path / ".codex/config.toml").write_text('[mcp_servers.other]\ncommand = "x"\nargs = ["hunter2"]\n')
    (real := tmp_path / "dotfile").write_text(original := '{"mcpServers": {"echo": {"command": "cat"}}}')
    real.chmod(0o640)
    (tmp_path / ".cursor/mcp.json").symlink_to(real)
    shown = cli.run("wrap", code=2).stdout
    assert ("other" in shown, "hunter2" in shown, real.read_text()) == (True, False, original)
    assert "'eco'" in cli.run("wrap", "--server", "eco", "--yes", code=2).stderr
    cli.run("wrap", "--server", "echo", "--yes")
    assert tomllib.loads(codex.read_text())["mcp_servers"]["other"]["command"] == "x"
    server = json.loads(real.read_text())["mcpServers"]["echo"]
    assert os.path.isabs(server["command"])
    subprocess.run([server["command"], *server["args"]], input=b"{}\n", capture_output=True, check=True)
    assert [each["server"] for each in cli.read("sessions")] == ["echo"]
    cli.run("unwrap", "--yes")
    assert (real.read_text(), real.stat().st_mode & 0o777) == (original, 0o640)
    real.write_text('{\n"mcpServers": {"a" {}}}')
    assert "line 2" in cli.run("wrap", "--yes", code=2).stderr


@pytest.mark.parametrize(
    ("shim", "words", "lost"),
    [
        ("mcp-audit", ["--"], ""),
        ("mcp-audit", ["stdio", "--name", "a", "--"], " and its --name"),
        (
            SHIM,
            ["stdio", "--name", "a", "--filter", "status:error", "--db=private", "--"],
            " and its --name, --filter, --db",
        ),
    ],
)
def test_a_shim_that_wrap_did_not_write_goes_only_if_its_server_is_named(tmp_path, shim, words, lost):
    original = json.dumps({"mcpServers": {"a": {"command": shim, "args": [*words, "x"]}, "b": {"command": "y"}}})
    (path := tmp_path / "mcp.json").write_text(original)
    FileChange(path, SHIM, ()).write()
    FileChange(path, None, ()).write()
    assert path.read_text() == original
    (named := FileChange(path, None, ["a"])).write()
    assert named.outcomes[0][1].message == f"runs x without the shim{lost}."
    assert commands(path.read_text(), False)["a"] == ["x"]


def test_the_preview_is_quoted_and_marks_the_arguments(tmp_path):
    (path := tmp_path / "mcp.json").write_text('{"mcpServers": {"a b": {"command": "x", "args": ["hunter2"]}}}')
    assert FileChange(path, SHIM, ()).outcomes[0][1].message == f"x … becomes '{SHIM}' stdio --name 'a b' -- x …"
