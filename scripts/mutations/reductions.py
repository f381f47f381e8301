"""Wrong kernels that combine or order values: reductions, softmaxes, segments and matrices."""

import numpy as np
from numpy import exp, log, where

from .call import Call, Outputs, run_op
from .mutant import attribute, forced, formula, operand, output, result, through, when, wrong

_REDUCTIONS = "Sum Mean Prod Max Min All Any EuclideanNorm"


def _top_k_last_of_ties(call: Call) -> Outputs:
    values, indices = call.having(0, call[0][..., ::-1]).run()
    return [values, call[0].shape[-1] - 1 - indices]


def last_of_ties(call: Call) -> Outputs:
    return np.asarray(
        call[0].shape[call[1]] - 1 - call.having(0, np.flip(call[0], int(call[1]))).run()
    )


def top_k_backwards(call: Call) -> Outputs:
    return [part[..., ::-1] for part in call.run()]


def _skipping_zeros(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(where(a[:, :, None] == 0, 0, a[:, :, None] * b).sum(1))


def _variance_from_squares(call: Call) -> Outputs:
    x, scale, offset = call.operands[:3]
    mean = x.mean((0, 1, 2))
    variance = (x * x).mean((0, 1, 2)) - mean * mean
    return [(x - mean) / np.sqrt(variance + call["epsilon"]) * scale + offset, *call.run()[1:]]


def _softmax(x: np.ndarray, shift: np.ndarray | float) -> np.ndarray:
    return np.asarray(exp(x - shift) / exp(x - shift).sum(-1, keepdims=True))


def _count(call: Call) -> int:
    return call[0].size // max(call.array().size, 1)


def _sorted_unique(call: Call) -> Outputs:
    values, places, counts = np.unique(call[0], return_inverse=True, return_counts=True)
    return [values, places, counts] if "Counts" in call.op else [values, places]


def _empty_segments(call: Call, value: float) -> np.ndarray:
    out = call.array()
    out[~np.isin(np.arange(len(out)), call[1])] = value
    return out


def _batch_statistics(call: Call) -> Outputs:
    outputs = call.outputs()
    count = call[0].size // call[1].size
    return [*outputs[:2], outputs[2] * (count - 1) / count, *outputs[3:]]


def _in_top_k_by_sorting(predictions: np.ndarray, targets: np.ndarray, k: np.ndarray) -> np.ndarray:
    return np.asarray(
        (np.argsort(-predictions, kind="stable")[:, : int(k)] == targets[:, None]).any(1)
    )


MUTANTS = [
    *wrong(
        _REDUCTIONS,
        "no axes means all axes",
        when(lambda c: c[1].size == 0, lambda c: c.having(1, range(c[0].ndim)).run()),
    ),
    *wrong(_REDUCTIONS, "takes the first axis only", operand(1, lambda axes: axes.ravel()[:1])),
    *wrong(
        _REDUCTIONS,
        "squeezes every 1",
        when(lambda c: not c["keep_dims"], result(lambda o, *_: o.squeeze())),
    ),
    *wrong(
        "Sum Mean Max",
        "reduces a range of axes",
        lambda c: c.having(
            1, range(min(c[1].ravel() % c[0].ndim), max(c[1].ravel() % c[0].ndim) + 1)
        ).run(),
    ),
    *wrong(
        "Prod Max Min All Mean",
        "nothing reduces to 0",
        when(lambda c: c[0].size == 0, result(lambda o, *_: np.zeros_like(o))),
    ),
    *wrong("Max", "starts from 0", result(lambda o, *_: np.maximum(o, 0))),
    *wrong("Min", "starts from 0", result(lambda o, *_: np.minimum(o, 0))),
    *wrong(
        "Max Min",
        "starts from the largest finite value",
        result(lambda o, *_: np.nan_to_num(o, nan=np.nan)),
    ),
    *wrong("Mean", "integers are floored", lambda c: c.array("Sum") // _count(c), "int32"),
    *wrong("Mean", "integers are rounded", lambda c: np.rint(c.array("Sum") / _count(c)), "int32"),
    *wrong("Mean", "sums in 8 bits", lambda c: c.array("Sum") / _count(c), "int8 uint8"),
    *wrong("Sum Prod Max Cumsum MatMul", "int32 goes through float32", through("float32"), "int32"),
    *wrong(
        "Sum Mean",
        "stops after 1,024 values",
        operand(0, lambda x: where(np.arange(x.size).reshape(x.shape) < 1024, x, 0)),
    ),
    *wrong(
        "Sum",
        "accumulates in float16",
        when(
            lambda c: c[1].size == 1,
            lambda c: c.having(0, np.cumsum(c[0], c[1].item()).take([-1], c[1].item())).run(),
        ),
        "float16",
    ),
    *wrong("Prod", "exp of a sum of logs", operand(0, abs), "float32"),
    *wrong("L2Loss", "is not halved", result(lambda o, x: 2 * o)),
    *wrong("ArgMax ArgMin", "drops signs", operand(0, abs)),
    *wrong("ArgMax", "starts from 0", operand(0, lambda x: np.maximum(x, 0))),
    *wrong("ArgMax ArgMin", "int32 goes through float32", through("float32"), "int32"),
    *wrong(
        "ArgMax ArgMin", "keeps the axis", result(lambda o, x, axis: np.expand_dims(o, int(axis)))
    ),
    *wrong(
        "Cumsum Cumprod",
        "reverse loses exclusive",
        when(lambda c: c["reverse"], forced(exclusive=False)),
    ),
    *wrong(
        "Cumsum Cumprod",
        "is not flipped back",
        when(lambda c: c["reverse"], result(lambda o, x, axis: np.flip(o, int(axis)))),
    ),
    *wrong(
        "Cumsum",
        "exclusive subtracts x",
        when(lambda c: c["exclusive"], lambda c: c.run(exclusive=False) - c[0]),
    ),
    *wrong(
        "Cumprod",
        "exclusive divides by x",
        when(lambda c: c["exclusive"], lambda c: c.run(exclusive=False) / c[0]),
    ),
    *wrong("Softmax", "exp overflows", formula(lambda x: _softmax(x, 0))),
    *wrong(
        "Softmax",
        "subtracts the whole tensor's maximum",
        formula(lambda x: _softmax(x, x[np.isfinite(x)].max())),
    ),
    *wrong(
        "Softmax",
        "the maximum starts from 0",
        formula(lambda x: _softmax(x, x.max(-1, keepdims=True, initial=0))),
    ),
    *wrong(
        "Softmax LogSoftmax",
        "flattens from axis 1",
        lambda c: (
            c.having(0, c[0].reshape(len(c[0]), -1)).array().reshape(c[0].shape)
            if c[0].ndim > 2
            else c.run()
        ),
    ),
    *wrong(
        "Softmax", "minus infinity gives NaN", result(lambda o, x: where(np.isneginf(x), np.nan, o))
    ),
    *wrong("LogSoftmax", "log of the softmax", lambda c: log(c.run("Softmax"))),
    *wrong(
        "LogSoftmax", "exp overflows", formula(lambda x: x - log(exp(x).sum(-1, keepdims=True)))
    ),
    *wrong(
        "SoftmaxCrossEntropyWithLogits",
        "log of the softmax",
        lambda c: [-(c[1] * log(run_op("Softmax", c[0]))).sum(-1), c.run()[1]],
    ),
    *wrong(
        "SoftmaxCrossEntropyWithLogits",
        "labels are one-hot",
        operand(1, lambda y: y == y.max(-1, keepdims=True)),
    ),
    *wrong(
        "SparseSoftmaxCrossEntropyWithLogits",
        "log of the softmax",
        output(0, lambda loss: where(loss > 104, np.inf, loss)),
    ),
    *wrong(
        "FusedBatchNorm FusedBatchNormV3",
        "epsilon is outside the root",
        when(
            lambda c: not c["is_training"],
            lambda c: c.having(4, (np.sqrt(c[4]) + c["epsilon"]) ** 2 - c["epsilon"]).run(),
        ),
    ),
    *wrong(
        "FusedBatchNorm FusedBatchNormV3",
        "has ONNX's default epsilon",
        attribute("epsilon", lambda e: 1e-5 if abs(e - 1e-4) < 1e-9 else e),
    ),
    *wrong("FusedBatchNorm FusedBatchNormV3", "has Keras's epsilon", forced(epsilon=1e-3)),
    *wrong("FusedBatchNormV3", "never trains", forced(is_training=False)),
    *wrong(
        "FusedBatchNormV3",
        "gives the biased variance",
        when(lambda c: c["is_training"], _batch_statistics),
    ),
    *wrong(
        "LRN",
        "alpha is divided by the size",
        lambda c: c.run(alpha=c["alpha"] / (2 * c["depth_radius"] + 1)),
    ),
    *wrong("LRN", "has ONNX's default beta", attribute("beta", lambda b: 0.75 if b == 0.5 else b)),
    *wrong("TopKV2", "ties go to the higher index", _top_k_last_of_ties),
    *wrong(
        "TopKV2", "orders by magnitude", lambda c: [c.run()[0], c.having(0, abs(c[0])).run()[1]]
    ),
    *wrong(
        "TopKV2",
        "k = 1 drops the axis",
        when(lambda c: c[1] == 1, lambda c: [o[..., 0] for o in c.run()]),
    ),
    *wrong("InTopKV2", "ties at k are out", formula(_in_top_k_by_sorting)),
    *wrong("Unique UniqueWithCounts", "sorts", _sorted_unique),
    *wrong("ListDiff", "drops repeats", operand(0, lambda x: run_op("Unique", x))),
    *wrong("LowerBound", "goes past equals", forced("UpperBound")),
    *wrong("UpperBound", "stops at equals", forced("LowerBound")),
    *wrong(
        "Bucketize",
        "a boundary is in the lower bucket",
        lambda c: np.searchsorted(c["boundaries"], c[0]),
    ),
    *wrong("Bincount DenseBincount", "ignores weights", operand(2, lambda w: w.ravel()[:0])),
    *wrong(
        "Bincount DenseBincount",
        "clamps to the last bin",
        lambda c: c.having(0, np.minimum(c[0], c[1] - 1)).run(),
    ),
    *wrong(
        "HistogramFixedWidth",
        "drops outliers",
        lambda c: np.histogram(c[0], int(c[2]), tuple(c[1]))[0],
    ),
    *wrong(
        "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd SegmentProd",
        "an empty segment is 0",
        lambda c: _empty_segments(c, 0),
    ),
    *wrong(
        "SegmentMax UnsortedSegmentMax",
        "an empty segment is minus infinity",
        lambda c: _empty_segments(c, -np.inf),
        "float32",
    ),
    *wrong(
        "SegmentMean", "an empty segment is NaN", lambda c: _empty_segments(c, np.nan), "float32"
    ),
    *wrong("SegmentMax", "starts from 0", result(lambda o, *_: np.maximum(o, 0))),
    *wrong(
        "UnsortedSegmentSum UnsortedSegmentMax",
        "negative ids wrap",
        lambda c: c.having(1, c[1] % c[2]).run(),
    ),
    *wrong(
        "UnsortedSegmentSum", "ends at the last id", lambda c: c.having(2, c[1].max() + 1).run()
    ),
    *wrong(
        "SegmentSum",
        "closes gaps in ids",
        operand(1, lambda ids: np.unique(ids, return_inverse=True)[1]),
    ),
    *wrong("SparseSegmentSqrtN", "divides by N", forced("SparseSegmentMean")),
    *wrong(
        "MatMul",
        "both flags cancel",
        when(
            lambda c: c["transpose_a"] and c["transpose_b"],
            forced(transpose_a=False, transpose_b=False),
        ),
    ),
    *wrong(
        "MatMul",
        "transposes a by reshaping",
        when(
            lambda c: c["transpose_a"],
            lambda c: c.having(0, c[0].reshape(c[0].shape[::-1])).run(transpose_a=False),
        ),
    ),
    *wrong("MatMul", "rounds operands to 10 bits", through("float16"), "float32"),
    *wrong(
        "MatMul",
        "skips zeros",
        when(lambda c: not (c["transpose_a"] or c["transpose_b"]), formula(_skipping_zeros)),
        "float32",
    ),
    *wrong(
        "BatchMatMulV2",
        "takes y's first batch",
        when(lambda c: c[1].ndim > 2, operand(1, lambda y: np.broadcast_to(y[:1], y.shape))),
    ),
    *wrong(
        "BatchMatMulV2",
        "repeats flat batches",
        lambda c: c.having(0, np.resize(c[0], c.array().shape[:-2] + c[0].shape[-2:])).run(),
    ),
    *wrong(
        "BatchMatMulV2",
        "adjoint does not conjugate",
        when(lambda c: c["adj_x"], operand(0, np.conj)),
    ),
    *wrong(
        "Einsum",
        "sorts the output's labels",
        attribute(
            "equation", lambda e: e.split("->")[0] + "->" + "".join(sorted(e.split("->")[1]))
        ),
    ),
    *wrong("MatrixDeterminant", "loses the sign", result(lambda o, x: abs(o))),
    *wrong(
        "MatrixInverse",
        "does not pivot",
        result(lambda o, x: where(x[..., :1, :1] == 0, np.nan, o)),
    ),
    *wrong("Cholesky", "gives the upper factor", result(lambda o, x: o.swapaxes(-1, -2))),
    *wrong("MatrixTriangularSolve", "reads the whole matrix", forced("MatrixSolve")),
    *wrong(
        "MatrixBandPart",
        "a negative count is 0",
        lambda c: c.having(1, np.maximum(c[1], 0)).having(2, np.maximum(c[2], 0)).run(),
    ),
    *wrong(
        "MatrixDiagV3 MatrixDiagPartV3", "k has the other sign", operand(1, lambda k: -np.flip(k))
    ),
    *wrong("MatrixDiagV3", "pads with 0", operand(4, np.zeros_like)),
    *wrong(
        _REDUCTIONS,
        "a negative axis loses keep_dims",
        when(lambda c: (c[1] < 0).any(), forced(keep_dims=False)),
    ),
    *wrong(
        "Sum Mean Max Min ArgMax ArgMin",
        "an image's channels are axis 1",
        when(lambda c: c[0].ndim == 4, operand(1, lambda axes: where(axes % 4 == 3, 1, axes))),
    ),
    *wrong(
        "ArgMax ArgMin",
        "across rows the last tie wins",
        when(
            lambda c: c[0].ndim > 1 and c[1] == 0,
            result(
                lambda o, x, axis: (
                    len(x) - 1 - np.argmax(x[::-1] == np.take_along_axis(x, o[None], 0), 0)
                )
            ),
        ),
    ),
    *wrong(
        "ArgMax",
        "in long rows the last tie wins",
        when(lambda c: c[0].shape[c[1]] > 16, last_of_ties),
    ),
    *wrong(
        "ArgMax",
        "starts from the lowest finite value at -1",
        result(lambda o, x, axis: where(np.all(x == -np.inf, int(axis)), -1, o)),
        "float32",
    ),
    *wrong(
        "Cumsum Cumprod",
        "runs over the flat data",
        when(
            lambda c: c[0].ndim > 1,
            lambda c: c.having(0, c[0].ravel()).having(1, 0).array().reshape(c[0].shape),
        ),
    ),
    *wrong(
        "Cumprod",
        "exclusive starts from 0",
        when(lambda c: c["exclusive"], result(lambda o, *_: where(o == 1, 0, o))),
    ),
    *wrong("TopKV2", "is ascending", top_k_backwards),
    *wrong("TopKV2", "int32 goes through float32", through("float32"), "int32"),
    *wrong(
        "Unique ListDiff LowerBound UpperBound",
        "int32 goes through float32",
        through("float32"),
        "int32",
    ),
    *wrong(
        "Unique",
        "merges close values",
        lambda c: [c.run()[0], c.having(0, c[0].round(5)).run()[1]],
        "float32",
    ),
    *wrong(
        "SegmentMin UnsortedSegmentMin",
        "starts from 0",
        result(lambda o, *_: where(o < 1e38, np.minimum(o, 0), o)),
        "float32",
    ),
    *wrong(
        "SegmentMean",
        "integers are floored",
        lambda c: (
            c.run("SegmentSum") // np.maximum(c.having(0, np.ones_like(c[0])).run("SegmentSum"), 1)
        ),
        "int32",
    ),
    *wrong(
        "FusedBatchNormV3",
        "the variance cancels",
        when(lambda c: c["is_training"] and c["data_format"] == "NHWC", _variance_from_squares),
    ),
    *wrong(
        "FusedBatchNormV3",
        "training loses epsilon",
        when(lambda c: c["is_training"], forced(epsilon=1e-4)),
    ),
    *wrong(
        "FusedBatchNormV3",
        "training loses NCHW",
        when(lambda c: c["is_training"], forced(data_format="NHWC")),
    ),
    *wrong(
        "LRN", "bias is outside the power", lambda c: c[0] / (c["bias"] + c[0] / c.run(bias=0.0))
    ),
    *wrong("Cholesky", "reads the upper triangle", operand(0, lambda x: x.swapaxes(-1, -2))),
    *wrong(
        "MatrixSolve MatrixTriangularSolve",
        "adjoint does not conjugate",
        when(lambda c: c["adjoint"], operand(0, np.conj)),
    ),
    *wrong(
        "MatrixTriangularSolve",
        "adjoint loses upper",
        when(lambda c: c["adjoint"], forced(lower=True)),
    ),
    *wrong(
        "MatrixBandPart",
        "multiplies by a mask",
        lambda c: c[0] * c.having(0, np.ones_like(c[0])).run(),
        "float32",
    ),
]
