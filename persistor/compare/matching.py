"""Pairs the rows of two tables so that as many as possible match within their tolerances.

Matching within a tolerance is not transitive, so sorting both sides is not enough: two rows whose
first values nearly tie may sort either way round. Sorting only gives the first pairs. Each row that
is left over then looks for an augmenting path, a chain of rows that can each move on to another
partner, which finds a maximum matching. A row's partners are looked up when they are needed, in a
window of the most varied column, so memory grows only with the tables.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from persistor.compare.differences import outside, widen
from persistor.compare.tolerance import EXACT, Tolerance
from persistor.errors import UsageError
from persistor.tensors import STRING, is_inexact

MOST_COMPARISONS = 10**9
"""Of values, for the rows of one sample that sorting does not pair."""
_KEY_COLUMNS = 8
_UNPAIRED = -1

_Rows = tuple[int | np.ndarray, ...]
"""An index into samples and rows."""


@dataclass(frozen=True)
class Table:
    """One tensor's part of each row. Both arrays are (sample, row, column)."""

    golden: np.ndarray
    actual: np.ndarray
    tolerance: Tolerance

    def matches(self, golden_rows: _Rows, actual_rows: _Rows) -> np.ndarray:
        pair = np.broadcast_arrays(self.golden[golden_rows], self.actual[actual_rows])
        return np.asarray(~outside(pair[0], pair[1], self.tolerance).any(axis=-1))


@dataclass(frozen=True)
class _Key:
    """One column as numbers that sort, and how far from each golden its partners can lie."""

    golden: np.ndarray
    actual: np.ndarray
    reach: np.ndarray


def best_order(tables: Sequence[Table]) -> np.ndarray:
    """For each sample and golden row, the actual row that goes with it.

    Rows without a partner are paired by rank, in which the first table counts most.
    """
    samples, rows = tables[0].golden.shape[:2]
    order = np.tile(np.arange(rows), (samples, 1))
    keys = [key for table in tables for key in _keys(table)]
    if not keys or _matched(tables, order).all():
        return order
    golden_ranks = np.lexsort([key.golden for key in reversed(keys)])
    actual_ranks = np.lexsort([key.actual for key in reversed(keys)])
    np.put_along_axis(order, golden_ranks, actual_ranks, axis=1)
    matched = _matched(tables, order)
    for sample in np.flatnonzero(~matched.all(axis=1)):
        partners = np.where(matched[sample], order[sample], _UNPAIRED)
        _Search(tables, keys, int(sample), partners).complete()
        _pair_by_rank(partners, golden_ranks[sample], actual_ranks[sample])
        order[sample] = partners
    return order


def _matched(tables: Sequence[Table], order: np.ndarray) -> np.ndarray:
    samples = np.arange(len(order))[:, np.newaxis]
    return np.logical_and.reduce([table.matches((), (samples, order)) for table in tables])


def _keys(table: Table) -> list[_Key]:
    step = max(table.golden.shape[2] // _KEY_COLUMNS, 1)
    sides = [table.golden[..., ::step], table.actual[..., ::step]]
    if table.golden.dtype == STRING:
        sides = list(np.unique(np.stack(sides), return_inverse=True)[1].reshape(2, *sides[0].shape))
    tolerance = table.tolerance if is_inexact(table.golden.dtype) else EXACT
    golden, actual = map(widen, sides)
    with np.errstate(all="ignore"):
        # Doubled, so that rounding cannot put a partner just outside the window.
        reach = 2 * tolerance.allowance(np.nan_to_num(np.abs(golden), posinf=0.0))
    return [
        _Key(golden.real[..., column], actual.real[..., column], reach[..., column])
        for column in range(golden.shape[2])
    ]


def _pair_by_rank(partners: np.ndarray, golden_ranks: np.ndarray, actual_ranks: np.ndarray) -> None:
    left_over = golden_ranks[partners[golden_ranks] == _UNPAIRED]
    partners[left_over] = actual_ranks[~np.isin(actual_ranks, partners)]


class _Search:
    """Grows the pairs of one sample, in place, to a maximum matching."""

    def __init__(
        self, tables: Sequence[Table], keys: Sequence[_Key], sample: int, partners: np.ndarray
    ) -> None:
        self._tables, self._sample, self._partners = tables, sample, partners
        self._owners = np.full(len(partners), _UNPAIRED)
        paired = np.flatnonzero(partners != _UNPAIRED)
        self._owners[partners[paired]] = paired
        windows = (_windows(key, sample) for key in keys)
        self._ranked, self._starts, self._ends = min(windows, key=lambda w: (w[2] - w[1]).sum())
        self._reached_from = np.full(len(partners), _UNPAIRED)
        self._comparisons = 0

    def complete(self) -> None:
        for row in np.flatnonzero((self._partners == _UNPAIRED) & (self._ends > self._starts)):
            self._augment(int(row))

    def _augment(self, start: int) -> None:
        """Rows that a vain search reached stay marked, since no later path can pass them."""
        queue, reached = [start], []
        for row in queue:
            found = self._new_partners(row)
            self._reached_from[found] = row
            reached.append(found)
            free = found[self._owners[found] == _UNPAIRED]
            if free.size:
                self._shift(free[0])
                self._reached_from[np.concatenate(reached)] = _UNPAIRED
                return
            queue += self._owners[found].tolist()

    def _new_partners(self, row: int) -> np.ndarray:
        found = self._ranked[self._starts[row] : self._ends[row]]
        self._comparisons += found.size
        found = found[self._reached_from[found] == _UNPAIRED]
        for table in self._tables:
            self._comparisons += found.size * table.golden.shape[2]
            found = found[table.matches((self._sample, row), (self._sample, found))]
        if self._comparisons > MOST_COMPARISONS:
            raise UsageError(
                f"compare: unordered gave up after {MOST_COMPARISONS:,} comparisons, since too "
                f"many of {len(self._partners):,} rows nearly tie. Tighten the tolerance, or "
                "name an output under `with` that tells the rows apart."
            )
        return found

    def _shift(self, free: int) -> None:
        while free != _UNPAIRED:
            row = self._reached_from[free]
            given_up = self._partners[row]
            self._partners[row], self._owners[free] = free, row
            free = given_up


def _windows(key: _Key, sample: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The actual rows by rank, and for each golden row the ranks at which its partners can be."""
    ranked = np.argsort(key.actual[sample])
    values, golden, reach = key.actual[sample][ranked], key.golden[sample], key.reach[sample]
    with np.errstate(all="ignore"):
        starts = np.searchsorted(values, golden - reach, side="left")
        return ranked, starts, np.searchsorted(values, golden + reach, side="right")
