"""Fixes the shapes in a graph's tensor lists, as tracing it for these very inputs would have."""

from collections.abc import Mapping

from persistor.errors import ModelError
from persistor.execution.session import GraphRunner
from persistor.graphdef.functions import LOOPS, constant_node
from persistor.graphdef.nodes import data_inputs, nodes_by_name
from persistor.graphdef.slicing import unique_name
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.tensors import Arrays, split_name


def fix_list_shapes(graph: GraphDef, inputs: Arrays) -> None:
    """In place. An RNN that was traced for any batch size collects its steps in such a list."""
    nodes = nodes_by_name(graph)
    lists = {
        node.name: start
        for node in graph.node
        if node.op == "TensorListStack" and (start := _reserved(node.input[0], nodes))
        if not _is_static(nodes[split_name(start.input[0])[0]])
    }
    if not lists:
        return
    try:
        with GraphRunner(graph, [*inputs, *lists]) as runner:
            stacks = runner.run(inputs, list(lists))
    except ModelError:
        return  # The converter then says what it makes of the open shapes.
    for stack, start in lists.items():
        name = unique_name(f"{stack}/fixed_shape", nodes)
        kind = start.attr["shape_type"].type = tf.int32.as_datatype_enum
        graph.node.append(constant_node(name, list(stacks[stack].shape[1:]), kind))
        start.input[0] = nodes[stack].input[1] = name


def _reserved(edge: str, nodes: Mapping[str, NodeDef]) -> NodeDef | None:
    """The op that made a list, which loops have since filled."""
    for _ in nodes:
        name, index = split_name(edge)
        node = nodes[name]
        if node.op not in {*LOOPS, "Identity", "IdentityN"}:
            return node if node.op == "TensorListReserve" else None
        edge = data_inputs(node)[index]
    return None


def _is_static(shape: NodeDef) -> bool:
    return shape.op == "Const" and bool((tf.make_ndarray(shape.attr["value"].tensor) >= 0).all())
