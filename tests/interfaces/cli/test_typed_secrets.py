"""A secret that is typed in the wrong place is neither repeated nor stored, and the error still explains itself."""

import asyncio

import pytest
from click.testing import CliRunner

from mcp_audit.base.settings import state
from mcp_audit.interfaces.cli.main import cli
from tests.interfaces.api.test_access_log import entries, pay
from tests.interfaces.api.test_readers import serving
from tests.support.cli import run
from tests.support.traffic import Traffic

TOKENS = {
    "github": "ghp" + "_" + "aB3dE6gH9" * 4,
    "lower case": "shp" + "at_" + "0f3a9c7e" * 4,
    "no known form": "q7Zr" + "X2mK9vTb4LwP8nYc3HdF" * 5,
}
tokens = pytest.mark.parametrize("token", TOKENS.values(), ids=list(TOKENS))


def error_of(*words):
    done = CliRunner().invoke(cli, words)
    assert done.exit_code, words
    return done.output + str(done.exception)


@tokens
def test_a_token_in_place_of_an_id_is_not_repeated_or_logged(settings, token):
    pay(settings)
    for line in (
        *("show {}", "follow {}", "prune --yes --session {}", "checkpoint --session={}", "diff s1 {}"),
        *("replay {}", "approve {}", "dismiss {} --reason no", "calls -n {}", "show 1 {}", "{}", "calls status:{}"),
    ):
        said = error_of(*line.format(token).split())
        assert token[8:30].lower() not in said.lower(), line
    assert token[8:30] not in str(asyncio.run(entries(settings)))


def test_the_admin_token_is_not_repeated(settings):
    pay(settings)
    said = run("show", state.admin_token(settings), code=2).stderr
    assert said == "mcp-audit: There is no call '[hidden]'. List them with: mcp-audit calls\n"


def test_a_token_is_not_repeated_when_the_settings_are_broken(settings):
    pay(settings)
    (settings.home / "config.toml").write_text("[")
    assert "'[hidden]' is not a valid integer" in error_of("calls", "-n", TOKENS["github"])


@pytest.mark.parametrize("given", ["s99", "4bf92f3577b34da6a3ce929d0e0e4736", "getUserProfileByNameV2Beta"])
def test_an_ordinary_id_is_repeated(settings, given):
    pay(settings)
    assert f"'{given}'" in error_of("checkpoint", "--session", given)


@tokens
async def test_the_api_does_not_repeat_or_log_a_token(settings, token):
    pay(settings)
    async with serving(settings) as client:
        for path in ("calls/{}", "sessions/{}", "frames/{}", "trails/{}", "calls?limit={}", "calls?{}=1"):
            answer = await client.get(path.format(token), headers=client.admin)
            assert answer.status_code in (400, 404) and token[8:30] not in answer.text, path
    assert token[8:30] not in str(await entries(settings))


@tokens
def test_a_token_within_a_term_is_not_logged(settings, token):
    pay(settings)
    kept = "tool:getUserProfileByNameV2Beta,task-management-list-overview caller:00u1aB2cD3eF4gH5iJ6k"
    for query in (f"tool:x{token}*", f"-server:a,{token}", f"x{token}", kept):
        assert CliRunner().invoke(cli, ["stats", query]).exit_code == 0
    assert [data["q"] for _, data in asyncio.run(entries(settings))] == ["[hidden]"] * 3 + [kept]


@pytest.mark.parametrize("secret", ["0f3a9c7e" * 4, "Hunt" + "er7Qz9x"], ids=["hex", "password"])
def test_a_recorded_secret_of_no_known_form_is_not_logged(settings, secret):
    with Traffic(settings) as traffic:
        traffic.call("sign_in", {"api_key": secret})
    other = secret.replace("7", "8")
    for line in ("show {}", "calls tool:{}", "calls since:{}", "calls caller:a,{}", "calls arg.who:*{}*"):
        for value in (secret, other):
            CliRunner().invoke(cli, line.format(value).split())
    logged = str(asyncio.run(entries(settings)))
    assert secret not in logged and f"tool:{other}" in logged


@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ('"password": "hunter2xyz"', "Quotes go around a value"),
        ('"password":"hunter2xyz"', "Quotes go around a value"),
        ("tool:a password=hunter2xyz", "There is no key 'password'"),
        ("tool:a token: hunter2xyz", "There is no key 'token'"),
    ],
)
def test_a_bad_filter_keeps_its_explanation_and_loses_its_secret(settings, query, advice):
    said = error_of("calls", query)
    assert advice in said and "hunter2xyz" not in said
