"""How far each class of op may round, as random pushes on its values."""

import math

import numpy as np

from persistor.execution.float64.op_classes import Rounds
from persistor.tensors import float_limits

# In units of roundoff. The verdict allows three times the scatter that these give.
_FUNCTION_ERROR = 8
_FORMULA_INPUT_ERROR = 4
_MOST_FOR_ORDER = 8
_CALL_COSTS_AS_VALUES = 2000


def roundoff(dtype: np.dtype) -> float:
    """The largest relative error of rounding to the nearest number."""
    return float(float_limits(dtype).eps) / 2


def underflow(dtype: np.dtype) -> float:
    """The error near zero. Kernels may flush subnormals, but for those of float16."""
    limits = float_limits(dtype)
    return float(limits.smallest_subnormal) / 2 if dtype == np.float16 else float(limits.tiny)


class Noise:
    """The callbacks of one widened graph. Each gets the dtype that the tensor really has."""

    def __init__(self) -> None:
        self.is_on = False
        self.accumulates_in_float16 = False
        """Otherwise a 16-bit op works in float32 inside, and rounds its result once."""
        self.work = 0
        """The values that have passed through."""
        self._random = np.random.default_rng(0)

    def after_arithmetic(self, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
        """A result that the dtype holds exactly is the same everywhere, so a tie stays a tie."""
        is_exact = values.astype(dtype).astype(values.dtype) == values
        return self._pushed(values, np.where(is_exact, 0.0, _last_rounding(dtype, values)))

    def after_function(
        self, dtype: np.dtype, values: np.ndarray, *operands: np.ndarray
    ) -> np.ndarray:
        """With `operands`, it may have summed or multiplied along one of their axes."""
        terms = max(
            (max(*x.shape[-1:], x.size / max(values.size, 1), 1) for x in operands), default=0
        )
        inside = _inner_roundoff(dtype) * (_FUNCTION_ERROR + math.sqrt(terms) / 2)
        return self._pushed(values, _last_rounding(dtype, values) + inside * np.abs(values))

    def before_formula(self, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
        error = _FORMULA_INPUT_ERROR * _inner_roundoff(dtype)
        if self._is_float16_inside(dtype):
            error = roundoff(dtype)
        return self._pushed(values, error * np.abs(values))

    def after_sum(
        self,
        dtype: np.dtype,
        rounds: Rounds,
        values: np.ndarray,
        absolute_sums: np.ndarray,
        *operands: np.ndarray,
    ) -> np.ndarray:
        """Each addition rounds a partial sum, and n such errors add up to about sqrt(n) of them.

        Partial sums grow towards the result where the terms share a sign. Where they cancel, the
        sum of the terms' absolute values is the measure, the more so in an unlucky order.
        """
        steps = math.sqrt(_terms(rounds, values, operands))
        if self._is_float16_inside(dtype):
            unit, of_terms, of_result = roundoff(dtype), 0.5, min(steps / 3, _MOST_FOR_ORDER)
        else:
            unit, of_result = _inner_roundoff(dtype), steps / 2
            of_terms = 1 + min(steps / 6, _MOST_FOR_ORDER)
        inside = unit * (of_terms * np.abs(absolute_sums) + of_result * np.abs(values))
        return self._pushed(values, _last_rounding(dtype, values) + inside)

    def _is_float16_inside(self, dtype: np.dtype) -> bool:
        return self.accumulates_in_float16 and dtype == np.float16

    def _pushed(self, values: np.ndarray, by: np.ndarray) -> np.ndarray:
        self.work += values.size + _CALL_COSTS_AS_VALUES
        if not self.is_on:
            return values.copy()
        direction = self._signs(values)
        if values.dtype.kind == "c":
            direction = direction + 1j * self._signs(values)
        return np.where(np.isfinite(by) & (by > 0), values + direction * by, values)

    def _signs(self, like: np.ndarray) -> np.ndarray:
        return self._random.integers(2, size=like.shape, dtype=np.int8) * 2 - 1


def _last_rounding(dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    """A zero is left alone, since a push would give it a sign."""
    sizes = np.abs(values)
    return np.maximum(roundoff(dtype) * sizes, np.minimum(sizes, underflow(dtype)))


def _inner_roundoff(dtype: np.dtype) -> float:
    return min(roundoff(dtype), roundoff(np.dtype(np.float32)))


def _terms(rounds: Rounds, values: np.ndarray, operands: tuple[np.ndarray, ...]) -> float:
    """About how many terms one value sums."""
    sizes, results = [operand.size for operand in operands], max(values.size, 1)
    if rounds is Rounds.AS_PRODUCTS and len(sizes) == 2:
        return min(math.sqrt(math.prod(sizes) / results), *sizes)
    if sizes == [values.size]:  # A running sum.
        return max(values.shape, default=1)
    return sum(sizes) / results
