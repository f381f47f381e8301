"""Small rewrites that let today's TensorFlow run old graphs on a CPU.

Each is tried only after TensorFlow has failed with its symptom, and keeps every node's name.
"""

from collections.abc import Collection
from dataclasses import dataclass

from persistor.graphs.slicing import prune
from persistor.graphs.tensorflow import GraphDef


@dataclass(frozen=True)
class Repaired:
    graph: GraphDef
    description: str


def repair(
    graph: GraphDef, fault: str, keep: Collection[str], fed: Collection[str] = ()
) -> Repaired | None:
    """A copy of the graph with one more repair for TensorFlow's `fault`; None where none helps."""
    pruned = prune(graph, keep)
    if len(pruned.node) < len(graph.node):
        return Repaired(pruned, "unneeded-nodes: dropped nodes that the outputs do not need")
    return None
