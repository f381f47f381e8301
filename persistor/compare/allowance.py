"""Turns a tolerance into an *allowance*: the largest error that passes for each golden value.

If the user wrote no `rtol` and no `atol`, the allowance follows the output's size (see `sizes`).
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare.sizes import OutputRuns, RunContext, Size, largest_magnitude
from persistor.compare.tolerance import DEFAULT_ATOL, DEFAULT_RTOL, Tolerance
from persistor.tensors import STRING, float_limits, is_float, is_inexact

# The default allows this share of a value's size. `python -m scripts.false_alarms` measures how far
# right runtimes stay below it, and how far a kernel that is 1% too large goes above it.
_SHARE_OF_SIZE = 2e-5
# A large output comes from a deep model more often, and shows a real change in many places. On a
# CPU without FMA, the logits of a trained DeepLab move by 2.1e-5 of their size.
_MANY_VALUES, _SHARE_IF_MANY = 2**12, 5e-5
# Beside that atol, a small rtol is enough. A kernel of DistilBERT that is 1% too large moves the
# logits by only 5e-5 of their value. Probabilities and state magnify rounding, and need more.
LEAST_DEFAULT_RTOL = 1e-5
# State carries each run's rounding errors into the later runs. The share therefore grows by itself
# in every few runs, up to a limit at which a kernel that is 1% too large still fails.
_RUNS_PER_GROWTH, _MOST_GROWTH = 4, 32
# A float16 or bfloat16 output is rounded after each op, and may be this many steps away.
_STEPS = 2
# The relative error of a rare class is the absolute error of its logit, which may be large.
_SHARE_OF_RARE_CLASS = 0.05
# Some kernels stop computing an exponential somewhere below this, and return 0 or a constant.
_SMALLEST_PROBABILITY = 1e-30
# Huge logits, such as those of masked tokens, must not excuse a real fault.
_MOST_LOGIT_ERROR = 0.02
# ONNX Runtime computes a sigmoid as 0.5 plus a term, so even a tiny one is off by 1e-7.
_SIGMOID_ERROR = 1e-6
_UNBOUNDED = float(np.finfo(np.float64).max)


@dataclass(frozen=True)
class Allowance:
    """A golden value passes with an error of up to `atol + rtol * abs(golden)`."""

    rtol: float
    atol: float | np.ndarray
    """One number, or an array that broadcasts to the golden's shape."""
    least: float | None = None
    """Set for a softmax: `atol` shrinks with a rare class's probability, down to this number."""

    def at(self, magnitudes: np.ndarray) -> np.ndarray:
        """Returns the allowed error of each golden value, given the golden's absolute values."""
        atol = self.atol
        if self.least is not None:
            atol = np.minimum(atol, _SHARE_OF_RARE_CLASS * magnitudes + self.least)
        with np.errstate(over="ignore"):
            return np.asarray(np.minimum(atol + self.rtol * magnitudes, _UNBOUNDED))

    def part(self, shape: tuple[int, ...], start: int, count: int) -> "Allowance":
        """Returns the allowance of `count` values from `start` on, in a flattened golden."""
        if not isinstance(self.atol, np.ndarray):
            return self
        return replace(self, atol=np.broadcast_to(self.atol, shape).flat[start : start + count])


def allowance_for(golden: np.ndarray, tolerance: Tolerance) -> Allowance:
    rtol, atol = tolerance.rtol, tolerance.atol
    if golden.dtype in (STRING, np.bool_):
        return Allowance(0.0, 0.0)
    if tolerance.snr is not None and not tolerance.has_bounds:
        return Allowance(0.0, _UNBOUNDED)
    if not is_inexact(golden.dtype):
        is_signal = tolerance.bounds_join
        return Allowance(rtol or 0.0, atol or 0.0) if is_signal else Allowance(0.0, 0.0)
    if atol is not None:
        return Allowance(DEFAULT_RTOL if rtol is None else rtol, atol)
    default = _default_allowance(golden, _context(golden, tolerance))
    if rtol is None:
        return default
    # An rtol alone needs some atol for values near 0, but a large output must not widen it.
    return replace(default, rtol=rtol, atol=_simplified(np.minimum(default.atol, DEFAULT_ATOL)))


def size_of(golden: np.ndarray, tolerance: Tolerance) -> Size:
    context = _context(golden, tolerance)
    return context.runs.size(context.run)


def _context(golden: np.ndarray, tolerance: Tolerance) -> RunContext:
    context = tolerance.context
    return context if context and context.is_about(golden) else RunContext(OutputRuns([golden]), 0)


def _default_allowance(golden: np.ndarray, context: RunContext) -> Allowance:
    limits = float_limits(golden.dtype)
    steps = _STEPS * float(limits.eps) if limits.bits <= 16 else 0.0
    # Kernels may flush the subnormal numbers of float32 to 0. Those of float16 are computed.
    smallest = _STEPS * float(limits.smallest_subnormal)
    smallest += min(float(limits.tiny), float(np.finfo(np.float32).tiny))
    share = _SHARE_IF_MANY if golden.size > _MANY_VALUES else _SHARE_OF_SIZE
    share *= min(1 + context.runs.has_state * context.run / _RUNS_PER_GROWTH, _MOST_GROWTH)
    rtol, logits, logit_error = max(DEFAULT_RTOL, steps), context.logits, None
    if logits is not None and logits.size and is_float(logits.dtype):
        logit_error = min(max(share, steps) * largest_magnitude(logits), _MOST_LOGIT_ERROR)
    is_probability = golden.dtype.kind != "c" and _is_from_0_to_1(golden)
    if is_probability and _adds_up_to_1(golden):
        if logit_error is None:  # The logits span at least this range.
            logit_error = share * -math.log(max(float(golden.min()), _SMALLEST_PROBABILITY))
        least = max(_SMALLEST_PROBABILITY, smallest)
        return Allowance(rtol + logit_error, max(share, steps), least)
    size = context.runs.size(context.run)
    atol = np.maximum(share * size.with_headroom, steps * size.largest) + smallest
    if logits is None or logit_error is None:
        is_plain = not (is_probability or context.runs.has_state)
        return Allowance(max(LEAST_DEFAULT_RTOL, steps) if is_plain else rtol, _simplified(atol))
    # The output may be a sigmoid times a small factor, which then scales the sigmoid's error too.
    top_sigmoid = math.exp(max(-80.0, min(float(logits.max()), 0.0)))
    atol = np.maximum(atol, _SIGMOID_ERROR * min(largest_magnitude(golden) / top_sigmoid, 1.0))
    if is_probability:
        return Allowance(rtol + logit_error, _simplified(atol))
    return Allowance(rtol, _simplified(np.maximum(atol, logit_error * size.largest)))


def _simplified(atol: np.ndarray) -> float | np.ndarray:
    return float(atol.max()) if atol.min() == atol.max() else atol


@np.errstate(all="ignore")
def _is_from_0_to_1(golden: np.ndarray) -> bool:
    return bool(golden.size and 0 <= golden.min() <= golden.max() <= 1)


def _adds_up_to_1(golden: np.ndarray) -> bool:
    """Returns whether `golden` adds up to 1 along its last axis or axis 1, as a softmax does."""
    slack = max(1e-5, 4 * float(float_limits(golden.dtype).eps))
    return any(
        golden.shape[axis] > 1 and np.abs(golden.sum(axis, np.float32) - 1).max() < slack
        for axis in (-1, 1)[: (golden.ndim > 0) + (golden.ndim > 2)]
    )
