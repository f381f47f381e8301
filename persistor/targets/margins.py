"""The margins of a proposed threshold: how much worse a second right conversion may be.

Another conversion of the same model has errors of the same kind, drawn anew. A figure that rests
on many samples will come out nearly the same, and one that rests on a few may not. The constants
were fitted to pairs of right int8 conversions of five trained models (scripts/sign_off.py).
"""

import math

import numpy as np

from persistor.compare.snr import Snr, log_errors
from persistor.compare.tolerance import round_up
from persistor.targets.causes import LabelAccuracy
from persistor.targets.faults import PROBABILITY_STEP

# Other calibration data gives other ranges, which change the noise by up to this many dB.
_LEAST_MARGIN = 2.0
# The margin grows by this many dB if one sample holds all the error.
_MARGIN_OF_ONE_SAMPLE = 9.0
_MOST_LUCK = 4.0
# The rounding of float32 depends on the CPU and on the order of sums, not on the samples.
_FLOAT_SNR, _FLOAT_MARGIN, _HIGHEST_BOUND = 60.0, 10.0, 100.0
_STANDARD_DEVIATIONS = 2.5
_LEAST_SCALE_MARGIN = 0.02
_LEAST_LOG_ERROR_FACTOR = 1.15


def snr_bound(measured: Snr, probabilities: np.ndarray | None) -> float:
    """Returns a whole or half number of dB. `probabilities` is the golden, if it holds those."""
    bounds = [_HIGHEST_BOUND]
    for spread, errors in zip(measured.spread.T, measured.error.T, strict=True):
        if errors.sum() > 0 and spread.sum() > 0:
            snr = 10 * math.log10(spread.sum() / errors.sum())
            margin = _margin(errors, probabilities)
            bounds.append(snr - (max(margin, _FLOAT_MARGIN) if snr > _FLOAT_SNR else margin))
    return math.floor(2 * min(*bounds, measured.highest_bound - _LEAST_MARGIN)) / 2


def _margin(errors: np.ndarray, probabilities: np.ndarray | None) -> float:
    """Returns the margin in dB. `errors` has the sum of squared errors of each sample."""
    expected = errors
    if probabilities is not None and len(probabilities) == len(errors):
        # Noise in the logits moves a probability p by p (1 - p). An uncertain sample can therefore
        # have a large error in another conversion, even if it was lucky in this one.
        rows = probabilities.reshape(len(errors), -1).astype(np.float64)
        exposure = np.square(rows * (1 - rows)).sum(1) + 10 * PROBABILITY_STEP**2
        expected = np.mean(errors / exposure) * exposure
    luck = min(max(10 * math.log10(expected.sum() / errors.sum()), 0.0), _MOST_LUCK)
    unevenness = max(_relative_standard_error(errors), _relative_standard_error(expected))
    return _LEAST_MARGIN + luck + _MARGIN_OF_ONE_SAMPLE * unevenness


def _relative_standard_error(terms: np.ndarray) -> float:
    """Returns the standard error of the sum of `terms`, divided by that sum."""
    return float(np.linalg.norm(terms - terms.mean()) / terms.sum())


def scale_bound(golden: np.ndarray, actual: np.ndarray) -> float:
    """Returns a bound on how much larger or smaller the values may be on average."""
    expected, got = (np.abs(side).reshape(len(side), -1).sum(1) for side in (golden, actual))
    ratio = got.sum() / expected.sum()
    standard_error = np.linalg.norm(got - ratio * expected) / expected.sum()
    margin = _LEAST_SCALE_MARGIN + _STANDARD_DEVIATIONS * math.sqrt(2) * standard_error
    return round_up(float(abs(ratio - 1) + margin))


def log_error_bound(golden: np.ndarray, actual: np.ndarray) -> float:
    """Returns a bound on the error of the probabilities' logarithms.

    Every likely class of every sample adds to this error, so it needs less margin than the SNR.
    """
    errors = log_errors(golden, actual).reshape(len(golden), -1).mean(1)
    factor = _LEAST_LOG_ERROR_FACTOR + 2 * _relative_standard_error(errors)
    return round_up(float(errors.mean() * factor))


def most_failures(failures: int, total: int) -> int:
    """Returns how many of `total` samples may disagree, if `failures` of them disagree now."""
    # Two counts of rare events differ with a variance of their sum. The 1 allows for a count of 0.
    spare = math.ceil(_STANDARD_DEVIATIONS * math.sqrt(2 * failures + 1))
    return min(failures + min(spare, math.ceil(total / 4)), total - 1)


def accuracy_margin(accuracy: LabelAccuracy) -> float:
    """Returns by how much the drop in accuracy may differ between two conversions."""
    return _STANDARD_DEVIATIONS * math.sqrt(2 * accuracy.changed + 1) / accuracy.overall.total
