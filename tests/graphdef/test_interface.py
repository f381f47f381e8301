import pytest

from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import value_outputs
from persistor.graphdef.tensorflow import tf
from tests.repairing import graph_from, node_named, noise


@pytest.mark.parametrize(("factors", "names"), [(True, ["s", "s:1", "s:2"]), (False, ["s"])])
def test_outputs_that_an_op_leaves_uninitialised_hold_no_values(factors, names):
    graph = graph_from(lambda: tf.raw_ops.Svd(input=noise(2, 2), compute_uv=factors, name="s")[0])
    assert value_outputs(node_named(graph, "s"), Graph(graph)) == names
