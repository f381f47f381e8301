"""Finds a small piece that fails, where no op fails alone."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence

from persistor.execution.pieces import SOURCES, Piece, Reference
from persistor.graphdef.nodes import data_inputs, source_node
from persistor.graphdef.slicing import prune, rewire
from persistor.graphdef.tensorflow import tf

_MOST_REMOVALS_TRIED = 300
_MOST_MERGES_TRIED = 100
_SMALL_ENOUGH = 5

Fails = Callable[[Piece], bool]


def earliest_failing(
    reference: Reference, spoil: Callable[[Sequence[str]], bool | None], outputs: Sequence[str]
) -> Sequence[str]:
    """Bisects for an early op whose outputs `spoil` the result. With no others, fusion goes on."""
    suspects = reference.ops_behind(outputs)
    while suspects:
        middle = suspects[(len(suspects) - 1) // 2]
        tensors = reference.outputs_of(middle)
        is_spoilt = spoil(tensors)
        behind = {node.name for node in reference.ops_behind(tensors)}
        if is_spoilt:
            outputs = tensors
            suspects = [node for node in suspects if node.name in behind]
        elif is_spoilt is not None:
            suspects = [node for node in suspects if node.name not in behind]
        suspects = [node for node in suspects if node.name != middle.name]
    return outputs


def smallest_failing(
    reference: Reference, fails: Fails, outputs: Sequence[str], is_rounding: bool
) -> Piece:
    """For outputs that fail when all behind them runs."""
    nearest = _nearest_first(reference, outputs)
    sizes = itertools.takewhile(lambda size: size < len(nearest), (2**n for n in itertools.count()))
    size = next((n for n in sizes if fails(reference.piece(nearest[:n], outputs))), len(nearest))
    # Rounding that adds up has no small cause, so a long search would be in vain.
    budget = _MOST_REMOVALS_TRIED // 20 if is_rounding else _MOST_REMOVALS_TRIED
    return _without_spare_ops(reference, nearest[:size], outputs, fails, budget)


def with_shared_sources(piece: Piece, fails: Fails) -> Piece:
    """For an op of many inputs: lets one tensor serve for several while it still fails."""
    budget = iter(range(_MOST_MERGES_TRIED))
    while len(piece.graph.node) > _SMALL_ENOUGH and len(piece.ops) == 1:
        tried = (merged for merged, _ in zip(_merges(piece), budget, strict=False))
        if (smaller := next(filter(fails, tried), None)) is None:
            break
        piece = smaller
    return piece


def _nearest_first(reference: Reference, outputs: Sequence[str]) -> list[str]:
    """Breadth first, so that any start of the list is a connected piece."""
    ops = {node.name for node in reference.ops_behind(outputs)}
    queue = list(dict.fromkeys(map(source_node, outputs)))
    seen = set(queue)
    for name in queue:
        for source in map(source_node, reference.nodes[name].input):
            if source not in seen:
                seen.add(source)
                queue.append(source)
    return [name for name in queue if name in ops]


def _without_spare_ops(
    reference: Reference, members: list[str], outputs: Sequence[str], fails: Fails, budget: int
) -> Piece:
    """Drops runs of ops, the farthest first, and halves their length down to one."""
    best = reference.piece(members, outputs)
    length = max(len(members) // 2, 1)
    while length and budget:
        before, end = len(members), len(members)
        while end > 0 and budget:
            start, budget = max(end - length, 0), budget - 1
            fewer = members[:start] + members[end:]
            if fails(piece := reference.piece(fewer, outputs)):
                left = {node.name for node in piece.ops}
                best, members = piece, [name for name in fewer if name in left]
            end = min(start, len(members))
        if length > 1 or len(members) == before:
            length //= 2
    return best


def _merges(piece: Piece) -> Iterator[Piece]:
    used = set(data_inputs(piece.ops[0]))
    kinds = {
        node.name: (node.op, values.dtype, values.shape)
        for node in piece.graph.node
        if node.op in SOURCES and node.name in used
        for values in [
            tf.make_ndarray(node.attr["value"].tensor)
            if node.op == "Const"
            else piece.inputs[node.name]
        ]
    }
    for gone, kept in itertools.permutations(kinds, 2):
        if kinds[gone] == kinds[kept]:
            graph = copy.deepcopy(piece.graph)
            rewire(graph, {gone: kept})
            inputs = {name: values for name, values in piece.inputs.items() if name != gone}
            yield Piece(prune(graph, piece.outputs), inputs, piece.outputs)
