"""Mistakes that real importers have made. Each names its public report."""

import numpy as np
from numpy import where

from .call import Call, Outputs
from .mutant import forced, formula, fused, half_away, operand, result, through, when, wrong
from .reductions import last_of_ties
from .windows import evenly, is_same, nearest, padded_by_hand

_DEPTHWISE = "DepthwiseConv2dNative"


def _erf_of_positives(x: np.ndarray) -> np.ndarray:
    """Abramowitz and Stegun's 7.1.26, which holds only from 0 up."""
    t = 1 / (1 + 0.3275911 * np.float64(x))
    terms = [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0]
    return np.asarray(1 - np.polyval(terms, t) * np.exp(-x * x))


def _masked(call: Call, name: str) -> np.ndarray:
    return np.asarray((call[f"{name}_mask"] >> np.arange(len(call[1])) & 1).astype(bool))


def _whole_axis_backwards(call: Call) -> Outputs:
    backwards = _masked(call, "end") & (call[3] < 0)
    bits = int(sum(1 << place for place in np.flatnonzero(backwards)))
    return call.having(2, where(backwards, 0, call[2])).run(end_mask=call["end_mask"] - bits)


def _shrinks_to_end(call: Call) -> bool:
    return bool((_masked(call, "shrink_axis") & (call[2] != call[1] + 1)).any())


