"""Computes each op of a random graph in NumPy, and rejects an op that would make a poor test.

Every tensor carries its values in each run, in float64 or int64, and an *error*: a bound on how far
the values of a correct importer may be from these. An op is rejected unless its result is finite,
varied, much larger than its error, and decided by no tie or step. An output's tolerance follows
from its error.

No limit in this module is a number that a tensor's values are likely to equal. So the last bits of
the values, which differ between machines, do not change which ops are rejected.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from persistor.suite.cases import Accuracy, Reference
from persistor.suite.families import (
    arithmetic,
    casts,
    convolutions,
    images,
    indexing,
    logic,
    matrices,
    normalisation,
    ordering,
    pooling,
    reductions,
    shapes,
    slicing,
    unary,
)
from persistor.suite.wiring import Attribute, Attributes, signature

_FAMILIES = (
    *(arithmetic, casts, convolutions, images, indexing, logic, matrices),
    *(normalisation, ordering, pooling, reductions, shapes, slicing, unary),
)

ROUNDING = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-12}
"""The error that one arithmetic op may add, as a share of its largest value."""
# The largest error that a tensor may have, as a share of the standard deviation of its values.
_MOST_ERROR = {"float16": 0.0513, "float32": 0.00213, "float64": 0.00213}
_MOST_AXES = 6
# Integers stay small enough for a float16 to hold them exactly.
_LARGEST_FLOAT, _LARGEST_INTEGER = 313.7, 2000
_LEAST_DEVIATION, _LEAST_DEVIATION_OF_PEAK = 0.0213, 0.0713
_NEARLY_ZERO = 0.00713
_LEAST_DISTANCE_FROM_STEP = 1.13e-4
_WIDEST = {"f": np.float64, "i": np.int64, "b": np.bool_}


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


_DESCRIBING = _ops("Shape ZerosLike OnesLike Fill Range")
_REARRANGING = _ops("Transpose Reshape ExpandDims Squeeze Identity ReverseV2")
_SUMS = _ops("Add AddV2 AddN BiasAdd Sub")
_PRODUCTS = _ops("MatMul BatchMatMul BatchMatMulV2 Einsum") | _ops(
    "Conv2D Conv3D Conv2DBackpropInput DepthwiseConv2dNative"
)
# These change equally whether an operand moves up or down.
_LINEAR = _ops("Mul Mean Sum Cumsum AvgPool ResizeBilinear FusedBatchNorm FusedBatchNormV3")
_WITH_STEPS = _ops("Floor Ceil Round Rint Sign Greater GreaterEqual Less LessEqual")
# Moving all inputs of these ops the same way does not show how much they can amplify an error.
_GAINS = {"Softmax": 1.0, "LogSoftmax": 2.0, "LRN": 2.0}


class Rejected(Exception):
    """The op does not fit its operands, or would make a poor test. The caller draws another."""


class Tensor:
    def __init__(
        self, runs: Sequence[np.ndarray], dtype: str, *, is_live: bool, call: Call | None = None
    ) -> None:
        self.runs: list[np.ndarray] = [v.astype(_WIDEST[v.dtype.kind], copy=False) for v in runs]
        self.dtype, self.is_float, self.rank = dtype, dtype in ROUNDING, runs[0].ndim
        self.shapes: list[tuple[int, ...]] = [values.shape for values in runs]
        sizes = zip(self.shapes[0], self.shapes[-1], strict=True)
        self.shape = [first if first == last else None for first, last in sizes]
        """The size of each axis, or None where the size differs between runs."""
        self.is_live = is_live
        """Whether the tensor depends on an input of the graph."""
        self.is_data = True
        """False for a tensor such as a shape, which is too plain to be an output of the graph."""
        self.call = call
        """The op that computes the tensor. None for a placeholder or a constant."""
        self.error = 0.0

    @functools.cached_property
    def peak(self) -> float:
        return max([float(np.abs(values).max()) for values in self.runs])

    def size(self, axis: int) -> int:
        """Returns the size of `axis`. Raises Rejected if that size differs between runs."""
        if (size := self.shape[axis]) is None:
            raise Rejected
        return size

    def least_size(self, axis: int) -> int:
        return min(shape[axis] for shape in self.shapes)


Input = Tensor | int | list[int] | list[list[int]] | tuple[Tensor | int, ...]
"""An input of a Call. A number or a list is an int32 constant, and a tuple is a list of tensors."""


class Call:
    """An op with its operands in TensorFlow's order, and its attributes."""

    def __init__(self, op: str, /, *operands: Input, **attributes: Attribute) -> None:
        self.op, self.operands, self.attributes = op, operands, attributes
        groups = [given if isinstance(given, tuple) else (given,) for given in operands]
        self.tensors = [item for group in groups for item in group if isinstance(item, Tensor)]
        self.results: list[Tensor] = []

    def compute(self, run: int, changed: Mapping[Tensor, np.ndarray]) -> list[np.ndarray]:
        """Runs the op's reference. `changed` gives other values to some of its operands."""

        def values(operand: Input) -> np.ndarray | list[object]:
            if isinstance(operand, Tensor):
                return changed.get(operand, operand.runs[run])
            return list(map(values, operand)) if isinstance(operand, tuple) else np.array(operand)

        op = _known(self.op)
        attributes = {name: self.attributes.get(name, usual) for name, usual in op.defaults.items()}
        found = op.reference(*map(values, self.operands), **attributes)
        is_list = isinstance(found, tuple) and self.op != "Shape"
        return list(map(np.asarray, found if is_list else [found]))  # type: ignore[arg-type]


