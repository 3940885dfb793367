"""Seals do not depend on which columns the tables have today."""

import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import mcp_audit
from tests.fixtures.make import FOLDER
from tests.support.cli import run

VERIFY = """
import mcp_audit.protocol.rows as rows
from mcp_audit.__main__ import main
assert all("added" in row.__struct_fields__ for row in (rows.SessionRow, rows.CallRow, rows.FrameRow))
import sys
for options in ([], ["--proof", sys.argv[1]]):
    sys.argv[1:] = ["verify", "--checkpoint", "checkpoint.jsonl", *options]
    try:
        main()
    except SystemExit as end:
        assert not end.code
"""


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
    assert count == 3
    path.write_text(text)


def test_the_released_record_checkpoint_and_proof_verify_after_a_column_is_added(tmp_path, home):
    shutil.unpack_archive(FOLDER / "0.1.0.zip", tmp_path)
    run("calls")
    with closing(sqlite3.connect(home / "audit.db")) as database:
        for table in ("sessions", "calls", "frame_rows"):
            database.execute(f"ALTER TABLE {table} ADD COLUMN added TEXT")
            database.execute(f"UPDATE {table} SET added = 'new'")
        found = database.execute("SELECT sql FROM sqlite_master WHERE tbl_name = 'frames' ORDER BY type DESC")
        view, *triggers = (statement for (statement,) in found)
        database.executescript("DROP VIEW frames; " + re.sub(r"\s+FROM frame_rows", ", added FROM frame_rows", view))
        for trigger in triggers:
            database.execute(
                trigger.replace(" payload)", " payload, added)").replace(".payload)", ".payload, NEW.added)")
            )
    package = shutil.copytree(Path(mcp_audit.__file__).parent, tmp_path / "mcp_audit")
    edit(
        package / "protocol/rows.py",
        r"(class (?:Session|Call|Frame)Row\b.*?)\n\n\n",
        r"\1\n    added: str | None = None\n\n\n",
    )
    edit(
        package / "record/store/schema/traffic.py",
        r'(Index\("(?:sessions|calls|frames)_by_time")',
        r'Column("added", Text), \1',
    )

    command = [sys.executable, "-c", VERIFY, FOLDER / "0.1.0.proof.jsonl"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The record verifies" in done.stdout and "The proof verifies" in done.stdout
    assert done.stdout.count("passes through 1 checkpoint") == 2
