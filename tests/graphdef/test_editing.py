import numpy as np
import pytest
import tensorflow as tf

from persistor.errors import ModelError
from persistor.graphdef.editing import legal_names, with_public_names
from persistor.graphdef.graph import Graph


@pytest.fixture
def graph():
    with tf.Graph().as_default() as built:
        x = tf.compat.v1.placeholder(tf.float32, [2], name="x")
        scale = tf.compat.v1.placeholder_with_default(2.0, [], name="scale")
        doubled = tf.multiply(x, scale, name="doubled")
        tf.split(tf.add(doubled, 1.0, name="y"), 2, name="halves")
    return Graph(built.as_graph_def())


def run(graph, feeds, fetches):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph.proto, name="")
        return [value.tolist() for value in session.run(fetches, feeds)]


def test_names_that_are_right_change_nothing(graph):
    assert (
        with_public_names(graph, {"x": "x:0"}, {"y": "y:0", "halves:1": "halves:1", "x": "x"}).proto
        == graph.proto
    )


def test_public_names_are_added_and_the_old_ones_stay(graph):
    before = graph.to_bytes()
    exposed = with_public_names(graph, {"pixels": "x"}, {"score": "halves:1"})
    assert {n.name: n.op for n in exposed}["pixels"] == "Placeholder"
    assert run(exposed, {"pixels:0": [1, 2]}, ["score:0", "x:0", "y:0"]) == [[5], [1, 2], [3, 5]]
    assert graph.to_bytes() == before


def test_nodes_in_the_way_are_renamed(graph):
    exposed = with_public_names(graph, {"y": "x"}, {"x": "doubled", "doubled": "y"})
    assert run(exposed, {"y:0": [1, 2]}, ["x:0", "doubled:0"]) == [[2, 4], [3, 5]]


def test_an_inner_tensor_becomes_a_placeholder(graph):
    exposed = with_public_names(graph, {"doubled": "doubled"}, {"y": "y", "copy": "doubled"})
    assert {n.name: n.op for n in exposed}["doubled"] == "Placeholder"
    assert run(exposed, {"doubled:0": [7, 8]}, ["y:0", "copy:0"]) == [[8, 9], [7, 8]]


def test_a_renamed_input_keeps_its_default(graph):
    exposed = with_public_names(graph, {"x": "x", "gain": "scale"}, {"y": "y"})
    assert run(exposed, {"x:0": [1, 2]}, ["y:0"]) == [[3, 5]]
    assert run(exposed, {"x:0": [1, 2], "gain:0": np.float32(3)}, ["y:0"]) == [[4, 7]]


def test_indexed_names_are_outputs_of_one_node(graph):
    exposed = with_public_names(graph, {}, {"layer": "y", "layer:2": "doubled"})
    assert run(exposed, {"x:0": [1, 2]}, ["layer:0", "layer:2"]) == [[3, 5], [2, 4]]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({"a b": "x"}, {}, "Call it 'a_b'"),
        ({"a": "x"}, {"a": "y"}, "both an input and an output"),
        ({}, {"a": "z"}, "no tensor 'z'"),
        ({}, {"a": "halves:2"}, "no tensor 'halves:2'"),
    ],
)
def test_impossible_names_are_refused(graph, inputs, outputs, message):
    with pytest.raises(ModelError, match=message):
        with_public_names(graph, inputs, outputs)


def test_legal_names_keep_their_claim():
    assert legal_names(["a b", "a_b", "_c", "a_b", "d"], {"d"}) == [
        *("a_b_1", "a_b", "x_c", "a_b_2", "d_1")
    ]
