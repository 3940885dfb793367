"""A word that starts with one hyphen may be an option or a negated term of the filter."""

import pytest

from tests.support import cli
from tests.support.traffic import Traffic


@pytest.fixture(autouse=True)
def calls(settings):
    with Traffic(settings) as traffic:
        for tool in ("order", "note", "search"):
            traffic.call(tool)


@pytest.mark.parametrize(("word", "count"), [("-n1", 1), ("-n0", 3), ("-note", 2), ("-tool:order", 2)])
def test_a_number_may_follow_its_option_without_a_space(word, count):
    assert len(cli.run("calls", "--json", word).stdout.splitlines()) == count


@pytest.mark.parametrize("command", ["export", "check"])
def test_a_file_name_without_a_space_is_refused_as_ambiguous(command):
    done = cli.run(command, "-oout.jsonl", code=2)
    assert not done.stdout and "write -o out.jsonl" in done.stderr


@pytest.mark.parametrize("word", ["-dry-run", "-Dry-Run", "-reason=asked"])
def test_a_long_option_with_one_hyphen_erases_nothing(word):
    assert f"For the option, write -{word}." in cli.run("erase", "order", "-y", word, code=2).stderr
    assert "record/erase" not in cli.run("export", "kind:event").stdout


def test_a_word_that_names_no_file_is_still_excluded():
    exported = cli.run("export", "-order").stdout
    assert "search" in exported and "order" not in exported