@dataclass(frozen=True)
class _KnownOp:
    reference: Reference
    defaults: Attributes
    """The attributes that `reference` takes, with their default values."""
    accuracy: Accuracy


@functools.cache
def _known(op: str) -> _KnownOp:
    """Returns what the catalogue knows about an op."""
    found = next(d for family in _FAMILIES for d in family.OPS if d.first and op in d.ops)
    reference, registered = _KERNELS.get(op) or found.reference, signature(op)
    assert reference is not None, f"{op} has no reference"
    named = inspect.signature(reference).parameters if inspect.isfunction(reference) else ()
    defaults = {
        name: registered.defaults.get(name) for name in registered.attributes if name in named
    }
    return _KnownOp(reference, defaults, found.accuracy)


def evaluate(call: Call, run_count: int, most_values: int) -> list[Tensor]:
    """Returns the outputs of `call`, or raises Rejected. NumPy must be set to raise on errors."""
    is_live = any(tensor.is_live for tensor in call.tensors)
    is_data = call.op not in _DESCRIBING and any(tensor.is_data for tensor in call.tensors)
    try:
        runs = [call.compute(run, {}) for run in range(run_count)]
        if any(v.ndim > _MOST_AXES or not 0 < v.size <= most_values for run in runs for v in run):
            raise Rejected
        results = [
            Tensor(values, _dtype(call, values[0].dtype.kind), is_live=is_live, call=call)
            for values in zip(*runs, strict=True)
        ]
        error = _error(call, results[0])
    except (ValueError, IndexError, FloatingPointError, ZeroDivisionError) as reason:
        raise Rejected from reason
    for result in results:
        result.is_data, result.error = is_data, error * result.is_float
        if is_data and call.op not in _REARRANGING:
            _check_varied(result)
    return results


def _dtype(call: Call, kind: str) -> str:
    """Returns the dtype of an output whose NumPy values are of this `kind`."""
    if given := call.attributes.get("DstT") or call.attributes.get("output_type"):
        return str(given)
    if kind == "b":
        return "bool"
    operands = () if call.op in ("Shape", "TopKV2") and kind == "i" else call.tensors
    return next((tensor.dtype for tensor in operands if tensor.dtype[0] == kind), "int32")


def _check_varied(tensor: Tensor) -> None:
    """Raises Rejected if the values are large, nearly constant, mostly 0 or too inexact."""
    if not tensor.peak <= (_LARGEST_FLOAT if tensor.is_float else _LARGEST_INTEGER):
        raise Rejected
    least = max(_LEAST_DEVIATION, _LEAST_DEVIATION_OF_PEAK * tensor.peak)
    if tensor.is_float:
        least = max(least, tensor.error / _MOST_ERROR[tensor.dtype])
    for values in tensor.runs:
        flat, count = values.astype(float, copy=False).ravel(), values.size
        if count == 1:
            is_plain = tensor.is_float and abs(flat[0]) < least
        else:
            is_plain = flat.dot(flat) / count - (flat.sum() / count) ** 2 < least**2
        if is_plain or np.count_nonzero(np.abs(flat) > _NEARLY_ZERO) < count // 7:
            raise Rejected


