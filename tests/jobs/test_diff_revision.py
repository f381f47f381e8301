import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from persistor.compare import Tolerance
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.record import PYTHON, Provenance
from persistor.fixtures.store import StorageForm, Store
from tests.workspace import tree

Y = np.float32([1, 2, 3, 4])


def git(*words):
    subprocess.run(["git", *words], check=True, capture_output=True)


def commit():
    git("add", "--all")
    git("-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "goldens")


def put(name, root="golden", form=None, tolerance=None, **outputs):
    outputs = outputs or {"y": Y}
    tolerances = dict.fromkeys(outputs, tolerance or Tolerance())
    fixture = FixtureData({"x": Y}, outputs, graph=b"\n\x00", tolerances=tolerances)
    store = Store(Path(root).absolute(), PYTHON)
    store.put(name, fixture, Provenance(), {}, form or StorageForm())


@pytest.fixture(autouse=True)
def repository(persistor, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    git("init", "-q")


def test_added_removed_and_changed_fixtures_are_told_apart(persistor):
    for name in ("same", "moved", "nudged", "loosened", "removed"):
        put(name)
    commit()
    put("moved", y=Y + np.float32([0, 0, 0, 0.5]), z=Y)
    put("nudged", y=Y * np.float32(1.00001))
    put("loosened", tolerance=Tolerance(rtol=0.5))
    put("added")
    shutil.rmtree("golden/removed")
    git("add", "golden/added")
    before = tree(".")
    outcome = persistor("diff", "golden", "--rev", "HEAD")
    assert tree(".") == before
    assert outcome.status == 1
    told = {result["name"]: (result["status"], result["message"]) for result in outcome.results}
    assert told.pop("nudged")[1].endswith("within tolerance.")
    assert told == {
        "same": ("passed", ""),
        "added": ("failed", "added since HEAD."),
        "removed": ("failed", "removed since HEAD."),
        "loosened": ("failed", "The tolerance of y was loosened: rtol unset is now 0.5."),
        "moved": ("failed", "y: 1 of 4 values differ, by up to 0.5 (0.125 relative).\nz: added."),
    }
    changes = {t["name"]: (t["change"], t["max_abs"]) for t in outcome["moved"]["tensors"]}
    assert changes == {"y": ("moved", 0.5), "x": ("same", 0), "z": ("added", None)}


def test_loosening_the_tolerance_does_not_hide_a_move(persistor):
    put("m")
    commit()
    put("m", tolerance=Tolerance(atol=9), y=Y + 1)
    assert persistor("diff", "golden", "--rev", "HEAD").statuses == {"m": "failed"}


def test_a_tightened_tolerance_passes_and_a_removed_record_does_not(persistor):
    put("tightened"), put("bare")
    commit()
    put("tightened", tolerance=Tolerance(rtol=0))
    Path("golden/bare/fixture.json").unlink()
    outcome = persistor("diff", "golden", "--rev", "HEAD")
    assert outcome.statuses == {"bare": "failed", "tightened": "passed"}


def test_allow_changes_still_fails_for_damage(persistor):
    put("m")
    commit()
    put("m", y=-Y), put("new")
    assert persistor("diff", "golden", "--rev", "HEAD", "--allow-changes").status == 0
    Path("golden/m/y.prediction.csv").write_text("9\n" * 4)
    assert persistor("diff", "golden", "--rev", "HEAD", "--allow-changes").status == 1


class TestSubmodule:
    @pytest.fixture(params=["golden", "golden/part"])
    def submodule(self, request, monkeypatch):
        """The golden moved since the outer HEAD~1, and not since the submodule's own HEAD~1."""
        Path(request.param).mkdir(parents=True)
        git("-C", request.param, "init", "-q")
        for step, values in enumerate([Y, -Y, -Y]):
            put("m", request.param, y=values)
            Path(request.param, "notes").write_text(str(step))
            with monkeypatch.context() as inside:
                inside.chdir(request.param)
                commit()
            if step == 0:
                git("submodule", "add", f"./{request.param}", request.param)
            if step != 1:
                commit()
        return request.param

    def test_the_revision_is_the_one_that_the_outer_repository_pinned(self, persistor, submodule):
        for folder in ("golden", f"{submodule}/m", "."):
            [result] = persistor("diff", folder, "--rev", "HEAD~1").results
            assert (result["status"], "4 of 4 values differ" in result["message"]) == (
                "failed",
                True,
            )
            assert persistor("diff", folder, "--rev", "HEAD").status == 0

    def test_from_inside_it_the_revision_is_its_own(self, persistor, submodule, monkeypatch):
        monkeypatch.chdir(submodule)
        assert persistor("diff", ".", "--rev", "HEAD~1").statuses == {"m": "passed"}

    def test_a_commit_that_was_not_fetched_is_named(self, persistor, submodule):
        shutil.rmtree(f"{submodule}/.git")
        assert "git submodule update --init" in persistor("diff", "golden", "--rev", "HEAD").err
        git("-C", submodule, "init", "-q")
        assert f"git -C {submodule} fetch" in persistor("diff", "golden", "--rev", "HEAD").err


def test_folder_below_the_root_from_anywhere(persistor, monkeypatch):
    put("m", "a [1]/gölden")
    put("other", "a [1]/gölden2")
    commit()
    put("m", "a [1]/gölden", y=-Y)
    commit()
    monkeypatch.setenv("GIT_DIR", str(Path(".git").absolute()))  # As in a hook.
    monkeypatch.chdir("a [1]/gölden2")
    assert persistor("diff", "../gölden", "--rev", "HEAD").statuses == {"m": "passed"}
    assert persistor("diff", "../gölden/m", "--rev", "HEAD~1").statuses == {"m": "failed"}
    shutil.rmtree("../gölden")
    assert persistor("diff", "../gölden", "--rev", "HEAD")["m"]["message"] == "removed since HEAD."


def test_one_binary_case_finds_the_graph_that_it_shares(persistor):
    form = StorageForm(binary=True, shares_graph=True)
    put("entry/cat", form=form)
    commit()
    assert persistor("diff", "golden/entry/cat", "--rev", "HEAD").statuses == {"cat": "passed"}
    put("entry/cat", form=form, y=Y * np.nan)
    assert "NaN" in persistor("diff", "golden", "--rev", "HEAD")["entry/cat"]["message"]


def test_autocrlf_does_not_damage_the_copy(persistor):
    put("m")
    Path("golden/.gitattributes").unlink()
    git("config", "core.autocrlf", "true")
    commit()
    assert persistor("diff", "golden", "--rev", "HEAD").statuses == {"m": "passed"}


def test_git_lfs_gives_the_old_values_or_the_remedy(persistor):
    if not shutil.which("git-lfs"):
        pytest.skip("no git-lfs on PATH; conda-forge has it")
    git("lfs", "install", "--local")
    git("lfs", "track", "*.npy", "*.pb")
    put("m", form=StorageForm(binary=True))
    commit()
    put("m", form=StorageForm(binary=True), y=Y + 2)
    assert "by up to 2" in persistor("diff", "golden", "--rev", "HEAD")["m"]["message"]
    git("lfs", "uninstall", "--local")
    assert "git lfs fetch" in persistor("diff", "golden", "--rev", "HEAD").err


def test_damage_in_the_revision_is_named_as_git_names_it(persistor):
    put("m")
    Path("golden/m/y.prediction.csv").write_text("one\n")
    commit()
    put("m")
    assert "HEAD:golden/m/y.prediction.csv" in persistor("diff", "golden", "--rev", "HEAD").out


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["golden", "--rev", "mian"], "git knows no commit 'mian'"),
        (["golden", "--rev=--all"], "git knows no commit"),
        (["golden", "--rev", "HEAD..HEAD"], "git knows no commit"),
        (["golden", "--rev", ""], "git knows no commit"),
        (["goldne", "--rev", "HEAD"], "Did you mean 'golden'"),
        (["golden"], "two folders, or one folder and --rev"),
        (["golden", "golden", "--rev", "HEAD"], "two folders, or one folder and --rev"),
    ],
)
def test_wrong_arguments_are_named(persistor, words, told):
    put("m")
    commit()
    outcome = persistor("diff", *words)
    assert (outcome.status, told in outcome.err) == (2, True)


