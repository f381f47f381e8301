"""Puts the values of variables and lookup tables into a graph, so that it needs no other file.

We follow the handle of each variable through branches, loops and functions. If every user only
reads the variable, it becomes a constant, and each reading op becomes the equivalent op on values:
for example, ResourceGather becomes GatherV2. If any user writes it, it stays a variable and is
reset to its stored value at the start of every run. A table is filled from constants before its
first use.

For a variable that is state, `with_next_state` adds the output that `graphdef.state` describes.
`without_variables` then replaces the variable with plain tensors, as few runtimes have variables.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from persistor.graphdef.functions import BRANCHES, CALLS, LOOPS, FunctionLibrary
from persistor.graphdef.graph import Graph, NodeIndex, pre_order
from persistor.graphdef.nodes import (
    constant_node,
    constant_values,
    control_inputs,
    copy_of,
    data_inputs,
    declared_attributes,
    function_attributes,
    make_node,
    op_definition,
    source_node,
    unique_name,
)
from persistor.graphdef.state import NEXT_STATE
from persistor.graphdef.tensorflow import DataType, GraphDef, NodeDef, tf
from persistor.graphdef.variables import WrittenVariable, written_variables
from persistor.tensors import join_name

_PASS_ON = {"Identity": 1, "Enter": 1, "Switch": 2}  # The values are the numbers of outputs.
_BOOKKEEPING = ("_output_shapes", "_handle_dtypes", "_handle_shapes", "_read_only_resource_inputs")

Constant = Callable[[str, np.ndarray, int], NodeDef]
"""Makes a Const node from a name, the values and a dtype."""

Contents = tuple[np.ndarray, np.ndarray]

_TABLE_KINDS = (
    "HashTable",
    "MutableHashTable",
    "MutableHashTableOfTensors",
    "MutableDenseHashTable",
)
TABLES = frozenset({*_TABLE_KINDS, *(f"{kind}V2" for kind in _TABLE_KINDS)})
INITIALISERS = ("InitializeTable", "LookupTableImport")

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
# Each of these writes has an op that takes the old value in place of the variable.
_PLAIN_WRITES = {
    "AssignVariableOp": "Identity",
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
    "ResourceStridedSliceAssign": "TensorStridedSliceUpdate",
    **{f"ResourceScatterNd{kind}": f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub")},
}


def embed_variables(
    graph: Graph, values: Mapping[str, np.ndarray], constant: Constant = constant_node
) -> Graph:
    """Returns the graph with a constant in place of each variable that it only reads.

    A variable that the graph also writes stays a variable, and starts every run from its value.
    """
    variables = {node.name: node for node in graph if node.name in values}
    converted = _HandleRemover(graph.copy(), variables)
    written = converted.written
    if written:
        read_only = {name: node for name, node in variables.items() if name not in written}
        converted = _HandleRemover(graph.copy(), read_only)
    taken = {node.name for node in converted.nodes}
    nodes = []
    for node in converted.nodes:
        if node.name in written:
            nodes += _self_initialising(node, values[node.name], taken, constant)
        elif node.name in variables:
            nodes.append(constant(node.name, values[node.name], node.attr["dtype"].type))
        else:
            nodes.append(node)
    return Graph(converted.proto).with_nodes(nodes)


def _self_initialising(
    variable: NodeDef, value: np.ndarray, taken: set[str], constant: Constant
) -> list[NodeDef]:
    """Returns the nodes of a variable that is set to `value` at the start of every run."""
    kind = variable.attr["dtype"].type
    storage, start, reset = (
        unique_name(f"{variable.name}/{part}", taken) for part in ("storage", "start", "reset")
    )
    is_resource = variable.op == "VarHandleOp"
    holder = make_node(storage, variable.op if is_resource else "TemporaryVariable", dtype=kind)
    if not is_resource:
        holder.attr["shape"].shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
        assign = make_node(variable.name, "Assign", [storage, start], T=kind)
        return [holder, constant(start, value, kind), assign]
    holder.attr["shape"].CopyFrom(variable.attr["shape"])
    holder.attr["shared_name"].s = storage.encode()
    return [
        holder,
        constant(start, value, kind),
        make_node(reset, "AssignVariableOp", [storage, start], dtype=kind),
        make_node(
            variable.name, "Identity", [storage, f"^{reset}"], T=tf.resource.as_datatype_enum
        ),
    ]


class _HandleRemover:
    """Rewrites the ops that read `variables`, in place, to take values instead of resource handles.

    `written` collects the variables for which this is impossible, because some op writes them.
    """

    def __init__(self, proto: GraphDef, variables: Mapping[str, NodeDef]) -> None:
        self.proto = proto
        self.written: set[str] = set()
        self._variables = variables
        self._library = FunctionLibrary(proto)
        self.nodes = list(proto.node)
        self._convert(self.nodes, {name: name for name in variables})

    def _convert(self, nodes: list[NodeDef], handles: dict[str, str]) -> None:
        """Makes `nodes` take values, and extends `handles`, a map from handle to variable."""
        index = NodeIndex(nodes)

        def onward(tensor: str) -> Iterator[str]:
            for node in index.data_consumers(source_node(tensor)):
                for position, edge in enumerate(data_inputs(node)):
                    if edge == tensor:
                        yield from self._passed_on(node, position, handles[tensor])

        for tensor in pre_order(list(handles), onward):
            handles.update(dict.fromkeys(onward(tensor), handles[tensor]))
        taken = {node.name for node in nodes}
        for node in list(nodes):
            given = {i: handles[e] for i, e in enumerate(data_inputs(node)) if e in handles}
            if given and not self._take_values(node, given, nodes, taken):
                self.written.update(given.values())

    def _passed_on(self, node: NodeDef, position: int, variable: str) -> Iterator[str]:
        is_resource = self._variables[variable].op == "VarHandleOp"
        if is_resource and (node.op == "IdentityN" or node.op in LOOPS):
            yield join_name(node.name, position)
        elif position == 0 and (is_resource or node.op.startswith("Ref")):
            count = _PASS_ON.get(node.op.removeprefix("Ref"), 0)
            yield from (join_name(node.name, index) for index in range(count))

    def _take_values(
        self, node: NodeDef, given: dict[int, str], nodes: list[NodeDef], taken: set[str]
    ) -> bool:
        """Makes `node` take values, not handles. Returns False unless `node` only reads."""
        if node.op in ("IsVariableInitialized", "VarIsInitializedOp"):
            after = [f"^{source_node(edge)}" for edge in node.input]
            node.CopyFrom(constant_node(node.name, True, tf.bool.as_datatype_enum, after))
            return True
        resources = {i: v for i, v in given.items() if self._variables[v].op == "VarHandleOp"}
        if not resources:
            if node.op.startswith("Ref") and node.op.removeprefix("Ref") in _PASS_ON:
                node.op = node.op.removeprefix("Ref")
            definition = op_definition(node.op)
            return definition is None or not any(arg.is_ref for arg in definition.input_arg)
        kinds = {i: self._variables[name].attr["dtype"].type for i, name in resources.items()}
        node.ClearField("experimental_type")
        for key in _BOOKKEEPING:
            node.attr.pop(key, None)
        if node.op in _PASS_ON:
            node.attr["T"].type = kinds[0]
        elif node.op == "IdentityN":
            for position, kind in kinds.items():
                node.attr["T"].list.type[position] = kind
        elif node.op in CALLS | BRANCHES | LOOPS:
            self._specialise(node, resources)
        else:
            return read_from_value(node, kinds.get(0, DataType(0)), nodes, taken)
        return True

    def _specialise(self, node: NodeDef, given: dict[int, str]) -> None:
        """Makes `node` call copies of its functions that take values instead of handles."""
        is_loop = node.op in LOOPS
        skipped = 1 if node.op in BRANCHES else 0  # The condition is not an argument.
        arguments = {position - skipped: name for position, name in given.items()}
        for index, name in arguments.items():
            variable = self._variables[name]
            node.attr["T" if is_loop else "Tin"].list.type[index] = variable.attr["dtype"].type
            if is_loop and "output_shapes" in node.attr and node.attr["output_shapes"].list.shape:
                node.attr["output_shapes"].list.shape[index].CopyFrom(variable.attr["shape"].shape)
        for reference in function_attributes(node):
            function = self._library.duplicate(reference.name)
            reference.name = function.signature.name
            body = self._library.body(reference.name)
            handles = {body.arguments[index]: name for index, name in arguments.items()}
            self._convert(body.nodes, handles)
            self._library.set_body(reference.name, body)
            function.attr.pop("_input_shapes", None)
            carries = is_loop and reference.name == node.attr["body"].func.name
            for index, name in arguments.items():
                function.arg_attr.pop(index, None)
                function.resource_arg_unique_id.pop(index, None)
                signature = function.signature
                for side in [signature.input_arg, *([signature.output_arg] if carries else [])]:
                    side[index].type = self._variables[name].attr["dtype"].type
                    side[index].ClearField("handle_data")
                    side[index].ClearField("experimental_full_type")
            expected = arguments if carries else {}
            for index, result in enumerate(body.results):
                if handles.get(result) != expected.get(index):
                    self.written.update(filter(None, [handles.get(result), expected.get(index)]))


def read_from_value(node: NodeDef, kind: DataType, nodes: list[NodeDef], taken: set[str]) -> bool:
    """Makes `node` read a value instead of a variable's handle. Returns False if the op cannot."""
    if node.op == "ReadVariableOp":
        node.CopyFrom(make_node(node.name, "Identity", list(node.input), T=kind))
    elif node.op == "VariableShape":
        node.op = "Shape"
        node.attr["T"].type = kind
    elif node.op in ("ResourceGather", "ResourceGatherNd"):
        del node.attr["dtype"]
        node.attr.pop("validate_indices", None)
        node.attr["Tparams"].type = kind
        node.op = "GatherV2" if node.op == "ResourceGather" else "GatherNd"
        if node.op == "GatherV2":
            int32 = node.attr["Taxis"].type = DataType(tf.int32.as_datatype_enum)
            axis = node.attr["batch_dims"].i if "batch_dims" in node.attr else 0
            # The control edge keeps the axis in the same loop or branch as the indices.
            has_v1_loop = any(other.op == "Enter" for other in nodes)
            after = [f"^{source_node(node.input[1])}"] if has_v1_loop else []
            name = unique_name(f"{node.name}/axis", taken)
            nodes.append(constant_node(name, axis, int32, after))
            node.input[:] = [*data_inputs(node), name, *control_inputs(node)]
    else:
        return False
    return True


