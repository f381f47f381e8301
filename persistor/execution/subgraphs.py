"""Cuts pieces out of a graph, and feeds them what TensorFlow computes at the cuts."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from persistor.execution.intermediates import fetch_live, loop_nodes
from persistor.execution.session import GraphRunner
from persistor.graphdef.functions import copy_of
from persistor.graphdef.graph import Graph, as_graph, reachable
from persistor.graphdef.interface import value_outputs
from persistor.graphdef.lifting import SHAPE_OPS, live_nodes
from persistor.graphdef.nodes import (
    attribute,
    data_inputs,
    input_ports,
    is_stateful,
    nodes_by_name,
    output_ports,
    shape_of,
    source_node,
)
from persistor.graphdef.order import graph_order, origin
from persistor.graphdef.slicing import graph_of, placeholder_node, unique_name
from persistor.graphdef.static_shapes import static_shapes
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.tensors import Arrays, Shape, TensorSpec, join_name, plain_name, split_name

SOURCES = ("Const", "Placeholder")

Value = TypeVar("Value")


@dataclass(frozen=True)
class Subgraph:
    """A graph that can be run: a fixture's whole graph, or a part that was cut out of it."""

    graph: Graph
    inputs: Arrays
    outputs: Sequence[str]
    intermediates: Sequence[str] = ()
    """Further tensors, which a runtime gives only where they have a value."""
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """The fixture's name for each output that has another here. Only a fed one can."""
    repairs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "graph", as_graph(self.graph))

    @property
    def ops(self) -> list[NodeDef]:
        return [node for node in self.graph.node if node.op not in SOURCES]

    def by_stored_name(self, values: Mapping[str, Value]) -> dict[str, Value]:
        return {self.stored_names.get(name, name): value for name, value in values.items()}


def on_tensorflow(piece: Subgraph) -> Arrays:
    with GraphRunner(piece.graph, [*piece.inputs, *piece.outputs]) as runner:
        return runner.run(piece.inputs, piece.outputs)


def source_for(name: str, values: np.ndarray, *, is_fed: bool) -> NodeDef:
    if is_fed:
        return placeholder_node(name, TensorSpec(name, values.dtype, values.shape))
    node = NodeDef(name=name, op="Const")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(values))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype
    return node


