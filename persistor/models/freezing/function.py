"""Turns a concrete function into a GraphDef that holds the values of all that it captured."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from persistor.errors import ModelError, describe
from persistor.execution.session import GRAPH_FAULTS
from persistor.graphdef.functions import make_node
from persistor.graphdef.nodes import (
    control_inputs,
    data_inputs,
    needed_nodes,
    nodes_by_name,
    op_definition,
    source_node,
    with_function_bodies,
)
from persistor.graphdef.outlines import Weights, is_weight
from persistor.graphdef.serialising import refuse_too_heavy
from persistor.graphdef.slicing import graph_of
from persistor.graphdef.tensorflow import (
    GraphDef,
    NodeDef,
    tf,
    with_variables_as_constants,
)
from persistor.models.freezing.tables import embed_tables
from persistor.tensors import plain_name

ConcreteFunction: TypeAlias = Any
"""A traced function. TensorFlow's stub of it has no inputs, outputs or graph."""

_WRITES = ("Assign", "ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign", "Rng")
_CALLS = ("While", "If", "Case", "StatefulPartitionedCall")
_UNORDERED = ("Random", "TruncatedNormal", "Multinomial", "LookupTableFind", "LookupTableSize")


def freeze_function(function: ConcreteFunction, weights: Weights | None = None) -> GraphDef:
    """The function's graph with calls inlined, and constants for its variables and tables.

    Its inputs and outputs keep their tensor names. Updates of variables are left out, so the graph
    computes what the function's next call would. With `weights`, it is an outline.
    """
    if weights is None:
        variables = function.graph.variables
        refuse_too_heavy(sum((v.shape.num_elements() or 0) * v.dtype.size for v in variables))
    outputs = [plain_name(tensor.name) for tensor in function.outputs]
    try:
        graph, left_out = with_variables_as_constants(
            function,
            lambda g: _refuse_reads_after_writes(g, outputs),
            lambda values: weights is not None and is_weight(values),
        )
    except GRAPH_FAULTS as error:
        raise ModelError(f"TensorFlow cannot freeze it: {describe(error)[:600]}") from error
    for node in graph.node:
        if weights and node.name in left_out:
            node.CopyFrom(weights.constant(node.name, left_out[node.name], node.attr["dtype"].type))
    _drop_idle_control_inputs(graph)
    graph = _with_tables(graph, function)
    inputs = [tensor.op.name for tensor in function.inputs if tensor.dtype != tf.resource]
    known = nodes_by_name(graph)
    return graph_of(needed_nodes(graph, [*(n for n in inputs if n in known), *outputs]), graph)


def _writes(graph: GraphDef, node: NodeDef) -> bool:
    return any(inner.op.startswith(_WRITES) for inner in with_function_bodies(graph, [node]))


def _refuse_reads_after_writes(graph: GraphDef, outputs: Sequence[str]) -> None:
    """A constant cannot stand for a variable whose new value reaches the outputs."""
    handles: dict[str, set[str]] = {}
    written: dict[str, dict[str, NodeDef]] = {}
    stale: dict[str, NodeDef | None] = {}
    for node in needed_nodes(graph, outputs):
        data = [source_node(edge) for edge in data_inputs(node)]
        used = set().union(*(handles.get(name, ()) for name in data))
        is_handle = node.op == "Placeholder" and node.attr["dtype"].type == tf.resource
        handles[node.name] = {node.name} if is_handle else used if node.op == "Identity" else set()
        earlier = (written.get(source_node(edge), {}) for edge in node.input)
        written[node.name] = {handle: by for writes in earlier for handle, by in writes.items()}
        if used and _writes(graph, node):
            written[node.name] |= dict.fromkeys(used, node)
        writers = [*map(stale.get, data), *map(written[node.name].get, sorted(used))]
        stale[node.name] = next((writer for writer in writers if writer is not None), None)
    for output in outputs:
        if (writer := stale[source_node(output)]) is not None:
            raise ModelError(
                f"'{writer.name}' ({writer.op}) changes a variable that the outputs then use, "
                "which a frozen graph cannot do. Make that state an input and an output instead."
            )


