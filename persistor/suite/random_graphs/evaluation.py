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
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.suite.cases import Accuracy, Reference
from persistor.suite.families import (
    arithmetic,
    casts,
    convolutions,
    images,
    indexing,
    joining,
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
from persistor.suite.random_graphs.kernels import KERNELS
from persistor.suite.wiring import Attribute, signature

_FAMILIES = (
    *(arithmetic, casts, convolutions, images, indexing, joining, logic, matrices),
    *(normalisation, ordering, pooling, reductions, shapes, slicing, unary),
)

ROUNDING = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-12}
"""The error that one arithmetic op may add, as a share of its largest value."""
# The largest error that a tensor may have, as a share of the standard deviation of its values.
_MOST_ERROR = {"float16": 0.0513, "float32": 0.00213, "float64": 0.00213}
MOST_VALUES = 6000
_MOST_AXES = 5
_LARGEST_FLOAT, _LARGEST_INTEGER = 313.7, 2000
_LEAST_DEVIATION, _LEAST_DEVIATION_OF_PEAK = 0.0213, 0.0713
_NEARLY_ZERO = 0.00713
_LEAST_DISTANCE_FROM_STEP = 1.13e-4

_PRODUCTS = frozenset(
    {"MatMul", "BatchMatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D"}
    | {"Conv2DBackpropInput", "DepthwiseConv2dNative"}
)
_WITH_STEPS = frozenset(
    {"Floor", "Ceil", "Round", "Rint", "Sign", "Greater", "GreaterEqual", "Less", "LessEqual"}
)
# Moving all inputs of these ops the same way does not show how much they can amplify an error.
_GAINS = {"Softmax": 1.0, "LogSoftmax": 2.0, "LRN": 2.0}
_DESCRIBING = frozenset({"Shape", "ZerosLike", "OnesLike", "Fill", "Range"})


class Rejected(Exception):  # noqa: N818
    """The op does not fit its operands, or would make a poor test. The caller draws another."""


@dataclass(eq=False)
class Tensor:
    runs: tuple[np.ndarray, ...]
    dtype: str
    is_live: bool
    """Whether the tensor depends on an input of the graph."""
    error: float = 0.0
    call: Call | None = None
    """The op that computes the tensor. None for a placeholder or a constant."""
    is_data: bool = True
    """False for a tensor such as a shape, which is too plain to be an output of the graph."""

    def __post_init__(self) -> None:
        self.shapes = tuple(values.shape for values in self.runs)
        self.rank, self.is_float = self.runs[0].ndim, self.dtype in ROUNDING

    @functools.cached_property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, or None where the size differs between runs."""
        return tuple(
            a if a == b else None for a, b in zip(self.shapes[0], self.shapes[-1], strict=True)
        )

    @functools.cached_property
    def peak(self) -> float:
        return max(float(np.abs(values).max()) for values in self.runs)

    def size(self, axis: int) -> int:
        """Returns the size of `axis`. Raises Rejected if that size differs between runs."""
        if (size := self.shape[axis]) is None:
            raise Rejected
        return size

    def least_size(self, axis: int) -> int:
        return min(shape[axis] for shape in self.shapes)


Literal = int | Sequence[int] | list[list[int]]
Input = Tensor | Literal | tuple["Tensor | int", ...]
"""An input of a Call. A number or a list is an int32 constant, and a tuple is a list of tensors."""


class Call:
    """An op with its operands in TensorFlow's order, and its attributes."""

    def __init__(self, op: str, /, *operands: Input, **attributes: Attribute) -> None:
        self.op, self.operands, self.attributes = op, operands, attributes
        self.tensors = [item for item in _flat(operands) if isinstance(item, Tensor)]
        self.results: list[Tensor] = []


def _flat(operands: Sequence[Input]) -> Iterator[Input]:
    for operand in operands:
        yield from operand if isinstance(operand, tuple) else [operand]


@dataclass(frozen=True)
class _Op:
    reference: Reference
    parameters: tuple[str, ...]
    accuracy: Accuracy


@functools.cache
def _op(name: str) -> _Op:
    """Returns what the catalogue knows about an op."""
    found = next(d for family in _FAMILIES for d in family.OPS if d.first and name in d.ops)
    reference = KERNELS.get(name) or found.reference
    assert reference is not None, f"{name} has no reference"
    named = inspect.signature(reference).parameters if inspect.isfunction(reference) else ()
    return _Op(
        reference, tuple(n for n in named if n in signature(name).attributes), found.accuracy
    )


def evaluate(call: Call, run_count: int) -> list[Tensor]:
    """Returns the outputs of `call`, or raises Rejected. Call it under `np.errstate("raise")`."""
    sources = call.tensors
    is_data = call.op not in _DESCRIBING and any(t.is_data for t in sources)
    is_data |= call.op == "Cast" and sources[0].runs[0].size > 1 and sources[0].rank > 1
    try:
        runs = [_compute(call, run) for run in range(run_count)]
        is_live = any(tensor.is_live for tensor in sources)
        results = [
            Tensor(values, _dtype(call, values[0]), is_live, call=call, is_data=is_data)
            for values in zip(*runs, strict=True)
        ]
        if any(
            t.rank > _MOST_AXES or not 0 < v.size <= MOST_VALUES for t in results for v in t.runs
        ):
            raise Rejected
        deviations = [_deviation(result) if is_data else math.inf for result in results]
        error = _error(call, results[0])
    except (ValueError, IndexError, FloatingPointError, ZeroDivisionError) as reason:
        raise Rejected from reason
    for result, deviation in zip(results, deviations, strict=True):
        if result.is_float:
            result.error = error
            if not error <= _MOST_ERROR[result.dtype] * deviation:
                raise Rejected
    return results


