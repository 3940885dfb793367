"""The official TypeScript SDK, servers and conformance suite, as `npm install` in tests/node leaves them."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "node"
"""Scripts that import the SDK stand here."""


@cache
def _major():
    found = shutil.which("node")
    return int(subprocess.check_output([found, "-p", "parseInt(process.versions.node)"])) if found else 0


def node():
    """The path of Node. Skips the test without it or the packages."""
    if _major() < 22 or not (FOLDER / "node_modules").exists():
        pytest.skip("Needs Node 22 or newer, and: npm install --prefix tests/node")
    return shutil.which("node")


def package(name, *arguments):
    """The command that runs `server-everything`, `server-filesystem` or `conformance`."""
    return [node(), str(FOLDER / "node_modules" / "@modelcontextprotocol" / name / "dist" / "index.js"), *arguments]