def _drop_idle_control_inputs(graph: GraphDef) -> None:
    """Tracing orders every use of a variable. Once frozen, only real effects need an order."""
    if any(node.op in ("Switch", "Enter") for node in graph.node):
        return  # Here control inputs also say which branch or loop a node is in.
    effects: dict[str, list[str]] = {}
    for node in needed_nodes(graph, [node.name for node in graph.node]):
        inherited = (e for edge in control_inputs(node) for e in effects[source_node(edge)])
        kept = list(dict.fromkeys(inherited))
        node.input[:] = [*(edge for edge in node.input if not edge.startswith("^")), *kept]
        effects[node.name] = [f"^{node.name}"] if _has_effect(graph, node) else kept


def _has_effect(graph: GraphDef, node: NodeDef) -> bool:
    ops = {inner.op for inner in with_function_bodies(graph, [node])}
    if any(op.startswith(_WRITES) for op in ops):
        return False
    definitions = (op_definition(op) for op in ops if not op.startswith((*_CALLS, *_UNORDERED)))
    return any(d is not None and d.is_stateful and d.name != "Placeholder" for d in definitions)


def _with_tables(graph: GraphDef, function: ConcreteFunction) -> GraphDef:
    """Puts a table that fills itself in place of each lookup table that the function captured."""
    nodes = nodes_by_name(graph)
    used = {source_node(edge) for node in graph.node for edge in node.input}
    contents = {}
    for handle, placeholder in function.graph.captures:
        node = nodes.get(placeholder.op.name)
        if node is None or node.op != "Placeholder" or node.name not in used:
            continue
        keys, values = _table_content(node.name, handle)
        types = {"key_dtype": keys.dtype, "value_dtype": values.dtype}
        op = "MutableHashTableV2" if values.shape.rank == 1 else "MutableHashTableOfTensorsV2"
        node.CopyFrom(make_node(node.name, op, **{k: t.as_datatype_enum for k, t in types.items()}))
        if values.shape.rank > 1:
            node.attr["value_shape"].shape.CopyFrom(values.shape[1:].as_proto())
        contents[node.name] = keys.numpy(), values.numpy()
    return embed_tables(graph, contents)


def _table_content(name: str, handle: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    key_type, value_type = _table_types(name, handle)
    try:
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=key_type, Tvalues=value_type
        )
    except (tf.errors.FailedPreconditionError, tf.errors.AbortedError) as error:
        raise ModelError(
            f"the lookup table '{name}' was never filled. Give it its vocabulary; a Keras "
            "model keeps one in a .keras file, but may lose it in HDF5."
        ) from error
    if keys.shape.rank != 1:  # Only a dense table exports a matrix, of all its buckets.
        raise ModelError(
            f"'{name}' is a DenseHashTable, which cannot be frozen from a live function. "
            "Save it as a SavedModel, and name that."
        )
    return keys, values


def _table_types(name: str, handle: tf.Tensor) -> tuple[tf.DType, tf.DType]:
    """A handle does not tell its table's types, and an export with wrong ones aborts the process.

    A lookup does check them, and names the right ones. No table has boolean keys.
    """
    try:
        tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=False, default_value=False)
    except GRAPH_FAULTS as error:
        if found := re.search(r"expected: resource, (\w+), (\w+)->", str(error)):
            # TensorFlow's kernels say `float` for what NumPy calls float32.
            key, value = (tf.as_dtype({"float": "float32"}.get(t, t)) for t in found.groups())
            return key, value
    raise ModelError(
        f"'{name}' is a resource that is neither a variable nor a lookup table, so it cannot be "
        "frozen. Pass what it yields as an input instead."
    )
