"""The operands of the suite's cases, which have the same bits on every machine and NumPy version.

Random numbers come from the SHAKE-256 hash of a key, and all arithmetic on them is exactly rounded.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.suite.labels import Edge, edges_that_hold
from persistor.tensors import DTYPES

NAN, INF = math.nan, math.inf
_SYLLABLES = (b"ka", b"Lo", b"mi", b"Nu", b"pe", b"ra", b"St", b"vo")


class Bits:
    """A stream of random numbers that depends on its key alone."""

    def __init__(self, key: str) -> None:
        self._keys = (f"{key}#{number}".encode() for number in itertools.count())

    def fractions(self, count: int) -> np.ndarray:
        words = np.frombuffer(hashlib.shake_256(next(self._keys)).digest(8 * count), "<u8")
        return np.asarray((words >> np.uint64(11)).astype(np.float64) / 2.0**53)

    def permutation(self, count: int) -> np.ndarray:
        return np.argsort(self.fractions(count), kind="stable").astype(np.int64)


Scalar = bool | int | float | complex | str | bytes
Written = Scalar | np.ndarray | Sequence["Written"]
"""A number, a text or a nested list, as it is written in a case."""
Draw = Callable[[Bits, tuple[int, ...], str], Written]
"""Returns the values for a shape and a dtype's name. The caller reshapes and casts them."""


@dataclass(frozen=True, eq=False)
class Values:
    """An op's input, whose array is generated on demand. If `dtype` is None, the op decides it."""

    shape: tuple[int, ...]
    draw: Draw
    edges: tuple[Edge, ...] = ()
    dtype: str | None = None
    is_fed: bool = True
    """True for a placeholder, and false for a constant."""
    unknown_axes: tuple[int, ...] = ()
    is_listed: bool = False
    literal: Written | None = None
    """The values as the case wrote them. None if they are drawn at random."""
    name: str = ""
    """The name in the graph. The default is the name of the first op input that reads them."""

    def array(self, key: str, dtype: str) -> np.ndarray:
        drawn = self.draw(Bits(key), self.shape, dtype)
        if dtype == "string":
            items = np.asarray(drawn, dtype=object).ravel()
            encoded = [item.encode() if isinstance(item, str) else item for item in items]
            return np.array(encoded, dtype=object).reshape(self.shape)
        if dtype == "bfloat16":  # Versions of ml_dtypes round a float64 in different ways.
            drawn = np.asarray(drawn, dtype=np.float32)
        return np.array(drawn, dtype=DTYPES[dtype]).reshape(self.shape)


@dataclass(frozen=True)
class Sampler:
    """A distribution of values. Call it with a shape to get an input for an op."""

    draw: Draw
    edges: tuple[Edge, ...] = ()

    def __call__(self, *shape: int, dtype: str | None = None) -> Values:
        return Values(shape, self.draw, self.edges, dtype)


def fed(literal: Written, dtype: str | None = None) -> Values:
    items = np.array(literal, dtype=object)
    floats = [item for item in items.ravel() if isinstance(item, float)]
    found = {Edge.NAN: any(map(math.isnan, floats)), Edge.INFINITY: any(map(math.isinf, floats))}
    return Values(items.shape, lambda *_: literal, edges_that_hold(found), dtype, literal=literal)


def const(values: Values | Written, dtype: str | None = None) -> Values:
    operand = values if isinstance(values, Values) else fed(values)
    return replace(operand, is_fed=False, dtype=dtype or operand.dtype)


def listed(literal: Written) -> Values:
    """Returns a constant that is stored in the graph without its trailing repeated values."""
    return replace(const(literal), is_listed=True)


def unknown(values: Values, *axes: int) -> Values:
    return replace(values, unknown_axes=axes)


def crossed(left: Sequence[Scalar], right: Sequence[Scalar]) -> tuple[Values, Values]:
    """Returns two placeholders that together contain every pair from `left` and `right`."""
    pairs = list(itertools.product(left, right))
    return fed([pair[0] for pair in pairs]), fed([pair[1] for pair in pairs])


def _floats(bits: Bits, count: int, low: float, high: float) -> np.ndarray:
    """Draws one value from each of `count` equal bins between `low` and `high`, in random order."""
    places = bits.permutation(count) + (0.2 + 0.6 * bits.fractions(count))
    return np.asarray(low + (high - low) * (places / max(count, 1)))


