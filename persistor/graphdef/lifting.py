"""Turns the constants that stand for a graph's data into inputs, so that no converter folds it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from persistor.fixtures.published import names_data
from persistor.graphdef.graph import reachable
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.nodes import (
    Port,
    constant_shape,
    data_inputs,
    input_ports,
    needed_nodes,
    nodes_by_name,
    source_node,
)
from persistor.graphdef.slicing import graph_of, placeholder_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.tensors import TensorSpec, as_array

SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "TensorArraySizeV3", "TensorListLength"})
# Inputs, by the names that ops declare, that set a shape even where they come first.
_SHAPING = frozenset(
    {"shape", "dims", "size", "input_sizes", "split_dim", "concat_dim", "start", "element_shape"}
    | {"orig_input_shape", "num_elements"}
)
# Inputs that are data although they come later. The rest are weights and settings.
_OPERANDS = frozenset(
    {"x", "y", "a", "b", "q", "t", "e", "s1", "rhs", "imag", "input", "inputs", "values", "value"}
    | {"data", "diagonal", "updates", "indices", "targets", "labels", "scores", "boxes", "args"}
    | {"out_backprop", "pred", "item", "tensor", "gradients", "features", "flow_in"}
)
_INDEX_TYPES = (tf.int32.as_datatype_enum, tf.int64.as_datatype_enum)


def lift(graph: GraphDef, outputs: Sequence[str]) -> tuple[GraphDef, dict[str, np.ndarray]]:
    """The graph with Placeholders in place of some constants, and the values to feed them.

    An output that already depends on an input is left alone: its constants are weights. Axes,
    shapes, filters and the like stay, since converters need to know them.
    """
    nodes = needed_nodes(graph, outputs)
    by_name = nodes_by_name(graph)
    ends = [source_node(name) for name in outputs]
    fed = {node.name for node in nodes if node.op == "Placeholder"}
    live = live_nodes(nodes, fed)
    weights = _behind((end for end in ends if end in live), by_name, _value_sources)
    settings = [source for node in nodes for source in _index_sources(node, graph)]
    shaping = _behind(settings, by_name, _value_sources)
    # Each kind is lifted only for outputs that the kinds before it left without an input. Beside
    # other data a scalar is a coefficient, by which converters know their patterns.
    kinds: list[Callable[[NodeDef], bool]] = [
        lambda node: node.name not in shaping and (_was_variable(node, by_name) or _is_array(node)),
        lambda node: node.name not in shaping,
        lambda node: _was_variable(node, by_name),
    ]
    chosen: set[str] = set()
    for is_of_kind in kinds:
        dead = set(ends) - live_nodes(nodes, fed | chosen)
        data = _behind(dead, by_name, lambda node: _data_sources(node, graph)) - weights
        chosen |= {n for n in data if _can_be_fed(by_name[n]) and is_of_kind(by_name[n])}
    values = {
        node.name: as_array(tf.make_ndarray(node.attr["value"].tensor), node.name)
        for node in nodes
        if node.name in chosen
    }
    replaced = {n: placeholder_node(n, TensorSpec(n, v.dtype, v.shape)) for n, v in values.items()}
    return graph_of((replaced.get(node.name, node) for node in graph.node), graph), values


def live_nodes(nodes: Iterable[NodeDef], fed: Iterable[str]) -> set[str]:
    """The nodes whose values depend on those of the `fed` nodes, and not just on their shapes."""
    consumers = defaultdict(list)
    for node in nodes:
        for source in _value_sources(node):
            consumers[source].append(node.name)
    return reachable(fed, lambda name: consumers[name])


def data_positions(node: NodeDef, graph: GraphDef) -> list[int]:
    """Which of a node's inputs are what it works on, as opposed to how."""
    labels = [_label(port) for port in input_ports(node, graph)]
    if not labels:
        return list(range(len(data_inputs(node))))
    return [
        position
        for position, label in enumerate(labels)
        if label in _OPERANDS or (label == labels[0] and label not in _SHAPING)
    ]


def _label(port: Port) -> str:
    return port.label.partition(":")[0]


def _value_sources(node: NodeDef) -> list[str]:
    return [] if node.op in SHAPE_OPS else [source_node(edge) for edge in data_inputs(node)]


def _data_sources(node: NodeDef, graph: GraphDef) -> list[str]:
    positions = data_positions(node, graph)
    return [source_node(edge) for i, edge in enumerate(data_inputs(node)) if i in positions]


def _index_sources(node: NodeDef, graph: GraphDef) -> list[str]:
    positions = data_positions(node, graph)
    edges = enumerate(zip(data_inputs(node), input_ports(node, graph), strict=False))
    return [
        source_node(edge)
        for position, (edge, port) in edges
        if position not in positions and port.type in _INDEX_TYPES
    ]


def _behind(
    names: Iterable[str], nodes: dict[str, NodeDef], sources: Callable[[NodeDef], list[str]]
) -> set[str]:
    return reachable(names, lambda name: sources(nodes[name]))


def _can_be_fed(node: NodeDef) -> bool:
    # A constant with a control input belongs to a loop or a branch, where nothing can be fed.
    if node.op != "Const" or node.input:
        return False
    kind = tf.as_dtype(node.attr["dtype"].type)
    return numpy_dtype(kind) is not None and not kind.is_quantized


def _was_variable(node: NodeDef, nodes: dict[str, NodeDef]) -> bool:
    return f"{node.name}/read" in nodes or names_data(node.name)


def _is_array(node: NodeDef) -> bool:
    return bool(constant_shape(node))
