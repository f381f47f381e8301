"""Measures an output's signal-to-noise ratio (SNR) over the samples of all its cases and runs.

    snr = 10 * log10(sum(|golden - mean|^2) / sum(|golden - actual|^2))

The first sum is the *spread* and the second the *error*. `mean` is the golden's mean over the
samples at each place, so a constant answer gets at most 0 dB however large the values are.

One sample has no such mean, and neither have samples that are equal or of different shapes. Each
sample is then measured against its own mean: of each channel for a picture or a sequence, and of
all values for a vector. Columns in different units (see `sizes`) get a ratio each.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from persistor.compare.differences import BLOCK, absolute_error, widen
from persistor.compare.sizes import (
    as_columns,
    column_axes,
    column_blocks,
    largest_magnitude,
    split_into_units,
)

MOST_DB = 300.0
"""The ratio of equal tensors. JSON has no infinity, and float64 resolves about this much."""

# A sample is *lost* below this ratio: an answer that ignores the input would be about as good.
_LOST_DB = 3.0
# A lost sample is *grossly wrong* if it is this far below the bound, or this far below every sample
# that is not lost. The second number of each pair is for probabilities, because a right quantised
# classifier gets most samples almost exactly right, and changes its mind on a few.
_BELOW_BOUND_DB, _BELOW_OTHERS_DB = (13.0, 25.0), (20.0, 30.0)
# This is added to a probability before its logarithm is taken. It is a few steps of int8, so that
# a rare class that is rounded to 0 counts little.
_LOG_OFFSET = 0.02
# Beyond this many numbers in the tables, neighbouring samples share a row.
_MOST_FIGURES = 1 << 22
# Along a longer axis, only each column's totals are kept, and all samples get an equal part.
_MOST_COLUMNS_BY_SAMPLE = 64

# The first axis of a table. The others are the samples and the columns.
_ERROR, _SPREAD, _OWN_SPREAD, _NONZERO, _OUTSIDE_0_TO_1, _SAMPLES = range(6)
_Tables = dict[int | None, np.ndarray]
"""A table for each column axis, and under None a table with one column for the whole sample."""


@dataclass(frozen=True, eq=False)
class Snr:
    samples: int
    over_samples: bool
    """False if each sample was measured against its own mean."""
    scale: float
    """The sum of the actual magnitudes over that of the golden ones, minus 1."""
    log_error: float
    """The mean of `log_errors`."""
    spread: np.ndarray
    error: np.ndarray
    """Both are (samples, units). Unit 0 is the whole output. Very many samples share rows."""
    units: tuple[tuple[int, tuple[int, ...]], ...]
    """The axis and the columns of each unit. Unit 0 lists no columns."""
    are_probabilities: np.ndarray
    """For each unit, whether all its golden values are from 0 to 1."""
    counts: np.ndarray
    """The number of samples in each row."""

    @property
    def db(self) -> float:
        """The ratio of the worst unit."""
        return float(self._by_unit.min())

    @property
    def axis(self) -> int:
        return self.units[int(self._by_unit.argmin())][0]

    @property
    def columns(self) -> tuple[int, ...]:
        """The columns of the worst unit, along `axis`. Empty if that is the whole output."""
        return self.units[int(self._by_unit.argmin())][1]

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.error).all())

    @property
    def highest_bound(self) -> float:
        """The highest `snr` that passes. A grossly wrong sample lowers it below `db`."""
        return min(self.db, float(self._bounds_by_sample().min(initial=MOST_DB)))

    @property
    def worst_sample(self) -> int:
        """The number of the grossly wrong sample, or else of the one with the largest error."""
        bounds, unit = self._bounds_by_sample().min(axis=1), self._by_unit.argmin()
        row = bounds.argmin() if bounds.min() < self.db else self.error[:, unit].argmax()
        return int(self.counts[:row].sum())

    @property
    def _by_unit(self) -> np.ndarray:
        return _decibels(self.spread.sum(axis=0), self.error.sum(axis=0))

    def _bounds_by_sample(self) -> np.ndarray:
        """Returns the highest bound at which each sample of each unit is not grossly wrong."""
        typical = np.outer(self.counts, self.spread.sum(axis=0)) / max(self.samples, 1)
        ratios = _decibels(np.maximum(self.spread, typical), self.error)
        is_lost, kind = ratios < _LOST_DB, self.are_probabilities.astype(int)
        others = np.where(is_lost, MOST_DB, ratios).min(axis=0, initial=MOST_DB)
        is_apart = ~is_lost.all(axis=0) & (others - ratios > np.take(_BELOW_OTHERS_DB, kind))
        bounds = np.where(is_apart, -MOST_DB, ratios + np.take(_BELOW_BOUND_DB, kind))
        return np.where(is_lost, bounds, MOST_DB)


@np.errstate(all="ignore")
def _decibels(spread: np.ndarray, error: np.ndarray) -> np.ndarray:
    ratios = np.nan_to_num(10 * np.log10(spread / error), nan=-MOST_DB).clip(-MOST_DB, MOST_DB)
    return np.where(error == 0, MOST_DB, ratios)


def log_errors(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Returns how far each probability is from its golden, on a logarithmic scale.

    A classifier's squared error comes from its few uncertain samples, and so varies widely between
    right conversions. This error is spread over many more values.
    """
    expected, got = (np.maximum(_finite(side).real, 0) + _LOG_OFFSET for side in (golden, actual))
    return np.asarray(np.abs(np.log(got / expected)))


