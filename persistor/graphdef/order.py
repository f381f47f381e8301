"""Puts nodes in the order in which they can run."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from persistor.graphdef.nodes import needed_nodes, source_in_body, source_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef


def graph_order(
    graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()
) -> list[NodeDef]:
    """The nodes behind `outputs` in the file's order, but each after its inputs."""
    needed = {node.name for node in needed_nodes(graph, outputs, fed)}
    return in_order([node for node in graph.node if node.name in needed])


def in_order(nodes: list[NodeDef]) -> list[NodeDef]:
    """A graph's or a function's nodes, each after its inputs (a loop's back edge aside)."""
    forward = {node.name for node in nodes if not node.op.endswith("NextIteration")}
    consumers, waiting = defaultdict(list), []
    for position, node in enumerate(nodes):
        sources = set(map(source_in_body, node.input)) & forward
        waiting.append(len(sources))
        for source in sources:
            consumers[source].append(position)
    ready = [position for position, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for position in consumers[ordered[-1].name]:
            waiting[position] -= 1
            if not waiting[position]:
                heapq.heappush(ready, position)
    return ordered


def origin(tensor: str, nodes: Mapping[str, NodeDef]) -> NodeDef:
    """The node that made a tensor's values, behind any Identity."""
    node = nodes[source_node(tensor)]
    for _ in nodes:  # A damaged graph may go round in a circle.
        if node.op != "Identity" or not node.input:
            break
        node = nodes[source_node(node.input[0])]
    return node
