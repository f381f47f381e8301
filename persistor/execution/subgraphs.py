"""Cuts subgraphs out of a graph and runs them.

Where a subgraph is cut from the rest, it gets the values that TensorFlow computed at that place. So
its inputs are correct, and any wrong output comes from the subgraph's own ops.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from persistor.errors import ModelError
from persistor.execution.intermediates import fetch_live, loop_nodes
from persistor.execution.session import GraphRunner
from persistor.graphdef.causes import AppliedRepair
from persistor.graphdef.editing import rename_nodes
from persistor.graphdef.graph import SHAPE_OPS, Graph, value_dependents
from persistor.graphdef.interface import static_shapes, value_outputs
from persistor.graphdef.nodes import (
    attribute,
    constant_node,
    copy_of,
    data_inputs,
    op_definition,
    placeholder_node,
    shape_of,
    source_node,
    unique_name,
)
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.tensors import Arrays, Shape, TensorSpec, join_name, plain_name, split_name

SOURCES = ("Const", "Placeholder")
"""Ops that only supply values, and do not count as a subgraph's ops."""

Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Subgraph:
    """A graph with its input values and its outputs: a fixture's whole graph, or a part of it."""

    graph: Graph
    inputs: Arrays
    outputs: Sequence[str]
    intermediates: Sequence[str] = ()
    """Inner tensors to fetch besides the outputs. A runtime omits those that have no value."""
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """Maps each renamed input or output to its name in the fixture."""
    repairs: tuple[AppliedRepair, ...] = ()

    @property
    def ops(self) -> list[NodeDef]:
        return [node for node in self.graph if node.op not in SOURCES]

    def by_stored_name(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Returns `values` with each key replaced by the name that the fixture uses."""
        return {self.stored_names.get(name, name): value for name, value in values.items()}


def run_on_tensorflow(subgraph: Subgraph) -> Arrays:
    with GraphRunner(subgraph.graph, [*subgraph.inputs, *subgraph.outputs]) as runner:
        return runner.run(subgraph.inputs, subgraph.outputs)


def source_for(name: str, values: np.ndarray, *, is_fed: bool) -> NodeDef:
    """Returns a node that supplies `values`: a Placeholder if `is_fed`, or else a Const."""
    if is_fed:
        return placeholder_node(name, TensorSpec(name, values.dtype, values.shape))
    return constant_node(name, values, tf.as_dtype(values.dtype).as_datatype_enum)


class GraphCutter:
    """Runs a graph once on TensorFlow, and then cuts any number of subgraphs out of it.

    A graph cannot be cut inside a loop or a branch, or at a resource handle. A subgraph that
    reaches such a tensor also gets the nodes before it, so a loop is always included whole.

    With `dynamic`, a dimension that is unknown in the graph stays unknown at the cut.
    """

    def __init__(self, whole: Subgraph, *, dynamic: bool = False) -> None:
        self.graph = whole.graph
        self.nodes = whole.graph.nodes
        self.order = whole.graph.ordered(whole.outputs)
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
        self._unknown_shapes = _unknown_shapes(whole, list(self._values)) if dynamic else {}
        measuring = (node for node in self.order if node.op in SHAPE_OPS)
        varying = [n.name for n in measuring if self._unknown_shapes.keys() & set(data_inputs(n))]
        self._live = value_dependents(self.graph, [*whole.inputs, *varying])

    def outputs_of(self, node: NodeDef) -> list[str]:
        """Returns the outputs of a node that the graph uses and that can be fetched."""
        return [name for name in value_outputs(node, self.graph) if name in self._wanted]

    def ops_behind(self, tensors: Iterable[str]) -> list[NodeDef]:
        """Returns the ops up to `tensors` that have an output to fetch, in topological order."""
        reached = self._upstream(tensors, lambda edge: False)
        return [
            node
            for node in self.order
            if node.name in reached and node.op not in SOURCES and self.outputs_of(node)
            if self.graph.origin(node.name).op != "Const"
        ]

    def isolated(self, ops: Iterable[NodeDef]) -> Subgraph:
        """Returns a subgraph in which each of `ops` runs alone, on inputs from TensorFlow."""
        return self.subgraph((), [name for node in ops for name in self.outputs_of(node)])

    def computing(self, tensors: Sequence[str], substituted: Collection[str] = ()) -> Subgraph:
        """Returns the subgraph of every op that computes `tensors`.

        The `substituted` nodes are left out, and TensorFlow's values take their place.
        """
        members = {node.name for node in self.ops_behind(tensors)}.difference(substituted)
        return self.subgraph(
            members, [name for name in tensors if source_node(name) not in substituted]
        )

    def subgraph(self, members: Collection[str], outputs: Sequence[str]) -> Subgraph:
        """Returns a subgraph that computes `outputs` through `members`. The rest is cut off."""

        def is_cut(edge: str) -> bool:
            return plain_name(edge) in self._values and source_node(edge) not in members

        kept = self._upstream(outputs, is_cut)
        nodes = [copy_of(node) for node in self.order if node.name in kept]
        for node in nodes:
            node.input[:] = [edge for edge in node.input if self._matters(edge)]
        sources: dict[str, NodeDef] = {}
        inputs = {node.name: self._values[node.name] for node in nodes if node.op == "Placeholder"}
        taken = set(self.nodes)
        for node in nodes:
            for position, edge in enumerate(node.input):
                if is_cut(edge):
                    tensor = self._before_identities(plain_name(edge))
                    if tensor not in sources:
                        sources[tensor] = self._source(tensor, kept, taken)
                    node.input[position] = sources[tensor].name
        inputs |= {n.name: self._values[t] for t, n in sources.items() if n.op == "Placeholder"}
        return Subgraph(self.graph.with_nodes([*sources.values(), *nodes]), inputs, outputs)

    def _upstream(self, tensors: Iterable[str], is_cut: Callable[[str], bool]) -> set[str]:
        """Returns the names of the nodes up to `tensors`, stopping where `is_cut` is true."""

        def edges(node: NodeDef) -> list[str]:
            return [edge for edge in node.input if self._matters(edge) and not is_cut(edge)]

        return set(self.graph.upstream(tensors, edges))

    def _before_identities(self, tensor: str) -> str:
        made = self.graph.origin(tensor)
        return made.name if made.op == "Const" and made.name in self._values else tensor

    def _source(self, tensor: str, kept: Collection[str], taken: set[str]) -> NodeDef:
        """Returns a Const to replace `tensor`, or a Placeholder if `tensor` depends on an input."""
        node, index = self.nodes[source_node(tensor)], split_name(tensor)[1]
        keeps_name = index == 0 and node.name not in kept
        name = node.name if keeps_name else unique_name(f"{node.name}_{index}", taken)
        taken.add(name)
        if node.op == "Const":  # Keep its encoding, which the runtime may misread.
            return NodeDef(name=name, op="Const", attr=dict(node.attr))
        values, is_fed = self._values[tensor], node.name in self._live
        if is_fed and tensor in self._unknown_shapes:
            return placeholder_node(
                name, TensorSpec(name, values.dtype, self._unknown_shapes[tensor])
            )
        return source_for(name, values, is_fed=is_fed)

    def _matters(self, edge: str) -> bool:
        """Returns whether an edge can affect a value. A control edge from an Assert cannot."""
        if not edge.startswith("^") or edge[1:] in self._in_control_flow:
            return True
        node = self.nodes[edge[1:]]
        if node.op == "NoOp":
            return any(
                self.nodes[source_node(e)].op != "NoOp" and self._matters(e) for e in node.input
            )
        writes = any(port.is_ref for port in self.graph.input_ports(node))
        return (self.graph.is_stateful(node.op) or writes) and node.op not in ("Assert", "PrintV2")


def _unknown_shapes(whole: Subgraph, tensors: Sequence[str]) -> dict[str, Shape | None]:
    """Returns the inferred shapes of those `tensors` that have an unknown rank or dimension."""
    nodes = whole.graph.nodes
    declared = {name: shape_of(attribute(nodes[name], "shape").shape) for name in whole.inputs}
    if not any(map(has_unknown_size, declared.values())):
        return {}
    inferred = static_shapes(whole.graph, declared, tensors)
    return {name: inferred.get(name) for name in tensors if has_unknown_size(inferred.get(name))}


def has_unknown_size(shape: Shape | None) -> bool:
    return shape is None or None in shape


def _in_control_flow(order: Sequence[NodeDef]) -> set[str]:
    """Returns the names of the nodes inside TensorFlow 1 loops and branches."""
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


def _state_tensors(order: Sequence[NodeDef], graph: Graph) -> set[str]:
    """Returns the tensors that represent state: references, and the `flow` of a TensorArray."""
    state = set()
    for node in order:
        for index, port in enumerate(graph.output_ports(node)):
            if port.is_ref or port.label.startswith("flow"):
                state.add(join_name(node.name, index))
        ports = zip(data_inputs(node), graph.input_ports(node), strict=False)
        state |= {edge for edge, port in ports if port.label.startswith("flow")}
    return state


def run_side_by_side(subgraphs: Mapping[Key, Subgraph]) -> dict[Key, Arrays]:
    """Runs many small subgraphs in one Session, for speed, and returns their outputs by key.

    Subgraphs that cannot share a Session are left out. The result is empty if any subgraph fails or
    needs a repair. The caller must run the missing subgraphs separately.
    """
    version = max((part.graph.proto.versions.producer for part in subgraphs.values()), default=0)
    sharing = {key: part for key, part in subgraphs.items() if _can_share(part.graph, version)}
    scopes = {key: f"graph{number}/" for number, key in enumerate(sharing)}
    proto = GraphDef()
    proto.versions.producer = version
    feeds: dict[str, np.ndarray] = {}
    for key, part in sharing.items():
        nodes = part.graph.copy().node
        rename_nodes(nodes, {node.name: scopes[key] + node.name for node in nodes})
        proto.node.extend(nodes)
        feeds |= {scopes[key] + name: values for name, values in part.inputs.items()}
    fetches = [scopes[key] + name for key, part in sharing.items() for name in part.outputs]
    try:
        with GraphRunner(Graph(proto), [*feeds, *fetches]) as runner:
            values = runner.run(feeds, fetches) if fetches else {}
    except ModelError:
        return {}
    return {
        key: {name: values[scopes[key] + name] for name in part.outputs}
        for key, part in sharing.items()
        if not runner.repairs
    }


def _can_share(graph: Graph, version: int) -> bool:
    """Returns whether `graph` has no function, loop or state whose name could clash in a merge."""
    definitions = (op_definition(node.op) for node in graph if node.op != "Placeholder")
    return (
        graph.proto.versions.producer == version
        and not graph.functions
        and all(op and not op.is_stateful and not op.name.endswith("Enter") for op in definitions)
    )
