"""A model that is a `tf.function`, and the freezing of such a function.

TensorFlow's own converter replaces the variables that the function only reads with constants, and
`freezing` handles those that it writes. Keras models are frozen through this module too.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from persistor.errors import ModelError, describe
from persistor.graphdef.canonical import canonical
from persistor.graphdef.editing import legal_names, rename_nodes, with_public_names
from persistor.graphdef.graph import Graph
from persistor.graphdef.graph_files import check_weight_size
from persistor.graphdef.nodes import (
    constant_node,
    control_inputs,
    make_node,
    op_definition,
    source_node,
)
from persistor.graphdef.outlines import Weights, is_weight
from persistor.graphdef.state import NEXT_STATE, state_pairs
from persistor.graphdef.tensorflow import (
    GRAPH_ERRORS,
    GraphDef,
    NodeDef,
    tf,
    with_variables_as_constants,
)
from persistor.graphdef.variables import WRITES, WrittenVariable, state_variables, written_variables
from persistor.models.freezing import (
    Constant,
    embed_tables,
    embed_variables,
    start_of,
    with_next_state,
    without_variables,
)
from persistor.models.graph import GraphModel
from persistor.models.protocol import OpenOptions
from persistor.tensors import Arrays, TensorSpec, plain_name

ConcreteFunction: TypeAlias = Any
"""A traced function. TensorFlow's type stub for it lacks `inputs`, `outputs` and `graph`."""
Names = Mapping[str, str]

_CALLS = ("While", "If", "Case", "StatefulPartitionedCall")
_UNORDERED = ("Random", "TruncatedNormal", "Multinomial", "LookupTableFind", "LookupTableSize")


class FunctionModel(GraphModel):
    """A model made by freezing a `tf.function`.

    `inputs` and `outputs` map each node name to the function's own name, which may be any text.
    """

    def __init__(self, graph: Graph, inputs: Names, outputs: Names, options: OpenOptions) -> None:
        super().__init__(graph, "the function", options)
        self._inputs, self._outputs = inputs, outputs

    def own_outputs(self) -> list[str]:
        return list(self._outputs)

    def find_input(self, name: str) -> TensorSpec:
        return super().find_input(_node_for(name, self._inputs))

    def find_output(self, name: str) -> str:
        return super().find_output(_node_for(name, self._outputs))


def _node_for(name: str, names: Names) -> str:
    return name if name in names else next((n for n, own in names.items() if own == name), name)


def open_function(function: object, options: OpenOptions) -> FunctionModel:
    """Freezes a concrete function, or a tf.function that has an input signature."""
    concrete = _concrete(function)
    arguments = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
    results = list(named_results(concrete.structured_outputs))
    if not results:
        raise ModelError("the function returns no tensor. Make it return at least one tensor.")
    if not all(isinstance(value, tf.Tensor | tf.TensorSpec) for _, value in results):
        raise ModelError(
            "the function returns a sparse or ragged tensor, which a fixture cannot store. Return "
            "a dense tensor instead."
        )
    input_names = _by_legal_name(list(map(_argument_name, arguments)))
    output_names = _by_legal_name([key for key, _ in results], input_names)
    inputs = {name: tensor.name for name, tensor in zip(input_names, arguments, strict=True)}
    outputs = {n: tensor.name for n, tensor in zip(output_names, concrete.outputs, strict=True)}
    weights = Weights() if options.outline else None
    graph = freeze_function(concrete, inputs, outputs, weights)
    model = FunctionModel(graph, input_names, output_names, options)
    model.weights = weights
    return model


def _by_legal_name(names: Sequence[str], taken: Collection[str] = ()) -> Names:
    return dict(zip(legal_names(names, taken), names, strict=True))


def named_results(results: object) -> Iterator[tuple[str, object]]:
    """Yields a name and a tensor for each item of `results`. The name is its key or position."""
    if isinstance(results, list | tuple) and len(results) == 1 and not hasattr(results, "_fields"):
        results = results[0]
    has_keys = isinstance(results, Mapping) or hasattr(results, "_fields")
    return named_leaves(results, "" if has_keys else "output")


