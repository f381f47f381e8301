"""Tells a broken output from a noisy one.

Rounding gives errors that follow no pattern. A mistake, such as a missing softmax, gives errors
that one simple correction removes. This module tries such corrections on the target's outputs.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from persistor.compare.differences import widen
from persistor.compare.snr import SnrMeter
from persistor.targets.causes import Fault, FaultKind
from persistor.tensors import STRING, is_float

LEAST_SNR = 8.0
"""In dB. Right 8-bit files of small networks reach about 11, and less on unlucky samples."""

# Below this SNR, a correction explains an error if it gains 6 dB, which halves the error. Above it,
# one sample may hold most of the error, and a correction that happens to fit that sample gains as
# much. It must then leave only a tenth of the error.
_LARGE_ERROR_SNR, _HALF, _TENTH = 15.0, 6.0, 20.0
# Rounded weights shift a right 8-bit file's outputs, by up to 5% in a trained upscaler.
_MOST_SCALE_ERROR, _LEAST_SNR_OF_SHIFT = 0.07, 12.0
# An 8-bit softmax rounds each probability to a multiple of this.
PROBABILITY_STEP = 1 / 256
_MOST_COLUMNS_TO_MATCH = 2048


def snr_of(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """Returns the SNR in dB over (golden, actual) `pairs`, or -inf if a pair does not fit."""
    meter, is_empty = SnrMeter(), True
    for golden, actual in pairs:
        is_text = STRING in (golden.dtype, actual.dtype)
        if golden.shape != actual.shape or (is_text and not np.array_equal(golden, actual)):
            return -math.inf
        if not is_text:
            meter.add(golden, actual)
            is_empty = False
    return math.inf if is_empty else meter.measure().db


def explains(before: float, after: float) -> bool:
    """Returns whether a correction that raises the SNR from `before` to `after` found the fault."""
    return after >= LEAST_SNR and after - before >= (_HALF if before < _LARGE_ERROR_SNR else _TENTH)


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Joins the runs of one output into an array whose first axis counts the samples.

    If the samples differ in shape, each row along the last axis counts as a sample.
    """
    parts = [np.atleast_1d(values) for values in arrays]
    if len({part.shape[1:] for part in parts}) > 1:
        widths = {part.shape[-1] for part in parts}
        parts = [part.reshape(-1, max(widths) if len(widths) == 1 else 1) for part in parts]
    return np.concatenate(parts)


def is_distribution(values: np.ndarray) -> bool:
    """Returns whether each row along the last axis is a set of probabilities that add up to 1."""
    if not is_float(values.dtype) or values.ndim < 2 or values.shape[-1] < 2 or not values.size:
        return False
    return bool(values.min() >= 0 and np.all(np.abs(values.sum(-1, np.float64) - 1) < 0.01))


@np.errstate(all="ignore")
def find_fault(golden: np.ndarray, actual: np.ndarray) -> Fault | None:
    """Returns the mistake that explains the errors of `actual`, or None if they look like noise.

    Both arrays have one shape, whose first axis counts the samples.
    """
    golden, actual = widen(golden), widen(actual)
    if lost := np.count_nonzero(np.isfinite(golden) & ~np.isfinite(actual)):
        return FaultKind.NOT_FINITE.of(lost, golden.size)
    golden, actual = (np.where(np.isfinite(golden), side, 0) for side in (golden, actual))
    if _is_constant(actual) and not _is_constant(golden):
        return FaultKind.CONSTANT.of()
    before = snr_of([(golden, actual)])
    tried = [(snr_of([pair]), fault) for fault, pair in _corrections(golden, actual)]
    after, fault = max(tried, key=lambda item: item[0], default=(-math.inf, None))
    if explains(before, after):
        return fault
    tests = (_lost_sample, _wrong_scale, _wrong_sum, _shift)
    return next(filter(None, (test(golden, actual) for test in tests)), None)


def _is_constant(samples: np.ndarray) -> bool:
    return bool(np.all(samples == (samples[0] if len(samples) > 1 else samples.flat[:1])))


