"""An index over a GraphDef: nodes by name, producers, consumers and the order of execution.

It reads the protocol buffer without importing it into TensorFlow, so it also works on broken and
very deep graphs. An *edge* is an entry of `NodeDef.input`: `x`, `x:1`, or the control input `^x`.
"""

import heapq
from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import cached_property
from typing import TypeVar

from persistor.errors import ModelError
from persistor.graphdef.nodes import (
    TRIVIAL_OPS,
    OpPort,
    callees,
    copy_of,
    data_inputs,
    input_ports,
    is_stateful,
    op_definition,
    output_ports,
    output_types,
    source_in_body,
    source_node,
)
from persistor.graphdef.tensorflow import FunctionDef, GraphDef, NodeDef, OpDef, tf
from persistor.tensors import plain_name

Vertex = TypeVar("Vertex", bound=Hashable)

# Any other node that is fed still runs if another node has a control input from it.
_REPLACED_WHEN_FED = ("Placeholder", "PlaceholderV2")
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "TensorArraySizeV3", "TensorListLength"})


class NodeIndex:
    """Finds nodes and follows edges in a list of nodes, such as the body of a function.

    The nodes are not copied, and each index is built on first use. So do not rename, add or rewire
    nodes while you use their index.
    """

    def __init__(self, nodes: Collection[NodeDef]) -> None:
        self._listed = nodes
        self._last_needed: tuple[Hashable, list[NodeDef]] = (None, [])

    def __iter__(self) -> Iterator[NodeDef]:
        return iter(self._listed)

    @cached_property
    def nodes(self) -> Mapping[str, NodeDef]:
        return {node.name: node for node in self._listed}

    def producer(self, edge: str) -> NodeDef:
        """Returns the node that an edge or a tensor comes from."""
        name = source_node(edge)
        if name not in self.nodes:
            raise ModelError(
                f"the graph refers to a node '{name}' that it does not have. Check the name, or "
                "export the graph again."
            )
        return self.nodes[name]

    def origin(self, tensor: str) -> NodeDef:
        """Returns the node that computes a tensor's values, skipping any Identity ops."""
        node = self.producer(tensor)
        for _ in self.nodes:  # The loop is bounded because a damaged graph may have a cycle.
            if node.op != "Identity" or not node.input:
                break
            node = self.producer(node.input[0])
        return node

    def consumers(self, name: str) -> Sequence[NodeDef]:
        """Returns the nodes that have a data input or a control input from the named node."""
        return self._consumers.get(name, ())

    def data_consumers(self, name: str) -> Sequence[NodeDef]:
        return self._data_consumers.get(name, ())

    def needed(self, outputs: Iterable[str], fed: Collection[str] = ()) -> list[NodeDef]:
        """Returns the nodes that run to compute `outputs`, depth first, each after its inputs.

        The search stops at the `fed` tensors. The node of a fed tensor is included only if it must
        still run for another reason.
        """
        wanted, stops = tuple(outputs), frozenset(map(plain_name, fed))
        nodes = self.nodes

        def sources(edges: Iterable[str]) -> Iterator[str]:
            for edge in edges:
                name = source_node(edge)
                node = nodes.get(name) or self.producer(edge)
                is_fed_placeholder = name in stops and node.op in _REPLACED_WHEN_FED
                if plain_name(edge) not in stops and not is_fed_placeholder:
                    yield name

        # Analyses tend to ask the same question in a row. Keeping every answer could take memory
        # that grows with the square of the graph's size.
        if self._last_needed[0] != (wanted, stops):
            names = post_order(sources(wanted), lambda name: sources(nodes[name].input))
            self._last_needed = (wanted, stops), [nodes[name] for name in names]
        return list(self._last_needed[1])

    def ordered(
        self, outputs: Iterable[str] | None = None, fed: Collection[str] = ()
    ) -> list[NodeDef]:
        """Returns the nodes in topological order, as close to their original order as possible.

        With `outputs`, it returns only the nodes that they need. Back edges of loops are ignored.
        """
        nodes = list(self) if outputs is None else self._needed_in_file_order(outputs, fed)
        places = {node.name: place for place, node in enumerate(nodes)}
        forward = {node.name for node in nodes if not node.op.endswith("NextIteration")}
        waiting = [len(forward.intersection(map(source_in_body, node.input))) for node in nodes]
        ready = [place for place, count in enumerate(waiting) if not count]
        ordered = []
        while ready:
            ordered.append(node := nodes[heapq.heappop(ready)])
            for consumer in self.consumers(node.name) if node.name in forward else ():
                if (place := places.get(consumer.name)) is not None:
                    waiting[place] -= 1
                    if not waiting[place]:
                        heapq.heappush(ready, place)
        return ordered

    def upstream(
        self,
        tensors: Iterable[str],
        edges: Callable[[NodeDef], Iterable[str]] = lambda node: node.input,
    ) -> list[str]:
        """Returns the names of the nodes that `tensors` are computed from, nearest first.

        `edges` chooses which inputs of a node to follow. Edges from unknown nodes are skipped.
        """
        queue = [name for name in dict.fromkeys(map(source_in_body, tensors)) if name in self.nodes]
        seen = set(queue)
        for name in queue:
            for source in map(source_in_body, edges(self.nodes[name])):
                if source not in seen and source in self.nodes:
                    seen.add(source)
                    queue.append(source)
        return queue

    def downstream(
        self, names: Iterable[str], follows: Callable[[str, NodeDef], bool] = lambda *_: True
    ) -> dict[str, NodeDef]:
        """Returns, by name, the nodes that depend on the nodes in `names`.

        `follows(source_name, consumer)` chooses which connections to follow.
        """
        reached: dict[str, NodeDef] = {}
        pending = list(names)
        while pending:
            source = pending.pop()
            for node in self.consumers(source):
                if node.name not in reached and follows(source, node):
                    reached[node.name] = node
                    pending.append(node.name)
        return reached

    @cached_property
    def _consumers(self) -> Mapping[str, list[NodeDef]]:
        return self._by_source(lambda node: node.input)

    @cached_property
    def _data_consumers(self) -> Mapping[str, list[NodeDef]]:
        return self._by_source(data_inputs)

    def _by_source(self, edges: Callable[[NodeDef], Iterable[str]]) -> Mapping[str, list[NodeDef]]:
        consumers = defaultdict(list)
        for node in self._listed:
            for name in dict.fromkeys(map(source_in_body, edges(node))):
                consumers[name].append(node)
        return consumers

    def _needed_in_file_order(self, outputs: Iterable[str], fed: Collection[str]) -> list[NodeDef]:
        names = {node.name for node in self.needed(outputs, fed)}
        return [node for node in self if node.name in names]


