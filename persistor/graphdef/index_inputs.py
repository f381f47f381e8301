"""Finds the inputs that hold ids, and the range of ids that the indexed table accepts.

A *lookup* is a Gather or a OneHot op. We start at each lookup with the ids that it accepts, and
walk back through ops that only move or shift values until we reach an input.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.graphdef.causes import NarrowIds
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.graph import Graph, value_dependents
from persistor.graphdef.interface import Shapes, static_shapes
from persistor.graphdef.known_values import KnownValues, taken_path
from persistor.graphdef.nodes import attribute, constant_shape, data_inputs, source_node
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import Arrays, Shape, split_name

_GATHERS = frozenset({"Gather", "GatherV2", "ResourceGather"}) | {
    f"SparseSegment{kind}{suffix}"
    for kind in ("Sum", "Mean", "SqrtN")
    for suffix in ("", "WithNumSegments")
}
# For each op that only moves values, the inputs that those values come from.
_CARRIED = {
    **dict.fromkeys(
        (
            *("Identity", "StopGradient", "Snapshot", "EnsureShape", "CheckNumerics", "Cast"),
            *("Reshape", "Squeeze", "ExpandDims", "Transpose", "Tile", "BroadcastTo", "ReverseV2"),
            *("Slice", "StridedSlice", "SplitV", "Unpack", "Pad", "PadV2", "ReverseSequence"),
            *("Gather", "GatherV2", "GatherNd", "DynamicPartition", "Unique", "UniqueV2"),
            *("Enter", "Exit", "Switch", "NextIteration", "Floor", "Round", "Abs", "ClipByValue"),
            *("TensorListFromTensor", "TensorListGetItem"),
        ),
        slice(0, 1),
    ),
    **dict.fromkeys(("Pack", "Merge", "Minimum", "Maximum"), slice(None)),
    **dict.fromkeys(("Split", "SparseFillEmptyRows", "RaggedTensorToTensor"), slice(1, 2)),
    **dict.fromkeys(("SparseToDense", "TensorArrayReadV3", "TensorArrayScatterV3"), slice(2, 3)),
    **dict.fromkeys(("Select", "SelectV2"), slice(1, 3)),
    "ConcatV2": slice(0, -1),
}
# These ops have several outputs, and only this one holds the moved values.
_VALUE_OUTPUT = {"Unique": 0, "UniqueV2": 0, "Merge": 0, "SparseFillEmptyRows": 1}
# This limit ends the search in a loop that shifts its ids on every iteration.
_MOST_RANGES = 8

# For a table this small, such as one of segments or classes, ids of only 0 and 1 are normal.
_MOST_ROWS_UNJUDGED = 16
# We split a table into equal bands. Random ids land in so few bands less than once in 4,000 times.
_BANDS, _MOST_CONFINED_BANDS, _FEWEST_IDS_JUDGED = 40, 2, 5


@dataclass(frozen=True)
class Lookup:
    """A Gather or OneHot op that uses the values of a model's input as its indices."""

    node: str
    ids: range
    """The values of the input that select an existing row."""
    is_table: bool
    """True if the op selects from weights, and False if it selects from the model's input data."""


def lookups(graph: Graph, fed: Shapes, outputs: Sequence[str]) -> dict[str, list[Lookup]]:
    """Maps each input in `fed` to the Gather and OneHot ops that use that input as indices."""
    if not any(map(_is_lookup, graph.all_nodes)):
        return {}
    path = taken_path(graph, dict.fromkeys(fed), outputs)
    reached = {
        node.name: node
        for node in filter(_is_lookup, path.nodes.values())
        if any(_source_inputs(path, _indices(node), range(2**31)))
    }
    shapes = _table_shapes(graph, fed, path, [n for n in reached.values() if n.op != "OneHot"])
    live = value_dependents(path.index, map(source_node, fed))
    found = defaultdict(list)
    for node in reached.values():
        is_table = node.op == "OneHot" or source_node(node.input[0]) not in live
        if rows := _rows(node, path, shapes.get(node.name)):
            for name, ids in _source_inputs(path, _indices(node), range(rows)):
                found[name].append(Lookup(node.name, ids, is_table))
    return dict(found)


