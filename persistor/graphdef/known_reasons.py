"""Why a graph may not give the values that another TensorFlow recorded for it."""

from collections.abc import Callable, Collection, Iterable

from persistor.graphdef.effects import is_random
from persistor.graphdef.nodes import attribute, needed_nodes, with_function_bodies
from persistor.graphdef.tensorflow import GraphDef, NodeDef


def known_reason(graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()) -> str:
    """Names the nodes that may be behind a mismatch in `outputs`; empty where none is known."""
    nodes = with_function_bodies(graph, needed_nodes(graph, outputs, fed))[::-1]

    def sentence(reason: Callable[[NodeDef], str]) -> str:
        node = next(filter(reason, nodes), None)
        return f"The outputs depend on '{node.name}' ({node.op}), {reason(node)}." if node else ""

    certain = sentence(_uninitialised) or sentence(_unseeded)
    return certain or " ".join(filter(None, map(sentence, (_unsorted, _seeded))))


def _uninitialised(node: NodeDef) -> str:
    if node.op == "Empty" and is_random(node):
        return "which gives uninitialised memory: no run can repeat the stored values"
    return ""


def _unseeded(node: NodeDef) -> str:
    has_seed = attribute(node, "seed").i or attribute(node, "seed2").i
    if is_random(node) and not has_seed:
        return "which has no seed: every run draws other numbers"
    return ""


def _seeded(node: NodeDef) -> str:
    if is_random(node):
        return "whose seed need not give the same numbers in another version of TensorFlow"
    return ""


def _unsorted(node: NodeDef) -> str:
    if node.op in ("TopK", "TopKV2") and not attribute(node, "sorted").b:
        return "which has sorted=False: TensorFlow may give its values in any order"
    return ""