class GraphCutter:
    """A graph, with TensorFlow's value for each tensor at which it can be cut.

    It cannot be cut inside a loop or a branch, or at a handle. A piece that reaches such a tensor
    takes in the nodes behind it, so a whole loop comes with any of its exits.

    With `dynamic`, a cut leaves unknown each dimension that is unknown at that place in the graph.
    """

    def __init__(self, whole: Subgraph, *, dynamic: bool = False) -> None:
        self.graph = whole.graph
        self.nodes = nodes_by_name(whole.graph)
        self.order = graph_order(whole.graph, whole.outputs)
        self._in_control_flow = _in_control_flow(self.order)
        used = {*whole.outputs, *(edge for node in self.order for edge in data_inputs(node))}
        used -= _state_tensors(self.order, whole.graph)
        names = [
            name
            for node in self.order
            if node.name not in self._in_control_flow
            for name in value_outputs(node, whole.graph)
            if name in used and name not in whole.inputs
        ]
        self._values = {**whole.inputs, **fetch_live(whole.graph, whole.inputs, names)[0]}
        self._wanted = {*self._values, *whole.outputs}
        self._open_shapes = _open_shapes(whole, list(self._values)) if dynamic else {}
        measuring = (node for node in self.order if node.op in SHAPE_OPS)
        varying = [n.name for n in measuring if self._open_shapes.keys() & set(data_inputs(n))]
        self._live = live_nodes(self.order, [*whole.inputs, *varying])

    def outputs_of(self, node: NodeDef) -> list[str]:
        """The outputs of a node that the graph uses and that can be fetched."""
        return [name for name in value_outputs(node, self.graph) if name in self._wanted]

    def ops_behind(self, tensors: Iterable[str]) -> list[NodeDef]:
        """The ops that compute `tensors` and can end a piece, in graph order."""
        reached = self._behind(tensors, lambda edge: False)
        return [
            node
            for node in self.order
            if node.name in reached and node.op not in SOURCES and self.outputs_of(node)
            if origin(node.name, self.nodes).op != "Const"
        ]

    def isolated(self, ops: Iterable[NodeDef]) -> Subgraph:
        """One graph in which each op stands alone, on inputs that are right."""
        return self.subgraph((), [name for node in ops for name in self.outputs_of(node)])

    def computing(self, tensors: Sequence[str], substituted: Collection[str] = ()) -> Subgraph:
        """All that computes `tensors`, with TensorFlow's values in place of the `mended` nodes."""
        members = {node.name for node in self.ops_behind(tensors)}.difference(substituted)
        return self.subgraph(
            members, [name for name in tensors if source_node(name) not in substituted]
        )

    def subgraph(self, members: Collection[str], outputs: Sequence[str]) -> Subgraph:
        """The nodes of `outputs`, and those of `members` that lead to them."""

        def is_cut(edge: str) -> bool:
            return plain_name(edge) in self._values and source_node(edge) not in members

        kept = self._behind(outputs, is_cut)
        nodes = [copy_of(node) for node in self.order if node.name in kept]
        for node in nodes:
            node.input[:] = [edge for edge in node.input if self._matters(edge)]
        sources: dict[str, NodeDef] = {}
        inputs = {node.name: self._values[node.name] for node in nodes if node.op == "Placeholder"}
        taken = set(self.nodes)
        for node in nodes:
            for position, edge in enumerate(node.input):
                if is_cut(edge):
                    tensor = self._behind_reads(plain_name(edge))
                    if tensor not in sources:
                        sources[tensor] = self._source(tensor, kept, taken)
                    node.input[position] = sources[tensor].name
        inputs |= {n.name: self._values[t] for t, n in sources.items() if n.op == "Placeholder"}
        return Subgraph(graph_of([*sources.values(), *nodes], self.graph), inputs, outputs)

    piece, apart, cone = subgraph, isolated, computing  # SHIM

    def _behind(self, tensors: Iterable[str], is_cut: Callable[[str], bool]) -> set[str]:
        """The nodes that compute `tensors`, as far back as the edges that are cut."""

        def sources(name: str) -> list[str]:
            edges = filter(self._matters, self.nodes[name].input)
            return [source_node(edge) for edge in edges if not is_cut(edge)]

        return reachable(map(source_node, tensors), sources)

    def _behind_reads(self, tensor: str) -> str:
        made = origin(tensor, self.nodes)
        return made.name if made.op == "Const" and made.name in self._values else tensor

    def _source(self, tensor: str, kept: Collection[str], taken: set[str]) -> NodeDef:
        """The node that stands for a cut tensor: a constant, unless it depends on an input."""
        node, index = self.nodes[source_node(tensor)], split_name(tensor)[1]
        keeps_name = index == 0 and node.name not in kept
        name = node.name if keeps_name else unique_name(f"{node.name}_{index}", taken)
        taken.add(name)
        if node.op == "Const":  # Its encoding may be what the runtime gets wrong.
            return NodeDef(name=name, op="Const", attr=dict(node.attr))
        values, is_fed = self._values[tensor], node.name in self._live
        if is_fed and tensor in self._open_shapes:
            return placeholder_node(name, TensorSpec(name, values.dtype, self._open_shapes[tensor]))
        return source_for(name, values, is_fed=is_fed)

    def _matters(self, edge: str) -> bool:
        """Whether an edge can change a value, which an assertion's control edge cannot."""
        if not edge.startswith("^") or edge[1:] in self._in_control_flow:
            return True
        node = self.nodes[edge[1:]]
        if node.op == "NoOp":
            return any(
                self.nodes[source_node(e)].op != "NoOp" and self._matters(e) for e in node.input
            )
        writes = any(port.is_ref for port in input_ports(node, self.graph))
        return (is_stateful(node.op, self.graph) or writes) and node.op not in ("Assert", "PrintV2")


def _open_shapes(whole: Subgraph, tensors: Sequence[str]) -> dict[str, Shape | None]:
    """The shapes of those of the tensors whose size the graph leaves open."""
    nodes = nodes_by_name(whole.graph)
    declared = {name: shape_of(attribute(nodes[name], "shape").shape) for name in whole.inputs}
    if not any(map(is_open, declared.values())):
        return {}
    inferred = static_shapes(whole.graph, declared, tensors)
    return {name: inferred.get(name) for name in tensors if is_open(inferred.get(name))}


def is_open(shape: Shape | None) -> bool:
    return shape is None or None in shape


def _in_control_flow(order: Sequence[NodeDef]) -> set[str]:
    """The nodes inside TensorFlow 1's loops and branches."""
    looping = loop_nodes(order)
    conditions: dict[str, frozenset[str]] = {}
    switches = {n.name: n for n in order if n.op.endswith("Switch") and n.name not in looping}

    def under(edge: str) -> frozenset[str]:
        name, index = split_name(edge.removeprefix("^"))
        own = {f"{switches[name].input[1]}={index}"} if name in switches else set()
        return conditions.get(name, frozenset()) | own

    for node in order:
        is_merge = node.op.endswith("Merge") and node.name not in looping
        found = list(map(under, data_inputs(node) if is_merge else node.input)) or [frozenset()]
        combine = frozenset.intersection if is_merge else frozenset.union
        conditions[node.name] = combine(*found)
    return looping | set(switches) | {name for name, held in conditions.items() if held}


def _state_tensors(order: Sequence[NodeDef], graph: GraphDef) -> set[str]:
    """Tensors that stand for state: references, and the `flow` that orders a TensorArray's ops."""
    state = set()
    for node in order:
        for index, port in enumerate(output_ports(node, graph)):
            if port.is_ref or port.label.startswith("flow"):
                state.add(join_name(node.name, index))
        ports = zip(data_inputs(node), input_ports(node, graph), strict=False)
        state |= {edge for edge, port in ports if port.label.startswith("flow")}
    return state
