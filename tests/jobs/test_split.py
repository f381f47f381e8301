from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

from persistor import load_fixture
from tests.planted import importer, seeded, write_fixture
from tests.workspace import tree, write

X = seeded(2, 3)


def counts():
    return Counter(path.parent.name for path in Path("out").glob("*/*"))


def test_each_distinct_op_gets_a_fixture_with_the_values_that_it_met(persistor):
    def build(x):
        hidden = tf.sin(tf.sin(tf.tanh(x)))
        return tf.sin(tf.reduce_sum(hidden, 0)), tf.reduce_sum(hidden, 1), tf.tanh(hidden)

    write_fixture(Path("model"), build, x=X)
    assert persistor("split", "model", "-o", "out").status == 0
    assert counts() == {"Tanh": 1, "Sin": 2, "Sum": 2}
    [folder] = Path("out/Sin").glob("float32_2x3_*")
    fixture = load_fixture(folder)
    [given], [computed] = fixture.inputs.values(), fixture.predictions.values()
    np.testing.assert_allclose(given, np.tanh(X), atol=1e-6)
    np.testing.assert_allclose(computed, np.sin(np.tanh(X)), atol=1e-6)
    statuses = persistor("replay", "out", "--runtime", importer("picky")).statuses
    assert {name[:3] for name, status in statuses.items() if status == "failed"} == {"Sin"}
    before = tree("out")
    assert (persistor("split", "model", "-o", "out").status, tree("out")) == (0, before)
    write(folder / "fixture.json", '{"mine": true}')
    assert "files that persistor did not write" in persistor("split", "model", "-o", "out").out


def test_later_run_adds_a_fixture_only_if_its_shapes_are_new(persistor):
    later = [{"x": X + 1}, {"x": seeded(5, 3)}]
    write_fixture(Path("model"), tf.sin, any_batch=True, later=later, x=X)
    assert persistor("split", "model", "-o", "out").status == 0
    assert sorted(path.name[:11] for path in Path("out/Sin").iterdir()) == [
        "float32_2x3",
        "float32_5x3",
    ]


def test_ops_inside_a_loop_stand_alone_too(persistor):
    def build(x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.cos(y)), [0, x])[1]

    write_fixture(Path("model"), build, x=X)
    persistor("split", "model", "-o", "out")
    assert {"Cos", "Less", "AddV2"} < set(counts())
    assert persistor("replay", "out", "--strict").status == 0


def test_a_tree_or_a_place_inside_a_fixture_is_refused(persistor):
    write_fixture(Path("tree/model"), tf.sin, x=X)
    assert (
        "Pass one of the fixtures inside it: model" in persistor("split", "tree", "-o", "out").err
    )
    assert persistor("split", "tree/model", "-o", "tree/model/ops").status == 2
