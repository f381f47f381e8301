"""Measures the size of an output, which the default tolerance follows.

A rounding error depends on the terms that were added up, not on their sum. A value that is small
because its terms cancel therefore has the same absolute error as its larger neighbours. So the
*size* of a value is the largest magnitude in its *unit*: the columns, and the runs, whose values
are of about the same order. A price and a probability in one tensor are in two units.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.tensors import Arrays

MOST_COLUMNS = 1024
"""A longer axis holds positions, such as pixels or audio samples, and is not split into units."""

# Of the columns of one unit, about one in this many is split off by chance.
_ODDS = 1e4
_LEAST_GAP, _LIKE_RANGE = 4, 10
# A small unit may be the difference of larger terms, so its size counts as this many times larger.
# The second factor is for a unit of one value, which is near 0 by chance much more often.
_HEADROOM, _HEADROOM_OF_ONE = 5, 150
# Zeros say nothing about their size. This limit keeps a zero beside a price from accepting 1.
_LARGEST_SIZE_OF_ZEROS = 100


def column_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the axes that may hold columns: the last, and axis 1 of a channels-first tensor."""
    axes = (-1, 1) if len(shape) > 2 else (-1,)
    return tuple(axis for axis in axes if shape and 1 < shape[axis] <= MOST_COLUMNS)


