import random

import numpy as np
import pytest

from persistor.errors import ModelError
from persistor.graphdef.fingerprint import fingerprint_tensors
from persistor.graphdef.graph import Graph
from persistor.graphdef.tensorflow import tf
from tests.repairing import graph_from, node_named, old_loop

v1 = tf.compat.v1


def digest(graph, name="out", fed=()):
    return fingerprint_tensors(Graph(graph), [name], fed)[name].digest


def scrambled(graph, seed):
    """The graph with its nodes renamed and shuffled, and what `out` is now called."""
    rng = random.Random(seed)
    names = {node.name: f"n{rng.random()}" for node in graph.node}
    result = v1.GraphDef(versions=graph.versions, library=graph.library)
    result.node.extend(rng.sample(list(graph.node), len(graph.node)))
    for node in result.node:
        node.name, node.device = names[node.name], "/gpu:0"
        data = [edge.partition(":") for edge in node.input if not edge.startswith("^")]
        controls = [f"^{names[edge[1:]]}" for edge in node.input if edge.startswith("^")]
        rng.shuffle(controls)
        node.input[:] = [names[name] + colon + index for name, colon, index in data] + controls
        if "frame_name" in node.attr:
            node.attr["frame_name"].s = b"another frame"
    return result, names["out"]


def x(name="x", shape=(2,)):
    return v1.placeholder(tf.float32, shape, name)


def looped(loop, step=2.0, rounds=3):
    return loop(lambda i, _: i < rounds, lambda i, a: (i + 1, a * step), [0, x()])[1]


def called(factor, name="scale"):
    def inner(value):
        return tf.multiply(value, factor, name=name)

    inner.__name__ = name
    return tf.function(lambda value: tf.function(inner, autograph=False)(value), autograph=False)(
        x()
    )


def guarded(limit=3.0):
    value = x()
    with tf.control_dependencies([tf.sin(value + size) for size in (1.0, 2.0, limit)]):
        return tf.identity(value)


def twice(make):
    value = make()
    return value + value


def swapped():
    first, second = x("x"), x("y")
    return second - first


def noise():
    return tf.random.uniform([2])