def export_node(name: str, table: NodeDef) -> NodeDef:
    """Makes a node whose two outputs are the keys and the values of a table."""
    op = "LookupTableExport" + _version(table)
    keys, values = table.attr["key_dtype"].type, table.attr["value_dtype"].type
    return make_node(name, op, [table.name], Tkeys=keys, Tvalues=values)


def name_anonymous_tables(proto: GraphDef) -> None:
    """Turns anonymous tables, which last for only one run, into ordinary ones, in place."""
    for node in proto.node:
        if node.op.startswith("Anonymous") and node.op.removeprefix("Anonymous") in _TABLE_KINDS:
            node.op = node.op.removeprefix("Anonymous") + "V2"
            node.attr["shared_name"].s = node.name.encode()


def embed_tables(graph: Graph, contents: Mapping[str, Contents]) -> Graph:
    """Returns `graph` with lookup tables that load `contents` from constants before first use."""
    if not contents:
        return graph
    taken = {node.name for node in graph}
    written = written_variables(graph, list(graph), contents)
    nodes = []
    for node in graph:
        if node.name in contents:
            nodes += _self_filling(node, contents[node.name], taken, node.name in written)
        elif node.op.startswith("InitializeTable") and data_inputs(node)[0] in contents:
            nodes.append(make_node(node.name, "NoOp", control_inputs(node)))
        else:
            nodes.append(node)
    return graph.with_nodes(nodes)


