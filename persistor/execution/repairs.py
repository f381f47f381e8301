"""Repairs old or GPU-only graphs so that the installed TensorFlow can run them on a CPU.

A repair is tried only after TensorFlow has failed with its *symptom*, a known error message. It
works on a copy of the graph, and each node that the outputs need keeps its name and its outputs.

This module holds `repair`, which chooses a repair, and the repairs for stale attributes, devices,
frozen variables and unneeded nodes. The repairs that replace ops are in `op_repairs`.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from persistor.errors import ModelError
from persistor.execution.op_repairs import (
    CHANNELS_FIRST,
    DILATIONS,
    REMOVED_OPS,
    Repair,
    op_like,
    replace_nodes,
)
from persistor.graphdef.causes import AppliedRepair, RepairKind
from persistor.graphdef.editing import placeholders_for, rewire
from persistor.graphdef.graph import Graph, has_lost_colocation
from persistor.graphdef.interface import PLACEHOLDERS, tensor_spec
from persistor.graphdef.nodes import (
    OpPort,
    data_inputs,
    input_ports,
    placeholder_node,
    source_node,
    unique_scope,
)
from persistor.graphdef.tensorflow import DataType, GraphDef, NodeDef, tf
from persistor.tensors import plain_name, split_name


def _dropping(kind: RepairKind, name: str, symptom: str) -> Repair:
    """Returns a repair that deletes the optional attribute `name` where TensorFlow rejects it."""

    def find(graph: Graph) -> list[NodeDef]:
        if kind is RepairKind.COLOCATION:
            return [node for node in graph if has_lost_colocation(node, graph.nodes)]
        return [node for node in graph.all_nodes if name in node.attr]

    def drop(proto: GraphDef) -> None:
        for node in find(Graph(proto)):
            del node.attr[name]

    return Repair(kind, symptom, find, drop, changes_ops=False)


_THIS_CPU = re.compile(r"(/job:localhost|/replica:0|/task:0|/(device:)?(CPU|cpu):[0*])*")


def _pinned(graph: Graph) -> list[NodeDef]:
    return [node for node in graph.all_nodes if not _THIS_CPU.fullmatch(node.device)]


def _unpin(proto: GraphDef) -> None:
    for node in _pinned(Graph(proto)):
        node.device = ""


_DEVICES = Repair(
    kind=RepairKind.DEVICE_PINS,
    symptom=r"[Cc]annot assign a device|[Mm]alformed device|[Uu]nknown (device|attribute)"
    r"|device specification|incompatible (jobs|types|ids|tasks|replicas)|available devices",
    find=_pinned,
    rewrite=_unpin,
    changes_ops=False,
)


_REF_FORWARDERS = frozenset(
    {"RefSwitch", "RefEnter", "RefExit", "RefMerge", "RefNextIteration", "RefIdentity"}
)
# These ops pass on a variable's own buffer, so their consumers see later writes to it.
_FORWARDERS = _REF_FORWARDERS | {"Identity", "Switch", "Enter"}
_ONLY_READING = _REF_FORWARDERS | {"IsVariableInitialized", "RefSelect"}


class _FrozenInput(NamedTuple):
    """An input that expects a variable, but gets a plain tensor because the graph was frozen."""

    node: NodeDef
    position: int
    tensor: str
    type: DataType


def _is_reference(port: OpPort) -> bool:
    return port.is_ref


def _is_resource(port: OpPort) -> bool:
    return port.type == DataType(tf.resource.as_datatype_enum)


def _frozen_inputs(graph: Graph, is_variable: Callable[[OpPort], bool]) -> list[_FrozenInput]:
    nodes = graph.nodes
    found = []
    for node in graph:
        ports = zip(data_inputs(node), graph.input_ports(node), strict=False)
        for position, (tensor, port) in enumerate(ports):
            name, index = split_name(tensor)
            if is_variable(port) and name in nodes:
                given = graph.output_ports(nodes[name])[index : index + 1]
                if given and not is_variable(given[0]):
                    found.append(_FrozenInput(node, position, tensor, given[0].type))
    return found


def _reference_users(graph: Graph, variables: Iterable[str]) -> dict[str, NodeDef]:
    """Returns the nodes that take a reference to one of `variables`, directly or indirectly."""

    def takes_reference(source: str, node: NodeDef) -> bool:
        ports = zip(data_inputs(node), input_ports(node), strict=False)
        return any(port.is_ref and source_node(edge) == source for edge, port in ports)

    return graph.downstream(map(source_node, variables), takes_reference)


def _is_read_after_write(graph: Graph, variable: str) -> bool:
    """Returns whether the graph reads `variable` after it has written that variable."""
    users = _reference_users(graph, [variable]).values()
    writers = [node.name for node in users if node.op not in _ONLY_READING]
    if writers and any(node.op == "RefEnter" for node in users):
        return True
    aliases = {source_node(variable), *graph.downstream([source_node(variable)], _forwards)}
    later = graph.downstream(writers).values()
    return any(source_node(edge) in aliases for node in later for edge in data_inputs(node))


def _forwards(source: str, node: NodeDef) -> bool:
    return node.op in _FORWARDERS and source_node(node.input[0]) == source


_PLAIN_OPS = {"AssignAdd": "AddV2", "AssignSub": "Sub"}


def _remove_references(proto: GraphDef) -> None:
    """Fixes ops that expect a reference to a variable, where freezing left a constant.

    Every run starts from the frozen values. We use plain ops where we can, because other runtimes
    support them, and because an intermediate tensor then keeps the value that it was computed with.
    """
    graph = Graph(proto)
    variables = {found.tensor: found.type for found in _frozen_inputs(graph, _is_reference)}
    if any(_is_read_after_write(graph, variable) for variable in variables):
        _restore_variables(proto, variables)
        return
    users = _reference_users(graph, variables)
    for node in users.values():
        if node.op in _REF_FORWARDERS:
            node.op = node.op.removeprefix("Ref")
    writers = {name for name, node in users.items() if any(map(_is_reference, input_ports(node)))}
    replace_nodes(proto, lambda node: node.name in writers, _without_references)


def _without_references(node: NodeDef, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    if node.op == "Assign":
        return [inputs[1]]
    if node.op in _PLAIN_OPS:
        return op_like(node, inputs, _PLAIN_OPS[node.op])
    # Run the original op on a copy, so that repeated indices and empty updates behave the same.
    pairs = zip(inputs, input_ports(node), strict=True)
    return op_like(node, [_mutable_copy(value) if port.is_ref else value for value, port in pairs])


def _mutable_copy(value: tf.Tensor) -> tf.Tensor:
    storage = tf.raw_ops.TemporaryVariable(shape=[0], dtype=value.dtype)
    copy: tf.Tensor = tf.raw_ops.Assign(ref=storage, value=value, validate_shape=False)
    return copy


def _restore_variables(proto: GraphDef, variables: dict[str, DataType]) -> None:
    """Turns each frozen value in `variables` back into a variable that lasts for one run."""
    scope = unique_scope("variables", proto.node)
    names = {tensor: f"{scope}/{number}" for number, tensor in enumerate(variables)}
    rewire(proto, names)
    for tensor, name in names.items():
        value = proto.node.add(name=f"{name}/value", op="Identity", input=[tensor])
        storage = proto.node.add(name=f"{name}/storage", op="TemporaryVariable")
        storage.input.append(f"^{value.name}")
        storage.attr["shape"].shape.dim.add(size=0)
        assign = proto.node.add(name=name, op="Assign", input=[storage.name, value.name])
        assign.attr["validate_shape"].b = False
        value.attr["T"].type = assign.attr["T"].type = variables[tensor]
        storage.attr["dtype"].type = variables[tensor]


_REFERENCES = Repair(
    kind=RepairKind.REFERENCE_OPS,
    symptom=r"incompatible with expected \w+_ref",
    find=lambda graph: [found.node for found in _frozen_inputs(graph, _is_reference)],
    rewrite=_remove_references,
)


def _add_resources(proto: GraphDef) -> None:
    """Fixes ops that expect the handle of a variable, where freezing left a constant.

    TensorFlow 1 froze Keras embeddings, batch norms and recurrent layers in this way.
    """
    scope = unique_scope("handles", proto.node)
    handles: dict[str, str] = {}
    for found in _frozen_inputs(Graph(proto), _is_resource):
        if found.tensor not in handles:
            handles[found.tensor] = f"{scope}/{len(handles)}"
            _add_variable(proto, handles[found.tensor], found.tensor, found.type)
        found.node.input[found.position] = handles[found.tensor]


def _add_variable(proto: GraphDef, name: str, value: str, kind: DataType) -> None:
    """Adds a handle called `name`, for a variable that each run first sets to `value`."""
    storage = proto.node.add(name=f"{name}/storage", op="VarHandleOp")
    storage.attr["shape"].shape.unknown_rank = True
    storage.attr["shared_name"].s = name.encode()
    assign = proto.node.add(name=f"{name}/set", op="AssignVariableOp", input=[storage.name, value])
    storage.attr["dtype"].type = assign.attr["dtype"].type = kind
    handle = proto.node.add(name=name, op="Identity", input=[storage.name, f"^{assign.name}"])
    handle.attr["T"].type = tf.resource.as_datatype_enum


_RESOURCES = Repair(
    kind=RepairKind.RESOURCE_OPS,
    symptom=r"incompatible with expected resource",
    find=lambda graph: [found.node for found in _frozen_inputs(graph, _is_resource)],
    rewrite=_add_resources,
)


def _without_unneeded(graph: Graph, keep: Collection[str], fed: Collection[str]) -> Graph | None:
    """Returns `graph` without the nodes that `keep` does not need; None if all are needed.

    TensorFlow validates unneeded nodes too, and may fail on them. The nodes before a `fed` tensor
    are dropped only as a last resort, because a later run may not feed that tensor.
    """
    with contextlib.suppress(ModelError):  # A missing node may be before a fed tensor.
        pruned = graph.prune(keep)
        if len(pruned.all_nodes) < len(graph.all_nodes):
            return pruned
    part = _running_part(graph, keep, fed)
    return None if sorted(n.op for n in part) == sorted(n.op for n in graph) else part


def _running_part(graph: Graph, keep: Collection[str], fed: Collection[str]) -> Graph:
    """Returns the nodes that compute `keep`, with placeholders for the `fed` tensors."""
    running = {node.name for node in graph.needed(keep, fed)}
    fed_outputs: dict[str, list[int]] = {}
    for name, index in map(split_name, fed):
        if name in graph.nodes and name not in running:
            fed_outputs.setdefault(name, []).append(index)
    scope = unique_scope("fed", graph)
    nodes = []
    for node in graph:
        if node.name in running or (node.name in fed_outputs and node.op == "Placeholder"):
            nodes.append(node)
        elif node.name in fed_outputs:
            nodes += _stand_in(graph, node, fed_outputs[node.name], scope)
    return graph.with_nodes(nodes)


def _stand_in(graph: Graph, node: NodeDef, indices: list[int], scope: str) -> list[NodeDef]:
    specs = {index: tensor_spec(graph, node, index) for index in indices}
    if indices == [0]:
        return [placeholder_node(node.name, specs[0])]
    # The op may be unknown, so outputs that are not fed borrow the spec of one that is.
    every = (specs.get(index, specs[indices[0]]) for index in range(max(indices) + 1))
    return placeholders_for(node.name, {f"{scope}/{node.name}/{i}": s for i, s in enumerate(every)})


REPAIRS = (
    _dropping(RepairKind.COLOCATION, "_class", "colocated with unknown node"),
    _dropping(RepairKind.OUTPUT_SHAPES, "_output_shapes", "_output_shapes"),
    _dropping(RepairKind.KERNEL_LABELS, "_kernel", "_kernel="),
    *(_REFERENCES, _RESOURCES, REMOVED_OPS, _DEVICES, DILATIONS, CHANNELS_FIRST),
)


@dataclass(frozen=True)
class Repaired:
    graph: Graph
    applied: AppliedRepair


def repair(
    graph: Graph, error: str, keep: Collection[str], fed: Collection[str] = ()
) -> Repaired | None:
    """Returns a copy of `graph` with one repair for TensorFlow's message `error`, or None.

    Dropping unneeded nodes is tried last, so it is reported only if no other repair applies.
    """
    if error.startswith("Cannot feed value"):
        return None  # The input is wrong, not the graph.
    computing = graph.needed(keep, fed)
    running = {(node.name, node.op) for node in graph.with_function_bodies(computing)}
    running |= {(name, op) for name in map(plain_name, fed) for op in PLACEHOLDERS}
    for candidate in REPAIRS:
        faulty = candidate.find(graph) if re.search(candidate.symptom, error) else []
        ops = sorted({node.op for node in faulty if (node.name, node.op) in running})
        if ops and (rewritten := _rewritten(graph, candidate, len(faulty))) is not None:
            changed = tuple(ops) if candidate.changes_ops else ()
            return Repaired(rewritten, AppliedRepair(candidate.kind, changed))
    failed_while_running = re.search(r"\[\[\{\{node ([^}]+)\}\}\]\]", error)
    if failed_while_running and any(node.name == failed_while_running[1] for node in computing):
        return None
    smaller = _without_unneeded(graph, keep, fed)
    return None if smaller is None else Repaired(smaller, AppliedRepair(RepairKind.UNNEEDED_NODES))


def _rewritten(graph: Graph, candidate: Repair, faulty_count: int) -> Graph | None:
    proto = graph.copy()
    try:
        candidate.rewrite(proto)
    except (ValueError, TypeError, IndexError):
        return None  # A node is malformed, and TensorFlow's own message says more about it.
    # Requiring fewer faulty nodes after each repair guarantees that repairing ends.
    result = Graph(proto)
    return result if len(candidate.find(result)) < faulty_count else None
