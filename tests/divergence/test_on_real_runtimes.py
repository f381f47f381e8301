"""Blame and unknown dimensions, on the importers themselves."""

import pytest
import tensorflow as tf

from persistor.divergence.reduction import reduce_fixture
from persistor.divergence.verdict import Replay, replay_here
from persistor.results import ResultKey
from persistor.runtimes.registry import find_runtime, load_runtime
from tests.planted import make_fixture, seeded, write_fixture


def replayed(folder, runtime, **options):
    return replay_here("case", folder, load_runtime(find_runtime(runtime)), **options)


def convolved(x):
    return tf.nn.conv2d(x, seeded(3, 3, 3, 4), 1, "SAME")


def test_opencv_is_wrong_at_the_softmax_and_not_at_the_concat_before_it(tmp_path):
    def build(x):
        return tf.nn.softmax(tf.concat([convolved(x), x], 3))

    folder = write_fixture(tmp_path / "case", build, x=seeded(1, 6, 6, 3))
    result = replayed(folder, "opencv", all_ops=True)
    assert [(d.op, d.confirmed) for d in result.faulty_ops] == [("Softmax", True)]
    assert result.first_faulty_op == result.faulty_ops[0]


def test_transpose_that_openvino_puts_after_a_convolution_stands_in_for_it():
    fixture = make_fixture(lambda x: tf.tile(convolved(x), [1, 2, 1, 1]), x=seeded(1, 4, 4, 3))
    replay = Replay.of(fixture, load_runtime(find_runtime("openvino")))
    small = reduce_fixture(replay, ResultKey("case", "openvino"), ops_only=True)
    assert sorted(node.op for node in small.example.ops) == ["Tile", "Transpose"]


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "litert"])
def test_batch_of_unknown_size_is_run(tmp_path, runtime):
    def build(x):
        return tf.reshape(convolved(x), [tf.shape(x)[0], -1])

    folder = write_fixture(tmp_path / "case", build, any_batch=True, x=seeded(2, 6, 6, 3))
    assert replayed(folder, runtime, dynamic=True).status == "passed"
