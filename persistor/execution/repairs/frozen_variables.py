"""Finds the ops that still expect a variable where freezing has left a constant."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from persistor.graphdef.consumers import Consumers
from persistor.graphdef.nodes import (
    Port,
    data_inputs,
    input_ports,
    nodes_by_name,
    output_ports,
    source_node,
)
from persistor.graphdef.tensorflow import DataType, GraphDef, NodeDef, tf
from persistor.tensors import split_name

REF_FORWARDERS = frozenset(
    {"RefSwitch", "RefEnter", "RefExit", "RefMerge", "RefNextIteration", "RefIdentity"}
)
# These hand on a variable's own buffer, so their consumers see later writes to it.
_FORWARDERS = REF_FORWARDERS | {"Identity", "Switch", "Enter"}
_ONLY_READING = REF_FORWARDERS | {"IsVariableInitialized", "RefSelect"}


class FrozenInput(NamedTuple):
    """An input of a node that takes a variable, and the plain tensor that it is given."""

    node: NodeDef
    position: int
    tensor: str
    type: DataType


def is_reference(port: Port) -> bool:
    return port.is_ref


def is_resource(port: Port) -> bool:
    return port.type == tf.resource.as_datatype_enum


def frozen_inputs(graph: GraphDef, is_variable: Callable[[Port], bool]) -> list[FrozenInput]:
    """The inputs that take a variable and are given a plain tensor."""
    nodes = nodes_by_name(graph)
    found = []
    for node in graph.node:
        ports = zip(data_inputs(node), input_ports(node, graph), strict=False)
        for position, (tensor, port) in enumerate(ports):
            name, index = split_name(tensor)
            if is_variable(port) and name in nodes:
                given = output_ports(nodes[name], graph)[index : index + 1]
                if given and not is_variable(given[0]):
                    found.append(FrozenInput(node, position, tensor, given[0].type))
    return found


class Uses:
    """Follows a variable downstream."""

    def __init__(self, graph: GraphDef) -> None:
        self._consumers = Consumers(graph.node)

    def by_reference(self, variables: Iterable[str]) -> dict[str, NodeDef]:
        """The nodes that take one of the variables by reference, at any remove."""

        def takes_reference(source: str, node: NodeDef) -> bool:
            ports = zip(data_inputs(node), input_ports(node), strict=False)
            return any(port.is_ref and source_node(edge) == source for edge, port in ports)

        return self._consumers.reach(map(source_node, variables), takes_reference)

    def sees_own_writes(self, variable: str) -> bool:
        """Whether it is read after it was written: by a later op, or by a loop's next round."""
        users = self.by_reference([variable]).values()
        writers = [node.name for node in users if node.op not in _ONLY_READING]
        if not writers:
            return False
        if any(node.op == "RefEnter" for node in users):
            return True
        start = source_node(variable)
        aliases = {start, *self._consumers.reach([start], _forwards)}
        later = self._consumers.reach(writers, lambda *_: True).values()
        return any(source_node(edge) in aliases for node in later for edge in data_inputs(node))


def _forwards(source: str, node: NodeDef) -> bool:
    return node.op in _FORWARDERS and source_node(node.input[0]) == source