def named_leaves(value: object, name: str) -> Iterator[tuple[str, object]]:
    """Yields each leaf of nested dicts and lists, with its keys or positions added to `name`."""
    if isinstance(value, Mapping):
        parts = [(key, value[key]) for key in sorted(value)]
    elif isinstance(value, list | tuple):
        parts = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        if value is not None:
            yield name, value
        return
    for key, part in parts:
        yield from named_leaves(part, f"{name}_{key}" if name else str(key))


def _concrete(function: Any) -> ConcreteFunction:
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        return function
    try:
        return function.get_concrete_function()
    except TypeError as error:
        if function.input_signature is not None:
            raise
        raise ModelError(
            "the tf.function has no input signature, so its inputs are unknown. Pass "
            "`input_signature=[tf.TensorSpec(...)]` to `tf.function`, or use "
            "`f.get_concrete_function(...)` as the model."
        ) from error


def _argument_name(tensor: tf.Tensor) -> str:
    """Returns the user's name for an argument. TensorFlow may lowercase the node's name."""
    node = tensor.op.node_def
    if "_user_specified_name" in node.attr:
        return str(node.attr["_user_specified_name"].s.decode())
    return str(node.name)


def freeze_function(
    function: ConcreteFunction, inputs: Names, outputs: Names, weights: Weights | None = None
) -> Graph:
    """Returns the function's graph, with calls inlined and constants for variables and tables.

    `inputs` and `outputs` map the names that the graph will have to the function's tensors. The
    variables' present values are its initial state. With `weights`, the result is an outline.
    """
    if weights is None:
        variables = function.graph.variables
        check_weight_size(sum((v.shape.num_elements() or 0) * v.dtype.size for v in variables))
    results = [plain_name(tensor.name) for tensor in function.outputs]
    written: dict[str, WrittenVariable] = {}
    state: list[str] = []

    def find_written(proto: GraphDef, variables: Collection[str]) -> Collection[str]:
        inlined = Graph(proto)
        written.update(written_variables(inlined, inlined.needed(results), variables))
        state.extend(state_variables(inlined, written, outputs.values()))
        return written

    try:
        proto, left_out = with_variables_as_constants(
            function, find_written, lambda values: weights is not None and is_weight(values)
        )
    except GRAPH_ERRORS as error:
        raise ModelError(f"TensorFlow cannot freeze the model: {describe(error)[:600]}") from error
    constant = weights.constant if weights else constant_node
    for node in proto.node:
        if node.name in left_out and node.name not in written:
            node.CopyFrom(constant(node.name, left_out[node.name], node.attr["dtype"].type))
    arguments = [tensor.op.name for tensor in function.inputs if tensor.dtype != tf.resource]
    keep = [*results, *(name + NEXT_STATE for name in state)]
    if written:
        graph = _with_variables(proto, {name: left_out[name] for name in written}, constant)
        graph = with_next_state(graph, (f"{name}/variable" for name in state), results)
        proto = without_variables(graph, [*keep, *graph.nodes.keys() & arguments]).proto
    _drop_unneeded_control_inputs(proto)
    graph = Graph(proto)
    tables = state_variables(graph, _written(graph, "Placeholder"), outputs.values())
    graph = with_next_state(_with_tables(proto, function), tables, results)
    keep += state_pairs(graph).values()
    graph = graph.with_nodes(graph.needed([*(n for n in arguments if n in graph.nodes), *keep]))
    graph = with_public_names(graph, inputs, outputs)
    pairs = state_pairs(graph)
    return canonical(graph, list(outputs), [*inputs, *pairs, *pairs.values()])


def _with_variables(proto: GraphDef, values: Arrays, constant: Constant) -> Graph:
    """Replaces each captured handle `X` in `values` with `X/variable`, set from a Const `X`."""
    handles = {name: f"{name}/variable" for name in values}
    rename_nodes(proto.node, handles)
    nodes = Graph(proto).nodes
    for name, handle in handles.items():
        kind = tf.as_dtype(values[name].dtype).as_datatype_enum
        nodes[handle].CopyFrom(make_node(handle, "VarHandleOp", dtype=kind))
        nodes[handle].attr["shape"].shape.unknown_rank = True
    proto = embed_variables(Graph(proto), {handles[n]: values[n] for n in values}, constant).proto
    rename_nodes(proto.node, {start_of(Graph(proto), handle): n for n, handle in handles.items()})
    return Graph(proto)


