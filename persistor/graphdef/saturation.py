"""Finds the ops near a model's outputs that hide changes, and the tensors that feed those ops.

An *end* is such an op: a softmax or a sigmoid that saturates, a clip, or a decision such as an
argmax. The search starts at an output and uses only op types, so names do not matter.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from persistor.graphdef import DECISIONS
from persistor.graphdef.functions import CALLS
from persistor.graphdef.graph import NodeIndex, value_dependents
from persistor.graphdef.known_values import KnownValues
from persistor.graphdef.nodes import data_inputs, source_node
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import split_name

_ON_LAST_AXIS = frozenset({"Softmax", "LogSoftmax", "TopK", "TopKV2"})
_ON_GIVEN_AXIS = frozenset({"ArgMax", "ArgMin"})
# Exp is here because old versions of Keras write a softmax with Exp, Sum and RealDiv.
_UNARY_ENDS = frozenset(
    {"Sigmoid", "Tanh", "Softsign", "Softplus", "Erf", "Atan", "Exp", "Relu", "Relu6", "Elu"}
    | {"Selu", "ClipByValue", "Round", "Rint", "Floor", "Ceil", "Sign", "Bucketize", "Cast"}
    | {"FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"}
    | {"QuantizeV2", "QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4"}
)
_BINARY_ENDS = frozenset({"Greater", "GreaterEqual", "Less", "LessEqual", "Minimum", "Maximum"})
# These ops move or scale the values of their first input.
_MOVING = frozenset(
    {"Identity", "StopGradient", "Snapshot", "EnsureShape", "CheckNumerics", "Cast", "Dequantize"}
    | {"Reshape", "Squeeze", "ExpandDims", "Transpose", "Tile", "BroadcastTo", "ReverseV2"}
    | {"Slice", "StridedSlice", "SplitV", "Unpack", "Pad", "PadV2", "MirrorPad", "Gather"}
    | {"GatherV2", "GatherNd", "DepthToSpace", "SpaceToDepth", "BatchToSpaceND", "ResizeBilinear"}
    | {"ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea", "ScaleAndTranslate", "Neg", "Log"}
    | {"Log1p", "Abs", "Sqrt", "Square", "Reciprocal", "LogicalNot", "OneHot", "Where", "AsString"}
    | {"LookupTableFindV2"}
)
_JOINING = frozenset({"ConcatV2", "Concat", "Pack", "Split"})
_ARITHMETIC = frozenset(
    {"Add", "AddV2", "AddN", "BiasAdd", "Sub", "Mul", "RealDiv", "Div", "DivNoNan", "Pow"}
    | {"Select", "SelectV2", "LogicalAnd", "LogicalOr", "Equal", "NotEqual"}
)
_POOLING = frozenset({"Mean", "Sum", "Max", "Min", "Prod", "Any", "All", "AvgPool", "MaxPool"})
# An unrolled sequence has one end for each step, and the first few show the same changes as all.
_MOST_ENDS_OF_AN_OUTPUT = 8


@dataclass(frozen=True)
class End:
    output: str
    op: str
    tensor: str
    """The float tensor that feeds the op."""
    axis: int | None = None
    """The op gives the same result if one number is added to every value along this axis."""


def find_ends(
    index: NodeIndex, outputs: Mapping[str, str], fed: Collection[str]
) -> list[End] | None:
    """Returns the ends of `outputs`, which maps each output's name to its tensor in `index`.

    Returns None if a function call hides part of the graph. `inline_calls` removes such calls.
    """
    live = value_dependents(index, map(source_node, fed))
    values = KnownValues(index, {}, use_defaults=True)
    ends: list[End] = []
    for output, tensor in outputs.items():
        limit = len(ends) + _MOST_ENDS_OF_AN_OUTPUT
        taken = set(map(values.origin, fed))  # A golden has its inputs already.
        found = list(_walk(index, tensor, live, fed))
        if any(node.op in CALLS for node, _ in found):
            return None
        # A tensor after a decision jumps as the output does, so only what feeds the decision helps.
        jumping = index.downstream(node.name for node, _ in found if node.op in DECISIONS)
        for node, edge in (pair for pair in found if pair[0].name not in jumping):
            if (origin := values.origin(edge)) not in taken and len(ends) < limit:
                taken.add(origin)
                ends.append(End(output, node.op, edge, _shift_axis(values, node)))
    return ends


def _walk(
    index: NodeIndex, start: str, live: Collection[str], fed: Collection[str]
) -> Iterator[tuple[NodeDef, str]]:
    """Yields each end or function call before the tensor `start`, with a tensor that feeds it."""
    pending, seen = [(start, False)], set(fed)
    while pending:
        tensor, is_behind = pending.pop()
        if tensor in seen or source_node(tensor) not in live:
            continue
        seen.add(tensor)
        node = index.producer(tensor)
        edges = data_inputs(node)
        if node.op == "IdentityN":
            edges = [edges[split_name(tensor)[1]]]
        elif node.op in _MOVING | _UNARY_ENDS | _ON_LAST_AXIS | _ON_GIVEN_AXIS | _POOLING:
            edges = edges[:1] if source_node(edges[0]) in live else edges
        edges = [edge for edge in edges if source_node(edge) in live]
        if node.op in CALLS or _is_end(node, len(edges)):
            yield from ((node, edge) for edge in edges)
            is_behind = True
        elif not _is_transparent(node, len(edges), is_behind):
            continue
        pending += [(edge, is_behind) for edge in reversed(edges)]


def _is_end(node: NodeDef, live_inputs: int) -> bool:
    if node.op == "Cast":
        return _is_float(node, "SrcT") and not _is_float(node, "DstT")
    if node.op in ("Minimum", "Maximum") and live_inputs > 1:
        return False
    is_listed = node.op in _UNARY_ENDS | _BINARY_ENDS | _ON_LAST_AXIS | _ON_GIVEN_AXIS
    return is_listed and _is_float(node, "T")


def _is_transparent(node: NodeDef, live_inputs: int, is_behind: bool) -> bool:
    """Returns whether the search goes on through `node`, which is not an end."""
    if node.op in _MOVING | _JOINING or node.op == "IdentityN":
        return True
    if node.op in _ARITHMETIC | _BINARY_ENDS | _UNARY_ENDS:
        # Behind an end, a sum of two tensors would lead through every block of a residual network.
        return live_inputs == 1 or not is_behind
    return node.op in _POOLING and not is_behind


def _is_float(node: NodeDef, key: str) -> bool:
    """Returns whether the dtype attribute `key` is a float type. A missing one means float32."""
    return key not in node.attr or bool(tf.as_dtype(node.attr[key].type).is_floating)


def _shift_axis(values: KnownValues, node: NodeDef) -> int | None:
    if node.op not in _ON_GIVEN_AXIS:
        return -1 if node.op in _ON_LAST_AXIS else None
    axis = values.number(node.input[1])
    return None if axis is None else int(axis)