def _error(call: Call, result: Tensor) -> float:
    """Returns the error of the op's float outputs. Raises Rejected near a tie or a step."""
    op, accuracy = call.op, _known(call.op).accuracy
    floats = [tensor for tensor in call.tensors if tensor.is_float]
    inherited = max([tensor.error for tensor in floats], default=0.0)
    margin = 4 * inherited + _LEAST_DISTANCE_FROM_STEP
    if op in ("ArgMax", "ArgMin", "TopKV2"):
        _check_no_ties(call, margin)
    elif op in _WITH_STEPS or (op == "Cast" and not result.is_float):
        if floats and _change(call, result, floats[0], margin):
            raise Rejected
        return 0.0
    if not (result.is_float and floats) or op in _DESCRIBING:
        return 0.0
    if not accuracy.units and op != "Cast":
        return inherited
    unit = ROUNDING[result.dtype]
    if op in _SUMS or op == "Cast":
        return sum(tensor.error + unit * tensor.peak for tensor in floats)
    rounding = unit * accuracy.units * (result.peak + min(accuracy.scale, 1))
    if op == "ResizeBilinear":  # A pixel's place is rounded too, and by more on a longer side.
        rounding += unit * floats[0].peak * max(max(shape[1:3]) for shape in floats[0].shapes) / 4
    if op in _PRODUCTS:
        return rounding + _product_error(call, result, floats)
    if op in _GAINS:
        return rounding + _GAINS[op] * (inherited + unit * floats[0].peak)
    # Rounding the operands once more covers a sum in another order, and ill conditioning. A single
    # constant is left alone, since a power of a negative number needs a whole exponent.
    moved = [t for t in dict.fromkeys(floats) if t.error or t.is_live or t.runs[0].size > 1]
    return rounding + sum(_change(call, result, t, t.error + unit * t.peak / 2) for t in moved)


def _change(call: Call, result: Tensor, operand: Tensor, step: float) -> float:
    """Returns the largest change in `result` when all values of `operand` move by `step`."""
    largest = 0.0
    for run, (before, after) in enumerate(zip(operand.runs, result.runs, strict=True)):
        shift = np.where(before < -step / 7, -step, step) if call.op == "Prod" else step
        for direction in (1,) if call.op in _LINEAR else (1, -1):
            other = call.compute(run, {operand: np.asarray(before + direction * shift)})[0]
            change = float(np.abs(np.subtract(other, after, dtype=float)).max())
            if not change < math.inf:
                raise Rejected
            largest = max(largest, change)
    return largest


def _product_error(call: Call, result: Tensor, factors: Sequence[Tensor]) -> float:
    """Returns the error of a sum of products, whose terms' errors partly cancel each other."""
    squares = {tensor: tensor.runs[0] ** 2 for tensor in factors}
    sums = call.compute(0, squares)[0]
    scale = max(math.sqrt(sums.max()), result.peak / 2)
    terms = sums.mean() / math.prod(squares[tensor].mean() for tensor in factors)
    # For long sums, runtimes use Winograd's or Strassen's algorithm, and those round more.
    roundings = min(max(terms / 16, 2), 32)
    shares = (tensor.error / math.sqrt(squares[tensor].mean()) for tensor in factors)
    return float(scale * (roundings * ROUNDING[result.dtype] + sum(shares)))


def _check_no_ties(call: Call, margin: float) -> None:
    x, setting = call.operands
    assert isinstance(x, Tensor) and isinstance(setting, int)
    axis, places = (-1, setting) if call.op == "TopKV2" else (setting, 1)
    for values in x.runs:
        ranked = np.sort((values if call.op == "ArgMin" else -values).swapaxes(axis, -1))
        if (np.diff(ranked[..., : places + 1]) < margin).any():
            raise Rejected


