import asyncio

import pytest
from click.testing import CliRunner

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import load
from mcp_audit.features import exports
from mcp_audit.interfaces.cli.main import cli
from mcp_audit.record.opening import open_store


@pytest.fixture
def author(tmp_path):
    """The settings of another machine, on which the files are made."""
    return load(home=tmp_path / "author", db=str(tmp_path / "author" / "audit.db"))


@pytest.fixture
def export(author, tmp_path):
    def export(query="session:s1", name="session.jsonl", settings=author):
        async def write():
            async with open_store(settings) as record:
                pieces = exports.write(record, query, exports.format_of_file(name).name)
                return b"".join([piece async for piece in pieces])

        (tmp_path / name).write_bytes(asyncio.run(write()))
        return tmp_path / name

    return export


@pytest.fixture
def command():
    """Runs a command in this process. Gives its output, or with `code=2` its error."""

    def command(*words, code=0, **options):
        done = CliRunner().invoke(cli, list(map(str, words)), **options)
        if code == 2:
            assert isinstance(done.exception, AuditError), (done.output, done.exception)
            return str(done.exception)
        if not isinstance(done.exception, SystemExit | None):
            raise done.exception
        assert done.exit_code == code, done.output
        return done.stdout

    return command
