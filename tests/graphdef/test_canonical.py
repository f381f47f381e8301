import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from persistor.execution.session import GraphRunner
from persistor.graphdef.canonical import canonical
from persistor.graphdef.graph import Graph

X = np.linspace(0, 1, 6, dtype=np.float32).reshape(1, 3, 2)


def frozen_lstm(lower):
    import tf_keras

    layer = tf_keras.layers.LSTM(2, name="lstm")
    layer.build(X.shape)
    layer.set_weights([np.full(w.shape, 0.3) for w in layer.weights])
    function = tf.function(lambda x: layer(x)).get_concrete_function(tf.TensorSpec(X.shape))
    frozen = convert_variables_to_constants_v2(function, lower, aggressive_inlining=True)
    return frozen.graph.as_graph_def(), layer(X).numpy()


@pytest.mark.parametrize("lower", [False, True])
def test_a_frozen_lstm_has_the_same_bytes_each_time_and_still_runs(lower):
    (first, expected), (second, _) = frozen_lstm(lower), frozen_lstm(lower)
    nodes = list(second.node)
    random.Random(0).shuffle(nodes)
    shuffled = tf.compat.v1.GraphDef(node=nodes, library=second.library, versions=second.versions)
    tidy = canonical(Graph(first), ["Identity"])
    assert tidy.to_bytes() == canonical(Graph(shuffled), ["Identity"]).to_bytes()
    with GraphRunner(tidy, ["x", "Identity"]) as runner:
        np.testing.assert_allclose(runner.run({"x": X}, ["Identity"])["Identity"], expected, 1e-6)
        assert not runner.repairs


def test_it_prunes_and_clears_devices_but_keeps_the_users_names():
    with tf.Graph().as_default() as graph, tf.device("/gpu:3"):
        x = tf.compat.v1.placeholder(tf.int32, [], name="x")
        tf.compat.v1.placeholder(tf.int32, [], name="kept")
        tf.compat.v1.placeholder(tf.int32, [], name="stray")
        tf.add(tf.stack([x, 5], name="pair"), tf.constant(1, name="layer/7"), name="y")
    original = graph.as_graph_def()
    tidy = canonical(Graph(original), ["y:0", "layer/7"], ["kept"])
    assert {node.name for node in tidy} == {"x", "kept", "pair", "pair/1", "layer/7", "y"}
    assert not any(node.device for node in tidy)
    assert original == graph.as_graph_def()
