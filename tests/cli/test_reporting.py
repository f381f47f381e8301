import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.stored_fixtures import store
from tests.workspace import COMMAND, manifest, run_python, tree, write


@pytest.fixture(autouse=True)
def entries(persistor):
    write("m.pb", "never opened")
    manifest(*(f"name: {name}, model: m.pb" for name in "abc"))


def test_a_report_goes_into_a_pipe_and_does_not_replace_it(persistor):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        persistor("check", "--json", "pipe")
        assert len(json.load(reader)["results"]) == 3
    assert Path("pipe").is_fifo()


REPORTS = ["--json", "--junit", "--html", "--markdown"]


@pytest.mark.parametrize("option", REPORTS)
@pytest.mark.parametrize("command", [["check"], ["list"], ["diff", "golden", "golden"]])
def test_a_report_replaces_no_file_of_the_users(persistor, command, option):
    store("golden/a", predictions={"y": [1.0]})
    write("notes.json", '{"version": 1}')
    Path("link").symlink_to("m.pb")
    before = tree(".")
    for path in (
        "models.yaml",
        "m.pb",
        "notes.json",
        "link",
        "golden/a/fixture.json",
        "golden/a/x",
    ):
        outcome = persistor(*command, option, path)
        assert (outcome.status, f"{option}: {path}" in outcome.err) == (2, True)
    assert tree(".") == before


@pytest.mark.parametrize("option", REPORTS)
def test_a_report_replaces_an_empty_file_or_an_earlier_report_of_its_kind(persistor, option):
    Path("report").touch()
    for name in "ab":
        assert persistor("list", name, option, "report").status == 0
    other = REPORTS[REPORTS.index(option) - 1]
    assert persistor("list", other, "report").status == 2


def test_a_link_to_itself_gives_a_message(persistor):
    Path("loop").symlink_to("loop")
    outcome = persistor("diff", "loop", "--rev", "HEAD")
    assert outcome.status != 0 and outcome.err.startswith("persistor: ")


def test_two_reports_cannot_share_a_file(persistor):
    assert persistor("list", "--html", "report", "--junit", "report").status == 2


@pytest.mark.parametrize(
    "words",
    [
        ["list", "-j", "2"],
        ["list", "--rtol", "1"],
        ["diff", "a", "b", "--fetch"],
        ["calibrate", "--atol", "1"],
        ["reduce", "a", "--runtime", "xla", "-o", "b", "-j", "2"],
    ],
)
def test_a_command_refuses_an_option_that_it_does_not_use(persistor, words):
    outcome = persistor(*words)
    assert (outcome.status, "unrecognized arguments" in outcome.err) == (2, True)


def test_help_imports_no_command():
    done = run_python("""
        import contextlib, sys
        from persistor.cli import main
        with contextlib.suppress(SystemExit):
            main(["--help"])
        print("numpy" in sys.modules)
    """)
    assert "generate" in done.stdout and done.stdout.endswith("False\n")


def test_names_may_stand_on_both_sides_of_an_option(persistor):
    assert list(persistor("list", "a", "--fetch", "c").statuses) == ["a", "c"]
    assert persistor("list", "a", "--forse", "c").status == 2


def test_listing_no_entry_exits_1(persistor):
    manifest()
    assert persistor("list").status == 1


@pytest.mark.parametrize("entry", ["name: café, model: m.pb", "name: a, model: café.pb"])
def test_a_locale_that_cannot_spell_a_path_is_named_as_the_cause(entry):
    write("café.pb", "never opened")
    manifest(entry)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [*COMMAND, "generate"], env=os.environ | ascii_only, capture_output=True, text=True
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "Set PYTHONUTF8=1" in done.stdout + done.stderr
