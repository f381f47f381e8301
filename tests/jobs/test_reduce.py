import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from persistor import load_fixture
from tests.planted import IMPORTERS, importer, seeded, write_fixture


@pytest.fixture
def case(tmp_path):
    def build(x):
        return tf.cos(tf.nn.avg_pool2d(tf.sin(tf.abs(x), name="sine"), 2, 2, "VALID"))

    return write_fixture(tmp_path / "case", build, x=seeded(1, 4, 4, 1))


def test_op_gets_simple_values_and_an_earlier_reduction_is_replaced(persistor, case):
    assert persistor("reduce", case, "--runtime", importer("picky"), "-o", "bug").status == 0
    assert list(load_fixture("bug").predictions) == ["sin"]
    outcome = persistor("reduce", case, "--runtime", importer("lacks_pool"), "-o", "bug")
    assert outcome.status == 0 and "no support for AvgPool" in outcome.out
    assert "First divergence: 'AvgPool2D'" in outcome.out
    small = load_fixture("bug")
    assert (small.inputs["x"].ravel().tolist(), small.predictions["avg_pool"].item()) == (
        [1, 2, 3, 4],
        2.5,
    )
    assert "avg_pool = AvgPool(x, " in Path("bug/graph.txt").read_text()


def test_crash_is_reduced_to_its_op(persistor, tmp_path):
    folder = write_fixture(tmp_path / "case", lambda x: tf.tan(tf.cos(x)), x=seeded(3))
    assert persistor("reduce", folder, "--runtime", importer("picky"), "-o", "bug").status == 0
    bug = load_fixture("bug")
    assert (list(bug.inputs), list(bug.predictions)) == (["x"], ["tan"])
    words = [sys.executable, "bug/reproduce.py", IMPORTERS]
    done = subprocess.run(words, capture_output=True, timeout=300)
    assert done.returncode == 1 and b"the runtime crashed" in done.stderr


def test_fixture_that_passes_is_not_reduced(persistor, case, tmp_path):
    outcome = persistor("reduce", case, "--runtime", importer("sound"), "-o", "bug")
    assert outcome.status == 1 and "so there is nothing to reduce" in outcome.out
    assert not (tmp_path / "bug").exists()


@pytest.mark.parametrize("out", ["case", "case/inner", "other", "notes", "notes/mine.txt", "."])
def test_what_reduce_did_not_write_is_never_replaced(persistor, case, tmp_path, out):
    write_fixture(tmp_path / "other", tf.sin, x=seeded(1))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("mine")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert persistor("reduce", case, "--runtime", importer("picky"), "-o", out).status == 2
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_tree_of_fixtures_is_refused_with_their_names(persistor, case):
    outcome = persistor("reduce", ".", "--runtime", importer("picky"), "-o", "bug")
    assert (
        outcome.status == 2 and "Pass one of the fixtures inside that folder: case" in outcome.err
    )


def test_reduce_runs_on_dask(persistor, case, cluster):
    words = ("--runtime", importer("picky"), "-o", "bug", "--scheduler", cluster)
    assert persistor("reduce", case, *words).status == 0
    assert list(load_fixture("bug").predictions) == ["sin"]
