"""Finds the inputs and outputs of a graph, with their dtypes and shapes, without running it."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from persistor.errors import ModelError
from persistor.graphdef.effects import side_effect
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import (
    constant_shape,
    data_inputs,
    make_node,
    shape_of,
    shape_proto,
    source_node,
)
from persistor.graphdef.tensorflow import GRAPH_ERRORS, NodeDef, tf
from persistor.tensors import (
    DTYPES,
    Arrays,
    Shape,
    TensorSpec,
    check_tensor_size,
    join_name,
    plain_name,
    split_name,
)

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})
# A stored graph has no dataset to read from, so the outputs of these ops count as inputs.
PIPELINE_OPS = frozenset(
    {"IteratorGetNext", "IteratorGetNextSync"}
    | {f"QueueDequeue{amount}{v}" for amount in ("", "Many", "UpTo") for v in ("", "V2")}
)
_NEVER_OUTPUTS = (
    *("Const", "Placeholder", "Variable", "VarHandle", "VarIs", "IsVariable", "ReadVariable"),
    *("Assign", "Apply", "Restore", "Save", "Iterator", "Queue", "Switch", "RefSwitch", "Exit"),
)
# Only the first output of these ops is a result. The others are scratch space or bookkeeping.
_ONLY_FIRST_OUTPUT = ("FusedBatchNorm", "Merge", "RefMerge")
_LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS = 21

Shapes = Mapping[str, Shape | None]

# We take a larger constant for a weight, whose values cannot affect any shape.
_MOST_SHAPING_VALUES = 64


@functools.cache
def numpy_dtype(kind: tf.DType) -> np.dtype | None:
    """Returns the NumPy dtype for a TensorFlow dtype; None for resource handles and variants."""
    return DTYPES.get(kind.name.removeprefix("q") if kind.is_quantized else kind.name)


def value_outputs(node: NodeDef, graph: Graph) -> list[str]:
    """Returns the names of a node's outputs that hold numbers or strings that we can store."""
    types = graph.output_types(node)
    if types is None:
        return [node.name]
    lacks_vectors = "compute_uv" in node.attr and not node.attr["compute_uv"].b
    lacks_vectors |= "compute_v" in node.attr and not node.attr["compute_v"].b
    if node.op.startswith("FusedBatchNorm") or lacks_vectors:
        types = types[:1]  # The other outputs are uninitialised memory.
    return [join_name(node.name, i) for i, k in enumerate(types) if numpy_dtype(k) is not None]


def tensor_spec(graph: Graph, node: NodeDef, index: int = 0) -> TensorSpec:
    """Returns the dtype and shape of the values that may be fed for one output of a node."""
    name = join_name(node.name, index)
    types = graph.output_types(node)
    kinds = _types_as_consumed(graph, name) if types is None else types[index:]
    dtype = numpy_dtype(kinds[0]) if kinds else None
    if dtype is None:
        raise ModelError(
            f"the tensor '{name}' ({node.op}) does not hold numbers or strings, so it cannot be "
            "fed. Choose a later tensor as the input instead."
        )
    shape = _declared_shape(graph, node, index)
    return TensorSpec(name, dtype, shape, has_default=node.op == "PlaceholderWithDefault")


def input_specs(
    graph: Graph, outputs: Iterable[str] | None = None, fed: Collection[str] = ()
) -> list[TensorSpec]:
    """Returns the inputs that `outputs` need, except `fed`. If `outputs` is None, returns all."""
    used: set[str] | None = None
    if outputs is not None:
        wanted = list(outputs)
        pipelines = [
            join_name(node.name, index)
            for node in graph
            if node.op in PIPELINE_OPS
            for index in range(len(graph.output_ports(node)))
        ]
        running = graph.needed(wanted, [*fed, *pipelines])
        edges = (edge for node in running for edge in (node.name, *node.input))
        used = {plain_name(edge) for edge in (*edges, *wanted)} - set(fed)
    return [
        tensor_spec(graph, node, split_name(name)[1])
        for node in graph
        if node.op in PLACEHOLDERS or node.op in PIPELINE_OPS
        for name in value_outputs(node, graph)
        if used is None or name in used
    ]


def likely_outputs(graph: Graph) -> list[str]:
    """Returns the tensors that no node consumes, except those used only to train or to save."""
    ends = [node for node in graph if not graph.consumers(node.name)]

    def is_leftover(node: NodeDef) -> bool:
        if node.op == "Identity" and node.input:
            source = graph.nodes.get(source_node(node.input[0]), NodeDef()).op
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


def _types_as_consumed(graph: Graph, name: str) -> list[tf.DType]:
    """Returns the dtypes that the consumers of the tensor `name` expect it to have."""
    return [
        tf.as_dtype(port.type).base_dtype
        for node in graph.data_consumers(source_node(name))
        for edge, port in zip(data_inputs(node), graph.input_ports(node), strict=False)
        if edge == name and port.type
    ]


def _declared_shape(graph: Graph, node: NodeDef, index: int) -> Shape | None:
    if node.op in PLACEHOLDERS and "shape" in node.attr:
        shape = shape_of(node.attr["shape"].shape)
        # Before TensorFlow 1.2 an empty shape meant an unknown one. Only hand-written
        # graphs have version 0.
        is_old = 0 < graph.proto.versions.producer <= _LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS
        return None if is_old and shape == () else shape
    if node.op == "Const":
        return constant_shape(node)
    for key in ("output_shapes", "_output_shapes"):
        if key in node.attr and index < len(node.attr[key].list.shape):
            return shape_of(node.attr[key].list.shape[index])
    return None


def static_shapes(graph: Graph, fed: Shapes, tensors: Sequence[str]) -> dict[str, Shape]:
    """Infers the shapes of `tensors` from the shapes of the `fed` placeholders.

    Tensors of unknown rank are left out. The result is empty if TensorFlow cannot import the graph,
    or if the graph needs `trust`, because shape inference runs some ops.
    """
    nodes = graph.nodes
    inputs = [name for name in fed if name in nodes and nodes[name].op in PLACEHOLDERS]
    if any(map(side_effect, graph.executed(tensors, inputs))):
        return {}
    light = {node.name: _without_weights(node) for node in graph.needed(tensors, inputs)}
    light |= {name: _placeholder(nodes[name], fed[name]) for name in inputs}
    try:
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(graph.with_nodes(light.values()).proto, name="")
        shapes = {
            name: imported.get_tensor_by_name("{}:{}".format(*split_name(name))).shape
            for name in tensors
        }
    except (*GRAPH_ERRORS, KeyError):
        return {}
    return {name: tuple(shape) for name, shape in shapes.items() if shape.rank is not None}


def check_output_sizes(graph: Graph, inputs: Arrays, outputs: Iterable[str]) -> None:
    """Raises an InputError if shape inference shows that an output would be too large."""
    fed = {name: values.shape for name, values in inputs.items()}
    known = [name for name in outputs if source_node(name) in graph.nodes]
    for name, shape in static_shapes(graph, fed, known).items():
        check_tensor_size(name, (size or 0 for size in shape))


def _without_weights(node: NodeDef) -> NodeDef:
    if node.op == "Const" and math.prod(constant_shape(node)) > _MOST_SHAPING_VALUES:
        return _placeholder(node, constant_shape(node))
    return node


def _placeholder(node: NodeDef, shape: Shape | None) -> NodeDef:
    placeholder = make_node(node.name, "Placeholder", dtype=node.attr["dtype"].type)
    placeholder.attr["shape"].shape.CopyFrom(shape_proto(shape))
    return placeholder