def _corrections(
    golden: np.ndarray, actual: np.ndarray
) -> Iterator[tuple[Fault, tuple[np.ndarray, np.ndarray]]]:
    """Yields each possible mistake, with the two arrays that are equal if the target makes it."""
    from scipy.optimize import linear_sum_assignment  # SciPy is slow to import.
    from scipy.special import expit, softmax

    # A line can be fitted to any two values, and nearly to a few more.
    if golden.size > 4 and (line := _line(golden, actual))[0]:
        yield _line_fault(*line, golden), (golden, (actual - line[1]) / line[0])
    if np.iscomplexobj(golden) or np.iscomplexobj(actual):
        yield FaultKind.CONJUGATED.of(), (golden, actual.conj())
        return
    yield FaultKind.MISSING_END.of("sigmoid"), (golden, expit(actual))
    yield FaultKind.EXTRA_END.of("sigmoid"), (expit(golden), actual)
    if golden.ndim > 1 and 1 < golden.shape[-1] <= _MOST_COLUMNS_TO_MATCH:
        yield FaultKind.MISSING_END.of("softmax"), (golden, softmax(actual, -1))
        yield FaultKind.EXTRA_END.of("softmax"), (softmax(golden, -1), actual)
        expected, got = (side.reshape(-1, side.shape[-1]) for side in (golden, actual))
        overlap = expected.T @ got
        columns, order = linear_sum_assignment(overlap, maximize=True)
        # Columns that are nearly 0 in every sample are matched by chance, so they are not named.
        gains = ((expected - got) ** 2).sum(0) - ((expected - got[:, order]) ** 2).sum(0)
        if (moved := columns[gains > max(gains.max() / 20, 0)]).size:
            yield FaultKind.COLUMNS_MOVED.of(*moved.tolist()), (golden, actual[..., order])


def _line(golden: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    """Returns the (factor, offset) with which `factor * golden + offset` is nearest to `actual`."""
    expected, got = golden - golden.mean(), actual - actual.mean()
    factor = np.nan_to_num(np.vdot(expected, got).real / np.vdot(expected, expected).real)
    return float(factor), float(np.real(actual.mean() - factor * golden.mean()))


def _line_fault(factor: float, offset: float, golden: np.ndarray) -> Fault:
    """Names only the factor or only the offset, if the other causes under a tenth of the error."""
    by_factor = abs(factor - 1) * np.abs(golden).mean()
    if abs(offset) < min(by_factor, abs(factor) * golden.std()) / 10:
        return FaultKind.SCALED.of(factor)
    if by_factor < abs(offset) / 10:
        return FaultKind.OFFSET.of(offset)
    return FaultKind.SCALED_AND_OFFSET.of(factor, offset)


def _lost_sample(golden: np.ndarray, actual: np.ndarray) -> Fault | None:
    (meter := SnrMeter()).add(golden, actual)
    found = meter.measure()
    return (
        FaultKind.LOST_SAMPLE.of(found.worst_sample) if found.highest_bound < 0 < found.db else None
    )


def _wrong_scale(golden: np.ndarray, actual: np.ndarray) -> Fault | None:
    """Finds a factor that is clearly not 1, although noise causes much of the error."""
    expected, got = ((side - side.mean(0)).reshape(len(side), -1) for side in (golden, actual))
    spreads, products = (np.abs(expected) ** 2).sum(1), (expected.conj() * got).real.sum(1)
    factor = products.sum() / spreads.sum()
    standard_error = np.sqrt(((products - factor * spreads) ** 2).sum()) / spreads.sum()
    # Noise biases this fit towards 0 and the reverse fit away from 0. The true factor is between.
    reverse = (np.abs(got) ** 2).sum() / products.sum()
    distance = max(factor - 1, 1 - reverse)
    is_close_fit = factor > 0 and factor / reverse > 0.9 and len(golden) > 4
    is_clear = distance > max(_MOST_SCALE_ERROR, 4 * standard_error)
    return _line_fault(*_line(golden, actual), golden) if is_close_fit and is_clear else None


def _wrong_sum(golden: np.ndarray, actual: np.ndarray) -> Fault | None:
    if not is_distribution(golden) or np.iscomplexobj(actual):
        return None
    total = float(np.median(actual.sum(-1)))
    is_rounding = abs(total - 1) <= 0.02 + golden.shape[-1] * PROBABILITY_STEP / 2
    return None if is_rounding else FaultKind.WRONG_SUM.of(total)


def _shift(golden: np.ndarray, actual: np.ndarray) -> Fault | None:
    """Finds a large error that is the same in every sample."""
    errors = actual - golden
    shared = np.broadcast_to(errors.mean(0), errors.shape)
    share = float((np.abs(shared) ** 2).sum() / (np.abs(errors) ** 2).sum())
    # The mean of n errors of pure noise holds about 1/n of their energy.
    is_systematic = share > 0.5 + 2 / len(golden)
    is_large = is_systematic and snr_of([(golden, golden + shared)]) < _LEAST_SNR_OF_SHIFT
    return FaultKind.SHIFTED.of(share) if is_large else None
