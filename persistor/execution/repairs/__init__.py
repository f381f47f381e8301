"""Small rewrites that let today's TensorFlow run old graphs on a CPU.

Each is tried only after TensorFlow has failed with its symptom. A node that the outputs need keeps
its name and its outputs.
"""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass

from persistor.errors import listed
from persistor.execution.repairs import stale_attributes, unneeded_nodes
from persistor.execution.repairs.channels_first import CHANNELS_FIRST
from persistor.execution.repairs.devices import DEVICES
from persistor.execution.repairs.dilations import DILATIONS
from persistor.execution.repairs.references import REFERENCES
from persistor.execution.repairs.removed_ops import REMOVED_OPS
from persistor.execution.repairs.resources import RESOURCES
from persistor.execution.repairs.rewriting import Repair
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import PLACEHOLDERS
from persistor.graphdef.nodes import needed_nodes, with_function_bodies
from persistor.graphdef.tensorflow import GraphDef
from persistor.tensors import plain_name

REPAIRS = (
    *(stale_attributes.COLOCATION, stale_attributes.OUTPUT_SHAPES, stale_attributes.KERNEL_LABELS),
    *(REFERENCES, RESOURCES, REMOVED_OPS, DEVICES, DILATIONS, CHANNELS_FIRST),
)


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
    if fault.startswith("Cannot feed value"):
        return None  # The fault is the input's.
    computing = needed_nodes(graph, keep, fed)
    running = {(node.name, node.op) for node in with_function_bodies(graph, computing)}
    running |= {(name, op) for name in map(plain_name, fed) for op in PLACEHOLDERS}
    for candidate in REPAIRS:
        faulty = candidate.find(graph) if re.search(candidate.symptom, fault) else []
        ops = sorted({node.op for node in faulty if (node.name, node.op) in running})
        if ops and (rewritten := _rewritten(graph, candidate, len(faulty))) is not None:
            action = candidate.action.format(ops=listed(ops))
            return Repaired(Graph(rewritten), f"{candidate.kind}: {action}")
    failed_while_running = re.search(r"\[\[\{\{node ([^}]+)\}\}\]\]", fault)
    if failed_while_running and any(node.name == failed_while_running[1] for node in computing):
        return None
    smaller = unneeded_nodes.without_unneeded(graph, keep, fed)
    return None if smaller is None else Repaired(smaller, unneeded_nodes.DESCRIPTION)


def _rewritten(graph: GraphDef, candidate: Repair, faults: int) -> GraphDef | None:
    result = copy.deepcopy(graph)
    try:
        candidate.rewrite(result)
    except (ValueError, TypeError, IndexError):
        return None  # A node is malformed, and TensorFlow's own message says more about it.
    # Each repair leaves fewer faulty nodes than it found, which is why repairing ends.
    return result if len(candidate.find(result)) < faults else None
