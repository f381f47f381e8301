"""Describes a case's graph without TensorFlow, and resolves it to a list of named nodes.

A family writes a graph as nested `Node`s, and leaves out names and dtypes. `Wiring` fills those in
from each op's `OpSignature`. The signatures come from registry.json, a snapshot of TensorFlow's
op registry that `python -m scripts.snapshot_ops` writes.
"""

from __future__ import annotations

import copy
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from persistor.suite.labels import OF_CASE
from persistor.suite.values import Values, Written, const
from persistor.tensors import join_name


class Node:
    """An op with its inputs, in TensorFlow's order. As an input, a Node means its first output.

    Its type attributes are inferred from its inputs and the dtype of the test.
    """

    def __init__(self, op: str, /, *operands: Operand, **attributes: Attribute) -> None:
        self.op = op
        self.operands = operands
        self.after: tuple[Node, ...] = ()
        self.attributes = attributes
        self.name = _snake_case(op)

    def waiting_for(self, *earlier: Node) -> Node:
        """Returns a copy of this node with control dependencies on `earlier`."""
        node = copy.copy(self)
        node.after = earlier
        return node

    def named(self, name: str) -> Node:
        """Returns a copy of this node that has `name` in the graph, unless it is an output."""
        node = copy.copy(self)
        node.name = name
        return node

    def output(self, index: int) -> Output:
        return Output(self, index)


@dataclass(frozen=True)
class Output:
    node: Node
    index: int


@dataclass(eq=False)
class BackEdge:
    """The input of a Merge op that closes a TensorFlow 1 loop. `source` is set after the Merge."""

    source: Node | None = None


@dataclass(frozen=True, eq=False)
class Argument:
    """An input of a Function. Its dtype defaults to the case's dtype."""

    name: str
    dtype: str | None = None


@dataclass(frozen=True, eq=False)
class Function:
    """A graph function, such as a branch of If or the body of While, as an attribute's value."""

    name: str
    arguments: tuple[Argument, ...]
    results: tuple[Operand, ...]


Operand = Values | Node | Output | Argument | BackEdge | Written | tuple["Operand", ...]
"""An input of a Node. A literal becomes a constant, and a tuple is a list of tensors."""
Attribute = bool | int | float | str | Function | Sequence["Attribute"] | None
"""An attribute's value. A dtype is a string. A shape is a list, or None for an unknown rank."""
Attributes = dict[str, Attribute]


def flat(operands: Sequence[Operand]) -> list[Operand]:
    return [item for given in operands for item in (given if isinstance(given, tuple) else [given])]


SNAPSHOT = Path(__file__).with_name("registry.json")
_DATA_ATTRIBUTES = ("T", "element_dtype", "dtype", "value_dtype", "Tvalues")


@dataclass(frozen=True)
class SignaturePort:
    """An op's input or output. `type` names a dtype or an attribute; `count` names an attribute."""

    name: str
    type: str
    count: str = ""

    def length(self, attributes: Attributes) -> int:
        """Returns this port's number of tensors: the attribute named by `self.count`, or 1."""
        length = attributes[self.count] if self.count else 1
        assert isinstance(length, int), f"{self.count} is {length!r}"
        return length


@dataclass(frozen=True)
class OpSignature:
    """What TensorFlow's registry says about one op."""

    inputs: tuple[SignaturePort, ...]
    outputs: tuple[SignaturePort, ...]
    attributes: Mapping[str, str]
    """The type of each attribute, such as `int` or `list(type)`."""
    defaults: Mapping[str, Attribute]
    kernels: Mapping[str, list[str]]
    """For each type attribute, the dtypes that have a CPU kernel and that a fixture can store."""
    removed_in: int | None
    """The GraphDef version in which TensorFlow removed the op."""

    @functools.cached_property
    def data_attribute(self) -> str | None:
        """The name of the attribute, usually `T`, that is set to the dtype under test."""
        first_input = self.inputs[0] if self.inputs else SignaturePort("", "")
        if first_input.name == "shape" and self.outputs[0].type in self.kernels:
            return self.outputs[0].type  # For random ops, T is the dtype of that shape.
        candidates = [*_DATA_ATTRIBUTES, first_input.type]
        return next((name for name in candidates if self.kernels.get(name)), None)


