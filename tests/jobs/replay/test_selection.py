import shutil
from pathlib import Path

import pytest
import tensorflow as tf

from persistor.errors import UsageError
from persistor.jobs.fixture_names import NamedFixtures
from tests.workspace import manifest, placeholder, save_dense, save_graph, write

NAMES = NamedFixtures({n: Path(n) for n in ["ops/add", "ops/add_n", "nets/add", "x[1]", "x1"]})


@pytest.mark.parametrize(
    ("patterns", "chosen"),
    [
        (["*/add"], ["ops/add", "nets/add"]),
        (["x1", "./ops/"], ["ops/add", "ops/add_n", "x1"]),
        (["x[1]"], ["x[1]"]),
    ],
)
def test_only_takes_names_folders_and_globs(patterns, chosen):
    assert list(NAMES.select(patterns)) == chosen


def test_only_refuses_what_matches_nothing():
    with pytest.raises(UsageError, match="'ops/ad' matches no fixture. Did you mean 'ops/add'"):
        NAMES.select(["x1", "ops/ad"])


def test_op_selects_by_what_the_predictions_need(persistor):
    save_dense()
    save_graph("call.pb", lambda: tf.identity(tf.function(tf.sin)(placeholder()), name="y"))
    fed = "inputs: {x: {random: normal, shape: [2, 4]}}"
    manifest(
        f"name: product, model: dense.pb, {fed}, outputs: [y]",
        f"name: sine, model: dense.pb, {fed}, outputs: [z]",
        f"name: called, model: call.pb, {fed}, outputs: [y]",
    )
    assert persistor("generate", "-j1").status == 0
    shutil.copytree("golden/product", "golden/broken")
    write("golden/broken/frozen_model.pb", "cut")
    write("known.txt", "product\nbroken")

    run = persistor("replay", "golden", "-j1", "--op", "Si?", "--expect", "known.txt", "--strict")
    assert run.statuses == {"broken": "error", "called": "passed", "sine": "passed"}
    assert run.status == 0
    run = persistor("replay", "golden", "-j1", "--op", "Matmul", "--only", "p*")
    assert run.status == 2
    assert "Did you mean 'MatMul'?" in run.err
