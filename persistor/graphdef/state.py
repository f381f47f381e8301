"""Describes how a frozen graph carries a model's state from one run to the next.

Each state variable is a *pair* of tensors. A Const node `NAME` holds its value before the first
run, and the node `NAME/next_state` gives its value after a run. So the first run needs only the
model's own inputs, and each later run also feeds `NAME` with what the run before it gave.
"""

from collections.abc import Collection, Iterable

import numpy as np

from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import constant_values
from persistor.graphdef.outlines import with_weights

NEXT_STATE = "/next_state"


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
    wanted = [name for name in outputs if name.partition(":")[0] in nodes]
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
