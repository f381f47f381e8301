"""Tells from a graph's ops which of its tensors are channels-first. No value has a say in it."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from persistor.graphdef.nodes import attribute, data_inputs, nodes_by_name, source_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf


def to_first(rank: int) -> tuple[int, ...]:
    """The order of axes that makes a channels-last tensor channels-first."""
    return (0, rank - 1, *range(1, rank - 1))


def to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class Layouts:
    """The nearest op with a `data_format` decides, or a nearer Transpose between the layouts.

    Where there is neither, the answer is None. A Transpose of five axes is passed over, since
    OpenCV carries it out as written, and drops only one of four.
    """

    def __init__(self, graph: GraphDef) -> None:
        self._nodes = nodes_by_name(graph)
        self._takers: dict[str, list[NodeDef]] = defaultdict(list)
        for node in graph.node:
            for source in self._sources(node):
                self._takers[source.name].append(node)

    def is_taken_first(self, name: str) -> bool | None:
        """Whether the ops after a tensor take it as channels-first."""
        takers = self._takers
        return self._nearest(takers[source_node(name)], lambda n: takers[n.name], to_last(4))

    def is_made_first(self, name: str) -> bool | None:
        """Whether the ops before a tensor give it channels-first."""
        return self._nearest([self._nodes[source_node(name)]], self._sources, to_first(4))

    def _sources(self, node: NodeDef) -> list[NodeDef]:
        return [self._nodes[source_node(edge)] for edge in data_inputs(node)]

    def _nearest(
        self,
        start: Iterable[NodeDef],
        neighbours: Callable[[NodeDef], Iterable[NodeDef]],
        telling_order: tuple[int, ...],
    ) -> bool | None:
        waiting, seen = deque(start), set()
        while waiting:
            node = waiting.popleft()
            if node.name in seen:
                continue
            seen.add(node.name)
            if layout := attribute(node, "data_format").s:
                return layout.startswith(b"NC")
            order = self._order(node)
            if order in (to_first(4), to_last(4)):
                return order == telling_order
            waiting.extend(neighbours(node))
        return None

    def _order(self, node: NodeDef) -> tuple[int, ...]:
        order = self._sources(node)[1] if node.op == "Transpose" else None
        if order is None or order.op != "Const":
            return ()
        return tuple(tf.make_ndarray(order.attr["value"].tensor).tolist())
