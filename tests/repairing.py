"""Builds small graphs, and runs them with and without repairs."""

import numpy as np

from persistor.execution.session import GraphRunner, session_config
from persistor.graphdef.graph import Graph
from persistor.graphdef.tensorflow import tf
from persistor.reports.sentences import sentence


def graph_from(build):
    """The GraphDef of what `build` makes. Its result is named `out`."""
    with tf.Graph().as_default() as graph:
        tf.identity(build(), name="out")
    return graph.as_graph_def()


def node_named(graph, name):
    return next(node for node in graph.node if node.name == name)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def stock_value(build):
    """What plain TensorFlow computes for `build`."""
    with tf.Graph().as_default(), tf.compat.v1.Session(config=session_config()) as session:
        result = build()
        session.run(tf.compat.v1.global_variables_initializer())
        return session.run(result)


def run_repaired(graph, outputs=("out",), inputs=None):
    """The outputs' values, and the kinds of repair that they took."""
    before = graph.SerializeToString(deterministic=True)
    with GraphRunner(Graph(graph), [*(inputs or {}), *outputs]) as runner:
        values = runner.run(inputs or {}, outputs)
    assert graph.SerializeToString(deterministic=True) == before
    return values, repair_kinds(runner)


def repair_kinds(runner):
    return [sentence(repair).partition(":")[0] for repair in runner.repairs]


def old_loop(*arguments):
    """A while loop as TensorFlow 1 built it, of Enter, Merge, Switch and Exit."""
    tf.compat.v1.disable_control_flow_v2()
    try:
        return tf.while_loop(*arguments)
    finally:
        tf.compat.v1.enable_control_flow_v2()


def old_cond(*arguments):
    """A conditional as TensorFlow 1 built it, of Switch and Merge."""
    tf.compat.v1.disable_control_flow_v2()
    try:
        return tf.cond(*arguments)
    finally:
        tf.compat.v1.enable_control_flow_v2()
