"""Turns a tolerance into an *allowance*: the largest error that passes for each golden value.

If the user wrote no `rtol` and no `atol`, the allowance follows the output's size (see `sizes`).
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare.sizes import OutputRuns, RunContext, Size, measure_columns
from persistor.compare.tolerance import DEFAULT_ATOL, DEFAULT_RTOL, Tolerance
from persistor.tensors import STRING, float_limits, is_inexact

# The default allows this share of a value's size. `python -m scripts.false_alarms` measures how far
# right runtimes stay below it, and how far a kernel that is 1% too large goes above it.
_SHARE_OF_SIZE = 1e-5
# A float16 or bfloat16 output is rounded after each op, and may be this many steps away.
_STEPS = 2
# The relative error of a rare class is the absolute error of its logit, which may be large.
_SHARE_OF_RARE_CLASS = 0.05
# Some kernels stop computing an exponential somewhere below this, and return 0 or a constant.
_SMALLEST_PROBABILITY = 1e-30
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
    smallest += float(min(limits.tiny, np.finfo(np.float32).tiny))
    rtol, from_logits = max(DEFAULT_RTOL, steps), None
    if context.logits is not None and is_inexact(context.logits.dtype):
        from_logits = max(_SHARE_OF_SIZE, steps) * float(measure_columns(context.logits)[None][0])
    if _is_softmax(golden):
        if from_logits is None:
            from_logits = _SHARE_OF_SIZE * -math.log(max(float(golden.min()), 1e-40))
        # Huge logits must not let zeros pass for the winning class.
        rtol += min(from_logits, _SHARE_OF_RARE_CLASS)
        return Allowance(rtol, max(_SHARE_OF_SIZE, steps), max(_SMALLEST_PROBABILITY, smallest))
    size = context.runs.size(context.run)
    atol = np.maximum(_SHARE_OF_SIZE * size.with_headroom, steps * size.largest) + smallest
    if from_logits is not None:
        from_logits = min(from_logits, _SHARE_OF_RARE_CLASS * max(float(size.largest.max()), 1))
        if golden.dtype.kind != "c" and golden.size and 0 <= golden.min() <= golden.max() <= 1:
            # ONNX Runtime computes a sigmoid as 0.5 plus a term, so its error is absolute.
            return Allowance(rtol + from_logits, _simplified(np.maximum(atol, _SHARE_OF_SIZE)))
        atol = np.maximum(atol, from_logits)
    return Allowance(rtol, _simplified(atol))


def _simplified(atol: np.ndarray) -> float | np.ndarray:
    return float(atol.max()) if atol.min() == atol.max() else atol


@np.errstate(all="ignore")
def _is_softmax(golden: np.ndarray) -> bool:
    """Returns whether `golden` holds probabilities that add up to 1 on its last axis or axis 1."""
    if golden.dtype.kind == "c" or not golden.size or not 0 <= golden.min() <= golden.max() <= 1:
        return False
    slack = max(1e-5, 4 * float(float_limits(golden.dtype).eps))
    return any(
        golden.shape[axis] > 1 and np.abs(golden.sum(axis, np.float32) - 1).max() < slack
        for axis in (-1, 1)[: (golden.ndim > 0) + (golden.ndim > 2)]
    )
