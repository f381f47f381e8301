"""Walks a graph downstream."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from persistor.graphdef.nodes import source_node
from persistor.graphdef.tensorflow import NodeDef


class Consumers:
    """For each node's name, the nodes that have it as a data or control input."""

    def __init__(self, nodes: Iterable[NodeDef]) -> None:
        self._by_source: dict[str, list[NodeDef]] = defaultdict(list)
        for node in nodes:
            for name in dict.fromkeys(map(source_node, node.input)):
                self._by_source[name].append(node)

    def of(self, name: str) -> list[NodeDef]:
        return self._by_source[name]

    def reach(
        self, starts: Iterable[str], follows: Callable[[str, NodeDef], bool]
    ) -> dict[str, NodeDef]:
        """The nodes after `starts`, along the edges from a name to a node that `follows` takes."""
        reached: dict[str, NodeDef] = {}
        pending = list(starts)
        while pending:
            source = pending.pop()
            for node in self.of(source):
                if node.name not in reached and follows(source, node):
                    reached[node.name] = node
                    pending.append(node.name)
        return reached
