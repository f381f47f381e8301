"""The verdict on what NumPy computes in other ways, right and wrong."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from persistor.compare import Tolerance, compare_tensor
from persistor.compare.tolerance import FIXED
from persistor.execution.rounding import judge_rounding
from persistor.execution.subgraphs import Subgraph, run_on_tensorflow
from persistor.graphdef.graph import Graph
from persistor.reports.sentences import sentence

HALF, BRAIN, TIGHT = np.float16, ml_dtypes.bfloat16, Tolerance(1e-7, 0)


def normal(*shape, seed=0, dtype=np.float32, scale=1):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def wide(values):
    return values.astype(np.float64)


def subgraph_of(build, *inputs):
    fed = {f"x{number}": values for number, values in enumerate(inputs)}
    with tf.Graph().as_default() as graph:
        placeholders = [tf.compat.v1.placeholder(v.dtype, v.shape, name) for name, v in fed.items()]
        tf.identity(build(*placeholders), name="y")
    return Subgraph(Graph(graph.as_graph_def()), fed, ["y"])


def judged(subgraph, actual, tolerance=TIGHT, golden=None):
    golden = run_on_tensorflow(subgraph)["y"] if golden is None else golden
    actual = np.asarray(actual).astype(golden.dtype)
    assert not compare_tensor("y", golden, actual, tolerance).passed
    return judge_rounding(subgraph, {"y": golden}, {"y": actual}, lambda _: tolerance)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def one_by_one(terms):
    return np.cumsum(terms, axis=-1, dtype=terms.dtype)[..., -1]


def product_backwards(a, b):
    return one_by_one((a[:, None, :] * b.T)[..., ::-1])


def convolved(x, w, mode="constant"):
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], mode)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    return np.einsum("nhwcij,ijco->nhwo", windows, w)


def conv(x, w):
    return tf.nn.conv2d(x, w, 1, "SAME")


def chain(x, ops=tf):
    return ops.tanh(x * x + x) * ops.exp(x) + x


def normalised(x, epsilon=1e-3):
    return (wide(x) - 0.5) / np.sqrt(0.25 + epsilon) * 2 + 1


def batch_norm(x):
    scale, offset, mean, variance = np.float32([[2] * 4, [1] * 4, [0.5] * 4, [0.25] * 4])
    return tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0]


def looped(x):
    def body(step, x, seen):
        return step + 1, tf.sin(x) * 1.5, seen.write(step, x)

    start = [0, x, tf.TensorArray(x.dtype, 4)]
    return tf.while_loop(lambda step, *_: step < 4, body, start)[2].stack()[3]


def three_sines(x):
    return np.sin(np.sin(np.sin(wide(x)) * 1.5) * 1.5) * 1.5


def by_row(x):
    return tf.reduce_sum(x, 1)


LONG = (normal(8, 4096), normal(4096, 8, seed=1))
IMAGE = (normal(1, 6, 7, 64), normal(3, 3, 64, 4, seed=1))
CANCELLING = np.concatenate([big := normal(16, 512, scale=1e3), -big, normal(16, 1, seed=2)], 1)
HALF_PRODUCT = (normal(16, 256, dtype=HALF), normal(256, 16, seed=1, dtype=HALF))
RIGHT = {
    "float16 sigmoid": (tf.sigmoid, lambda x: sigmoid(wide(x)), normal(999, dtype=HALF, scale=4)),
    "float16 chain": (chain, lambda x: chain(wide(x), np), normal(5000, dtype=HALF)),
    "bfloat16 chain": (chain, lambda x: chain(wide(x), np), normal(5000, dtype=BRAIN)),
    "long product": (tf.matmul, product_backwards, *LONG),
    "positive product": (tf.matmul, product_backwards, *map(np.abs, LONG)),
    "float64 product": (tf.matmul, product_backwards, wide(LONG[0]) / 3, wide(LONG[1]) / 3),
    "product in float16 steps": (tf.matmul, product_backwards, *HALF_PRODUCT),
    "cancelling sum": (by_row, one_by_one, CANCELLING),
    "sorted sum": (by_row, lambda x: one_by_one(np.sort(x)), CANCELLING),
    "long sum": (by_row, one_by_one, np.abs(normal(4, 100_000))),
    "convolution": (conv, convolved, *IMAGE),
    "batch norm": (batch_norm, normalised, normal(2, 8, 8, 4)),
    "loop": (looped, three_sines, normal(99, dtype=HALF)),
    "function": (tf.function(chain), lambda x: chain(wide(x), np), normal(99, dtype=HALF)),
    "complex": (tf.signal.fft, np.fft.fft, normal(256) + 1j * normal(256, seed=1)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_another_right_way_is_rounding_until_one_value_is_two_percent_off(name):
    build, other_way, *inputs = RIGHT[name]
    subgraph, actual = subgraph_of(build, *inputs), other_way(*inputs)
    tolerance = Tolerance(1e-16, 0) if "float64" in name else TIGHT
    verdict = judged(subgraph, actual, tolerance)
    assert (verdict.explained, verdict.not_judged) == ({"y"}, None)
    if inputs[0] is not CANCELLING and inputs[0].dtype != BRAIN:
        actual.flat[np.argsort(np.abs(actual), axis=None)[actual.size * 3 // 4]] *= 1.02
        assert not judged(subgraph, actual, tolerance).explained


def through_half(x):
    return x.astype(HALF).astype(np.float32)


WRONG = {
    "border": (conv, lambda x, w: convolved(x, w, "edge"), *IMAGE),
    "epsilon": (batch_norm, lambda x: normalised(x, 1e-5), normal(2, 8, 8, 4)),
    "float16 epsilon": (batch_norm, lambda x: normalised(x, 1e-2), normal(2, 8, 8, 4, dtype=HALF)),
    "product through float16": (tf.matmul, lambda a, b: through_half(a) @ through_half(b), *LONG),
    "sigmoid through float16": (tf.sigmoid, lambda x: sigmoid(through_half(x)), normal(99)),
    "tie": (lambda x: tf.round(x * 0.5), lambda x: np.floor(x * 0.5 + 0.5), np.float32([1, 5, 2])),
    "overflow": (tf.nn.softplus, lambda x: [np.inf, np.log(2)], np.float32([100, 0])),
    "empty segment": (
        lambda x: tf.math.unsorted_segment_max(x + x, [0], 2),
        lambda x: [x[0] * 2, -np.inf],
        normal(1),
    ),
    "cast": (lambda x: tf.cast(x, HALF), lambda x: np.nextafter(HALF(x), HALF(0)), normal(9)),
}


@pytest.mark.parametrize("name", WRONG)
def test_fault_is_not_rounding(name):
    build, wrong_way, *inputs = WRONG[name]
    verdict = judged(subgraph_of(build, *inputs), wrong_way(*inputs), FIXED)
    assert (verdict.explained, verdict.not_judged) == (set(), None)


@pytest.mark.parametrize("dtype", [np.float32, HALF, BRAIN])
def test_small_value_is_not_hidden_by_large_ones(dtype):
    x = np.array([9, 8, -5, 7], dtype)
    actual = np.exp(wide(x)) * [1, 1, 1.02, 1]
    assert not judged(subgraph_of(tf.exp, x), actual, FIXED).explained


@pytest.mark.parametrize(("rows", "wrong"), [(8, np.s_[:]), (2, np.s_[0, 0])])
def test_float16_product_that_is_off_to_one_side_is_not_taken_for_float16_sums(rows, wrong):
    a, b = normal(rows, 2048, dtype=HALF), normal(2048, rows, seed=1, dtype=HALF)
    actual = wide(a) @ wide(b)
    actual[wrong] *= 1.02
    assert not judged(subgraph_of(tf.matmul, a, b), actual, FIXED).explained


def test_golden_that_is_wrong_is_not_excused_by_a_right_answer():
    x = normal(9)
    assert not judged(
        subgraph_of(tf.sin, x), np.sin(x), golden=np.sin(x) * np.float32(1.02)
    ).explained


def test_op_without_float64_is_named():
    x = normal(1, 4, 4, 8, dtype=HALF)
    subgraph = subgraph_of(lambda x: tf.nn.lrn(x * x, depth_radius=0), x)
    verdict = judged(subgraph, wide(x) ** 2 / np.sqrt(1 + wide(x) ** 4))
    assert verdict.explained and verdict.narrow_ops == (("LRN", "float32"),)


def test_graph_beyond_the_limit_is_not_judged(monkeypatch):
    monkeypatch.setattr("persistor.execution.rounding.MOST_VALUES", 50)
    verdict = judged(subgraph_of(tf.matmul, *LONG), product_backwards(*LONG))
    assert not verdict.explained
    assert "over 50 values" in sentence(*verdict.causes(allow_rounding=True, has_fault=True))