def take_out_contents(proto: GraphDef) -> dict[bytes, Contents]:
    """Removes the ops that fill static tables, and returns the tables' data by `shared_name`."""
    graph = Graph(proto)
    contents = {}
    for fill in graph:
        if fill.op not in ("LookupTableImportV2", "InitializeTableV2"):
            continue
        table, keys, values = map(graph.producer, data_inputs(fill))
        if (table.op, keys.op, values.op) == ("HashTableV2", "Const", "Const"):
            name = table.attr["shared_name"].s = table.attr["shared_name"].s or table.name.encode()
            contents[name] = constant_values(keys), constant_values(values)
            fill.CopyFrom(make_node(fill.name, "NoOp"))
    return contents


def _version(table: NodeDef) -> str:
    return "V2" if table.op.endswith("V2") else ""


def _constant(name: str, value: np.ndarray, kind: int, hide_shape: bool) -> list[NodeDef]:
    if not hide_shape:
        return [constant_node(name, value, kind)]
    # A dense table's kernel needs a matrix of keys, but shape inference rejects one. A table that
    # is state grows from run to run. So we hide the shape, by storing a serialised string.
    packed = tf.make_tensor_proto(value, tf.as_dtype(kind)).SerializeToString()
    source = constant_node(f"{name}/packed", packed, tf.string.as_datatype_enum)
    return [source, make_node(name, "ParseTensor", [source.name], out_type=kind)]


