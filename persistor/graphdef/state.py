"""Describes how a frozen graph carries a model's state from one run to the next.

Each state variable is a *pair* of tensors. A Const node `NAME` holds its value before the first
run, and the node `NAME/next_state` gives its value after a run. So the first run needs only the
model's own inputs, and each later run also feeds `NAME` with what the run before it gave.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import constant_values
from persistor.graphdef.outlines import with_weights
from persistor.tensors import Arrays, split_name

NEXT_STATE = "/next_state"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_DIRECTIONS = {"in", "input", "inputs", "out", "output", "outputs", "n"}
_TIMES = {"prev", "previous", "past", "old", "init", "initial", "next", "new", "present", "updated"}
_STATES = {"state", "states", "h", "c", "hidden", "cell", "cache", "memory", "mem", "carry"}
# PyTorch's recurrent layers take (h0, c0) and give (hn, cn).
_SHORT_NAMES = re.compile(r"^([hc])_?[0n]$")


def state_pairs(
    graph: Graph, outputs: Iterable[str] | None = None, fed: Collection[str] = ()
) -> dict[str, str]:
    """Maps each Const that holds an initial state to the tensor that gives its next value.

    With `outputs`, it returns only the state that these tensors depend on, in any later run.
    """
    nodes = graph.nodes
    starts = sorted(name.removesuffix(NEXT_STATE) for name in nodes if name.endswith(NEXT_STATE))
    pairs = {n: n + NEXT_STATE for n in starts if n in nodes and nodes[n].op == "Const"}
    if outputs is None or not pairs:
        return pairs
    wanted = [name for name in outputs if split_name(name)[0] in nodes]
    stops = [name for name in fed if name not in pairs]
    needed: dict[str, str] = {}
    while True:
        running = {node.name for node in graph.needed([*wanted, *needed.values()], stops)}
        if len(found := {n: pairs[n] for n in pairs if n in running}) == len(needed):
            return needed
        needed = found


def initial_state(graph: Graph) -> dict[str, np.ndarray]:
    """Returns the value of each state variable before the first run, by the name to feed."""
    constants = with_weights(graph.prune(state_pairs(graph)))
    return {node.name: constant_values(node) for node in constants if node.op == "Const"}


def without_next_state(graph: Graph) -> Graph:
    """Returns the graph of the first run alone."""
    pairs = state_pairs(graph)
    return graph.with_nodes(n for n in graph if n.name not in pairs.values()) if pairs else graph


def guess_state(inputs: Arrays, outputs: Arrays) -> dict[str, str]:
    """Maps each input that seems to be state to the output that should feed it in the next run.

    The arguments are the arrays of one run. A pair has one dtype and shape, and names such as `h`
    and `h_next`, or `state_in` and `state_out`. The names `image_in` and `image_out` are no pair.
    """
    pairs = [
        (name, output)
        for name, old in inputs.items()
        for output, new in outputs.items()
        if (old.dtype, old.shape) == (new.dtype, new.shape) and _are_state_names(name, output)
    ]
    uses = Counter(name for pair in pairs for name in pair)
    return {name: output for name, output in pairs if uses[name] == uses[output] == 1}


def _are_state_names(*names: str) -> bool:
    old, new = ([w.lower() for w in _WORD.findall(_SHORT_NAMES.sub(r"\1", n))] for n in names)
    stem, other = ([w for w in words if w not in _DIRECTIONS | _TIMES] for words in (old, new))
    return bool(stem) and stem == other and not (_TIMES | _STATES).isdisjoint([*old, *new])
