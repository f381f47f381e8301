"""Recognises dropout by its arithmetic, which no TensorFlow version marks with an op or a name."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from persistor.graphdef.functions import (
    BRANCHES,
    LOOPS,
    Library,
    copy_of,
    function_attributes,
    make_node,
)
from persistor.graphdef.graph import pre_order
from persistor.graphdef.known_values import Known, Values
from persistor.graphdef.nodes import control_inputs, data_inputs, source_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef

_UNIFORM = frozenset({"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"})
_RESHAPING = frozenset({"Cast", "Reshape", "ExpandDims", "BroadcastTo"})
_SCALE_TOLERANCE = 1e-2  # In half precision, 1 / keep has three digits.


@dataclass(frozen=True)
class Mask:
    random: str
    """The node that draws it."""
    keep: float | None
    """The share of values that it lets through, where that is known."""


@dataclass(frozen=True)
class Dropout:
    node: NodeDef
    """The node that applies the mask."""
    masked: str
    mask: Mask


def find_dropouts(values: Values) -> Iterator[Dropout]:
    for node in values.nodes.values():
        edges = data_inputs(node)
        if node.op in ("Select", "SelectV2"):
            pairs = [(edges[1], edges[0])]
        else:
            pairs = _both_orders(edges) if node.op == "Mul" else []
        for masked, candidate in pairs:
            if mask := _mask(values, candidate):
                yield Dropout(node, masked, mask)
                break


def switch_off_dropout(graph: GraphDef, fed: Collection[str] = ()) -> tuple[GraphDef, list[str]]:
    """The graph without the dropout that no input controls, and the nodes that applied it.

    Each becomes an Identity of the tensor before the scaling, which is what inference computes.
    """
    result = copy_of(graph)
    return result, sorted(_switch_off(list(result.node), dict.fromkeys(fed), Library(result), ()))


def _switch_off(
    nodes: list[NodeDef], known: Known, library: Library, callers: tuple[str, ...]
) -> list[str]:
    values = Values(nodes, known, use_defaults=False)
    found = [
        (dropout.node, tensor)
        for dropout in find_dropouts(values)
        if (tensor := _unscaled(values, dropout)) and not _is_optional(values, dropout.node)
    ]
    for node, tensor in found:
        edges = [tensor, *control_inputs(node)]
        node.CopyFrom(make_node(node.name, "Identity", edges, T=node.attr["T"].type))
    names = [node.name for node, _ in found]
    for node in nodes:
        edges = data_inputs(node)
        if node.op not in BRANCHES | LOOPS:
            continue
        if node.op in BRANCHES and values.number(edges.pop(0)) is None:
            continue
        for name in {reference.name for reference in function_attributes(node)} - set(callers):
            body = library.body(name)
            given = dict(zip(body.arguments, edges, strict=False))
            if node.op in LOOPS:  # Only what a loop hands on unchanged is known.
                inner = Values(body.nodes, {}, use_defaults=False)
                handed_on = dict(zip(body.arguments, map(inner.origin, body.results), strict=False))
                given = {key: edge for key, edge in given.items() if handed_on.get(key) == key}
            # Variational dropout draws its noise once, outside of the loop.
            noise = [make_node(k, "RandomUniform") for k in given if _uniform(values, given[k])]
            numbers = {k: values.value(e) for k, e in given.items() if not _uniform(values, e)}
            if inside := _switch_off([*noise, *body.nodes], numbers, library, (*callers, name)):
                library.set_body(name, body)
                names += [f"{node.name}/{inner_name}" for inner_name in inside]
    return names


def _both_orders(edges: list[str]) -> list[tuple[str, str]]:
    return [(edges[0], edges[1]), (edges[1], edges[0])] if len(edges) == 2 else []


def _mask(values: Values, tensor: str) -> Mask | None:
    """`floor(keep + uniform)` up to TensorFlow 1.13, and `uniform >= rate` since."""
    node = values.source(tensor, _RESHAPING)
    if node.op == "Floor":
        total = values.source(node.input[0])
        for keep, noise in _both_orders(data_inputs(total)) if total.op.startswith("Add") else ():
            if random := _uniform(values, noise):
                return Mask(random, values.number(keep))
    elif node.op.startswith(("Greater", "Less")):
        for position, (noise, bound) in enumerate(_both_orders(data_inputs(node))):
            if random := _uniform(values, noise):
                share = values.number(bound)
                keeps_above = node.op.startswith("Greater") == (position == 0)
                return Mask(random, 1 - share if keeps_above and share is not None else share)
    return None


def _uniform(values: Values, tensor: str) -> str | None:
    """The random op behind noise in 0..1, which may be written `noise * (1 - 0) + 0`."""
    node = values.source(tensor, _RESHAPING)
    for ops, neutral in ((("Add", "AddV2"), 0), (("Mul",), 1)):
        if node.op in ops and values.number(node.input[1]) == neutral:
            node = values.source(node.input[0])
    return node.name if node.op in _UNIFORM else None


def _unscaled(values: Values, dropout: Dropout) -> str | None:
    """The tensor that was scaled by 1 / keep. Other schemes need more than a bypass."""
    keep = dropout.mask.keep
    scaling = values.nodes.get(source_node(dropout.masked))
    if not keep or scaling is None or dropout.masked in values.known:
        return None
    filler = data_inputs(dropout.node)[2:]
    if filler and values.source(filler[0]).op != "ZerosLike" and values.number(filler[0]) != 0:
        return None
    pairs = _both_orders(data_inputs(scaling))
    candidates = {"Mul": (pairs, 1 / keep), "RealDiv": (pairs[:1], keep), "Div": (pairs[:1], keep)}
    orders, expected = candidates.get(scaling.op, ([], 0.0))
    for tensor, factor in orders:
        if math.isclose(values.number(factor) or 0, expected, rel_tol=_SCALE_TOLERANCE):
            return tensor
    return None


def _is_optional(values: Values, node: NodeDef) -> bool:
    """Whether a node lies in a TensorFlow 1 branch that an input selects."""

    def sources(name: str) -> list[str]:
        if values.nodes[name].op in ("Merge", "Exit"):
            return []
        return [n for n in map(source_node, values.nodes[name].input) if n in values.nodes]

    behind = (values.nodes[name] for name in pre_order([node.name], sources))
    conditions = (switch.input[1] for switch in behind if switch.op == "Switch")
    return any(values.source(c).op != "LoopCond" and values.number(c) is None for c in conditions)