def _blended(flags: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    flags = flags.reshape(flags.shape + (1,) * (x.ndim - flags.ndim))
    return np.asarray(flags * x + ~flags * y)


def _lrn_over_rows(call: Call) -> Outputs:
    return call.having(0, call[0].swapaxes(1, 3)).array().swapaxes(1, 3)


def _contrast_over_channels(x: np.ndarray, factor: np.ndarray) -> np.ndarray:
    mean = x.mean((-3, -2, -1), keepdims=True)
    return np.asarray((x - mean) * factor + mean)


def _transposed_as_valid(call: Call) -> Outputs:
    sizes = (np.array(call[2].shape) - 1) * call["strides"] + [0, *call[1].shape[:2], 0]
    whole = call.having(0, [len(call[2]), *sizes[1:3], call[1].shape[2]]).run(padding="VALID")
    height, width = call.array().shape[1:3]
    return np.pad(whole, [(0, 0), (0, height), (0, width), (0, 0)])[:, :height, :width]


def _restarted(call: Call) -> Outputs:
    axis = int(call[1])
    blocks = np.split(call[0], range(2**16, call[0].shape[axis], 2**16), axis)
    return np.concatenate([call.having(0, block).run() for block in blocks], axis)


_SAME_AT_FRONT = padded_by_hand(lambda total, window: evenly(total, window)[::-1])

MUTANTS = [
    *wrong(
        "FloorDiv", "truncates (tf2onnx 2174, tensorflow 89988)", forced("TruncateDiv"), "int32"
    ),
    *wrong("Div", "floors (openvino 21730)", forced("FloorDiv"), "int32"),
    *wrong(
        "Erf",
        "holds only above 0 (tfjs 2027)",
        result(lambda o, x: where(x < 0, _erf_of_positives(x), o)),
    ),
    *wrong(
        "Roll", "a negative shift is lost (tf2onnx 1615)", operand(1, lambda n: np.maximum(n, 0))
    ),
    *wrong("StridedSlice", "a whole axis backwards stops early (tvm 6829)", _whole_axis_backwards),
    *wrong(
        "Slice",
        "size -1 ends at begin - 1 (tvm 4518)",
        formula(lambda x, begin, size: x[tuple(map(slice, begin, begin + size))]),
    ),
    *wrong(
        "StridedSlice",
        "an ellipsis spoils a negative end (tfjs 3638)",
        when(lambda c: c["ellipsis_mask"], operand(2, lambda end: where(end < 0, 10**6, end))),
    ),
    *wrong(
        "StridedSlice",
        "an ellipsis is one axis (tensorflow 42481)",
        lambda c: c.run(
            ellipsis_mask=0,
            begin_mask=c["begin_mask"] | c["ellipsis_mask"],
            end_mask=c["end_mask"] | c["ellipsis_mask"],
        ),
    ),
    *wrong(
        "StridedSlice",
        "shrinking trusts the end (tf2onnx 315)",
        when(_shrinks_to_end, forced(shrink_axis_mask=0)),
    ),
    *wrong(
        "ResizeBilinear",
        "has no half pixels (tf2onnx 914, opencv 18996)",
        forced(half_pixel_centers=False),
    ),
    *wrong(
        "LRN",
        "the radius is a size (tf2onnx 602)",
        lambda c: c.run(depth_radius=c["depth_radius"] // 2),
    ),
    *wrong("LRN", "runs over rows (tf2onnx 602)", _lrn_over_rows),
    *wrong(
        "AdjustContrastv2",
        "has one mean for all channels (tf2onnx 2102)",
        formula(_contrast_over_channels),
    ),
    *wrong(
        "Sum Mean Max",
        "all axes kept give a scalar (deeplearning4j 6223)",
        when(lambda c: c[1].size == c[0].ndim, forced(keep_dims=False)),
    ),
    *wrong("AvgPool", "counts the padding (opencv 10701)", padded_by_hand(evenly)),
    *wrong(
        "Conv2D",
        "stride 2 misplaces the border (tfjs 261)",
        when(lambda c: 2 in c["strides"], _SAME_AT_FRONT),
    ),
    *wrong(
        _DEPTHWISE,
        "a thin filter at stride 2 is misplaced (tfjs 6629)",
        when(lambda c: 2 in c["strides"] and c[1].shape[:2].count(1) == 1, _SAME_AT_FRONT),
    ),
    *wrong(
        _DEPTHWISE,
        "3x3 is never dilated (tfjs 6263)",
        when(lambda c: c[1].shape[:2] == (3, 3), forced(dilations=[1] * 4)),
    ),
    *wrong(
        _DEPTHWISE,
        "2x2 is misplaced (deeplearning4j 6448)",
        when(lambda c: c[1].shape[:2] == (2, 2), _SAME_AT_FRONT),
    ),
    *wrong(
        "Conv2DBackpropInput",
        "a stride loses SAME (tf2onnx 765)",
        when(lambda c: is_same(c) and max(c["strides"]) > 1, _transposed_as_valid),
    ),
    *wrong(
        "Select",
        "NaN leaks (tf2onnx 1659)",
        when(lambda c: np.isnan(c[1] + c[2]).any(), formula(_blended)),
        "float32",
    ),
    *wrong(
        "Select",
        "infinity leaks (tf2onnx 1988)",
        result(lambda o, m, x, y: where(np.isinf(x) | np.isinf(y), _blended(m, x, y), o)),
        "float32",
    ),
    *wrong(
        "Max",
        "skips NaN (tensorflow 120298)",
        operand(0, lambda x: where(x != x, -np.inf, x)),
        "float32",
    ),
    *wrong(
        "Min",
        "skips NaN (tensorflow 120298)",
        operand(0, lambda x: where(x != x, np.inf, x)),
        "float32",
    ),
    *wrong("Minimum", "skips NaN (tensorflow 120293)", formula(np.fmin)),
    *wrong(
        "ArgMin",
        "picks NaN (tensorflow 120293)",
        operand(0, lambda x: where(x != x, -np.inf, x)),
        "float32",
    ),
    *wrong("Exp", "NaN gives 0 (tensorflow 120299)", result(lambda o, x: where(x != x, 0, o))),
    *wrong("ArgMax ArgMin", "the last tie wins (openvino 21977)", last_of_ties),
    *wrong(
        "ResizeNearestNeighbor",
        "aligned halves go down (tf2onnx 2130)",
        when(
            lambda c: c["align_corners"],
            nearest(lambda i, old, new: np.ceil(i * (old - 1) / max(new - 1, 1) - 0.5)),
        ),
    ),
    *wrong("Round", "halves go away from 0 (tvm 18590)", formula(half_away)),
    *wrong("FloorDiv", "divides in float16 (openvino 22684)", through("float16"), "int32"),
    *wrong("Cumsum", "restarts after 65,536 values (tfjs 1867)", _restarted),
    *wrong(
        "ReverseV2",
        "an even vector is reversed in pairs (tfjs 1518)",
        when(
            lambda c: c[0].ndim == 1 and c[0].size % 2 == 0 and c[1].size,
            formula(lambda x, axes: x.reshape(-1, 2)[::-1].ravel()),
        ),
    ),
    *wrong(
        "StridedSlice",
        "an empty result loses its shape (deeplearning4j 6958)",
        result(lambda o, *_: o if o.size else o.ravel()),
    ),
    *fused(
        "Conv2D BiasAdd Relu MaxPool",
        "Reshape",
        "the data stays channels-first (opencv 19489)",
        lambda _, c: c.having(0, np.moveaxis(c[0], -1, 1)).run(),
    ),
    *fused(
        "TopKV2",
        "TopKV2",
        "the first one's indices come out (tensorflow 123996)",
        lambda a, b: [b.run()[0], a.run()[1][..., : b[1]]],
    ),
]