class Graph(NodeIndex):
    """A GraphDef with its index and its library of functions. Build it once and pass it along.

    Treat `proto` as read-only. To change a graph, edit `copy()` and wrap the result in a new Graph.
    """

    def __init__(self, proto: GraphDef) -> None:
        super().__init__(proto.node)
        self.proto = proto

    def __reduce__(self) -> tuple[type["Graph"], tuple[GraphDef]]:
        return Graph, (self.proto,)

    @cached_property
    def functions(self) -> Mapping[str, FunctionDef]:
        return {function.signature.name: function for function in self.proto.library.function}

    @property
    def all_nodes(self) -> list[NodeDef]:
        """The graph's own nodes, and the nodes of every function in its library."""
        return [*self, *(node for body in self.proto.library.function for node in body.node_def)]

    def called_functions(self, nodes: Iterable[NodeDef]) -> list[FunctionDef]:
        """Returns the functions that `nodes` call, directly or through other functions."""
        if not (library := self.functions):
            return []

        def called_by(callers: Iterable[NodeDef]) -> set[str]:
            return {name for node in callers for name in callees(node) if name in library}

        called = reachable(called_by(nodes), lambda name: called_by(library[name].node_def))
        return [library[name] for name in sorted(called)]

    def with_function_bodies(self, nodes: Collection[NodeDef]) -> list[NodeDef]:
        """Returns `nodes`, followed by the nodes inside every function that they call."""
        return [*nodes, *(node for body in self.called_functions(nodes) for node in body.node_def)]

    def executed(self, outputs: Iterable[str], fed: Collection[str] = ()) -> list[NodeDef]:
        """Returns every node that may run to compute `outputs`, including those in functions."""
        return self.with_function_bodies(self.needed(outputs, fed))

    def op_types(self, outputs: Iterable[str], fed: Collection[str] = ()) -> tuple[str, ...]:
        """Returns the op types that compute `outputs`, without Const, Identity and the like."""
        return tuple(sorted({node.op for node in self.executed(outputs, fed)} - TRIVIAL_OPS))

    def op_definition(self, op: str) -> OpDef | None:
        return op_definition(op, self.functions)

    def is_stateful(self, op: str) -> bool:
        return is_stateful(op, self.functions)

    def input_ports(self, node: NodeDef) -> list[OpPort]:
        return input_ports(node, self.functions)

    def output_ports(self, node: NodeDef) -> list[OpPort]:
        return output_ports(node, self.functions)

    def output_types(self, node: NodeDef) -> list[tf.DType] | None:
        return output_types(node, self.functions)

    def copy(self) -> GraphDef:
        """Returns a copy of the GraphDef, which the caller may edit."""
        return copy_of(self.proto)

    def with_nodes(self, nodes: Iterable[NodeDef]) -> "Graph":
        """Returns a graph with copies of `nodes`, and the functions that those nodes call."""
        proto = GraphDef()
        proto.versions.CopyFrom(self.proto.versions)
        proto.node.extend(nodes)
        proto.library.function.extend(self.called_functions(proto.node))
        names = {node.name for node in proto.node}
        for node in proto.node:
            if has_lost_colocation(node, names):
                del node.attr["_class"]
        return Graph(proto)

    def prune(self, keep: Iterable[str]) -> "Graph":
        """Returns a graph of only the nodes that the tensors in `keep` need, in the same order."""
        return self.with_nodes(self._needed_in_file_order(keep, ()))

    def to_bytes(self) -> bytes:
        """Serialises the graph, to the same bytes in every process."""
        return self.proto.SerializeToString(deterministic=True)


