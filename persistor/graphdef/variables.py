"""Finds the variables that a graph writes, and decides which of them are state.

A variable is *state* if a run changes it, and the outputs of the next run depend on that change. A
step counter that no output reads is not state. Neither is the seed of a random generator, or a
variable that each run overwrites before it reads it. A mutable lookup table counts as a variable.
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from persistor.graphdef.functions import BRANCHES, LOOPS, FunctionLibrary
from persistor.graphdef.graph import Graph, NodeIndex, pre_order
from persistor.graphdef.nodes import callees, data_inputs, input_ports, output_ports, source_node
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import join_name, plain_name, split_name

VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
RESOURCE = tf.resource.as_datatype_enum
WRITES = (
    *("Assign", "Apply", "SparseApply", "StridedSliceAssign", "CountUpTo", "Rng"),
    *(f"Scatter{kind}" for kind in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Update")),
    *(f"ScatterNd{kind}" for kind in ("Add", "Sub", "Min", "Max", "Update")),
    *("ResourceScatter", "ResourceApply", "ResourceSparseApply", "ResourceStridedSliceAssign"),
    *("ResourceCountUpTo", "LookupTableInsert", "LookupTableRemove"),
)
"""The starts of the names of the ops that change a variable."""
_MUTABLE_TABLES = ("MutableHashTable", "MutableDenseHashTable")
_OVERWRITES = ("Assign", "AssignVariableOp")
_SEED_PORTS = ("seed", "key", "counter", "resource")
# A batch norm updates its statistics only on the branch for training.
_TRAINING_UPDATE = re.compile("cond.*/AssignMovingAvg")


@dataclass(frozen=True)
class WrittenVariable:
    handles: Collection[str]
    """The tensors that refer to the variable: its own node, and each op that passes it on."""
    writers: Sequence[NodeDef]
    """The nodes that change the variable. A loop, a branch or a call counts as one node."""


def written_variables(
    graph: Graph, running: Sequence[NodeDef], names: Iterable[str]
) -> dict[str, WrittenVariable]:
    """Returns those of the variables in `names` that the `running` nodes of `graph` change."""
    if not any(node.op.startswith(WRITES) for node in graph.with_function_bodies(running)):
        return {}
    library = FunctionLibrary(graph.proto)

    @functools.cache
    def body(function: str) -> tuple[list[str], NodeIndex]:
        found = library.body(function)
        return found.arguments, NodeIndex(found.nodes)

    def writes(node: NodeDef, position: int, callers: tuple[str, ...]) -> bool:
        position -= node.op in BRANCHES  # The condition is not an argument.
        for function in {*callees(node)}.intersection(library.functions).difference(callers):
            arguments, inner = body(function)
            for argument in arguments[position : position + 1]:
                if uses(inner, argument, (*callers, function)).writers:
                    return True
        path = "/".join([*callers, node.name])
        return node.op.startswith(WRITES) and not _TRAINING_UPDATE.search(path)

    def uses(index: NodeIndex, name: str, callers: tuple[str, ...]) -> WrittenVariable:
        def onward(handle: str) -> list[str]:
            return [new for node, at in _takers(index, handle) for new in _passed_on(node, at)]

        handles = list(pre_order([name], onward))
        writers = {
            node.name: node
            for handle in handles
            for node, position in _takers(index, handle)
            if _takes_handle(node, position) and writes(node, position, callers)
        }
        return WrittenVariable(frozenset(handles), list(writers.values()))

    index = NodeIndex(running)
    found = {name: uses(index, name, ()) for name in names}
    return {name: variable for name, variable in found.items() if variable.writers}


def _takers(index: NodeIndex, tensor: str) -> Iterator[tuple[NodeDef, int]]:
    """Yields each node that has `tensor` as an input, with the position of that input."""
    for node in index.data_consumers(source_node(tensor)):
        yield from ((node, i) for i, e in enumerate(data_inputs(node)) if plain_name(e) == tensor)


def _takes_handle(node: NodeDef, position: int) -> bool:
    """Returns whether an input takes a variable itself, where other inputs take its value."""
    ports = input_ports(node)[position : position + 1]  # A call by name declares no inputs.
    return all(port.is_ref or port.type == RESOURCE for port in ports)


def _passed_on(node: NodeDef, position: int) -> list[str]:
    """Returns the outputs of `node` that refer to the variable at its input `position`."""
    if not _takes_handle(node, position):
        return []
    if node.op == "IdentityN" or node.op in LOOPS:
        return [join_name(node.name, position)]
    ports = enumerate(output_ports(node) if position == 0 else ())
    return [join_name(node.name, i) for i, port in ports if port.is_ref or port.type == RESOURCE]


def state_variables(
    graph: Graph,
    written: Mapping[str, WrittenVariable],
    outputs: Iterable[str],
    fed: Collection[str] = (),
) -> dict[str, WrittenVariable]:
    """Returns the `written` variables whose value before a run affects `outputs`, then or later."""
    owners = {handle: name for name, variable in written.items() for handle in variable.handles}

    @functools.cache
    def after_overwriting(name: str) -> Collection[str]:
        """Returns the nodes that cannot see the value that a variable had before the run."""
        writers = [
            node.name
            for node in written[name].writers
            if node.op in _OVERWRITES and graph.origin(node.input[0]).name == name
        ]
        return {*writers, *graph.downstream(writers)}

    def sources(tensor: str) -> Iterator[str]:
        if tensor in fed:
            return
        node = graph.producer(tensor)
        for edge in _value_inputs(node, split_name(tensor)[1]):
            if edge in owners:
                yield from (writer.name for writer in written[owners[edge]].writers)
            if edge not in owners or node.name not in after_overwriting(owners[edge]):
                yield edge

    reached = set(pre_order(map(plain_name, outputs), sources)) if written else set()
    return {name: written[name] for name in sorted(reached.intersection(written).difference(fed))}


def _value_inputs(node: NodeDef, output: int) -> list[str]:
    """Returns the inputs from which an output of `node` is computed, without random seeds."""
    edges = list(map(plain_name, data_inputs(node)))
    if node.op == "IdentityN":
        return edges[output : output + 1]
    if node.op.startswith(("Stateless", "Stateful")):
        pairs = zip(edges, input_ports(node), strict=False)
        return [edge for edge, port in pairs if port.label.partition(":")[0] not in _SEED_PORTS]
    return edges


def session_state(graph: Graph, outputs: Iterable[str], fed: Collection[str] = ()) -> list[str]:
    """Returns the state variables that a Session of `graph` itself keeps between runs."""
    running = graph.needed(outputs := list(outputs), fed)
    names = (n.name for n in running if n.op in VARIABLES or n.op.startswith(_MUTABLE_TABLES))
    written = written_variables(graph, running, names)
    return list(state_variables(graph, written, outputs, fed))
