"""The link that a command prints on a terminal."""

import os
import subprocess
import sys

import httpx
import pytest

from mcp_audit.base.settings import state


@pytest.mark.parametrize("command", [["serve"], ["http", "--target", "http://127.0.0.1:1/mcp", "--listen", "0"]])
def test_link_holds_a_code_that_gives_the_token_once(settings, command):
    ours, terminal = os.openpty()
    words = [sys.executable, "-m", "mcp_audit", *command, "--admin-listen", "0"]
    with subprocess.Popen(words, stderr=terminal) as process, open(ours) as screen:
        os.close(terminal)
        try:
            line = next(line for line in screen if line.startswith("Web page"))
            url, code = line.split()[-1].split("/#code=")
            assert state.admin_token(settings) not in line

            def send(method, path, credential):
                headers = {"authorization": f"Bearer {credential}".strip()}
                return httpx.request(method, f"{url}/api/v1/{path}", headers=headers, trust_env=False, timeout=30)

            assert send("GET", "calls", code).status_code == 401
            assert send("POST", "sign-in", "wrong").status_code == 404
            assert send("POST", "sign-in", code).json() == {"token": state.admin_token(settings)}
            assert [send("POST", "sign-in", each).status_code for each in (code, "")] == [404, 404]
        finally:
            process.terminate()
            process.wait(60)
