"""A fixture's name, and the lines that list it, do not depend on which folder is replayed."""

import json

import pytest

from persistor.jobs.fixture_names import NamedFixtures
from persistor.jobs.known_failures import KnownFailures, Scope, with_known_failures
from persistor.reports.sentences import sentence
from persistor.results import Result, Status
from persistor.runtimes.spec import RuntimeSpec


@pytest.fixture
def root(tmp_path):
    recipes = {
        **{
            f"ops/{name}": {"model": {"suite": name}}
            for name in ("Abs/values", "Abs/empty", "Cos/values")
        },
        "golden/net": {"name": "net"},
        "golden/old/net": {"name": "old/net"},
        "golden/renamed": {"name": "first"},
        "published/trig/sin": None,
        "published/erf": None,
    }
    for path, recipe in recipes.items():
        (tmp_path / path).mkdir(parents=True)
        (tmp_path / path / "fixture.json").write_text(json.dumps({"recipe": recipe}))
    return tmp_path


def known(text, folder, *runtimes):
    return KnownFailures(text, "known.txt", Scope(NamedFixtures.under(folder), runtimes))


@pytest.mark.parametrize("folder", ["", "ops", "ops/Abs", "ops/Abs/values", "ops/Cos/../Abs"])
def test_name_is_the_same_from_every_folder(root, folder):
    assert NamedFixtures.under(root / folder)["Abs/values"].samefile(root / "ops/Abs/values")


def test_fixture_without_a_recorded_name_goes_by_its_path(root):
    assert list(NamedFixtures.under(root / "golden")) == ["net", "old/net", "renamed"]
    assert list(NamedFixtures.under(root / "published/trig/sin")) == ["sin"]


def test_two_copies_of_a_fixture_go_by_their_paths(root):
    (root / "golden/Abs/values").mkdir(parents=True)
    (root / "golden/Abs/values/fixture.json").hardlink_to(root / "ops/Abs/values/fixture.json")
    assert {"golden/Abs/values", "ops/Abs/values"} < set(NamedFixtures.under(root))


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("Abs/values", "ops/Abs/values", {"Abs/values"}),
        (".", "ops/Abs/values", {"Abs/values"}),
        ("values", "ops/Abs", {"Abs/values"}),
        ("ops/Abs/values", "", {"Abs/values"}),
        ("ops/Abs/values", "ops", {"Abs/values"}),
        ("empty", "ops", {"Abs/empty"}),
        ("val*", "ops/Abs", {"Abs/values"}),
        ("trig/sin", "published/trig", {"sin"}),
        ("trig/*", "published/trig/sin", {"sin"}),
        ("sin", "published", {"trig/sin"}),
        ("Cos/values", "ops/Abs", set()),
        ("Cos/*", "ops/Abs", set()),
        ("erf", "published/trig", set()),
        ("net", "golden/old", set()),
    ],
)
def test_line_finds_its_fixture_and_one_elsewhere_gets_no_warning(root, line, folder, names):
    lines = known(line, root / folder)
    assert (lines.lines[0].fixtures, lines.warnings) == (names, [])


@pytest.mark.parametrize("line", ["values", ".", "Tan/values", "Tan/*"])
def test_line_that_is_ambiguous_or_wrong_gets_a_warning(root, line):
    assert len(known(line, root / "ops").warnings) == 1


@pytest.mark.parametrize(("line", "is_outdated"), [("*/values", False), ("Cos/*", True)])
def test_glob_is_outdated_only_if_all_its_fixtures_were_replayed(root, line, is_outdated):
    passed = (Result(name, Status.PASSED) for name in ["Cos/values"])
    [result] = with_known_failures(passed, known(line, root / "ops/Cos"))
    assert result.unexpected_pass == is_outdated


def test_only_takes_the_name_or_the_path(root):
    fixtures = NamedFixtures.under(root)
    assert list(fixtures.select(["Abs/empty", "ops/Cos"])) == ["Abs/empty", "Cos/values"]


@pytest.mark.parametrize(
    ("written", "spec"),
    [
        ("cmd:python serve.py", RuntimeSpec("cmd:python3 ./serve.py")),
        ("./importer.py:run", RuntimeSpec("importer.py:run")),
        ("cmd:node serve.js", RuntimeSpec("acme", plain_name="cmd:node serve.js")),
    ],
)
def test_line_applies_to_another_spelling_of_its_runtime(root, written, spec):
    failure = Result("Abs/values", Status.FAILED, runtime=spec.name)
    assert known(f"Abs/values [{written}]", root, spec).excuse(failure)
    both = f"Abs/values [{written}]\nAbs/empty [{spec.name}]"
    assert not known(both, root, spec).excuse(failure)


def test_failure_listed_only_for_another_runtime_gets_a_warning(root):
    spec = RuntimeSpec("cmd:pypy serve.py")
    lines = known("Abs/values [cmd:python serve.py]", root, spec)
    passed = Result("Abs/values", Status.PASSED, runtime=spec.name)
    assert not lines.other_runtime_warnings([passed])
    failure = Result("Abs/values", Status.FAILED, runtime=spec.name)
    [warning] = lines.other_runtime_warnings([failure])
    assert "known.txt:1: this line is for the runtime 'cmd:python serve.py'" in sentence(warning)
