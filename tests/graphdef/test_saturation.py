import pytest
import tensorflow as tf

from persistor.graphdef.functions import inline_calls
from persistor.graphdef.graph import Graph
from persistor.graphdef.saturation import find_ends
from tests.workspace import WEIGHTS, placeholder


def graph_of(head):
    with tf.Graph().as_default() as graph:
        tf.identity(head(tf.matmul(placeholder(), WEIGHTS, name="logits")), name="y")
    return Graph(graph.as_graph_def())


def as_picture(values):
    return tf.reshape(values, [1, -1, 3, 1])


HEADS = {
    "Softmax": lambda z: tf.reshape(tf.nn.softmax(z), [-1]),
    "LogSoftmax": lambda z: -tf.nn.log_softmax(z),
    "Sigmoid": lambda z: tf.concat([z * 2, tf.sigmoid(z)], 1),
    "Tanh": lambda z: tf.image.resize(as_picture(tf.tanh(z)), [4, 4]) * 127.5 + 127.5,
    "ArgMax": lambda z: tf.gather(["a", "b", "c"], tf.argmax(z, 1)),
    "TopKV2": lambda z: tf.math.top_k(z, 2).indices,
    "Greater": lambda z: tf.cast(z > 0, "float32"),
    "Round": lambda z: tf.cast(tf.round(z), "float16"),
    "Cast": lambda z: tf.cast(z, "uint8"),
    "Minimum": lambda z: tf.clip_by_value(z, 0, 1),
    "Relu6": lambda z: tf.reduce_mean(tf.nn.relu6(z) / 6, 0),
}


@pytest.mark.parametrize("op", HEADS)
def test_the_tensor_behind_each_kind_of_end_is_found(op):
    ends = find_ends(graph_of(HEADS[op]), {"y": "y"}, ["x"])
    assert (ends[-1].output, ends[-1].op, ends[-1].tensor) == ("y", op, "logits")


def test_an_argmax_of_a_softmax_leads_to_the_logits_and_knows_the_axes():
    ends = find_ends(graph_of(lambda z: tf.argmax(tf.nn.softmax(z), 1)), {"y": "y"}, ["x"])
    assert [(end.op, end.axis) for end in ends] == [("ArgMax", 1), ("Softmax", -1)]


def test_a_tensor_after_a_decision_is_not_kept():
    graph = graph_of(lambda z: tf.cast(tf.cast(tf.argmax(z, 1), "float32"), "int32"))
    assert [end.tensor for end in find_ends(graph, {"y": "y"}, ["x"])] == ["logits"]


def test_an_activation_before_the_last_layer_is_no_end():
    graph = graph_of(lambda z: tf.matmul(tf.tanh(z), WEIGHTS.T))
    assert find_ends(graph, {"y": "y"}, ["x"]) == []


def test_an_input_is_not_kept_again():
    with tf.Graph().as_default() as graph:
        tf.nn.softmax(tf.identity(placeholder()), name="y")
    assert find_ends(Graph(graph.as_graph_def()), {"y": "y"}, ["x"]) == []


def test_a_function_hides_its_ends_until_it_is_inlined():
    graph = graph_of(tf.function(lambda z: tf.sigmoid(z * 2), autograph=False))
    assert find_ends(graph, {"y": "y"}, ["x"]) is None
    assert [end.op for end in find_ends(inline_calls(graph), {"y": "y"}, ["x"])] == ["Sigmoid"]
