import json

import pytest

from tests.features.deps.samples import SIMPLE, advisory, chains, dump, entry, lock, write

CLEAN = lock(entry(needs="web"), web=entry())
IGNORE = '[[ignore]]\nid = "{}"\npackage = "{}"\nreason = "Not reachable"\nexpires = {}\n'


@pytest.mark.parametrize(
    ("files", "source", "cause"),
    [
        ({"requirements.txt": "# Nothing yet\n"}, ".", "requirements.txt lists no packages"),
        ({"requirements.txt": ""}, "requirements.txt", "requirements.txt lists no packages"),
        ({"bom.json": {"bomFormat": "CycloneDX"}}, "bom.json", "bom.json lists no packages"),
        ({"bom.json": {"bomFormat": "CycloneDX", "components": [{"name": "libc"}]}}, "bom.json", "libc has no npm"),
        ({"package.json": {"dependencies": {"a": "github:a/a"}}}, ".", "no dependency of the project"),
        (lock(entry()) | {"package.json": entry(needs="web")}, ".", "package-lock.json is out of date"),
        (lock(entry()), ".", "package-lock.json lists no packages"),
        ({"package.json": {}, "bun.lockb": b"\0"}, ".", "bun.lockb"),
        ({"package.json": {}, "pnpm-lock.yaml": "lockfileVersion: 5.4"}, ".", "only formats 6 and 9"),
        (CLEAN | {"setup.py": ""}, ".", "the Python dependencies"),
        (CLEAN | {"worker/poetry.lock": "<"}, ".", "in worker/, poetry.lock is broken"),
    ],
)
def test_gate_fails_when_it_could_not_look(command, offline, project, files, source, cause):
    result = command(write(project, files) / source, *offline, "--fail-on", "critical")
    assert result.code == 2
    assert cause in result.err.splitlines()[0]


@pytest.mark.parametrize(
    "files",
    [{"package.json": {}}, lock(entry()) | {"package.json": {}}, {"pyproject.toml": '[project]\nname = "app"'}],
)
def test_project_without_dependencies_passes(command, offline, project, files):
    assert command(write(project, files), *offline, "--fail-on", "low").code == 0


def test_nested_projects_are_audited(audited, project):
    write(project / "src/a/b/c", SIMPLE)
    write(project / "src/py", {"requirements.txt": "bad==1.0 --hash=sha256:0"})
    found = [each["packages"][0]["locations"][0]["file"] for each in audited(project)["vulnerabilities"]]
    assert found == ["src/a/b/c/package-lock.json", "src/py/requirements.txt"]


@pytest.mark.parametrize(
    ("files", "record"),
    [
        (lock(entry(name="bad")) | {"package.json": entry(name="bad", private=True)}, "GHSA-1"),
        (lock(entry(name="bad")), "MAL-1"),
        (lock(entry(needs="bad"), {"libs/bad": entry()}, bad={"link": True, "resolved": "libs/bad"}), "GHSA-1"),
    ],
)
def test_local_package_is_not_taken_for_the_registrys(audited, offline, project, files, record):
    dump(offline[1], advisory(record, "bad"))
    assert audited(write(project, files))["vulnerabilities"] == []


def published_with(**config):
    return lock(entry(name="bad")) | {"package.json": entry(name="bad", publishConfig=config)}


def python_project(more):
    return {"pyproject.toml": f'[project]\nname = "bad"\nversion = "1.0.0"\n{more}'}


@pytest.mark.parametrize(
    ("files", "is_sent"),
    [
        (published_with(access="public"), True),
        (published_with(access="restricted"), False),
        (published_with(registry="https://npm.example.com"), True),
        ({"package.json": entry(name="bad", publishConfig={"access": "restricted"})}, False),
        (lock(entry(needs="bad"), {"libs/bad": entry()}, bad={"link": True, "resolved": "libs/bad"}), False),
        (python_project(""), True),
        (python_project('classifiers = ["Private :: Do Not Upload"]'), False),
        (python_project("[tool.uv]\npackage = false"), False),
        (python_project("[tool.pdm]\ndistribution = false"), False),
    ],
)
def test_private_name_is_not_sent_to_osv(command, osv, project, monkeypatch, files, is_sent):
    bodies, answer = [], osv.answer
    monkeypatch.setattr(osv, "answer", lambda path, body: bodies.append(body) or answer(path, body))
    assert command(write(project, files)).code == 0
    assert ('"bad"' in json.dumps(bodies)) == is_sent


