"""Sorts ops by the way in which they round."""

from enum import Enum, auto

from persistor.graphdef.effects import is_random
from persistor.graphdef.nodes import input_ports, op_definition, output_ports
from persistor.graphdef.tensorflow import NodeDef, tf


class Rounds(Enum):
    NEVER = auto()
    """It moves or chooses values, or has steps that a push must not carry a value over."""
    ONCE = auto()
    """IEEE arithmetic: the result is the nearest number to the exact one."""
    AS_FUNCTION = auto()
    """An approximation that is good to a few steps of its own result."""
    AS_SUM = auto()
    """It adds up values of its float inputs, in an order that is open."""
    AS_PRODUCTS = auto()
    """It adds up products of two inputs."""
    AS_FORMULA = auto()
    """Terms may cancel inside it, so it is only as good as its inputs' last digits."""


# The start of an op's name stands for its variants and later versions too. The first match counts.
_PREFIXES = {
    Rounds.AS_SUM: (
        *("Sum", "Mean", "AddN", "AccumulateN", "Cumsum", "AvgPool", "BiasAddGrad"),
        *("SegmentSum", "SegmentMean", "UnsortedSegmentSum", "SparseSegment"),
        *("TensorScatterAdd", "ScatterNd", "Bincount", "DenseBincount"),
    ),
    Rounds.AS_PRODUCTS: (
        *("MatMul", "BatchMatMul", "SparseMatMul", "SparseTensorDenseMatMul", "Einsum"),
        *("Conv", "DepthwiseConv"),
    ),
    Rounds.AS_FORMULA: (
        *("FusedBatchNorm", "BatchNorm", "Softmax", "LogSoftmax", "SparseSoftmax", "Cross"),
        *("FFT", "IFFT", "RFFT", "IRFFT", "ResizeBi", "ResizeArea", "AdjustContrast"),
        *("MatrixInverse", "MatrixSolve", "MatrixTriangularSolve", "MatrixDeterminant"),
        *("LogMatrixDeterminant", "Cholesky", "Qr", "Svd", "SelfAdjointEig", "Lu"),
        *("BlockLSTM", "LSTMBlock", "GRUBlock", "Prod", "Cumprod", "L2Loss", "EuclideanNorm"),
    ),
    Rounds.ONCE: ("Add", "BiasAdd", "Sub", "Mul", "RealDiv", "Div", "Sqrt", "Cast"),
    Rounds.NEVER: (
        *("Const", "Placeholder", "Identity", "Snapshot", "StopGradient", "PreventGradient"),
        *("EnsureShape", "CheckNumerics", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Pad"),
        *("MirrorPad", "Concat", "Split", "Slice", "StridedSlice", "Gather", "Pack", "Unpack"),
        *("Tile", "Reverse", "Roll", "BroadcastTo", "Fill", "Empty", "ZerosLike", "OnesLike"),
        *("OneHot", "SpaceTo", "BatchTo", "DepthTo", "Extract", "Dynamic", "Diag", "MatrixDiag"),
        *("MatrixSetDiag", "MatrixBandPart", "TensorScatterUpdate", "SparseToDense", "Unique"),
        *("ResizeNearest", "Switch", "Merge", "Enter", "Exit", "NextIteration", "Select"),
        *("Max", "Min", "ClipByValue", "Relu", "TopK", "Neg", "Abs", "Sign", "Bitcast", "Conj"),
        *("SegmentMax", "SegmentMin", "UnsortedSegmentMax", "UnsortedSegmentMin"),
        *("TensorScatterMax", "TensorScatterMin", "NthElement"),
        *("Floor", "Ceil", "Round", "Rint", "Truncate", "Mod", "NextAfter", "Real", "Imag"),
    ),
}
# What these give depends on the dtype by definition, and not by rounding.
_TIED_TO_DTYPE = (
    *("Const", "Placeholder", "Bitcast", "NextAfter", "Range", "FloorDiv", "TruncateDiv"),
    *("SegmentMaxV2", "SegmentMinV2", "UnsortedSegmentMax", "UnsortedSegmentMin"),
    *("Decode", "Parse", "Serialize", "String", "AsString"),
    *("StatelessRandom", "StatelessTruncated", "StatelessMultinomial"),
)
_HANDING_ON = ("Identity", "While", "If", "Case", "PartitionedCall")
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


def how_it_rounds(node: NodeDef) -> Rounds:
    if _hands_on(node) or _holds_state(node):
        return Rounds.NEVER
    classes = (kind for kind, prefixes in _PREFIXES.items() if node.op.startswith(prefixes))
    return next(classes, Rounds.AS_FUNCTION)


def keeps_its_dtypes(node: NodeDef) -> bool:
    is_tied = node.op.startswith(_TIED_TO_DTYPE) or is_random(node)
    return not _hands_on(node) and (is_tied or _holds_state(node))


def _hands_on(node: NodeDef) -> bool:
    """An op that the registry lacks is a call of one of the graph's functions."""
    op = node.op.removeprefix("Stateless").removeprefix("Stateful")
    return op.removesuffix("N") in _HANDING_ON or op_definition(node.op) is None


def _holds_state(node: NodeDef) -> bool:
    ports = [*input_ports(node), *output_ports(node)]
    return any(port.is_ref or port.type in _HANDLES for port in ports)
