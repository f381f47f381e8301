"""The workflows in docs/guides/guard-a-model.md."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from junitparser import JUnitXml

from tests.doc_blocks import blocks, save_if_a_file
from tests.workspace import manifest, nudged, save_dense, tree, write

REVIEW, WORKFLOW = [text for _, text in blocks("guides/guard-a-model.md") if "\njobs:" in text]
MANIFEST = "models: [{name: scale, builder: 'scale.py:scale'}]\n"
# It reads a file of an installed library, so a change there moves values as an upgrade would.
BUILDER = """
import pathlib, tensorflow as tf

def scale():
    factor = float(pathlib.Path(__file__).with_name("site-packages").joinpath("factor").read_text())
    return tf.function(lambda x: x * factor).get_concrete_function(tf.TensorSpec([4], name="x"))
"""
COMMIT = "git add golden && git -c user.name=test -c user.email=test@example.org commit -qm golden"


def shell(script, check=True):
    return subprocess.run(["bash", "-ec", script], check=check).returncode


def night(persistor):
    """The exit status of each step after the installation."""
    steps = yaml.safe_load(WORKFLOW)["jobs"]["regenerate"]["steps"]
    _, regenerate, compare = (step["run"] for step in steps if "run" in step)
    program, *words = shlex.split(os.path.expandvars(regenerate))
    assert program == "persistor"
    return persistor(*words).status, shell(compare, check=False)


def test_the_workflow_passes_actionlint(tmp_path, monkeypatch):
    if not shutil.which("actionlint"):
        pytest.skip("no actionlint on PATH; conda-forge has it")
    monkeypatch.chdir(tmp_path)
    subprocess.run(["actionlint", *map(save_if_a_file, (REVIEW, WORKFLOW))], check=True)


def test_the_workflow_fails_only_when_a_golden_moves_or_is_out_of_date(persistor, monkeypatch):
    (summary := Path("summary").absolute()).touch()
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    Path("models.yaml").write_text(MANIFEST)
    Path("scale.py").write_text(BUILDER)
    write("site-packages/factor", "2")
    assert persistor("generate").status == 0
    shell(f"git init -q && {COMMIT}")
    assert night(persistor) == (0, 0)

    write("site-packages/factor", "3")
    assert night(persistor) == (1, 0)
    assert JUnitXml.fromfile("reports/junit.xml").failures == 1
    assert "1 of 1 did not pass" in Path("reports/goldens.html").read_text(encoding="utf-8")
    assert "| **failed** | `scale` |" in summary.read_text()

    Path("models.yaml").write_text(MANIFEST.replace("name: scale", "name: renamed"))
    assert night(persistor) == (0, 1)
    shell(f"git reset -q --hard && git apply reports/golden.patch && {COMMIT}")
    assert night(persistor) == (0, 0)
    assert [path.name for path in Path("golden").glob("[!.]*")] == ["renamed"]


def test_the_patch_restores_the_files_that_git_lfs_tracks(persistor, monkeypatch):
    if not shutil.which("git-lfs"):
        pytest.skip("no git-lfs on PATH; conda-forge has it")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(Path("summary").absolute()))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(Path("gitconfig").absolute()))
    entry = "name: {}, model: {}.pb, storage: binary"
    save_dense("same.pb"), save_dense("moved.pb")
    kept = [entry.format("same", "same"), entry.format("moved", "moved")]
    manifest(*kept, entry.format("old", "same"))
    persistor("generate")
    [(_, set_up)] = blocks("reference/large-models.md")
    shell(f"git init -q\n{set_up}{COMMIT}\ngit clone -q . laptop")
    os.utime("golden/same/frozen_model.pb")
    assert night(persistor) == (0, 0)

    save_dense("moved.pb", nudged())
    manifest(*kept, entry.format("'new [1]'", "moved"))
    assert night(persistor) == (0, 1)
    assert "golden/same/" not in Path("reports/golden.patch").read_text()
    shell(f"cd laptop && git apply ../reports/golden.patch && {COMMIT} && git lfs fsck --pointers")
    assert tree("laptop/golden") == tree("golden")


def test_no_action_runs_on_a_deprecated_node():
    first_on_node_24 = {"checkout": 5, "setup-python": 6, "cache": 5, "upload-artifact": 6}
    used = dict(re.findall(r"uses: actions/(.+)@v(\d+)", REVIEW + WORKFLOW))
    assert all(int(used[action]) >= first for action, first in first_on_node_24.items())