def has_lost_colocation(node: NodeDef, names: Container[str]) -> bool:
    """Returns whether `node` is colocated with a node that is missing from `names`."""
    places = node.attr["_class"].list.s if "_class" in node.attr else ()
    return any(
        place.decode(errors="replace").removeprefix("loc:@") not in names for place in places
    )


def reachable(
    starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> set[Vertex]:
    """Returns `starts` and every vertex that they lead to, in any directed graph."""
    return set(pre_order(starts, neighbours))


def pre_order(
    starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> Iterator[Vertex]:
    """Yields the vertices reachable from `starts`, depth first, each before its neighbours."""
    seen = set()
    pending = list(starts)[::-1]
    while pending:
        if (vertex := pending.pop()) not in seen:
            seen.add(vertex)
            yield vertex
            pending += list(neighbours(vertex))[::-1]


def post_order(
    starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> Iterator[Vertex]:
    """Yields the vertices reachable from `starts`, depth first, each after its neighbours."""
    seen = set()
    path: list[Vertex] = []
    untried = [iter(starts)]
    while untried:
        for vertex in untried[-1]:
            if vertex not in seen:
                seen.add(vertex)
                path.append(vertex)
                untried.append(iter(neighbours(vertex)))
                break
        else:
            untried.pop()
            if path:
                yield path.pop()


def value_dependents(index: NodeIndex, fed: Iterable[str]) -> set[str]:
    """Returns `fed`, and the nodes that depend on the values (not just the shapes) of `fed`."""

    def dependents(name: str) -> list[str]:
        return [node.name for node in index.data_consumers(name) if node.op not in SHAPE_OPS]

    return reachable(fed, dependents)
