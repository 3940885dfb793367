import json
import os
import shutil
import subprocess

import pytest

from tests.ops.stack import ROOT


@pytest.fixture(scope="session")
def compose(tmp_path_factory):
    """compose.yaml as Compose understands it, given some variables. A copy is read, away from the user's own .env."""
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not installed")
    folder = tmp_path_factory.mktemp("compose")
    shutil.copy(ROOT / "compose.yaml", folder)

    def resolve(**variables):
        command = ["docker-compose", "config", "--format", "json"]
        done = subprocess.run(command, cwd=folder, env={"PATH": os.environ["PATH"], **variables}, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        return json.loads(done.stdout.decode().replace(str(folder), str(ROOT)))["services"]

    return resolve
