"""Tolerances for outputs whose order TensorFlow leaves open."""

from dataclasses import replace

from persistor.compare import Tolerance, ToleranceFor
from persistor.execution.pieces import Piece
from persistor.graphdef.nodes import (
    all_nodes,
    attribute,
    needed_nodes,
    source_node,
    with_function_bodies,
)
from persistor.graphdef.tensorflow import NodeDef

_TOP_K = ("TopK", "TopKV2")


def unsorted_top_k(piece: Piece) -> dict[str, NodeDef]:
    """For each output that follows the order of a TopK with sorted=False, that op."""
    if not any(map(_is_unsorted, all_nodes(piece.graph))):
        return {}
    found = {}
    for name in piece.outputs:
        nodes = with_function_bodies(piece.graph, needed_nodes(piece.graph, [name], piece.inputs))
        last = next((node for node in reversed(nodes) if node.op in _TOP_K), None)
        if last is not None and _is_unsorted(last):
            found[name] = last
    return found


def with_open_order(piece: Piece, tolerance_for: ToleranceFor) -> ToleranceFor:
    """What comes from one such op may be in any order, as long as all of it is in the same."""
    sources = unsorted_top_k(piece)

    def held_to(name: str) -> Tolerance:
        tolerance = tolerance_for(name)
        if name in sources and tolerance.compare == "values":
            tolerance = replace(tolerance, compare="unordered", options=(("axis", -1),))
            siblings = [other for other, op in sources.items() if op.name == sources[name].name]
        elif tolerance.compare == "unordered":
            siblings = [
                other
                for other in piece.outputs
                if other in tolerance.companions or source_node(other) == source_node(name)
            ]
        else:
            return tolerance
        return tolerance.followed_by([other for other in siblings if other != name])

    return held_to


def open_order_cause(node: NodeDef) -> str:
    return (
        f"'{node.name}' ({node.op}) has sorted=False, so TensorFlow may give its values in any "
        "order. Store its outputs with `compare: unordered`"
    )


def _is_unsorted(node: NodeDef) -> bool:
    return node.op in _TOP_K and not attribute(node, "sorted").b
