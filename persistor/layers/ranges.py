"""Rules about how well quantised ranges suit their values. This module loads no TensorFlow."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from persistor.layers import op_kinds
from persistor.runtimes.file_graph import Levels

RELU6_TOP = 6.0
FEWEST_TENSORS, FEWEST_SAMPLES = 3, 8
"""With fewer than these, nothing can be said about the calibration data."""
# The shares of their ranges that the input and most other tensors must use.
LEAST_USED_BY_INPUT, _LEAST_USED_BY_MOST = 0.3, 0.5


def is_calibrated(levels: Levels, op: str, inputs: Iterable[Levels | None]) -> bool:
    """Returns whether `op` neither fixes the range of its result nor inherits it from an input."""
    is_inherited = any(other and np.array_equal(other.step, levels.step) for other in inputs)
    return not (is_inherited or op_kinds.has_fixed_range(op))


def used_share(limits: tuple[float, float], low: float, high: float) -> float:
    """Returns the share of the range that values from `low` to `high` span, together with zero."""
    return (max(high, 0) - min(low, 0)) / ((limits[1] - limits[0]) or math.inf)


def is_relu6(low: float, high: float) -> bool:
    return low == 0 and math.isclose(high, RELU6_TOP, rel_tol=1e-5)


def are_too_wide(used: Sequence[float], samples: int) -> bool:
    """Returns whether the calibration data had much larger values than these samples have.

    `used` has the `used_share` of each calibrated tensor, starting with the input.
    """
    if len(used) < FEWEST_TENSORS or samples < FEWEST_SAMPLES:
        return False
    return used[0] < LEAST_USED_BY_INPUT and statistics.median(used) < _LEAST_USED_BY_MOST
