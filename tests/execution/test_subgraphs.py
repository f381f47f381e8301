import numpy as np
import tensorflow as tf

from persistor.execution.subgraphs import Subgraph, run_side_by_side
from persistor.graphdef.graph import Graph
from tests.workspace import placeholder


def subgraph(op, x):
    with tf.Graph().as_default() as graph:
        tf.identity(op(placeholder([None])), "y")
    return Subgraph(Graph(graph.as_graph_def()), {"x": np.float32(x)}, ["y"])


def test_graphs_of_the_same_names_keep_their_own_values_and_a_stateful_one_is_left_out():
    subgraphs = {"neg": subgraph(tf.negative, [1, 2]), "square": subgraph(tf.square, [3])}
    subgraphs["random"] = subgraph(lambda x: tf.random.shuffle(x, seed=1), [4])
    values = {key: found["y"].tolist() for key, found in run_side_by_side(subgraphs).items()}
    assert values == {"neg": [-1, -2], "square": [9]}


def test_one_graph_that_fails_leaves_all_to_run_alone():
    subgraphs = {
        "neg": subgraph(tf.negative, [1]),
        "bad": subgraph(lambda x: tf.reshape(x, [5]), [1]),
    }
    assert run_side_by_side(subgraphs) == {}