def narrow_id_warnings(
    graph: Graph, runs: Sequence[Arrays], outputs: Sequence[str]
) -> list[NarrowIds]:
    """Returns a warning for each input whose ids, over all `runs`, select little of a table."""
    fed = {name: values.shape for name, values in runs[0].items()}
    warnings = []
    for name, found in sorted(lookups(graph, fed, outputs).items()):
        ids = max((lookup.ids for lookup in found if lookup.is_table), key=len, default=range(0))
        if len(ids) <= _MOST_ROWS_UNJUDGED or runs[0][name].dtype == np.bool_:
            continue
        given = np.concatenate([inputs[name].ravel() for inputs in runs])
        with np.errstate(invalid="ignore"):
            rows = (given.astype(np.int64) - ids.start) % len(ids)
        bands = np.unique(np.floor(rows / len(ids) * _BANDS))
        is_confined = rows.size >= _FEWEST_IDS_JUDGED and bands.size <= _MOST_CONFINED_BANDS
        if is_confined or (rows.size and rows.max() <= 1):
            warnings.append(NarrowIds(name, np.unique(rows).size, ids.start, ids.stop))
    return warnings


def _is_lookup(node: NodeDef) -> bool:
    return node.op in _GATHERS or node.op == "OneHot"


def _indices(lookup: NodeDef) -> str:
    return data_inputs(lookup)[0 if lookup.op == "OneHot" else 1]


def _rows(lookup: NodeDef, path: KnownValues, table: Shape | None) -> int | None:
    """Returns how many rows a Gather or OneHot op can select from, if that is known."""
    if lookup.op == "OneHot":
        return int(path.number(lookup.input[1]) or 0)
    is_v2 = lookup.op == "GatherV2"
    axis = path.number(lookup.input[2]) if is_v2 else attribute(lookup, "batch_dims").i
    if table is None or axis is None or not -len(table) <= axis < len(table):
        return None
    return table[int(axis)]


def _table_shapes(
    graph: Graph, fed: Shapes, path: KnownValues, gathers: Sequence[NodeDef]
) -> dict[str, Shape]:
    """Maps the name of each Gather op to the shape of the tensor that the op selects from.

    Shape inference is slow, so it runs only for tensors that are not constants.
    """
    shapes: dict[str, Shape] = {}
    computed = {}
    for gather in gathers:
        table = path.origin(data_inputs(gather)[0], ("Cast", "Dequantize", "ReadVariableOp"))
        # `path` has NoOps in place of weights, so we look for the constant in the graph first.
        source = graph.nodes.get(source_node(table), path.nodes.get(source_node(table)))
        if source is not None and source.op == "Const":
            shapes[gather.name] = constant_shape(source)
        else:
            computed[gather.name] = table or data_inputs(gather)[0]
    if computed:
        flat = inline_calls(graph)
        inferred = static_shapes(
            flat, fed, [table for table in computed.values() if source_node(table) in flat.nodes]
        )
        shapes |= {name: inferred[table] for name, table in computed.items() if table in inferred}
    return shapes


def _source_inputs(path: KnownValues, indices: str, ids: range) -> Iterator[tuple[str, range]]:
    """Yields each input that `indices` comes from, and the input's range that maps to `ids`."""
    seen: dict[str, set[range]] = defaultdict(set)
    pending = [(indices, ids)]
    while pending:
        tensor, ids = pending.pop()
        # A range of only negative ids comes from Keras, which adds the table's size to those.
        if ids.stop <= 0 or ids in seen[tensor] or len(seen[tensor]) == _MOST_RANGES:
            continue
        seen[tensor].add(ids)
        if tensor in path.known:
            yield tensor, ids
        else:
            pending += _step_back(path, tensor, ids)


def _step_back(path: KnownValues, tensor: str, ids: range) -> list[tuple[str, range]]:
    """Returns the inputs that `tensor` takes ids from, each with the range that maps to `ids`."""
    name, index = split_name(tensor)
    node = path.nodes.get(name, NodeDef())
    edges = data_inputs(node)
    if node.op == "IdentityN":
        return [(edges[index], ids)]
    if node.op == "Cast" and node.attr["SrcT"].type == tf.bool.as_datatype_enum:
        return []
    if node.op in _CARRIED and _VALUE_OUTPUT.get(node.op, index) == index:
        return [(edge, ids) for edge in edges[_CARRIED[node.op]]]
    if node.op not in ("Add", "AddV2", "Sub", "FloorDiv", "FloorMod", "Mod"):
        return []
    if node.op.startswith("Add") and path.number(edges[0]) is not None:
        edges.reverse()
    number = path.number(edges[1])
    if number is None or not number.is_integer():
        return []
    step = int(number)
    if node.op == "FloorDiv":
        return [(edges[0], range(ids.start * step, ids.stop * step))]
    if node.op.endswith("Mod"):
        return [(edges[0], range(ids.start, min(ids.stop, step)))]
    step = step if node.op == "Sub" else -step
    return [(edges[0], range(ids.start + step, ids.stop + step))]