def _self_filling(
    table: NodeDef, contents: Contents, taken: set[str], is_written: bool
) -> list[NodeDef]:
    storage, keys_name, values_name, fill = (
        unique_name(f"{table.name}/{part}", taken) for part in ("storage", "keys", "values", "fill")
    )
    keys, values = contents
    is_dense = "Dense" in table.op
    if not is_dense:  # A dense table exports its buckets, whose order matters.
        order = np.argsort(keys, kind="stable")
        keys, values = keys[order], values[order]
    holder = copy_of(table)
    holder.name = storage
    holder.attr["shared_name"].s = storage.encode()  # The original name holds a file path.
    key_kind, value_kind = table.attr["key_dtype"].type, table.attr["value_dtype"].type
    op = "LookupTableImport" + _version(table)
    handle, kind = ("Identity", tf.resource) if _version(table) else ("RefIdentity", tf.string)
    return [
        holder,
        *_constant(keys_name, keys, key_kind, is_dense or is_written),
        *_constant(values_name, values, value_kind, is_dense or is_written),
        make_node(fill, op, [storage, keys_name, values_name], Tin=key_kind, Tout=value_kind),
        make_node(table.name, handle, [storage, f"^{fill}"], T=kind.as_datatype_enum),
    ]


def start_of(graph: Graph, variable: str) -> str:
    """Returns the node from which a frozen graph sets `variable` at the start of a run."""
    node = graph.nodes[variable]
    return (node if node.op == "Assign" else graph.producer(node.input[1])).input[1]


def with_next_state(graph: Graph, variables: Iterable[str], after: Sequence[str]) -> Graph:
    """Adds to `graph` a node that reads each of `variables` once the tensors in `after` exist."""
    waits = [f"^{name}" for name in dict.fromkeys(map(source_node, after))]
    reads = []
    for variable in variables:
        if graph.producer(graph.nodes[variable].input[0]).op in TABLES:
            reads += _next_contents(graph, graph.nodes[variable], waits)
            continue
        start = graph.nodes[start_of(graph, variable)]
        name, kind, edges = start.name + NEXT_STATE, start.attr["dtype"].type, [variable, *waits]
        if graph.nodes[variable].op == "Assign":
            reads.append(make_node(name, "Identity", edges, T=kind))
        else:
            reads.append(make_node(name, "ReadVariableOp", edges, dtype=kind))
    return graph.with_nodes([*graph, *reads]) if reads else graph


