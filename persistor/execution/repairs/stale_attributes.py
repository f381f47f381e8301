"""Hints that held when the graph was built, and that an edit or a new TensorFlow made false."""

import functools
from collections.abc import Callable

from persistor.execution.repairs.rewriting import Repair
from persistor.graphdef.nodes import all_nodes
from persistor.graphdef.slicing import has_lost_colocation
from persistor.graphdef.tensorflow import GraphDef, NodeDef


def _dropping(
    name: str, what: str, symptom: str, find: Callable[[GraphDef], list[NodeDef]] | None = None
) -> Repair:
    faulty = find or functools.partial(_having, name)

    def drop(graph: GraphDef) -> None:
        for node in faulty(graph):
            del node.attr[name]

    return Repair("stale-attributes", f"dropped {what} ({name})", symptom, faulty, drop)


def _having(name: str, graph: GraphDef) -> list[NodeDef]:
    return [node for node in all_nodes(graph) if name in node.attr]


def _colocated_with_lost_nodes(graph: GraphDef) -> list[NodeDef]:
    names = {node.name for node in graph.node}
    return [node for node in graph.node if has_lost_colocation(node, names)]


COLOCATION = _dropping(
    "_class",
    "colocation with nodes that are gone",
    "colocated with unknown node",
    _colocated_with_lost_nodes,
)
OUTPUT_SHAPES = _dropping("_output_shapes", "recorded shapes", "_output_shapes")
KERNEL_LABELS = _dropping("_kernel", "requests for special kernels", "_kernel=")
