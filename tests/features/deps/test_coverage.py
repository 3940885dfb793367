"""What an audit must not pass over: stale locks, workspace members and further requirements files."""

import pytest

from tests.features.deps.samples import SIMPLE, advisory, chains, dump, entry, lock, write

CLEAN = lock(entry(dependencies={"web": "1.0.0"}), web=entry())
PINNED = "bad==1.0 --hash=sha256:0"
LOCKS = {
    "npm": CLEAN,
    "pnpm": {
        "pnpm-lock.yaml": "lockfileVersion: '6.0'\ndependencies: {web: {specifier: 1.0.0, version: 1.0.0}}\n"
        "packages: {/web@1.0.0: {}}"
    },
    "yarn": {"yarn.lock": 'web@1.0.0:\n  version "1.0.0"\n'},
}
UV = {
    "uv.lock": 'version = 1\n[[package]]\nname = "app"\nsource = { virtual = "." }\ndependencies = [{ name = "web" }]\n'
    'metadata = { requires-dist = [{ name = "web" }] }\n'
    '[[package]]\nname = "web"\nversion = "1.0"\nsource = { registry = "x" }\n'
}


def files_of(report):
    return [place["file"] for each in report["vulnerabilities"] for place in each["packages"][0]["locations"]]


@pytest.mark.parametrize("manager", LOCKS)
@pytest.mark.parametrize(("added", "code"), [({}, 0), ({"bad": "1.0.0"}, 1), ({"bad": "^1"}, 2), ({"web": "^2"}, 2)])
def test_stale_javascript_lock(command, offline, project, manager, added, code):
    write(project, LOCKS[manager] | {"package.json": {"dependencies": {"web": "1.0.0"} | added}})
    assert command(project, *offline, "--fail-on", "low").code == code


@pytest.mark.parametrize(
    ("added", "code"), [("web>=1", 0), ("bad==1.0", 1), ("bad", 2), ("web>=2", 2), ("bad; os_name == 'nt'", 2)]
)
def test_stale_python_lock(command, offline, project, added, code):
    write(project, UV | {"pyproject.toml": f'[project]\nname = "app"\ndependencies = ["web", "{added}"]'})
    assert command(project, *offline, "--fail-on", "low").code == code


WEB = 'name = "web"\nversion = "1.0"\n'
FLAT_LOCKS = {
    "poetry.lock": f"[[package]]\n{WEB}[metadata]\n",
    "pdm.lock": f"[[package]]\n{WEB}[metadata]\n",
    "pylock.toml": f'lock-version = "1.0"\n[[packages]]\n{WEB}',
}


def declaring(added):
    return {"pyproject.toml": f'[project]\nname = "app"\nrequires-python = ">=3.10"\ndependencies = ["web", "{added}"]'}


@pytest.mark.parametrize("file", FLAT_LOCKS)
@pytest.mark.parametrize(
    ("added", "code"),
    [
        ("bad; os_name == 'nt'", 2),
        ("bad==1.0; python_version < '3.11'", 1),
        ("web>=2; python_full_version == '3.12.4'", 2),
        ("bad; python_version < '3.10' or 'bsd' in sys_platform", 2),
        ("bad; python_version < '3.10' and os_name == 'nt'", 0),
        ("web<1; python_version < '3.10'", 0),
    ],
)
def test_a_marker_excuses_only_what_no_supported_python_needs(command, offline, project, file, added, code):
    write(project, {file: FLAT_LOCKS[file]} | declaring(added))
    assert command(project, *offline, "--fail-on", "low").code == code


@pytest.mark.parametrize("pythons", [">3.12.1,<3.12.9", "==3.14.0rc1"])
@pytest.mark.parametrize("added", ["bad", "bad; os_name == 'nt'"])
def test_a_narrow_range_of_pythons_excuses_nothing(command, offline, project, pythons, added):
    manifest = declaring(added)["pyproject.toml"].replace(">=3.10", pythons)
    write(project, {"poetry.lock": FLAT_LOCKS["poetry.lock"], "pyproject.toml": manifest})
    assert command(project, *offline, "--fail-on", "low").code == 2


@pytest.mark.parametrize(
    "limited",
    [
        {"pylock.toml": 'created-by = "pip"\n' + FLAT_LOCKS["pylock.toml"]},
        {"pylock.toml": "environments = ['os_name == \"posix\"']\n" + FLAT_LOCKS["pylock.toml"]},
        {"pdm.lock": FLAT_LOCKS["pdm.lock"] + 'targets = [{platform = "manylinux_2_17_x86_64"}]'},
    ],
)
@pytest.mark.parametrize(("added", "code"), [("bad; os_name == 'nt'", 0), ("bad; python_version >= '3.8'", 2)])
def test_a_lock_for_one_platform_may_lack_what_another_needs(command, offline, project, limited, added, code):
    write(project, limited | declaring(added))
    assert command(project, *offline, "--fail-on", "low").code == code


