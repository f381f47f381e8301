"""Takes a graph apart into its distinct ops, each alone on the values that it met."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from persistor.divergence.bodies import passes
from persistor.execution.pieces import Piece, Reference
from persistor.graphdef.lifting import data_positions, lift
from persistor.graphdef.nodes import PLUMBING, data_inputs, nodes_by_name, source_node
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import Shape, as_array, dtype_name


@dataclass(frozen=True)
class SingleOp:
    node: NodeDef
    piece: Piece
    """The op alone, or with all that it cannot be cut from: a whole loop, or a table's filling."""
    dtype: str
    shape: Shape | None
    """Those of its first operand."""
    digest: str
    """Of its type, attributes and operands' dtypes and shapes. Not of its name or its data."""


def distinct_ops(whole: Piece) -> Iterator[SingleOp]:
    """The first of each kind in the graph's order, and then those in loops and functions."""
    seen = set()
    for node, piece in _pieces(whole):
        single = _described(node, piece)
        if single.digest not in seen:
            seen.add(single.digest)
            yield replace(single, piece=_with_data_fed(piece))


def _pieces(whole: Piece) -> Iterator[tuple[NodeDef, Piece]]:
    reference = Reference(whole)
    ops = [node for node in reference.order if node.op not in PLUMBING]
    yield from ((node, reference.apart([node])) for node in ops if reference.outputs_of(node))
    hidden = {node.name for node in ops if not reference.outputs_of(node)}
    for one in passes(whole) if hidden or whole.graph.library.function else ():
        inner = (node for node in one.ops if one.function or node.name in hidden)
        yield from ((node, one.apart([node])) for node in inner if node.op not in PLUMBING)


def _described(node: NodeDef, piece: Piece) -> SingleOp:
    nodes = nodes_by_name(piece.graph)
    operands: list[tuple[str, Shape | None, object]] = []
    data = data_positions(node, piece.graph)
    for position, edge in enumerate(data_inputs(nodes[node.name])):
        source = nodes[source_node(edge)]
        if (values := piece.inputs.get(edge)) is not None:
            operands.append((dtype_name(values.dtype), values.shape, None))
        elif source.op == "Const":
            values = as_array(tf.make_ndarray(source.attr["value"].tensor), edge)
            # An axis, a shape or the like tells ops apart as an attribute does.
            is_setting = position not in data and values.dtype.kind == "i"
            setting = values.tolist() if is_setting else None
            operands.append((dtype_name(values.dtype), values.shape, setting))
        else:
            operands.append(("", None, source.op))
    attributes = [
        (key, node.attr[key].SerializeToString(deterministic=True))
        for key in sorted(node.attr)
        if not key.startswith("_")
    ]
    digest = hashlib.sha256(repr((node.op, attributes, operands)).encode()).hexdigest()
    dtype, shape, _ = next((operand for operand in operands if operand[0]), ("", None, None))
    return SingleOp(node, piece, dtype, shape, digest)


def _with_data_fed(piece: Piece) -> Piece:
    """An op on constants alone would be folded away by a converter."""
    graph, constants = lift(piece.graph, piece.outputs)
    return Piece(graph, {**piece.inputs, **constants}, piece.outputs)
