"""Undoes what only persistor's freezing puts into a graph, so that no runtime is blamed for it.

A stored graph keeps the updates of variables, the requests to lower loops, and a mutable table for
every captured one. The freezing that converters do for themselves leaves none of these.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from persistor.graphdef.functions import copy_of, make_node
from persistor.graphdef.nodes import (
    all_nodes,
    control_inputs,
    data_inputs,
    needed_nodes,
    nodes_by_name,
    source_node,
)
from persistor.graphdef.slicing import prune
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.graphdef.walks import pre_order
from persistor.models.freezing.variables import embed_variables

_UPDATES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter")
_TABLE_READS = ("LookupTableFindV2", "LookupTableSizeV2")

Consumers = Mapping[str, Sequence[NodeDef]]


def plain_form(graph: GraphDef, keep: Collection[str]) -> GraphDef:
    """A graph that gives the same values for the tensors in `keep`, under the same names."""
    graph = copy_of(graph)
    _keep_control_flow_whole(graph)
    _make_tables_static(graph)
    return prune(_without_idle_updates(graph, keep), keep)


def _consumers(graph: GraphDef) -> Consumers:
    consumers = defaultdict(list)
    for node in graph.node:
        for edge in data_inputs(node):
            consumers[source_node(edge)].append(node)
    return consumers


def _users(handle: str, consumers: Consumers) -> list[NodeDef]:
    """The ops that take a handle, behind any Identity."""
    copies = pre_order([handle], lambda name: (n.name for n in consumers[name] if _is_copy(n)))
    return [node for name in copies for node in consumers[name] if not _is_copy(node)]


def _is_copy(node: NodeDef) -> bool:
    return node.op == "Identity"


def _prepared_handles(graph: GraphDef, op: str) -> list[tuple[NodeDef, NodeDef, NodeDef]]:
    """Each resource of this op that sets itself up: its handle, its storage and the setting op."""
    nodes = nodes_by_name(graph)
    return [
        (node, nodes[node.input[0]], nodes[source_node(node.input[1])])
        for node in graph.node
        if node.op == "Identity" and len(node.input) == 2
        if node.input[0] == f"{node.name}/storage" and nodes[node.input[0]].op == op
    ]


def _keep_control_flow_whole(graph: GraphDef) -> None:
    """A converter's Grappler would turn loops into Switch and Merge, where it loses their lists."""
    for node in all_nodes(graph):
        if "_lower_using_switch_merge" in node.attr:
            node.attr["_lower_using_switch_merge"].b = False


def _make_tables_static(graph: GraphDef) -> None:
    """A table that a function captured is stored as a mutable one, although nothing changes it."""
    consumers = _consumers(graph)
    for handle, storage, _ in _prepared_handles(graph, "MutableHashTableV2"):
        if all(user.op in _TABLE_READS for user in _users(handle.name, consumers)):
            storage.op = "HashTableV2"


def _without_idle_updates(graph: GraphDef, keep: Collection[str]) -> GraphDef:
    """Makes a constant of each variable, such as an RNN's state, that changes only after use."""
    nodes, consumers = nodes_by_name(graph), _consumers(graph)
    used = {*map(source_node, keep), *(name for name, takers in consumers.items() if takers)}
    values = {}
    for handle, storage, reset in _prepared_handles(graph, "VarHandleOp"):
        users = _users(handle.name, consumers)
        updates = [user for user in users if user.op.startswith(_UPDATES)]
        unused = [user for user in users if user.op == "ReadVariableOp" and user.name not in used]
        reads = {user.name for user in users} - {user.name for user in (*updates, *unused)}
        start = nodes[source_node(reset.input[1])] if reset.op == "AssignVariableOp" else reset
        if start.op == "Const" and updates and all(_come_before(graph, reads, u) for u in updates):
            for update in updates:
                update.CopyFrom(make_node(update.name, "NoOp", control_inputs(update)))
            values[handle.name] = tf.make_ndarray(start.attr["value"].tensor)
            name = handle.name
            handle.CopyFrom(storage)
            handle.name = name
    return embed_variables(prune(graph, keep), values) if values else graph


def _come_before(graph: GraphDef, names: set[str], node: NodeDef) -> bool:
    return names <= {earlier.name for earlier in needed_nodes(graph, [node.name])}
