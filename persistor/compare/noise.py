"""From the rounding noise that was seen to a tolerance with room to spare."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from persistor.compare.differences import magnitude
from persistor.compare.tolerance import EXACT, Tolerance, ToleranceOverride, round_up
from persistor.results import TensorResult
from persistor.tensors import float_limits, is_float, is_inexact

MARGIN = 10

# Positive values over this many magnitudes, as a softmax gives, carry relative noise.
_WIDE_RANGE = 100
_MOST_RELATIVE_STEPS = 4096
# Below this size, letting a few labels flip would blunt the golden.
_SMALLEST_MASK = 10_000


@dataclass(frozen=True)
class Calibrated:
    tolerance: ToleranceOverride
    dtype: np.dtype


def worst_noise(trials: Sequence[TensorResult]) -> TensorResult:
    return TensorResult(
        trials[0].name,
        passed=True,
        max_abs=max(trial.max_abs or 0.0 for trial in trials),
        max_rel=max(trial.max_rel or 0.0 for trial in trials),
        mismatched=max(trial.mismatched for trial in trials),
    )


def tolerance_for_noise(
    values: np.ndarray, noise: TensorResult, comes_from_floats: bool, present: Tolerance
) -> ToleranceOverride:
    """MARGIN times the noise, which counts as at least one step: other CPUs were not tried."""
    if not is_inexact(values.dtype):
        may_flip = comes_from_floats and values.size >= _SMALLEST_MASK
        flips = max(noise.mismatched, int(may_flip))
        return ToleranceOverride(mismatch=round_up(MARGIN * flips / max(values.size, 1)))
    if present == EXACT and not noise.mismatched:
        return ToleranceOverride(0.0, 0.0)  # Asked for on purpose, and nothing speaks against it.
    limits = float_limits(values.dtype)
    step, sizes = float(limits.eps), magnitude(values)
    largest = float(sizes.max(initial=0.0))
    relative = max(noise.max_rel or 0.0, step)
    is_wide = is_float(values.dtype) and values.size > 0 and bool(np.all(values > 0))
    if is_wide and largest > _WIDE_RANGE * sizes.min() and relative < _MOST_RELATIVE_STEPS * step:
        # Some kernels flush denormals to zero, and others do not.
        return ToleranceOverride(round_up(MARGIN * relative), round_up(float(limits.tiny)))
    return ToleranceOverride(0.0, round_up(MARGIN * max(noise.max_abs or 0.0, step * largest)))