class _SnapshotOp(TypedDict, total=False):
    inputs: str
    outputs: str
    attributes: dict[str, str]
    defaults: Attributes
    kernels: dict[str, str]
    removed_in: int


@functools.cache
def _snapshot() -> dict[str, _SnapshotOp]:
    snapshot: dict[str, _SnapshotOp] = json.loads(SNAPSHOT.read_bytes())
    return snapshot


@functools.cache
def signature(op: str) -> OpSignature:
    entry = _snapshot()[op]
    return OpSignature(
        inputs=tuple(SignaturePort(*port.split(":")) for port in entry.get("inputs", "").split()),
        outputs=tuple(SignaturePort(*port.split(":")) for port in entry.get("outputs", "").split()),
        attributes=entry.get("attributes", {}),
        defaults=entry.get("defaults", {}),
        kernels={name: dtypes.split() for name, dtypes in entry.get("kernels", {}).items()},
        removed_in=entry.get("removed_in"),
    )


@dataclass(frozen=True)
class Wire:
    """One output tensor of a node. `port` is its name in a function body, such as `values:0`."""

    node: str
    index: int
    dtype: str
    port: str = ""

    @property
    def name(self) -> str:
        return join_name(self.node, self.index)


@dataclass(frozen=True)
class WiredNode:
    name: str
    op: str
    attributes: Attributes
    outputs: list[Wire]
    inputs: list[Wire] = field(default_factory=list)
    after: tuple[str, ...] = ()
    values: Values | None = None
    """The values of a placeholder or a constant. None for any other op."""


