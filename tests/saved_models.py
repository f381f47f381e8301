"""Shared by the tests of models that are graphs."""

import contextlib

import numpy as np
import tensorflow as tf

from persistor.models.opening import open_model
from persistor.models.protocol import open_options
from persistor.tensors import as_array, split_name

v1 = tf.compat.v1
X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3)


def run_model(source, inputs, outputs=None, intermediates=(), **options):
    """The run and the stored graph for names as a user writes them."""
    model = open_model(source, open_options(**options))
    fed = {model.find_input(name).name: as_array(value) for name, value in inputs.items()}
    names = [model.find_output(name) for name in outputs] if outputs else model.own_outputs()
    try:
        return model.run(fed, names, intermediates), model.freeze(fed, names)
    finally:
        model.close()


def run_plainly(graph, inputs, outputs):
    """What stock TensorFlow computes from a Graph or a GraphDef, with nothing initialised."""

    def tensor(name):
        return "{}:{}".format(*split_name(name))

    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(getattr(graph, "proto", graph), name="")
        feeds = {tensor(name): value for name, value in inputs.items()}
        return session.run({name: tensor(name) for name in outputs}, feeds)


def ops_of(graph):
    return {node.op for node in graph.all_nodes}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@contextlib.contextmanager
def control_flow(version):
    """Builds `cond` and `while_loop` from Switch and Merge (1), or from functions (2)."""
    before = v1.control_flow_v2_enabled()
    (v1.enable_control_flow_v2 if version == 2 else v1.disable_control_flow_v2)()
    try:
        yield
    finally:
        (v1.enable_control_flow_v2 if before else v1.disable_control_flow_v2)()


def save_checkpoint(prefix, build, step=None):
    """Saves the graph that `build` makes from a placeholder `x`, with its initial weights."""
    with tf.Graph().as_default(), v1.Session() as session:
        build(v1.placeholder(tf.float32, [None, 3], "x"))
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(prefix), global_step=step)
