"""Turns the constants that hold a graph's data into inputs. We call this *lifting* them.

A converter would otherwise compute such a graph in advance, and the runtime would test nothing.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from persistor.fixtures.stored import is_published_data_node
from persistor.graphdef.graph import Graph, NodeIndex, reachable
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.nodes import (
    constant_shape,
    constant_values,
    data_inputs,
    placeholder_node,
    source_node,
)
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import TensorSpec, as_array

SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "TensorArraySizeV3", "TensorListLength"})
# An op's first input is usually data, but not if the op gives it one of these names.
_SHAPING = frozenset(
    {"shape", "dims", "size", "input_sizes", "split_dim", "concat_dim", "start", "element_shape"}
    | {"orig_input_shape", "num_elements"}
)
# Later inputs are data only if they have one of these names. The rest are weights and settings.
_OPERANDS = frozenset(
    {"x", "y", "a", "b", "q", "t", "e", "s1", "rhs", "imag", "input", "inputs", "values", "value"}
    | {"data", "diagonal", "updates", "indices", "targets", "labels", "scores", "boxes", "args"}
    | {"out_backprop", "pred", "item", "tensor", "gradients", "features", "flow_in"}
)
_INDEX_TYPES = (tf.int32.as_datatype_enum, tf.int64.as_datatype_enum)


def lift_constants(graph: Graph, outputs: Sequence[str]) -> tuple[Graph, dict[str, np.ndarray]]:
    """Returns the graph with Placeholders in place of some constants, and the values to feed.

    If an output already depends on an input, its constants are weights and are not lifted. Axes,
    shapes and filters are never lifted, because converters need to know their values.
    """
    nodes = graph.needed(outputs)
    ends = [source_node(name) for name in outputs]
    fed = {node.name for node in nodes if node.op == "Placeholder"}
    live = value_dependents(graph, fed)
    weights = set(graph.upstream((end for end in ends if end in live), _value_sources))
    settings = [source for node in nodes for source in _index_sources(node, graph)]
    shaping = set(graph.upstream(settings, _value_sources))
    # We try each kind of constant in turn, for the outputs that still depend on no input. Arrays
    # come before scalars, because converters recognise patterns by their scalar coefficients.
    kinds: list[Callable[[NodeDef], bool]] = [
        lambda node: (
            node.name not in shaping and (_was_variable(node, graph) or constant_shape(node) != ())
        ),
        lambda node: node.name not in shaping,
        lambda node: _was_variable(node, graph),
    ]
    chosen: set[str] = set()
    for is_of_kind in kinds:
        dead = set(ends) - value_dependents(graph, fed | chosen)
        data = set(graph.upstream(dead, lambda node: _data_sources(node, graph))) - weights
        chosen |= {n for n in data if _can_be_fed(graph.nodes[n]) and is_of_kind(graph.nodes[n])}
    values = {
        node.name: as_array(constant_values(node), node.name)
        for node in nodes
        if node.name in chosen
    }
    replaced = {n: placeholder_node(n, TensorSpec(n, v.dtype, v.shape)) for n, v in values.items()}
    return graph.with_nodes(replaced.get(node.name, node) for node in graph), values


def value_dependents(index: NodeIndex, fed: Iterable[str]) -> set[str]:
    """Returns `fed`, and the nodes that depend on the values (not just the shapes) of `fed`."""

    def dependents(name: str) -> list[str]:
        return [node.name for node in index.data_consumers(name) if node.op not in SHAPE_OPS]

    return reachable(fed, dependents)


def data_positions(node: NodeDef, graph: Graph) -> list[int]:
    """Returns the positions of the inputs of `node` that are data, not weights or settings."""
    labels = [port.label.partition(":")[0] for port in graph.input_ports(node)]
    if not labels:
        return list(range(len(data_inputs(node))))
    return [
        position
        for position, label in enumerate(labels)
        if label in _OPERANDS or (label == labels[0] and label not in _SHAPING)
    ]


def _value_sources(node: NodeDef) -> list[str]:
    return [] if node.op in SHAPE_OPS else [source_node(edge) for edge in data_inputs(node)]


def _data_sources(node: NodeDef, graph: Graph) -> list[str]:
    positions = data_positions(node, graph)
    return [source_node(edge) for i, edge in enumerate(data_inputs(node)) if i in positions]


def _index_sources(node: NodeDef, graph: Graph) -> list[str]:
    """Returns the nodes that supply the integer settings of `node`, such as an axis or a shape."""
    positions = data_positions(node, graph)
    edges = enumerate(zip(data_inputs(node), graph.input_ports(node), strict=False))
    return [
        source_node(edge)
        for position, (edge, port) in edges
        if position not in positions and port.type in _INDEX_TYPES
    ]


def _can_be_fed(node: NodeDef) -> bool:
    # A constant with a control input belongs to a loop or a branch, where nothing can be fed.
    if node.op != "Const" or node.input:
        return False
    kind = tf.as_dtype(node.attr["dtype"].type)
    return numpy_dtype(kind) is not None and not kind.is_quantized


def _was_variable(node: NodeDef, graph: Graph) -> bool:
    return f"{node.name}/read" in graph.nodes or is_published_data_node(node.name)