class Wiring:
    """The nodes of a graph or of a function's body, each listed after the nodes that it reads."""

    def __init__(
        self, results: Sequence[Operand], dtype: str, arguments: Sequence[Argument] = ()
    ) -> None:
        self.dtype = dtype
        self.nodes: list[WiredNode] = []
        self.functions: dict[str, Wiring] = {}
        self.arguments = [Wire(given.name, 0, given.dtype or dtype) for given in arguments]
        self.wires: dict[object, Wire] = dict(zip(arguments, self.arguments, strict=True))
        self.wired: dict[Node, WiredNode] = {}
        self._names = {argument.name for argument in arguments}
        self._back_edges: list[tuple[WiredNode, BackEdge]] = []
        roots = (result.node if isinstance(result, Output) else result for result in results)
        self._root_names = {root: self._new_name("output") for root in dict.fromkeys(roots)}
        self.results = [self._wire(result, dtype, "output") for result in results]
        while self._back_edges:
            merge, edge = self._back_edges.pop(0)
            assert edge.source is not None, f"the loop through {merge.name} is not closed"
            merge.inputs.append(self._wire(edge.source, dtype, "next"))

    def all_nodes(self) -> Iterator[WiredNode]:
        yield from self.nodes
        for body in self.functions.values():
            yield from body.all_nodes()

    def node(self, node: Node) -> WiredNode:
        if node not in self.wired:
            self.wired[node] = self._wire_node(node)
            self.nodes.append(self.wired[node])
        return self.wired[node]

    def _new_name(self, wanted: str) -> str:
        name, number = wanted, 0
        while name in self._names:
            number += 1
            name = f"{wanted}_{number}"
        self._names.add(name)
        return name

    def _own_dtype(self, operand: Operand) -> str | None:
        if isinstance(operand, Node | Output | Argument):
            return self._wire(operand, self.dtype, "").dtype
        if isinstance(operand, Values):
            if operand in self.wires:
                return self.wires[operand].dtype
            return self.dtype if operand.dtype == OF_CASE else operand.dtype
        return None

    def _wire(self, operand: Operand, dtype: str, name: str) -> Wire:
        if isinstance(operand, Node):
            return self.node(operand).outputs[0]
        if isinstance(operand, Output):
            return self.node(operand.node).outputs[operand.index]
        if isinstance(operand, Argument):
            return self.wires[operand]
        assert not isinstance(operand, BackEdge | tuple), (
            "these are valid only as a node's operands"
        )
        if not isinstance(operand, Values):
            operand = const(operand)
        if operand not in self.wires:
            name = self._root_names.get(operand) or self._new_name(operand.name or name)
            self.wires[operand] = self._wire_values(
                operand, self._own_dtype(operand) or dtype, name
            )
        return self.wires[operand]

    def _wire_values(self, values: Values, dtype: str, name: str) -> Wire:
        wire = Wire(name, 0, dtype, "output:0")
        attributes: Attributes = {"dtype": dtype}
        if values.is_fed:
            sizes = enumerate(values.shape)
            attributes["shape"] = [-1 if axis in values.unknown_axes else n for axis, n in sizes]
        op = "Placeholder" if values.is_fed else "Const"
        self.nodes.append(WiredNode(name, op, attributes, [wire], values=values))
        return wire

    def _wire_node(self, node: Node) -> WiredNode:
        op = signature(node.op)
        operands = [given if isinstance(given, tuple) else (given,) for given in node.operands]
        ports = list(zip(op.inputs, operands, strict=True))
        attributes = self._attributes(node, op, ports)
        inputs = [
            self._wire(operand, dtype, port.name.lower())
            for port, group in ports
            for operand, dtype in zip(group, _dtypes(port, attributes), strict=True)
            if not isinstance(operand, BackEdge)
        ]
        after = tuple(self.node(earlier).name for earlier in node.after)
        name = self._root_names.get(node) or self._new_name(node.name)
        places = [
            (dtype, f"{port.name}:{place}")
            for port in op.outputs
            for place, dtype in enumerate(_dtypes(port, attributes))
        ]
        outputs = [Wire(name, index, *place) for index, place in enumerate(places)]
        wired = WiredNode(name, node.op, attributes, outputs, inputs, after)
        edges = [operand for group in operands for operand in group]
        self._back_edges += [(wired, edge) for edge in edges if isinstance(edge, BackEdge)]
        return wired

    def _attributes(
        self, node: Node, op: OpSignature, ports: list[tuple[SignaturePort, tuple[Operand, ...]]]
    ) -> Attributes:
        """Returns all attributes of `node`. Missing ones are inferred, or get the op's defaults."""
        attributes = dict(node.attributes)
        for port, group in ports:
            known = [self._own_dtype(operand) for operand in group]
            if port.count:
                attributes[port.count] = len(group)
            if op.attributes.get(port.type) == "list(type)":
                attributes[port.type] = [dtype or self.dtype for dtype in known]
            elif port.type in op.attributes and any(known):
                attributes.setdefault(port.type, next(filter(None, known)))
        for name, function in node.attributes.items():
            if isinstance(function, Function):
                body = Wiring(function.results, self.dtype, function.arguments)
                self.functions[function.name] = body
                attributes[name] = function.name
                if "Tout" in op.attributes:
                    attributes["Tout"] = [result.dtype for result in body.results]
        if op.data_attribute:
            attributes.setdefault(op.data_attribute, self.dtype)
        return dict.fromkeys(op.kernels, "int32") | dict(op.defaults) | attributes


def _dtypes(port: SignaturePort, attributes: Attributes) -> list[str]:
    dtype = attributes.get(port.type, port.type)
    if isinstance(dtype, list):
        return list(map(str, dtype))
    return [str(dtype)] * port.length(attributes)


@functools.cache
def _snake_case(op: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", op).lower().lstrip("_")
