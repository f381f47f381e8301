"""Blame and unknown dimensions, on the importers themselves."""

import pytest
import tensorflow as tf

from persistor.divergence.verdict import replay_here
from persistor.runtimes.registry import find_runtime, load_runtime
from tests.planted import seeded, write_fixture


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


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "litert"])
def test_batch_of_unknown_size_is_run(tmp_path, runtime):
    def build(x):
        return tf.reshape(convolved(x), [tf.shape(x)[0], -1])

    folder = write_fixture(tmp_path / "case", build, any_batch=True, x=seeded(2, 6, 6, 3))
    assert replayed(folder, runtime, dynamic=True).status == "passed"