def _integers(bits: Bits, count: int, low: int, high: int) -> list[int]:
    """Draws `count` integers from `low` to `high`, all different if the range is large enough."""
    span = high - low + 1
    width = span // max(count, 1)
    draws = zip(bits.permutation(count).tolist(), bits.fractions(count).tolist(), strict=True)
    return [low + place * span // count + int(share * width) for place, share in draws]


def _word(number: int) -> bytes:
    return b"".join(_SYLLABLES[int(digit)] for digit in f"{number:o}")


def between(low: float, high: float, integers: tuple[int, int] | None = None) -> Sampler:
    """Returns a sampler from `low` to `high`. Unsigned dtypes shift a negative range up to 0."""
    first, last = integers or (math.ceil(low), math.floor(high))

    def draw(bits: Bits, shape: tuple[int, ...], dtype: str) -> Written:
        count = math.prod(shape)
        if dtype == "bool":
            return np.asarray(bits.permutation(count) % 2 == 0)
        if dtype == "string":
            return [_word(number - first) for number in _integers(bits, count, first, last)]
        if "int" in dtype:
            shift = max(-first, 0) if dtype.startswith("uint") else 0
            return _integers(bits, count, first + shift, last + shift)
        if dtype.startswith("complex"):
            return np.asarray(
                _floats(bits, count, low, high) + 1j * _floats(bits, count, low, high)
            )
        return _floats(bits, count, low, high)

    return Sampler(draw, (Edge.MIXED_SIGNS,) if low < 0 < high else ())


def either_sign(magnitudes: Sampler) -> Sampler:
    """Returns a sampler that negates half of the values of `magnitudes`, for signed dtypes."""

    def draw(bits: Bits, shape: tuple[int, ...], dtype: str) -> Written:
        values = np.asarray(magnitudes.draw(bits, shape, dtype))
        if dtype.startswith("uint"):
            return values
        return np.where(bits.permutation(values.size) % 2 == 1, -values, values)

    return Sampler(draw, (*magnitudes.edges, Edge.MIXED_SIGNS))


def among(*choices: float, edges: tuple[Edge, ...] = (Edge.TIES,)) -> Sampler:
    """Returns a sampler that draws `choices` equally often. As booleans, odd numbers are true."""

    def draw(bits: Bits, shape: tuple[int, ...], dtype: str) -> Written:
        drawn = [choices[place % len(choices)] for place in bits.permutation(math.prod(shape))]
        if dtype == "bool":
            return [choice % 2 == 1 for choice in drawn]
        return list(map(_word, drawn)) if dtype == "string" else drawn

    return Sampler(draw, edges)


def arranged(sampler: Sampler, arrange: Callable[[np.ndarray], np.ndarray]) -> Sampler:
    """Returns `sampler` followed by `arrange`, which must give the same bits on every machine."""

    def draw(bits: Bits, shape: tuple[int, ...], dtype: str) -> Written:
        return arrange(np.asarray(sampler.draw(bits, shape, dtype)).reshape(shape))

    return Sampler(draw, sampler.edges)


def _with_not_finite(bits: Bits, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    values = _floats(bits, math.prod(shape), -3, 3)
    places = bits.permutation(values.size) % 6
    return np.select([places == 0, places == 2, places == 4], [NAN, INF, -INF], values)


def _off_steps(bits: Bits, shape: tuple[int, ...], dtype: str) -> Written:
    count = math.prod(shape)
    whole = between(-6, 6).draw(bits, shape, dtype if "int" in dtype else "int32")
    if "int" in dtype:
        return whole
    return np.asarray(
        np.array(whole) + 0.5 * (bits.permutation(count) % 2) + _floats(bits, count, 0.1, 0.4)
    )


def _last_bits(bits: Bits, shape: tuple[int, ...], dtype: str) -> Written:
    steps = bits.permutation(math.prod(shape))
    if dtype == "int64":  # An int32 loses the high bits, and a float64 the low one.
        return np.asarray(2**60 + (steps // 2 << 32) + steps % 2)
    return np.asarray(2**30 + steps if dtype == "int32" else 1 + steps * float(np.finfo(dtype).eps))


def nan_in_first(sampler: Sampler) -> Sampler:
    """Returns `sampler` with its whole first row NaN. Kernels differ in how one NaN spreads."""

    def with_nan(values: np.ndarray) -> np.ndarray:
        return np.concatenate([np.full_like(values[:1], NAN), values[1:]])

    return replace(arranged(sampler, with_nan), edges=(*sampler.edges, Edge.NAN))


def _large(share: int) -> Sampler:
    def draw(bits: Bits, shape: tuple[int, ...], dtype: str) -> Written:
        # A uint64 stays below 2^63, since Deeplearning4j's reader drops larger values.
        top = min(int(np.iinfo(dtype).max), 2**63 - 1) // share
        values = _integers(bits, math.prod(shape), top // 2, top - 1)
        return [value | 1 for value in values]

    return either_sign(Sampler(draw, (Edge.LARGE,)))


data = between(-3, 3, integers=(-100, 100))
"""The sampler for ops that only move or compare values."""
small = between(-2, 2, integers=(-5, 5))
"""The sampler for sums and products, which must not overflow an int8."""
unit = between(-1, 1, integers=(-2, 2))
positive = between(0.25, 4, integers=(1, 9))
fraction = between(0.02, 0.98)
nonzero = either_sign(between(0.5, 3, integers=(2, 9)))
off_steps = Sampler(_off_steps, (Edge.MIXED_SIGNS,))
"""The sampler for ops that round: no value is close to a whole number or a half."""
not_finite = Sampler(_with_not_finite, (Edge.NAN, Edge.INFINITY))
last_bits = Sampler(_last_bits, (Edge.THRESHOLD,))
"""Values of 32 or 64 bits that differ, but become equal in any narrower dtype."""
full_range = _large(1)
"""Odd integers in the top half of the dtype's range. A float of the same width would round them."""
large = _large(16)
"""Like `full_range`, but small enough that a few can be added without overflow."""