def _compute(
    call: Call, run: int, changed: dict[Tensor, np.ndarray] | None = None
) -> list[np.ndarray]:
    """Runs the op's reference. `changed` gives other values to some of its operands."""

    def values(operand: Input) -> np.ndarray | list[object]:
        if isinstance(operand, Tensor):
            return changed[operand] if changed and operand in changed else operand.runs[run]
        return list(map(values, operand)) if isinstance(operand, tuple) else np.array(operand)

    op, defaults = _op(call.op), signature(call.op).defaults
    attributes = {
        n: call.attributes[n] if n in call.attributes else defaults[n] for n in op.parameters
    }
    found = op.reference(*map(values, call.operands), **attributes)
    has_several = isinstance(found, tuple) and call.op != "Shape"
    arrays = map(np.asarray, found if has_several else [found])  # type: ignore[arg-type]
    return [array.astype(_WIDEST[array.dtype.kind], copy=False) for array in arrays]


_WIDEST = {"f": np.float64, "i": np.int64, "b": np.bool_}


def _dtype(call: Call, values: np.ndarray) -> str:
    if values.dtype == bool:
        return "bool"
    if given := call.attributes.get("DstT") or call.attributes.get("output_type"):
        return str(given)
    is_float = values.dtype.kind == "f"
    fitting = (t.dtype for t in call.tensors if t.is_float == is_float and t.dtype != "bool")
    return (
        "int32"
        if call.op == "Shape" or (call.op == "TopKV2" and not is_float)
        else next(fitting, "int32")
    )


def _deviation(tensor: Tensor) -> float:
    """Returns the standard deviation of a tensor. Raises Rejected if it is too large or too plain."""
    if not tensor.peak <= (_LARGEST_FLOAT if tensor.is_float else _LARGEST_INTEGER):
        raise Rejected
    least = math.inf
    for values in tensor.runs:
        flat = values.ravel()
        if tensor.is_float and np.count_nonzero(np.abs(flat) > _NEARLY_ZERO) < flat.size // 7:
            raise Rejected
        centred = (
            flat - flat.sum() / flat.size if flat.size > 1 else flat + (not tensor.is_float) / 2
        )
        least = min(least, math.sqrt(centred @ centred / flat.size))
    if least < max(_LEAST_DEVIATION, _LEAST_DEVIATION_OF_PEAK * tensor.peak):
        raise Rejected
    return least


def _error(call: Call, result: Tensor) -> float:
    """Returns the error of the op's float outputs. Raises Rejected if it is near a tie or a step."""
    op, accuracy = call.op, _op(call.op).accuracy
    floats = list(dict.fromkeys(tensor for tensor in call.tensors if tensor.is_float))
    inherited = max((tensor.error for tensor in floats), default=0.0)
    margin = 2 * inherited + _LEAST_DISTANCE_FROM_STEP
    if op in ("ArgMax", "ArgMin", "TopKV2"):
        _check_no_ties(call, margin)
    elif op in _WITH_STEPS or (op == "Cast" and not result.is_float):
        if any(_change(call, result, tensor, 2 * margin) for tensor in floats[:1]):
            raise Rejected
        return 0.0
    if not result.is_float or op in _DESCRIBING:
        return inherited if op == "Fill" else 0.0
    unit = ROUNDING[result.dtype]
    if op == "Cast":
        return inherited + unit * result.peak * bool(floats)
    if not accuracy.units:
        return inherited
    rounding = unit * accuracy.units * (result.peak + min(accuracy.scale, 1))
    if op in _PRODUCTS:
        return rounding + _product_error(call, result, unit)
    if op in _GAINS:
        return rounding + _GAINS[op] * (inherited + unit * floats[0].peak)
    # Rounding the operands once more covers a sum in another order, and ill conditioning. A single
    # constant is left alone, since a power of a negative number needs a whole exponent.
    moved = (t for t in floats if t.error or t.is_live or t.runs[0].size > 1)
    return rounding + sum(_change(call, result, t, t.error + unit * t.peak / 2) for t in moved)


def _change(call: Call, result: Tensor, operand: Tensor, step: float) -> float:
    """Returns the largest change in `result` when all values of `operand` move by `step`."""
    largest = 0.0
    for run, (before, after) in enumerate(zip(operand.runs, result.runs, strict=True)):
        shift = np.where(before < -step / 7, -step, step) if call.op == "Prod" else step
        for moved in (before + shift, before - shift):
            other = _compute(call, run, {operand: np.asarray(moved)})[0]
            change = float(np.abs(np.subtract(other, after, dtype=float)).max())
            if not change < math.inf:
                raise Rejected
            largest = max(largest, change)
    return largest


def _product_error(call: Call, result: Tensor, unit: float) -> float:
    """Returns the error of a sum of products, whose terms' errors partly cancel each other."""
    factors = [tensor for tensor in call.tensors if tensor.is_float]
    squares = _compute(call, 0, {tensor: tensor.runs[0] ** 2 for tensor in factors})[0]
    scale = max(math.sqrt(squares.max()), result.peak / 2)
    typical = (math.sqrt(np.vdot(t.runs[0], t.runs[0]) / t.runs[0].size) for t in factors)
    return scale * sum(unit + t.error / size for t, size in zip(factors, typical, strict=True))


def _check_no_ties(call: Call, margin: float) -> None:
    x, setting = call.operands
    assert isinstance(x, Tensor) and isinstance(setting, int)
    axis, places = (-1, setting) if call.op == "TopKV2" else (setting, 1)
    for values in x.runs:
        ranked = np.sort((values if call.op == "ArgMin" else -values).swapaxes(axis, -1))
        if (np.diff(ranked[..., : places + 1]) < 2 * margin).any():
            raise Rejected