DIFFERENT = {
    "weights": (lambda: x() * [1.0, 2.0], lambda: x() * [1.0, 2.0000002]),
    "sign of zero": (lambda: x() * 0.0, lambda: x() * -0.0),
    "repeats": (lambda: tf.constant([1, 2, 2]), lambda: tf.constant([1, 1, 2])),
    "shape of a constant": (lambda: tf.constant([[1, 2]]), lambda: tf.constant([1, 2])),
    "strings": (lambda: tf.constant(["ab", "c"]), lambda: tf.constant(["a", "bc"])),
    "attribute": (lambda: tf.nn.leaky_relu(x(), 0.2), lambda: tf.nn.leaky_relu(x(), 0.3)),
    "input shape": (lambda: x(shape=[2]), lambda: x(shape=[3])),
    "operand order": (lambda: x("x") - x("y"), swapped),
    "one input or two": (lambda: twice(x), lambda: x("x") + x("y")),
    "one random op or two": (lambda: twice(noise), lambda: noise() + noise()),
    "which output": (lambda: tf.unstack(x())[0], lambda: tf.unstack(x())[1]),
    "control input": (guarded, lambda: guarded(4.0)),
    "old loop's body": (lambda: looped(old_loop), lambda: looped(old_loop, step=3.0)),
    "old loop's condition": (lambda: looped(old_loop), lambda: looped(old_loop, rounds=4)),
    "loop's function": (lambda: looped(tf.while_loop), lambda: looped(tf.while_loop, step=3.0)),
    "nested function": (lambda: called(2.0), lambda: called(3.0)),
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_a_change_in_what_is_computed_changes_the_digest(case):
    first, second = DIFFERENT[case]
    assert digest(graph_from(first)) == digest(graph_from(first)) != digest(graph_from(second))


@pytest.mark.parametrize("build", [guarded, lambda: looped(old_loop), lambda: x() - x("y", [1])])
def test_names_order_and_devices_do_not_count(build):
    graph = graph_from(build)
    assert {digest(*scrambled(graph, seed)) for seed in range(8)} == {digest(graph)}


def test_names_of_functions_and_their_nodes_do_not_count():
    assert digest(graph_from(lambda: called(2.0))) == digest(graph_from(lambda: called(2.0, "f")))


def test_unrelated_nodes_and_inputs_do_not_count():
    found = fingerprint_tensors(Graph(graph_from(lambda: [x("a") + 1, x() * 2][1])), ["out"])
    assert found == fingerprint_tensors(Graph(graph_from(lambda: x() * 2)), ["out"])
    assert found["out"].inputs == ("x",)


def test_default_and_private_attributes_do_not_count():
    graph = graph_from(lambda: tf.matmul(x(shape=[2, 2]), [[1.0], [2.0]], name="product"))
    before = digest(graph)
    del node_named(graph, "product").attr["transpose_a"]
    node_named(graph, "product").attr["_class"].list.s.append(b"loc:@x")
    assert digest(graph) == before


@pytest.mark.parametrize(
    ("values", "field", "listed"),
    [
        (np.float32([1, 2, 2, 2]), "float_val", [1, 2]),
        (np.float32([1, 2, 2, 2]), "float_val", [1, 2, 2, 2]),
        (np.int64([0, 0, 0]), "int64_val", []),
        (np.float16([1, 1]), "half_val", [0x3C00]),
        (np.complex64([1 + 2j, 3j, 3j]), "scomplex_val", [1, 2, 0, 3]),
    ],
)
def test_the_encoding_of_a_constant_does_not_count(values, field, listed):
    graph = graph_from(lambda: tf.constant(values, name="values"))
    tensor = node_named(graph, "values").attr["value"].tensor
    tensor.ClearField(field)
    tensor.tensor_content = values.tobytes()
    before = digest(graph)
    tensor.ClearField("tensor_content")
    getattr(tensor, field).extend(listed)
    assert digest(graph) == before


def test_a_huge_constant_of_one_value_is_not_expanded():
    graph = graph_from(lambda: tf.constant(1.0, name="ones"))
    before = digest(graph)
    node_named(graph, "ones").attr["value"].tensor.tensor_shape.dim.add(size=10**15)
    assert digest(graph) != before


def test_what_lies_behind_a_fed_tensor_does_not_count():
    first, second = (graph_from(lambda k=k: tf.add(x(), k, name="middle") * 2) for k in (1, 2))
    found = fingerprint_tensors(Graph(first), ["out"], ["middle:0"])
    assert found == fingerprint_tensors(Graph(second), ["out"], ["middle"])
    assert found["out"].inputs == ("middle",)


def test_a_graph_100_000_nodes_deep():
    graph = graph_from(lambda: tf.negative(x(), name="n0"))
    for depth in range(1, 100_000):
        graph.node.add(name=f"n{depth}", op="Neg", input=[f"n{depth - 1}"])
    found = fingerprint_tensors(Graph(graph), ["n99999", "n99998"])
    assert found["n99999"].digest != found["n99998"].digest
    assert found["n99999"].inputs == ("x",)


def test_stored_digests_stay_valid():
    graph = v1.GraphDef()
    graph.node.add(name="x", op="Placeholder").attr["dtype"].type = 1
    graph.node.add(name="w", op="Const").attr["value"].tensor.CopyFrom(
        tf.make_tensor_proto([1.5, 2])
    )
    graph.node.add(name="out", op="Sub", input=["x", "w"]).attr["T"].type = 1
    assert digest(graph) == "724939926f0aeffd51da708558a42daa330587d3bfb550cb5c6e9dc67edb6e63"


def test_a_wrong_name_gets_the_nearest():
    with pytest.raises(ModelError, match="no node 'outt'. Did you mean 'out'"):
        digest(graph_from(x), "outt")
