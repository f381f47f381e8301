"""Graphs with seeded weights, and fixtures of them whose values come from plain TensorFlow."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from persistor.fixtures.fixture import FixtureData, Run
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store
from tests import faulty_importer

IMPORTERS = Path(faulty_importer.__file__)


def importer(name):
    return f"{IMPORTERS}:{name}"


def seeded(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def make_fixture(build, *, any_batch=False, later=(), **inputs):
    """`build` gets a placeholder for each input, and gives a tensor or a list of them."""
    with tf.Graph().as_default() as graph:
        fed = [
            tf.compat.v1.placeholder(v.dtype, (None, *v.shape[1:]) if any_batch else v.shape, name)
            for name, v in inputs.items()
        ]
        outputs = [tensor.name.removesuffix(":0") for tensor in tf.nest.flatten(build(*fed))]

    def run(feeds):
        values = faulty_importer.sound(graph.as_graph_def(), feeds, outputs)
        return Run(feeds, {name: np.asarray(v) for name, v in values.items()})

    data, runs = graph.as_graph_def().SerializeToString(), [*map(run, later)]
    return FixtureData(inputs, run(inputs).predictions, graph=data, later_runs=runs)


def write_fixture(folder, build, **keywords):
    return Store(folder.parent).put(folder.name, make_fixture(build, **keywords), Provenance())


def deep_network(x):
    """Twenty residual blocks and a head: over 100 ops, constants not counted."""
    for number in range(20):
        with tf.name_scope(f"block{number}"):
            x = _block(x, number)
    x = tf.nn.avg_pool2d(x, 2, 2, "VALID", name="pool")
    x = tf.matmul(tf.reshape(x, [-1, 4]), seeded(4, 4), transpose_b=True, name="dense")
    values, indices = tf.math.top_k(x, 2, name="top")
    return tf.add(values, tf.cast(indices, tf.float32), name="output")


def _block(x, number):
    weights = seeded(3, 3, 4, 4, seed=number) / 4
    y = tf.nn.conv2d(x, weights, 1, "SAME", dilations=2 if number == 11 else 1, name="conv")
    y = tf.nn.bias_add(y, tf.constant(seeded(4, seed=number), name="bias"), name="biased")
    y = tf.nn.elu(y, name="elu") if number == 9 else tf.tanh(y, name="tanh")
    scale, offset, mean, variance = seeded(4, 4, seed=number) / 4 + np.float32([[1], [0], [0], [1]])
    y = tf.raw_ops.FusedBatchNormV3(
        x=y, scale=scale, offset=offset, mean=mean, variance=variance, is_training=False,
        epsilon=0.1 if number == 13 else 1e-3, name="norm",
    ).y  # fmt: skip
    return tf.add(x * 0.8, y, name="add")


def write_deep_network(folder):
    return write_fixture(folder, deep_network, x=seeded(1, 8, 8, 4))