class SnrMeter:
    """Adds up one output's spread and error. It keeps one sample's mean, and small tables."""

    def __init__(self) -> None:
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._tables: list[_Tables] = []
        self._figures = self._samples = 0
        self._mean: np.ndarray | None = None
        self._has_one_shape = True
        self._divisor = 0.0
        self._totals = np.zeros(4)
        """The golden magnitudes, the actual magnitudes, the log errors, and their number."""

    def add(self, golden: np.ndarray, actual: np.ndarray) -> None:
        """Adds samples along the first axis. A scalar or a vector is one sample."""
        if not golden.size:
            return
        pair = np.atleast_2d(golden), np.atleast_2d(actual)
        if self._waiting and _layout(pair) != _layout(self._waiting[0]):
            self._flush()
        # Small tensors are measured together, which is much faster. A runtime may reuse its array.
        is_small = golden.size < BLOCK // 16
        if is_small:
            self._waiting.append((pair[0].copy(), pair[1].copy()))
        if not is_small or len(self._waiting) * golden.size >= BLOCK:
            self._flush()
        step = max(1, BLOCK // pair[0][0].size)
        for start in range(0, 0 if is_small else len(pair[0]), step):
            self._measure(*(side[start : start + step] for side in pair))

    @np.errstate(over="ignore")
    def measure(self) -> Snr:
        self._flush()
        tables = _joined(self._tables) if self._tables else {None: np.zeros((_SAMPLES + 1, 1, 1))}
        whole = tables.pop(None)
        # Equal samples have a spread near 1e-32, from the rounding of their mean.
        differ = whole[_SPREAD].sum() > 1e-24 * whole[_OWN_SPREAD].sum()
        over_samples = bool(self._has_one_shape and differ)
        spread = _SPREAD if over_samples else _OWN_SPREAD
        units: list[tuple[int, tuple[int, ...]]] = [(-1, ())]
        parts, counts = [whole[:, :, 0]], whole[_SAMPLES, :, 0]
        for axis, table in tables.items():
            for columns in _units(table.sum(axis=1), spread):
                units.append((axis or 0, tuple(columns.tolist())))
                part = table[:, :, columns].sum(axis=2)
                parts.append(part * counts / self._samples if part.shape[1] == 1 else part)
        found = np.stack(parts, axis=2)
        golden, actual, log_error, size = self._totals
        return Snr(
            self._samples,
            over_samples,
            float(actual / golden - 1) if golden else 0.0,
            float(log_error / max(size, 1)),
            found[spread],
            found[_ERROR],
            tuple(units),
            ~found[_OUTSIDE_0_TO_1].any(axis=0),
            counts,
        )

    def _flush(self) -> None:
        if waiting := self._waiting:
            self._waiting = []
            self._measure(*map(np.concatenate, zip(*waiting, strict=True)))

    @np.errstate(all="ignore")
    def _measure(self, golden: np.ndarray, actual: np.ndarray) -> None:
        if not self._divisor:  # The squares of float64 values could overflow, or become 0.
            largest = largest_magnitude(golden) if golden.itemsize >= 8 else 1.0
            self._divisor = 1.0 if not largest or 1e-50 < largest < 1e50 else largest
        axes = column_axes(golden.shape)
        mean = golden[0] if len(golden) == 1 else (_finite(golden) / len(golden)).sum(axis=0)
        centre, moved = self._move_mean(mean, len(golden))
        sums = self._sums(*(as_columns(side, axes) for side in (golden, actual, centre[None])))
        tables = _tables(sums, golden[0].size, axes)
        for axis, table in tables.items():
            table[_SPREAD] += moved.get(axis, 0.0)
        self._keep(tables)

    def _move_mean(self, mean: np.ndarray, count: int) -> tuple[np.ndarray, _Tables]:
        """Includes `count` samples with this `mean`, and returns the mean of all samples.

        The earlier samples' spread grows when the mean moves. The second result is that growth,
        divided among the new samples.
        """
        old, before = self._mean, self._samples
        self._samples += count
        self._has_one_shape &= old is None or old.shape == mean.shape
        if old is None or not self._has_one_shape:
            self._mean = mean
            return mean, {}
        step = _finite(mean) - _finite(old)
        self._mean = _finite(old) + step * (count / self._samples)
        weight = before * count / self._samples**2
        axes = column_axes((1, *mean.shape))
        squares = as_columns(np.abs(step[None] / self._divisor) ** 2 * weight, axes).sum(axis=2)
        return self._mean, _along_axes(squares, axes)

    def _sums(self, golden: np.ndarray, actual: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Returns the rows of a table, summed over the positions of `as_columns`.

        `_OWN_SPREAD` holds the squares of the values, and the last row their plain sum.
        """
        shape = (_SAMPLES + 1, *golden.shape[:2], golden.shape[3])
        sums = np.zeros(shape, complex if golden.dtype.kind == "c" else float)
        for part in column_blocks(golden.shape):
            values = _finite(golden[part])
            sizes = np.abs(values)
            got = _finite(actual[part])
            self._totals += sizes.sum(), np.abs(got).sum(), log_errors(values, got).sum(), got.size
            rows = (
                (absolute_error(golden[part], actual[part]) / self._divisor) ** 2,
                (np.abs(values - _finite(centre[:, :, part[2]])) / self._divisor) ** 2,
                (sizes / self._divisor) ** 2,
                sizes > 0,
                (sizes > 1) | (sizes != values),
                values / self._divisor,
            )
            for number, row in enumerate(rows):
                sums[number, part[0]] += row.sum(axis=2)
        return sums

    def _keep(self, tables: _Tables) -> None:
        tables = {axis: _totals_if_wide(table) for axis, table in tables.items()}
        self._tables.append(tables)
        self._figures += sum(table.size for table in tables.values())
        if self._figures > _MOST_FIGURES:
            tables = _joined(self._tables)
            # The rows that are left hold about equally many samples each.
            ends = np.cumsum(tables[None][_SAMPLES, :, 0])
            rows = np.unique((ends - 1) * (len(ends) // 2) // ends[-1], return_index=True)[1]
            for axis, table in tables.items():
                tables[axis] = np.add.reduceat(table, rows, axis=1) if table.shape[1] > 1 else table
            self._tables, self._figures = [tables], sum(table.size for table in tables.values())


def _totals_if_wide(table: np.ndarray) -> np.ndarray:
    return table.sum(axis=1, keepdims=True) if table.shape[2] > _MOST_COLUMNS_BY_SAMPLE else table


def _layout(pair: Iterable[np.ndarray]) -> list[tuple[np.dtype, tuple[int, ...]]]:
    return [(side.dtype, side.shape[1:]) for side in pair]


def _finite(values: np.ndarray) -> np.ndarray:
    wide = widen(values)
    return wide if (is_finite := np.isfinite(wide)).all() else np.where(is_finite, wide, 0)


def _along_axes(sums: np.ndarray, axes: Iterable[int]) -> _Tables:
    """Reduces (..., axis 1, last axis) to (..., columns) for each of `axes`, and for None."""
    found: _Tables = {axis: sums.sum(axis=-2 if axis == -1 else -1) for axis in axes}
    return found | {None: sums.sum(axis=(-2, -1))[..., np.newaxis]}


def _tables(sums: np.ndarray, sample_size: int, axes: Iterable[int]) -> _Tables:
    """Turns the result of `SnrMeter._sums` into tables."""
    tables = {}
    for axis, summed in _along_axes(sums, axes).items():
        table = tables[axis] = summed.real.copy()
        squares, count = table[_OWN_SPREAD], sample_size // table.shape[2]
        own = squares - np.abs(summed[-1]) ** 2 / count
        # A single value or a constant has no spread of its own, so its magnitude is the signal.
        table[_OWN_SPREAD], table[_SAMPLES] = np.where(own > 1e-14 * squares, own, squares), 1
    if -1 in tables and sample_size > tables[-1].shape[2]:
        by_channel = tables[-1][_OWN_SPREAD].sum(axis=1, keepdims=True)
        tables[None][_OWN_SPREAD] = np.minimum(tables[None][_OWN_SPREAD], by_channel)
    return tables


def _joined(parts: list[_Tables]) -> _Tables:
    """Concatenates the samples. An axis is dropped if its size is not the same in all samples."""
    return {
        axis: _totals_if_wide(np.concatenate([part[axis] for part in parts], axis=1))
        for axis, first in parts[0].items()
        if all(axis in part and part[axis].shape[2] == first.shape[2] for part in parts)
    }


def _units(totals: np.ndarray, spread: int) -> Iterator[np.ndarray]:
    """Yields the columns of each unit, or nothing if all columns are in one unit."""
    sizes = np.sqrt(totals[spread])
    # Probabilities are one unit. A rare class is below one step of int8, and rightly becomes 0.
    is_probability = (totals[_OUTSIDE_0_TO_1] == 0) & (sizes > 0)
    sizes[is_probability] = sizes.max(where=is_probability, initial=0.0)
    if math.isfinite(sizes.max()):
        units = split_into_units(sizes, totals[_NONZERO])
        yield from (np.flatnonzero(units == unit) for unit in np.unique(units) if units.any())