# The kernels below are for the ops for which the catalogue has no reference. Each raises ValueError
# for operands that do not fit together.
Sizes = Sequence[int]


def _same_padding(size: int, reach: int, stride: int) -> tuple[int, int]:
    total = max((math.ceil(size / stride) - 1) * stride + reach - size, 0)
    return total // 2, total - total // 2


def _padded(x: np.ndarray, spatial: Sequence[Sizes], fill: float = 0) -> np.ndarray:
    """Pads the axes between the batch and the channels. This is much faster than `np.pad`."""
    pairs = list(zip(x.shape[1:-1], spatial, strict=True))
    result = np.full((len(x), *(n + sum(pad) for n, pad in pairs), x.shape[-1]), fill, x.dtype)
    result[:, *(slice(pad[0], pad[0] + n) for n, pad in pairs)] = x
    return result


def _windows(
    x: np.ndarray,
    kernel: Sizes,
    strides: Sizes,
    dilations: Sizes,
    padding: str | Sizes,
    fill: float,
) -> np.ndarray:
    """Returns every window of `x`, with the axes (batch, *places, channels, *kernel).

    `padding` is SAME, VALID, or an op's `explicit_paddings`.
    """
    steps, rates = strides[1:-1], dilations[1:-1]
    reach = [(size - 1) * rate + 1 for size, rate in zip(kernel, rates, strict=True)]
    if padding == "SAME":
        x = _padded(x, list(map(_same_padding, x.shape[1:-1], reach, steps)), fill)
    elif padding != "VALID":
        x = _padded(x, np.reshape(padding, (-1, 2))[1:-1].tolist(), fill)
    view = sliding_window_view(x, reach, tuple(range(1, x.ndim - 1)))
    return np.asarray(view[tuple(slice(None, None, n) for n in (1, *steps, 1, *rates))])


def _convolution(
    x: np.ndarray,
    weights: np.ndarray,
    strides: Sizes,
    dilations: Sizes,
    padding: str,
    explicit_paddings: Sizes = (),
) -> np.ndarray:
    windows = _windows(x, weights.shape[:-2], strides, dilations, explicit_paddings or padding, 0)
    groups = x.shape[-1] // weights.shape[-2]
    places = windows.shape[: x.ndim - 1]
    rows = windows.reshape(math.prod(places), groups, -1).swapaxes(0, 1)
    columns = np.moveaxis(weights, -2, 0).reshape(rows.shape[-1], groups, -1).swapaxes(0, 1)
    return np.asarray(rows @ columns).swapaxes(0, 1).reshape(*places, -1)


def _depthwise(
    x: np.ndarray, weights: np.ndarray, strides: Sizes, dilations: Sizes, padding: str
) -> np.ndarray:
    grouped = weights.reshape(*weights.shape[:2], 1, -1)
    return _convolution(x, grouped, strides, dilations, padding)


def _transposed_convolution(
    sizes: np.ndarray, weights: np.ndarray, x: np.ndarray, strides: Sizes, padding: str
) -> np.ndarray:
    kernel, (_, down, across, _) = weights.shape[:2], strides
    result = np.zeros(sizes + np.array([0, *kernel, 0]))
    for row, column in np.ndindex(kernel):
        places = result[:, row::down, column::across]
        places[:, : x.shape[1], : x.shape[2]] += x @ weights[row, column].T
    pads = map(_same_padding, sizes[1:3], kernel, (down, across))
    top, left = (before if padding == "SAME" else 0 for before, _ in pads)
    return result[:, top : top + sizes[1], left : left + sizes[2]]


def _max_pool(
    x: np.ndarray, ksize: Sizes, strides: Sizes, padding: str, explicit_paddings: Sizes = ()
) -> np.ndarray:
    windows = _windows(x, ksize[1:-1], strides, [1] * x.ndim, explicit_paddings or padding, -np.inf)
    return np.asarray(windows.max(tuple(range(x.ndim, windows.ndim))))


def _average_pool(x: np.ndarray, ksize: Sizes, strides: Sizes, padding: str) -> np.ndarray:
    with_counts = np.concatenate([x, np.ones_like(x[..., :1])], axis=-1)
    windows = _windows(with_counts, ksize[1:-1], strides, [1] * x.ndim, padding, 0)
    sums = windows.sum(tuple(range(x.ndim, windows.ndim)))
    return np.asarray(sums[..., :-1] / sums[..., -1:])


