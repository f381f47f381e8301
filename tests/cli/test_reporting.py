import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.workspace import COMMAND, manifest, write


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


@pytest.mark.parametrize("command", ["check", "list"])
def test_a_report_never_replaces_the_manifest_or_another_report(persistor, command):
    before = Path("models.yaml").read_text()
    outcome = persistor(command, "--html", "models.yaml")
    assert (outcome.status, "is the manifest" in outcome.err) == (2, True)
    assert Path("models.yaml").read_text() == before
    assert persistor(command, "--html", "report", "--junit", "report").status == 2


def test_names_may_stand_on_both_sides_of_an_option(persistor):
    assert list(persistor("list", "a", "-v", "c").statuses) == ["a", "c"]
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
