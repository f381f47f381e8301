import json
import os
from pathlib import Path

import pytest

from tests.workspace import manifest, write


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
