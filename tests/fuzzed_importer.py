"""Importers for `fuzz --runtime`. Each is plain TensorFlow, with faults that need several ops."""

import os
import signal
from pathlib import Path

from persistor.runtimes import UnsupportedError
from tests.faulty_importer import sound


def _pairs(graph, first, second, position=0):
    """Returns the nodes of type `second` whose operand at `position` comes from a `first`."""
    ops = {node.name: node.op for node in graph.node}
    return [n for n in graph.node if n.op == second and ops.get(n.input[position]) == first]


def two_faults(graph, inputs, outputs):
    for node in _pairs(graph, "Transpose", "Sub", 1):
        node.input[:] = node.input[::-1]
    for node in _pairs(graph, "Sin", "Relu"):
        node.op = "Elu"
    return sound(graph, inputs, outputs)


def loses_clamps(graph, inputs, outputs):
    for node in (*_pairs(graph, "Sin", "Relu"), *_pairs(graph, "Sin", "Relu6")):
        node.op = "Elu"
    return sound(graph, inputs, outputs)


def crashes(graph, inputs, outputs):
    if _pairs(graph, "Sin", "Relu"):
        os.kill(os.getpid(), signal.SIGSEGV)
    return sound(graph, inputs, outputs)


def lacks_sin(graph, inputs, outputs):
    if any(node.op == "Sin" for node in graph.node):
        with Path(os.environ["REFUSALS"]).open("a") as log:
            log.write("refused\n")
        raise UnsupportedError("Sin")
    return sound(graph, inputs, outputs)


def lacks_all(graph, inputs, outputs):
    raise UnsupportedError(*{node.op for node in graph.node} - {"Const", "Placeholder"})
