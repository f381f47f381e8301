"""Pins to a GPU, a TPU or another machine of a cluster."""

import re

from persistor.execution.repairs.rewriting import Repair
from persistor.graphdef.nodes import all_nodes
from persistor.graphdef.tensorflow import GraphDef, NodeDef

_THIS_CPU = re.compile(r"(/job:localhost|/replica:0|/task:0|/(device:)?(CPU|cpu):[0*])*")


def _pinned(graph: GraphDef) -> list[NodeDef]:
    return [node for node in all_nodes(graph) if not _THIS_CPU.fullmatch(node.device)]


def _unpin(graph: GraphDef) -> None:
    for node in _pinned(graph):
        node.device = ""


DEVICES = Repair(
    kind="device-pins",
    action="ran on the CPU what was pinned to other devices",
    symptom=r"[Cc]annot assign a device|[Mm]alformed device|[Uu]nknown (device|attribute)"
    r"|device specification|incompatible (jobs|types|ids|tasks|replicas)|available devices",
    find=_pinned,
    rewrite=_unpin,
)
