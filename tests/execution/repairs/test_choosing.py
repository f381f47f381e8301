"""Which repair a fault gets: pins, stale attributes and nodes that do not run."""

import numpy as np
import pytest

from persistor.errors import ModelError
from persistor.execution.session import GraphRunner
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import tensor_spec
from persistor.graphdef.tensorflow import tf
from tests.repairing import graph_from, node_named, noise, run_repaired

X = {"x": np.float32([1, -2])}


def doubling():
    """out = 2 * -x, and a node that it does not need."""

    def build():
        x = tf.compat.v1.placeholder(tf.float32, [None], "x")
        tf.sin(x, name="spare")
        return tf.negative(x, name="middle") * 2

    return graph_from(build)


def repairs_of(graph, inputs=X):
    values, repairs = run_repaired(graph, inputs=inputs)
    np.testing.assert_array_equal(values["out"], [-2, 4])
    return repairs


@pytest.mark.parametrize(
    "device", ["/gpu:0", "/device:TPU:3", "/job:ps/task:1/cpu:0", "/cpu:1", "the fast one"]
)
def test_pin_to_another_device_is_lifted(device):
    graph = doubling()
    node_named(graph, "x").device = node_named(graph, "middle").device = device
    assert repairs_of(graph) == ["device-pins"]


def test_pin_to_this_cpu_needs_no_repair():
    graph = doubling()
    node_named(graph, "middle").device = "/device:CPU:0"
    assert repairs_of(graph) == []


def test_pin_inside_a_function_is_lifted():
    @tf.function(autograph=False)
    def pinned(x):
        with tf.device("/job:worker/device:GPU:1"):
            return x * -2

    assert repairs_of(graph_from(lambda: pinned(X["x"])), {}) == ["device-pins"]


def test_colocation_with_a_lost_node_is_dropped():
    graph = doubling()
    node_named(graph, "middle").attr["_class"].list.s.append(b"loc:@gone")
    assert repairs_of(graph) == ["stale-attributes"]


def test_wrong_recorded_shape_is_dropped():
    graph = doubling()
    shapes = node_named(graph, "middle").attr["_output_shapes"].list.shape
    shapes.append(tf.TensorShape([3, 3]).as_proto())
    assert repairs_of(graph) == ["stale-attributes"]


def test_request_for_a_special_kernel_is_dropped():
    graph = doubling()
    node_named(graph, "middle").attr["_kernel"].s = b"Accelerated"
    assert repairs_of(graph) == ["stale-attributes"]


@pytest.mark.parametrize(
    "fault", [{"op": "Custom"}, {"device": "/gpu:0"}, {"input": ["gone"]}, {"op": "RefIdentity"}]
)
def test_fault_in_a_node_that_does_not_run_is_cured_by_dropping_it(fault):
    graph = doubling()
    node_named(graph, "spare").MergeFrom(tf.compat.v1.NodeDef(**fault))
    assert repairs_of(graph) == ["unneeded-nodes"]


@pytest.mark.parametrize("index", [0, 2])
def test_unknown_op_behind_a_fed_tensor_is_dropped(index):
    graph = doubling()
    graph.node.add(name="reader", op="Custom", input=["x"])
    node_named(graph, "middle").input[0] = f"reader:{index}"
    spec = tensor_spec(Graph(graph), node_named(graph, "reader"), index)
    assert spec.dtype == np.float32
    assert repairs_of(graph, {spec.name: X["x"]}) == ["unneeded-nodes"]


def test_faults_of_several_kinds_are_all_repaired():
    graph = graph_from(
        lambda: tf.nn.avg_pool2d(noise(1, 2, 2, 2), 2, 2, "VALID", "NCHW", name="pool")
    )
    node_named(graph, "pool").device = "/gpu:0"
    graph.node.add(name="spare", op="Custom")
    values, repairs = run_repaired(graph)
    np.testing.assert_allclose(values["out"].ravel(), noise(1, 2, 2, 2).mean((0, 2, 3)), 1e-6)
    assert repairs == ["unneeded-nodes", "device-pins", "channels-first"]


def test_failed_run_leaves_no_repair_on_record():
    with GraphRunner(Graph(doubling()), ["x", "out"]) as runner:
        with pytest.raises(ModelError, match="could not convert string"):
            runner.run({"x": np.array([b"text"], object)}, ["out"])
        np.testing.assert_array_equal(runner.run(X, ["out"])["out"], [-2, 4])
    assert runner.repairs == []


def test_input_of_the_wrong_shape_is_not_repaired_away():
    with pytest.raises(ModelError, match="Cannot feed value of shape"):
        run_repaired(doubling(), inputs={"middle": noise(2, 2)})


def test_malformed_node_is_reported_in_tensorflows_words():
    graph = graph_from(
        lambda: tf.nn.max_pool2d(noise(1, 2, 2, 2), 2, 2, "VALID", "NCHW", name="pool")
    )
    del node_named(graph, "pool").attr["ksize"].list.i[1:]
    with pytest.raises(ModelError, match="ksize"):
        run_repaired(graph)
