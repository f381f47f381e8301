"""Rewrites the variables that a frozen graph writes, so that state can be fed and fetched.

`freezing` leaves such a variable in the graph, and sets it from a constant at the start of every
run. `with_next_state` adds the output that `graphdef.state` describes. `without_variables` then
replaces the variable with plain tensors, since few runtimes have variables.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from persistor.graphdef.graph import Graph, pre_order
from persistor.graphdef.nodes import (
    control_inputs,
    data_inputs,
    declared_attributes,
    make_node,
    source_node,
    unique_name,
)
from persistor.graphdef.state import NEXT_STATE
from persistor.graphdef.tensorflow import DataType, NodeDef
from persistor.graphdef.variables import WrittenVariable
from persistor.models.freezing import read_from_value

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
# Each of these writes has an op that takes the old value in place of the variable.
_PLAIN_WRITES = {
    "AssignVariableOp": "Identity",
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
    "ResourceStridedSliceAssign": "TensorStridedSliceUpdate",
    **{f"ResourceScatterNd{kind}": f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub")},
}


def start_of(graph: Graph, variable: str) -> str:
    """Returns the node from which a frozen graph sets `variable` at the start of a run."""
    node = graph.nodes[variable]
    return (node if node.op == "Assign" else graph.producer(node.input[1])).input[1]


def with_next_state(graph: Graph, variables: Iterable[str], after: Sequence[str]) -> Graph:
    """Adds to `graph` a node that reads each of `variables` once the tensors in `after` exist."""
    waits = [f"^{name}" for name in dict.fromkeys(map(source_node, after))]
    reads = []
    for variable in variables:
        start = graph.nodes[start_of(graph, variable)]
        name, kind, edges = start.name + NEXT_STATE, start.attr["dtype"].type, [variable, *waits]
        if graph.nodes[variable].op == "Assign":
            reads.append(make_node(name, "Identity", edges, T=kind))
        else:
            reads.append(make_node(name, "ReadVariableOp", edges, dtype=kind))
    return graph.with_nodes([*graph, *reads]) if reads else graph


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