def _next_contents(graph: Graph, handle: NodeDef, waits: Sequence[str]) -> list[NodeDef]:
    """Returns the nodes that give a table's keys and values, serialised as in `_constant`."""
    storage, fill = map(graph.producer, handle.input)
    nodes = [export := export_node(unique_name(f"{handle.name}/export", graph.nodes), storage)]
    export.input[:] = [handle.name, *waits]
    for index, parse in enumerate(map(graph.producer, fill.input[1:])):
        name, edge = parse.input[0] + NEXT_STATE, join_name(export.name, index)
        nodes.append(make_node(name, "SerializeTensor", [edge], T=parse.attr["out_type"].type))
    return nodes


def unreached_writers(
    graph: Graph, state: Mapping[str, WrittenVariable], outputs: Sequence[str], fed: Collection[str]
) -> list[str]:
    """Returns the nodes that update `state`, but that computing `outputs` alone would not run."""
    running = {node.name for node in graph.needed(outputs, fed)} if state else set()
    return sorted({node.name for variable in state.values() for node in variable.writers} - running)


def self_initialising(graph: Graph, op: str) -> list[tuple[NodeDef, NodeDef]]:
    """Returns the handle and the storage of each variable or table of type `op` that was frozen."""
    return [
        (node, graph.producer(node.input[0]))
        for node in graph
        if node.op == "Identity" and len(node.input) == 2
        if node.input[0] == f"{node.name}/storage" and graph.producer(node.input[0]).op == op
    ]


def handle_users(graph: Graph, handle: NodeDef) -> list[NodeDef]:
    """Returns the ops that take a resource's handle, directly or through Identity ops."""

    def copies(name: str) -> list[str]:
        return [node.name for node in graph.data_consumers(name) if node.op == "Identity"]

    names = pre_order([handle.name], copies)
    return [node for name in names for node in graph.data_consumers(name) if node.op != "Identity"]


def without_variables(graph: Graph, keep: Collection[str]) -> Graph:
    """Returns the nodes that `keep` needs, with plain tensors in place of frozen variables.

    Each read takes the value of the last write before it. A variable stays if a loop or a branch
    uses it, or if the graph does not fix the order of its reads and writes.
    """
    variables = self_initialising(graph, "VarHandleOp")
    if not variables:
        return graph.prune(keep)
    edited = Graph(graph.copy())
    added: list[NodeDef] = []
    taken = set(graph.nodes)
    for handle, storage in variables:
        value, kind = start_of(graph, handle.name), storage.attr["dtype"].type
        for user in _in_running_order(graph, handle_users(graph, handle), keep):
            node = edited.nodes[user.name]
            if node.op in _READS:
                node.input[:] = [value, *data_inputs(node)[1:]]
                read_from_value(node, kind, added, taken)
            else:
                added.append(_plain_write(node, value, kind))
                value = added[-1].name = unique_name(f"{node.name}/value", taken)
                node.CopyFrom(make_node(node.name, "NoOp", control_inputs(node)))
    return graph.with_nodes([*edited, *added]).prune(keep)


def _in_running_order(graph: Graph, users: list[NodeDef], keep: Collection[str]) -> list[NodeDef]:
    """Sorts the ops that use a variable. Returns no ops if plain tensors cannot replace it."""
    if not all(node.op in _READS or node.op in _PLAIN_WRITES for node in users):
        return []
    writes = {node.name for node in users if node.op in _PLAIN_WRITES}
    before = {node.name: set(graph.upstream([node.name])) for node in users}
    matters = [n for n in before if n in writes or n in keep or graph.data_consumers(n)]
    if any(w not in before[name] and name not in before[w] for name in matters for w in writes):
        return []
    return sorted(
        users, key=lambda node: (len(before[node.name] & writes), node.name not in writes)
    )


def _plain_write(write: NodeDef, old: str, kind: DataType) -> NodeDef:
    """Returns a node that computes the value of a variable after `write`, from its `old` value."""
    op, operands = _PLAIN_WRITES[write.op], data_inputs(write)[1:]
    node = make_node(write.name, op, operands if op == "Identity" else [old, *operands], T=kind)
    for name in {attr.name for attr in declared_attributes(op)}.intersection(write.attr):
        node.attr[name].CopyFrom(write.attr[name])
    return node