def _written(graph: Graph, *ops: str) -> dict[str, WrittenVariable]:
    """Returns the resources of these op types that `graph` changes. A table is a Placeholder."""
    return written_variables(graph, list(graph), (node.name for node in graph if node.op in ops))


def _drop_unneeded_control_inputs(proto: GraphDef) -> None:
    """Removes, in place, the control inputs that tracing added to order the uses of variables.

    Only the users of written variables and tables, and ops with other side effects, need an order.
    """
    graph = Graph(proto)
    if any(node.op in ("Switch", "Enter") for node in graph):
        return  # In TensorFlow 1 control flow, control inputs also tie a node to its branch.
    users = _written(graph, "VarHandleOp", "Placeholder").values()
    handles = {handle for variable in users for handle in variable.handles}
    effects: dict[str, list[str]] = {}
    for node in graph.needed([node.name for node in graph]):
        inherited = (e for edge in control_inputs(node) for e in effects[source_node(edge)])
        kept = list(dict.fromkeys(inherited))
        node.input[:] = [*(edge for edge in node.input if not edge.startswith("^")), *kept]
        has_effect = not handles.isdisjoint(node.input) or _has_effect(graph, node)
        effects[node.name] = [f"^{node.name}"] if has_effect else kept


def _has_effect(graph: Graph, node: NodeDef) -> bool:
    ops = {inner.op for inner in graph.with_function_bodies([node])}
    if any(op.startswith(WRITES) for op in ops):
        return False
    definitions = (op_definition(op) for op in ops if not op.startswith((*_CALLS, *_UNORDERED)))
    return any(d is not None and d.is_stateful and d.name != "Placeholder" for d in definitions)


def _with_tables(proto: GraphDef, function: ConcreteFunction) -> Graph:
    """Replaces each lookup table that the function captured with a table that fills itself."""
    graph = Graph(proto)
    contents = {}
    for handle, placeholder in function.graph.captures:
        node = graph.nodes.get(placeholder.op.name)
        if node is None or node.op != "Placeholder" or not graph.consumers(node.name):
            continue
        keys, values = table_content(node.name, handle)
        types = {"key_dtype": keys.dtype, "value_dtype": values.dtype}
        op = "MutableHashTableV2" if values.shape.rank == 1 else "MutableHashTableOfTensorsV2"
        node.CopyFrom(make_node(node.name, op, **{k: t.as_datatype_enum for k, t in types.items()}))
        if values.shape.rank > 1:
            node.attr["value_shape"].shape.CopyFrom(values.shape[1:].as_proto())
        contents[node.name] = keys.numpy(), values.numpy()
    return embed_tables(Graph(proto), contents)


def table_content(name: str, handle: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    key_type, value_type = _table_types(name, handle)
    try:
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=key_type, Tvalues=value_type
        )
    except (tf.errors.FailedPreconditionError, tf.errors.AbortedError) as error:
        raise ModelError(
            f"the lookup table '{name}' was never filled. Load the table's vocabulary first. For a "
            "Keras model, use a .keras file, because HDF5 may lose the vocabulary."
        ) from error
    if keys.shape.rank != 1:  # Only a dense table exports a matrix, of all its buckets.
        raise ModelError(
            f"'{name}' is a DenseHashTable, which cannot be frozen from a live function. Save the "
            "model as a SavedModel, and use that folder instead."
        )
    return keys, values


def _table_types(name: str, handle: tf.Tensor) -> tuple[tf.DType, tf.DType]:
    """Finds the dtypes of a table's keys and values from the error of a deliberately bad lookup.

    A handle does not reveal these dtypes, and an export with the wrong ones aborts the process. A
    lookup with boolean keys always fails safely, with a message that names the right ones.
    """
    try:
        tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=False, default_value=False)
    except GRAPH_ERRORS as error:
        if found := re.search(r"expected: resource, (\w+), (\w+)->", str(error)):
            # TensorFlow's kernels say `float` for what NumPy calls float32.
            key, value = (tf.as_dtype({"float": "float32"}.get(t, t)) for t in found.groups())
            return key, value
    raise ModelError(
        f"'{name}' is a resource that is neither a variable nor a lookup table, so it cannot be "
        "frozen. Pass the values that it produces as an input instead."
    )