@pytest.mark.parametrize(
    ("condition", "code"), [('python = "<3.10"', 0), ('python = "~3.11"', 2), ('markers = "?"', 2)]
)
def test_poetrys_own_conditions(command, offline, project, condition, code):
    manifest = f'[tool.poetry.dependencies]\npython = "^3.10"\nweb = "*"\nbad = {{version = "*", {condition}}}'
    write(project, {"poetry.lock": FLAT_LOCKS["poetry.lock"], "pyproject.toml": manifest})
    assert command(project, *offline, "--fail-on", "low").code == code


@pytest.mark.parametrize("member", ["packages/build", "docs/site", ".tools/x"])
def test_declared_member_is_audited_in_any_folder(audited, project, member):
    write(project, CLEAN | {"pnpm-workspace.yaml": f"packages: ['{member}']"})
    write(project / member, SIMPLE | {"package.json": {}})
    assert files_of(audited(project)) == [f"{member}/package-lock.json"]


@pytest.mark.parametrize("folder", ["tests/e2e", "test", "fixtures", "servers/docs", "build", "dist"])
@pytest.mark.parametrize("files", [SIMPLE, {"requirements.txt": PINNED}])
def test_gate_looks_into_a_folder_of_any_name(command, offline, project, folder, files):
    write(write(project, CLEAN) / folder, files)
    assert command(project, *offline, "--fail-on", "low").code == 1
    assert command(project, *offline, "--fail-on", "low", "--exclude", folder).code == 0


@pytest.mark.parametrize(
    ("name", "dev"), [("requirements.txt", False), ("requirements-prod.txt", False), ("requirements/test.txt", True)]
)
def test_requirements_beside_a_lock_are_audited(audited, project, name, dev):
    report = audited(write(project, UV | {name: PINNED}))
    assert (files_of(report), report["vulnerabilities"][0]["dev_only"]) == ([name], dev)
    assert report["upgrades"][0]["edit"] == f"In {name}, require bad 2.0.0, and install again."


@pytest.mark.parametrize("options", [("examples", "requirements/"), ("./*/demo", "requirements/prod.txt")])
def test_exclude_leaves_out_folders_and_files(audited, project, options):
    write(project, CLEAN | {"examples/demo/poetry.lock": "<", "requirements/prod.txt": PINNED})
    report = audited(project, *(f"--exclude={each}" for each in options))
    assert (report["failures"], report["vulnerabilities"]) == ([], [])


def test_nested_empty_requirements_and_ignore_file_are_noted(audited, project):
    files = {"demo/requirements.txt": "# None\n", "demo/.mcp-audit-ignore.toml": ""}
    report = audited(write(project, CLEAN | files), "--fail-on", "low")
    assert all(name in " ".join(report["notes"]) for name in files)


def test_local_archive_gets_no_malware_record(audited, offline, project):
    dump(offline[1], advisory("MAL-1", "bad"), advisory("GHSA-1", "bad"))
    report = audited(write(project, lock(entry(needs="bad"), bad=entry(resolved="file:bad.tgz"))))
    assert [each["id"] for each in report["vulnerabilities"]] == ["GHSA-1"]


@pytest.mark.parametrize(("vendor", "count"), [("npm", 0), ("other", 1)])
def test_workspace_member_in_npm_sbom_gets_no_malware_record(audited, offline, project, vendor, count):
    dump(offline[1], advisory("MAL-1", "bad"))
    components = [{"purl": "pkg:npm/bad@1.0.0"}, {"purl": "pkg:npm/web@1.0.0", "hashes": [{"alg": "SHA-512"}]}]
    bom = {"bomFormat": "CycloneDX", "metadata": {"tools": [{"vendor": vendor}]}, "components": components}
    assert len(audited(write(project, {"bom.json": bom}) / "bom.json")["vulnerabilities"]) == count


@pytest.mark.usefixtures("needs_npm")
def test_member_without_a_lock_is_located_in_its_own_manifest(audited, project, registry):
    registry.npm("bad", "1.0.0")
    files = {"package.json": {}, "pnpm-workspace.yaml": "packages: [a]", "a/package.json": entry(name="a", needs="bad")}
    report = audited(write(project, files))
    assert (files_of(report), chains(report)) == (["a/package.json"], ["a@1.0.0 > bad@1.0.0"])
    write(project, LOCKS["pnpm"])  # The member is newer than this lock.
    assert audited(project)["upgrades"][0]["command"].startswith("pnpm ")