def _batch_norm(
    x: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    epsilon: float,
    data_format: str,
) -> np.ndarray:
    channels = 1 if data_format == "NCHW" else -1
    result = (x.swapaxes(channels, -1) - mean) * scale / np.sqrt(variance + epsilon) + offset
    return np.asarray(result).swapaxes(channels, -1)


def _scale(old: int, new: int, align_corners: bool) -> float:
    return (old - 1) / (new - 1) if align_corners and new > 1 else old / new


def _bilinear(
    x: np.ndarray, size: np.ndarray, align_corners: bool, half_pixel_centers: bool
) -> np.ndarray:
    shift = 0.5 * half_pixel_centers
    for axis, new in enumerate(size, start=1):
        old = x.shape[axis]
        places = ((np.arange(new) + shift) * _scale(old, new, align_corners) - shift).clip(
            0, old - 1
        )
        weights = np.maximum(1 - np.abs(places - np.arange(old)[:, None]), 0)
        x = (x.swapaxes(axis, -1) @ weights).swapaxes(axis, -1)
    return x


def _nearest(
    x: np.ndarray, size: np.ndarray, align_corners: bool, half_pixel_centers: bool
) -> np.ndarray:
    for axis, new in enumerate(size, start=1):
        scale = _scale(x.shape[axis], new, align_corners)
        places = (np.arange(new) + 0.5 * half_pixel_centers) * scale + 0.5 * align_corners
        is_exact = math.frexp(scale)[0] == 0.5 and not align_corners
        if not is_exact and (np.abs(places - places.round())[1:] < 1e-3).any():
            raise ValueError("rounding would decide which of two pixels is the nearest")
        x = x.take(places.astype(int), axis, mode="clip")
    return x


def _depth_to_space(x: np.ndarray, block_size: int) -> np.ndarray:
    batch, height, width, _ = x.shape
    blocks = x.reshape(batch, height, width, block_size, block_size, -1).swapaxes(2, 3)
    return blocks.reshape(batch, height * block_size, width * block_size, -1)


def _blocks(x: np.ndarray, down: int, across: int) -> np.ndarray:
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // down, down, width // across, across, channels)


def _space_to_depth(x: np.ndarray, block_size: int) -> np.ndarray:
    blocks = _blocks(x, block_size, block_size).swapaxes(2, 3)
    return blocks.reshape(*blocks.shape[:3], -1)


def _space_to_batch(x: np.ndarray, block: np.ndarray, paddings: np.ndarray) -> np.ndarray:
    blocks = _blocks(_padded(x, paddings.tolist()), *block).transpose(2, 4, 0, 1, 3, 5)
    return blocks.reshape(-1, *blocks.shape[3:])


def _batch_to_space(x: np.ndarray, block: np.ndarray, crops: np.ndarray) -> np.ndarray:
    blocks = x.reshape(*block, -1, *x.shape[1:]).transpose(2, 3, 0, 4, 1, 5)
    height, width = block * x.shape[1:3]
    (top, bottom), (left, right) = crops
    if top + bottom >= height or left + right >= width:
        raise ValueError("the crops leave no values")
    return blocks.reshape(-1, height, width, x.shape[3])[
        :, top : height - bottom, left : width - right
    ]


_KERNELS: dict[str, Reference] = {
    "AvgPool": _average_pool,
    "AvgPool3D": _average_pool,
    "BatchToSpaceND": _batch_to_space,
    "Cast": lambda x, DstT: x.astype(DstT),
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _transposed_convolution,
    "Conv3D": _convolution,
    "DepthToSpace": _depth_to_space,
    "DepthwiseConv2dNative": _depthwise,
    "FusedBatchNorm": _batch_norm,
    "FusedBatchNormV3": _batch_norm,
    "MaxPool": _max_pool,
    "MaxPool3D": _max_pool,
    "ResizeBilinear": _bilinear,
    "ResizeNearestNeighbor": _nearest,
    "SpaceToBatchND": _space_to_batch,
    "SpaceToDepth": _space_to_depth,
}
