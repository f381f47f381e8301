"""What goes into a GraphDef and what comes out of it."""

import functools
from collections.abc import Collection, Iterable

import numpy as np

from persistor.errors import ModelError
from persistor.graphdef.nodes import (
    data_inputs,
    input_ports,
    needed_nodes,
    output_types,
    shape_of,
    source_node,
)
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.tensors import DTYPES, Shape, TensorSpec, join_name, plain_name, split_name

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})
# A stored graph has no data set behind it, so what a pipeline would yield must be fed.
PIPELINE_OPS = frozenset(
    {"IteratorGetNext", "IteratorGetNextSync"}
    | {f"QueueDequeue{amount}{v}" for amount in ("", "Many", "UpTo") for v in ("", "V2")}
)
_NEVER_OUTPUTS = (
    *("Const", "Placeholder", "Variable", "VarHandle", "VarIs", "IsVariable", "ReadVariable"),
    *("Assign", "Apply", "Restore", "Save", "Iterator", "Queue", "Switch", "RefSwitch", "Exit"),
)
# Ops whose further outputs are scratch space or bookkeeping.
_ONLY_FIRST_OUTPUT = ("FusedBatchNorm", "Merge", "RefMerge")
_LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS = 21


@functools.cache
def numpy_dtype(kind: tf.DType) -> np.dtype | None:
    """The dtype that stores a TensorFlow type; None for handles and others that are not values."""
    return DTYPES.get(kind.name.removeprefix("q") if kind.is_quantized else kind.name)


def value_outputs(node: NodeDef, graph: GraphDef) -> list[str]:
    """The tensors of a node that hold values worth storing."""
    types = output_types(node, graph)
    if types is None:
        return [node.name]
    lacks_vectors = "compute_uv" in node.attr and not node.attr["compute_uv"].b
    lacks_vectors |= "compute_v" in node.attr and not node.attr["compute_v"].b
    if node.op.startswith("FusedBatchNorm") or lacks_vectors:
        types = types[:1]  # The rest are uninitialised memory.
    return [join_name(node.name, i) for i, k in enumerate(types) if numpy_dtype(k) is not None]


def tensor_spec(graph: GraphDef, node: NodeDef, index: int = 0) -> TensorSpec:
    """What may be fed for an output of a node."""
    name = join_name(node.name, index)
    types = output_types(node, graph)
    kinds = _types_as_consumed(graph, name) if types is None else types[index:]
    dtype = numpy_dtype(kinds[0]) if kinds else None
    if dtype is None:
        raise ModelError(f"'{name}' ({node.op}) is not a tensor of values, so it cannot be fed.")
    shape = _declared_shape(graph, node, index)
    return TensorSpec(name, dtype, shape, has_default=node.op == "PlaceholderWithDefault")


def input_specs(
    graph: GraphDef, outputs: Iterable[str] | None = None, fed: Collection[str] = ()
) -> list[TensorSpec]:
    """The inputs that `outputs` need besides those `fed`; without outputs, all of the graph's."""
    nodes = graph.node
    used: set[str] | None = None
    if outputs is not None:
        wanted = list(outputs)
        pipelines = [n for node in nodes if node.op in PIPELINE_OPS for n in _outputs_of(node)]
        running = {node.name for node in needed_nodes(graph, wanted, [*fed, *pipelines])}
        edges = (edge for node in nodes if node.name in running for edge in node.input)
        used = (running | {plain_name(edge) for edge in (*edges, *wanted)}) - set(fed)
    return [
        tensor_spec(graph, node, split_name(name)[1])
        for node in nodes
        if node.op in PLACEHOLDERS or node.op in PIPELINE_OPS
        for name in value_outputs(node, graph)
        if used is None or name in used
    ]


def likely_outputs(graph: GraphDef) -> list[str]:
    """The tensors that nothing consumes, less those that only serve training or saving."""
    consumed = {source_node(edge) for node in graph.node for edge in node.input}
    ends = [node for node in graph.node if node.name not in consumed]
    ops = {node.name: node.op for node in graph.node}

    def is_leftover(node: NodeDef) -> bool:
        if node.op == "Identity" and node.input:
            source = ops.get(source_node(node.input[0]), "")
            is_read = node.name.endswith("/read") or node.name.startswith("save/")
            return is_read or source.endswith("Switch") or node.name.endswith("/pred_id")
        return node.op.startswith(_NEVER_OUTPUTS) or node.op.endswith("Summary")

    chosen = [node for node in ends if not is_leftover(node)] or ends
    return [
        name
        for node in chosen
        for name in value_outputs(node, graph)
        if name == node.name or not node.op.startswith(_ONLY_FIRST_OUTPUT)
    ]


def _types_as_consumed(graph: GraphDef, name: str) -> list[tf.DType]:
    """The types that its consumers take a tensor for: all that is known of an unknown op's."""
    return [
        tf.as_dtype(port.type).base_dtype
        for node in graph.node
        for edge, port in zip(data_inputs(node), input_ports(node, graph), strict=False)
        if edge == name and port.type
    ]


def _outputs_of(node: NodeDef) -> list[str]:
    return [join_name(node.name, index) for index in range(len(output_types(node) or ()))]


def _declared_shape(graph: GraphDef, node: NodeDef, index: int) -> Shape | None:
    if node.op in PLACEHOLDERS and "shape" in node.attr:
        shape = shape_of(node.attr["shape"].shape)
        # Before TensorFlow 1.2 an empty shape meant an unknown one. Version 0 is hand-made.
        is_old = 0 < graph.versions.producer <= _LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS
        return None if is_old and shape == () else shape
    if node.op == "Const":
        return shape_of(node.attr["value"].tensor.tensor_shape)
    for key in ("output_shapes", "_output_shapes"):
        if key in node.attr and index < len(node.attr[key].list.shape):
            return shape_of(node.attr[key].list.shape[index])
    return None
