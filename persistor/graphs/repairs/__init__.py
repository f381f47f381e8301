"""Small rewrites that let today's TensorFlow run old graphs on a CPU.

Each is tried only after TensorFlow has failed with its symptom. A node that the outputs need keeps
its name and its outputs.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from persistor.errors import listed
from persistor.graphs.repairs import unneeded_nodes
from persistor.graphs.repairs.channels_first import CHANNELS_FIRST
from persistor.graphs.repairs.rewriting import Repair
from persistor.graphs.tensorflow import GraphDef, tf

REPAIRS = (CHANNELS_FIRST,)


@dataclass(frozen=True)
class Repaired:
    graph: GraphDef
    description: str


def repair(
    graph: GraphDef, fault: str, keep: Collection[str], fed: Collection[str] = ()
) -> Repaired | None:
    """A copy of the graph with one more repair for TensorFlow's `fault`; None where none helps.

    Dropping nodes comes last, so it is recorded only where nothing that runs was at fault.
    """
    running = unneeded_nodes.running_part(graph, keep, fed)
    for candidate in REPAIRS:
        if re.search(candidate.symptom, fault) and (faulty := candidate.find(running)):
            ops = listed(sorted({node.op for node in faulty}))
            if (rewritten := _rewritten(graph, candidate)) is not None:
                return Repaired(rewritten, f"{candidate.kind}: {candidate.action.format(ops=ops)}")
    blamed = re.search(r"\[\[\{\{node ([^}]+)\}\}\]\]", fault)
    if blamed and any(node.name == blamed[1] and node.input for node in running.node):
        return None
    smaller = unneeded_nodes.without_unneeded(graph, keep, fed)
    return None if smaller is None else Repaired(smaller, unneeded_nodes.DESCRIPTION)


def _rewritten(graph: GraphDef, candidate: Repair) -> GraphDef | None:
    copy = tf.compat.v1.GraphDef()
    copy.CopyFrom(graph)
    try:
        candidate.rewrite(copy)
    except (ValueError, TypeError, IndexError):
        return None  # A node is malformed, and TensorFlow's own message says more about it.
    # Each repair leaves fewer faulty nodes than it found, which is why repairing ends.
    return copy if len(candidate.find(copy)) < len(candidate.find(graph)) else None