def test_no_repository_and_no_git_are_named(persistor, monkeypatch, tmp_path):
    put("m")
    shutil.rmtree(".git")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    assert "be in a git repository" in persistor("diff", "golden", "--rev", "HEAD").err
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not on PATH" in persistor("diff", "golden", "--rev", "HEAD").err


@pytest.mark.parametrize("folder", ["golden", "golden/m", "alias/m"])
@pytest.mark.parametrize("is_still_a_link", [True, False])
def test_a_committed_link_is_followed_as_it_was_at_the_revision(persistor, folder, is_still_a_link):
    put("m", "v1"), put("m", "v2", y=Y + 1)
    Path("golden").symlink_to("v1")
    commit()
    Path("alias").symlink_to("golden")
    assert persistor("diff", folder, "--rev", "HEAD").status == 0
    Path("golden").unlink()
    Path("golden").symlink_to("v2") if is_still_a_link else shutil.copytree("v2", "golden")
    [result] = persistor("diff", folder, "--rev", "HEAD").results
    assert (result["status"], "y: 4 of 4 values differ" in result["message"]) == ("failed", True)


def test_a_committed_link_out_of_the_repository_has_no_history(persistor, tmp_path_factory):
    put("m", outside := tmp_path_factory.mktemp("outside"))
    git("init", "-q", outside)
    Path("golden").symlink_to(outside)
    commit()
    outcome = persistor("diff", "golden", "--rev", "HEAD")
    assert (outcome.status, "leads out of the repository" in outcome.text) == (2, True)