def test_registry_copy_of_a_private_name_is_still_reported(audited, offline, project):
    dump(offline[1], advisory("MAL-1", "bad"))
    files = lock(entry(name="bad", needs="web", private=True), web=entry(needs="bad"), bad=entry())
    assert chains(audited(write(project, files))) == ["bad@1.0.0 > web@1.0.0 > bad@1.0.0"]


@pytest.mark.parametrize(
    ("limits", "count"), [(["1.0.0"], 0), (["1.0.1"], 1), (["0.5.0", "*"], 1), (["0.5.0", "3.0.0"], 1)]
)
def test_limit_ends_a_range_without_being_a_fix(audited, offline, project, limits, count):
    dump(offline[1], advisory("GHSA-1", "bad", events=[{"introduced": "0"}, *({"limit": each} for each in limits)]))
    report = audited(write(project, SIMPLE))
    assert [each["packages"][0]["fixed_version"] for each in report["vulnerabilities"]] == [None] * count
    assert report["unaudited"] == []


def test_page_token_may_repeat(command, osv, project):
    osv.script = [(200, {"results": [{"next_page_token": "0"}]})] * 4
    osv.add(advisory("GHSA-1", "bad", events=[{"introduced": "0"}]), "1.0.0")
    assert command(write(project, lock(entry(private=True), bad=entry())), "--fail-on", "low").code == 1


def test_ignore_option_takes_an_alias(command, offline, project):
    dump(offline[1], advisory("GHSA-1", "bad", aliases=["CVE-1"]))
    result = command(write(project, SIMPLE), *offline, "--fail-on", "low", "--ignore", "cve-1", "--ignore", "CVE-2")
    assert result.code == 0
    assert "`GHSA-1` in `bad@1.0.0` (high) is ignored" in result.out
    assert "`CVE-2` matches nothing" in result.out


@pytest.mark.parametrize(
    ("package", "expires", "section", "code"),
    [
        ("bad", "2999-01-01", "ignored", 0),
        ("bad@1.0.0", '"2999-01-01"', "ignored", 0),
        ("bad", "2001-01-01", "expired_ignores", 1),
        ("web", "2999-01-01", "unused_ignores", 1),
    ],
)
def test_ignore_file_holds_for_its_package_until_it_expires(command, offline, project, package, expires, section, code):
    write(project, SIMPLE | {".mcp-audit-ignore.toml": IGNORE.format("GHSA-npm", package, expires)})
    result = command(project, *offline, "--fail-on", "low", "--format", "json")
    report = json.loads(result.out)
    assert result.code == code
    assert [name for name in ("ignored", "expired_ignores", "unused_ignores") if report[name]] == [section]


@pytest.mark.parametrize(
    ("text", "cause"), [('[[ignore]]\nid = "A"', "package"), (IGNORE.format("A", "b", '"1/2/2030"'), "YYYY")]
)
def test_incomplete_ignore_entry_is_an_error(refused, project, text, cause):
    assert cause in refused(write(project, SIMPLE | {".mcp-audit-ignore.toml": text}))


@pytest.mark.parametrize(
    "files",
    [
        {
            "package.json": {"dependencies": {"bad": "file:./lib", "web": "^1"}},
            "pnpm-lock.yaml": "lockfileVersion: '6.0'\noverrides: {web@^1: 1.0.0}\n"
            "dependencies: {bad: {specifier: 'file:./lib', version: 'file:lib'},"
            " web: {specifier: 1.0.0, version: 1.0.0}}\n"
            "packages: {'file:lib': {name: bad, resolution: {directory: lib}}, /web@1.0.0: {}}",
            "lib/package.json": entry(name="bad", needs="web"),
        },
        {
            "pyproject.toml": '[tool.poetry.dependencies]\nbad = { path = "lib" }',
            "poetry.lock": '[[package]]\nname = "bad"\nversion = "1.0"\nsource = { type = "directory", url = "lib" }'
            "\n[metadata]",
            "lib/pyproject.toml": '[tool.poetry]\nname = "bad"\nversion = "1.0"',
        },
    ],
    ids=["pnpm", "poetry"],
)
def test_folder_that_the_lock_covers_is_not_audited_again(audited, project, files):
    report = audited(write(project, files))
    assert (report["vulnerabilities"], report["unaudited"], report["failures"]) == ([], [], [])
