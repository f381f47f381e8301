import numpy as np
import pytest

from persistor.graphdef.known_reasons import known_reason
from persistor.graphdef.tensorflow import tf
from tests.repairing import graph_from

HALF = np.float16([1, 2])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: tf.raw_ops.Empty(shape=[2], dtype=tf.float32, name="n"), "uninitialised memory"),
        (lambda: tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float16, name="n"), "has no seed"),
        (
            lambda: tf.raw_ops.RandomUniform(shape=[2], dtype="float", seed=1, name="n"),
            "whose seed",
        ),
        (lambda: tf.math.top_k([1.0, 2.0], sorted=False, name="n")[0], "in any order"),
    ],
)
def test_reason_names_the_node(build, words):
    reason = known_reason(graph_from(build), ["out"])
    assert reason.startswith("The outputs depend on 'n' (")
    assert words in reason
    assert known_reason(graph_from(build), ["out"], fed=["out"]) == ""


@pytest.mark.parametrize(
    "build",
    [
        lambda: tf.raw_ops.Empty(shape=[2], dtype=tf.float32, init=True),
        lambda: tf.math.top_k([1.0, 2.0])[0],
        lambda: tf.exp(HALF),
        lambda: [tf.random.uniform([2]), tf.exp(1.0)][1],
    ],
)
def test_repeatable_outputs_get_no_excuse(build):
    assert known_reason(graph_from(build), ["out"]) == ""