def split_into_units(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the number of each column's unit. Unit 0 has the largest `sizes`.

    A unit ends at a gap in the sorted sizes that chance does not explain. Chance explains more if
    few columns lie below the gap, or if their sizes were measured on few values (`counts`).
    Columns of size 0 join the smallest unit.
    """
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    columns_below = np.arange(len(order) - 1, 0, -1)
    values_below = np.maximum(np.cumsum(counts[order][:0:-1])[::-1], 1)
    needed = np.maximum(_LEAST_GAP, 2 * len(order) / columns_below) * _ODDS ** (1 / values_below)
    is_gap = sizes[order][:-1] / needed > sizes[order][1:]
    units = np.full(len(sizes), np.count_nonzero(is_gap))
    units[order[:1]], units[order[1:]] = 0, np.cumsum(is_gap)
    return units


@dataclass(frozen=True)
class Size:
    """The size of each value of a tensor. Both arrays broadcast to the tensor's shape."""

    largest: np.ndarray
    """The largest magnitude in the value's unit."""
    with_headroom: np.ndarray
    """How large the terms that were added up to the value may have been."""


class OutputRuns:
    """One output's golden in each run or case. It is measured only when a value differs."""

    def __init__(self, goldens: Sequence[np.ndarray], has_state: bool = False) -> None:
        self.goldens, self.has_state = goldens, has_state

    def size(self, run: int) -> Size:
        golden, by_run, by_axis = self.goldens[run], *self._sizes
        sizes = by_run[:, run].reshape(2, *(1,) * golden.ndim)
        for axis, by_column in by_axis.items():
            shape = [1] * golden.ndim
            shape[axis] = -1
            sizes = np.minimum(sizes, by_column.reshape(2, *shape))
        return Size(*sizes)

    @functools.cached_property
    def _sizes(self) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The sizes of the runs, and of the columns along each axis that has several units."""
        first = self.goldens[0]
        # All the bins of a spectrum get the rounding error of the largest bin.
        axes = [
            axis
            for axis in (column_axes(first.shape) if first.dtype.kind != "c" else ())
            if all(
                g.ndim == first.ndim and g.shape[axis] == first.shape[axis] for g in self.goldens
            )
        ]
        measured = [_measure_columns(golden, axes) for golden in self.goldens]
        by_axis = {}
        for axis in axes:
            highs, lows, counts = np.stack([columns[axis] for columns in measured], axis=1)
            high, low = highs.max(axis=0), lows.max(axis=0)
            # If samples hardly differ, a column that cancels is small in all of them. It still
            # varies as much as the large columns do, which a column in a smaller unit does not.
            ranges, counts = high / 2 + low / 2, counts.sum(axis=0)
            counts[ranges >= ranges.max() / _LIKE_RANGE] = 1
            sizes = _unit_sizes(np.maximum(high, low), counts)
            if np.ptp(sizes, axis=1).any():
                by_axis[axis] = sizes
        runs = np.array([columns[None] for columns in measured])
        return self._run_sizes(runs[:, :2].max(axis=1, initial=0.0), runs[:, 2]), by_axis

    @np.errstate(all="ignore")
    def _run_sizes(self, largest: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Runs on growing ranges of inputs form one unit, so each is also held to its own size."""
        # State carries the terms of the earlier runs.
        own = np.maximum.accumulate(largest) if self.has_state else largest
        most = own * np.maximum(2, (_ODDS * len(own)) ** (1 / counts))
        most = np.where(counts > 0, np.maximum(most, np.minimum(own * _HEADROOM, 1)), np.inf)
        return np.asarray(np.minimum(_unit_sizes(largest, counts), most))


def largest_magnitude(values: np.ndarray) -> float:
    return float(_measure_columns(values, ())[None][:2].max(initial=0.0))


def _measure_columns(values: np.ndarray, axes: Sequence[int]) -> dict[int | None, np.ndarray]:
    """Returns [maximum, negated minimum, number of nonzero values] along each of `axes`, and under
    None for the whole tensor. NaN and infinities count as 0."""
    table = as_columns(values, axes)
    found = np.zeros((3, table.shape[1], table.shape[3]))
    found[:2] = -np.inf if table.size else 0.0
    for part in column_blocks(table.shape):
        with np.errstate(all="ignore"):
            block = (np.abs(table[part]) if table.dtype.kind == "c" else table[part]).astype(float)
        block[~np.isfinite(block)] = 0
        found[:2] = np.maximum(found[:2], [block.max(axis=(0, 2)), -block.min(axis=(0, 2))])
        found[2] += (block != 0).sum(axis=(0, 2))
    others: dict[int | None, tuple[int, ...]] = {None: (1, 2), 1: (2,), -1: (1,)}
    return {
        axis: np.concatenate([found[:2].max(axis=others[axis]), found[2:].sum(axis=others[axis])])
        for axis in (None, *axes)
    }


def as_columns(values: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Reshapes `values` to (samples, axis 1, positions, last axis).

    An axis that is not in `axes` is counted among the positions, and leaves a size of 1.
    """
    samples = len(values) if values.ndim > 1 else 1
    first, last = (values.shape[axis] if axis in axes else 1 for axis in (1, -1))
    return values.reshape(samples, first, values.size // max(samples * first * last, 1), last)


def column_blocks(shape: tuple[int, ...]) -> list[tuple[slice, slice, slice]]:
    """Splits the shape of `as_columns` by samples and positions, so that memory use stays small."""
    samples, first, positions, last = shape
    most = 1 << 18
    step = max(1, most // (first * last))
    together = max(1, most // max(math.prod(shape[1:]), 1))
    return [
        (slice(sample, sample + together), slice(None), slice(position, position + step))
        for sample in range(0, samples, together)
        for position in range(0, positions, step)
    ]


def _unit_sizes(largest: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the two fields of `Size` for each column or run, as rows of one array."""
    if not largest.any():
        return np.stack([largest, np.ones(len(largest))])
    units = split_into_units(largest, counts)
    sizes = np.zeros(units.max() + 1)
    np.maximum.at(sizes, units, largest)
    headroom = np.maximum(_HEADROOM, _HEADROOM_OF_ONE ** (1 / np.bincount(units, counts)))
    # The terms inside a model are typically near 1, even if its outputs are smaller.
    with np.errstate(over="ignore"):
        terms = np.minimum(sizes * headroom, max(sizes[0], 1.0))
    found = np.stack([sizes[units], terms[units]])
    return np.where(largest > 0, found, np.minimum(found, _LARGEST_SIZE_OF_ZEROS))


@dataclass(frozen=True, eq=False)
class RunContext:
    """What the rest of a fixture says about one output in one run."""

    runs: OutputRuns
    run: int
    logits: np.ndarray | None = None
    """The tensor that feeds the softmax, sigmoid or tanh at the output's end, if there is one."""
    batch: int = 0
    """The size of the first axis that all inputs share, or 0."""

    def is_about(self, golden: np.ndarray) -> bool:
        """Returns False for another tensor that inherited this output's tolerance."""
        own = self.runs.goldens[self.run]
        return golden is own or (
            own.shape == golden.shape
            and np.array_equal(own, golden, equal_nan=own.dtype.kind == "f")
        )


class GoldenRuns:
    """The golden outputs of all the runs or cases of one model."""

    def __init__(
        self, goldens: Sequence[Arrays], inputs: Arrays, behind: Mapping[str, str], has_state: bool
    ) -> None:
        batches = {len(values) for values in inputs.values() if values.ndim}
        self._batch = batches.pop() if len(batches) == 1 else 0
        self._goldens, self._behind, self._has_state = goldens, behind, has_state
        self._outputs: dict[str, tuple[OutputRuns, dict[int, int]]] = {}

    def context(self, run: int, name: str) -> RunContext | None:
        """Returns None if that run has no tensor `name`."""
        if name not in (golden := self._goldens[run]):
            return None
        if name not in self._outputs:
            having = [number for number, other in enumerate(self._goldens) if name in other]
            places = {number: place for place, number in enumerate(having)}
            goldens = [self._goldens[number][name] for number in having]
            self._outputs[name] = OutputRuns(goldens, self._has_state), places
        runs, places = self._outputs[name]
        logits = golden.get(self._behind.get(name, ""))
        return RunContext(runs, places[run], logits, self._batch)
