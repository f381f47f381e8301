"""Pairs golden rows with actual rows, for `compare: unordered` and for boxes.

Two rows *match* if they are close enough to pass. Matching is not transitive, so sorting both sides
is not enough: two rows that nearly tie may sort either way. The task is a maximum bipartite
matching, which is found in three steps. Each step works on the rows that are still unpaired:

1. `pair_sorted` groups the rows on a grid, and pairs each group in sorted order.
2. `pair_nearest` offers each row its nearest neighbours, from a k-d tree.
3. `complete` looks for an *augmenting path* from each row: a chain of paired rows that can each
   move to another partner, and that ends at a free row. Only this step is needed for correctness.

No step lists all the matching pairs, which SciPy's assignment functions would need: n equal rows
have n * n of them. Memory use is therefore proportional to the number of rows.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from persistor.errors import UsageError

if TYPE_CHECKING:
    from scipy.spatial import KDTree

UNPAIRED = -1
MOST_COMPARISONS = 10**9
"""Step 3 of the pairing raises UsageError after it has compared this many values."""

_NEIGHBOURS = 4
# A grid cell is this many times the typical reach, so that few pairs lie across a border.
_CELL = 2
# Coordinates are clipped to this range, so that NaN, infinities and overflow cannot reach the tree.
_LIMIT = 1e100
_HALF = np.uint64(32)
# Pairs are scored in blocks of this many values, which fit in the CPU's cache.
_BLOCK = 1 << 15


@dataclass(frozen=True)
class RowSpace:
    """The rows of both sides as points, so that a row's possible partners can be looked up.

    `left` and `right` are the two sides. A right row can match left row i only if none of its
    coordinates differs by more than `radii[i]`.
    """

    left: np.ndarray
    right: np.ndarray
    radii: np.ndarray
    sort_column: int
    score: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Scores pairs of (left, right) row indices. 0 means no match, and higher is better."""
    row_size: int
    """The number of values that `score` reads for each row."""

    def scores(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        found, step = np.zeros(len(rows)), max(_BLOCK // max(self.row_size, 1), 1)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            found[part] = self.score(rows[part], others[part])
        return found


def row_space(
    left: np.ndarray,
    right: np.ndarray,
    reach: np.ndarray,
    score: Callable[[np.ndarray, np.ndarray], np.ndarray],
    row_size: int,
) -> RowSpace:
    """Builds a RowSpace. `reach[i, j]` is how far a match may be from `left[i, j]`.

    Each column is divided by its typical reach, so that one radius suits all columns.
    """
    reach = np.nan_to_num(reach, nan=_LIMIT).clip(0, 2 * _LIMIT)
    typical = [np.median(c[c > 0]) if c.any() else 0.0 for c in reach[:: len(reach) // 999 + 1].T]
    # Division by a power of two is exact.
    scale = np.exp2(np.ceil(np.log2(np.maximum(typical, 1 / _LIMIT))))
    left, right = (
        np.nan_to_num(side, nan=_LIMIT).clip(-_LIMIT, _LIMIT) / scale for side in (left, right)
    )
    spread = left.max(axis=0, initial=-np.inf) - left.min(axis=0, initial=np.inf)
    sort_column = int(np.argmax(np.where(reach.any(axis=0), spread, -1.0)))
    return RowSpace(left, right, (reach / scale).max(axis=1), sort_column, score, row_size)


@dataclass(frozen=True)
class Matching:
    """Pairs of rows. `of_left[i]` is the right row paired with left row i, or UNPAIRED."""

    of_left: np.ndarray
    of_right: np.ndarray

    @classmethod
    def empty(cls, left_rows: int, right_rows: int) -> "Matching":
        return cls(np.full(left_rows, UNPAIRED), np.full(right_rows, UNPAIRED))

    def flipped(self) -> "Matching":
        """Returns a view of the same pairs with the sides exchanged."""
        return Matching(self.of_right, self.of_left)

    def add(self, rows: np.ndarray, partners: np.ndarray) -> None:
        self.of_left[rows], self.of_right[partners] = partners, rows

    def unpaired(self, required: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of (unpaired left rows that are `required`, unpaired right rows)."""
        rows = np.flatnonzero(required & (self.of_left == UNPAIRED))
        return rows, np.flatnonzero(self.of_right == UNPAIRED)


def pair_sorted(matching: Matching, space: RowSpace, required: np.ndarray) -> None:
    """Pairs rows in sorted order within each grid cell. This is fast, even with equal rows."""
    rows, free = matching.unpaired(required)
    if not (rows.size and free.size):
        return
    (left, left_cells), (right, right_cells) = (
        _sorted_by_cell(points, numbers, space.sort_column)
        for points, numbers in ((space.left, rows), (space.right, free))
    )
    rank_in_cell = np.arange(len(left)) - np.searchsorted(left_cells, left_cells)
    places = np.minimum(np.searchsorted(right_cells, left_cells) + rank_in_cell, len(right))
    is_in_cell = places < np.searchsorted(right_cells, left_cells, side="right")
    left, right = left[is_in_cell], right[places[is_in_cell]]
    matches = space.scores(left, right) > 0
    matching.add(left[matches], right[matches])


def _sorted_by_cell(
    points: np.ndarray, rows: np.ndarray, sort_column: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `rows` sorted by grid cell and `sort_column`, and the hash of each row's cell."""
    cells = np.round(points[rows] / _CELL) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
    cells[:, sort_column] = 0
    hashes = np.zeros(len(rows), np.uint64)
    for column in cells.view(np.uint64).T:
        hashes = (hashes ^ column ^ (column >> _HALF)) * np.uint64(0x9E3779B97F4A7C15)
    order = np.argsort(points[rows, sort_column])
    # Each key holds a cell's hash and then a rank. One plain sort is much faster than a stable one.
    keys = np.sort(hashes[order] >> _HALF << _HALF | np.arange(len(rows), dtype=np.uint64))
    return rows[order[keys.astype(np.uint32)]], keys >> _HALF


def pair_nearest(matching: Matching, space: RowSpace, required: np.ndarray) -> None:
    """Pairs each left row with its best free neighbour. In a conflict, the best score wins."""
    rows, free = matching.unpaired(required)
    while rows.size and free.size:
        picks, scores, _ = _best_neighbours(space, rows, free)
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
        winners = order[np.unique(picks[order], return_index=True)[1]]
        matching.add(rows[winners], picks[winners])
        if 10 * len(winners) <= len(order):
            return  # The rows keep picking the same neighbours, so more rounds would gain little.
        rows = rows[(scores > 0) & (matching.of_left[rows] == UNPAIRED)]
        free = free[matching.of_right[free] == UNPAIRED]


def _best_neighbours(
    space: RowSpace, rows: np.ndarray, among: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns three arrays over `rows`: best neighbour, its score, and whether more are near."""
    radii = space.radii[rows]
    distances, places = _tree(space.right[among]).query(
        space.left[rows], _NEIGHBOURS, p=np.inf, distance_upper_bound=radii.max() * 2 + 1 / _LIMIT
    )
    is_near = distances <= radii[:, np.newaxis]
    neighbours = among[np.where(is_near, places, 0)]
    scores = np.zeros(is_near.shape)
    scores[is_near] = space.scores(np.repeat(rows, is_near.sum(axis=1)), neighbours[is_near])
    best = np.arange(len(rows)), scores.argmax(axis=1)
    return neighbours[best], scores[best], is_near[:, -1]


def _tree(points: np.ndarray) -> "KDTree":
    from scipy.spatial import KDTree  # It is slow to import, and step 1 often pairs every row.

    return KDTree(points, balanced_tree=False)


def complete(matching: Matching, space: RowSpace, required: np.ndarray) -> None:
    """Pairs as many `required` left rows as possible, by moving other rows to new partners.

    Right rows never lose their partner. A left row that is not required may lose its partner.
    """
    rows, _ = matching.unpaired(required)
    everything = np.arange(len(matching.of_right))
    if not (rows.size and everything.size):
        return
    _, scores, has_more = _best_neighbours(space, rows, everything)
    search = _PathSearch(matching, space, required)
    for row in rows[(scores > 0) | has_more].tolist():
        search.augment(row)


class _Candidates:
    def __init__(self, space: RowSpace, rows: np.ndarray) -> None:
        self._space, self.rows = space, rows

    @functools.cached_property
    def _tree(self) -> "KDTree":
        return _tree(self._space.right[self.rows])

    def near(self, row: int) -> np.ndarray:
        point, radius = self._space.left[row], self._space.radii[row]
        return self.rows[np.array(self._tree.query_ball_point(point, radius, p=np.inf), np.intp)]


class _PathSearch:
    """A breadth-first search for augmenting paths.

    A right row is *reached* once a search has found a left row that matches it. The rows that a
    failed search reached stay marked, because no later path can pass through them.
    """

    def __init__(self, matching: Matching, space: RowSpace, required: np.ndarray) -> None:
        self._matching, self._space, self._required = matching, space, required
        self._reached_from = np.full(len(matching.of_right), UNPAIRED)
        self._candidates = _Candidates(space, np.arange(len(matching.of_right)))
        self._comparisons = 0

    def augment(self, start: int) -> None:
        """Pairs the left row `start`, if moving other rows to new partners can free a match."""
        candidates, reached = self._candidates, []
        for found in self._explore(start):
            reached.append(found)
            owners = self._matching.of_right[found]
            free = found[(owners == UNPAIRED) | ~self._required[owners]]
            if free.size:
                self._move_along_path(int(free[0]))
                self._reached_from[np.concatenate(reached)] = UNPAIRED
                self._candidates = candidates
                return

    def _explore(self, start: int) -> Iterator[np.ndarray]:
        """Yields the unreached right rows that match each visited left row, the best first."""
        queue, repeats = [start], 0
        for row in queue:
            near = self._candidates.near(row)
            found = near[self._reached_from[near] == UNPAIRED]
            self._count(near.size + found.size * self._space.row_size)
            repeats += near.size - found.size
            if found.size:
                scores = self._space.scores(np.full(found.size, row), found)
                found = found[np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]]
                self._reached_from[found] = row
                yield found
                queue += self._matching.of_right[found].tolist()
            if repeats > len(self._candidates.rows):
                # Without this, each of n equal rows would look up all the others again.
                unreached = np.flatnonzero(self._reached_from == UNPAIRED)
                self._candidates, repeats = _Candidates(self._space, unreached), 0

    def _move_along_path(self, free: int) -> None:
        of_left, of_right = self._matching.of_left, self._matching.of_right
        if (displaced := of_right[free]) != UNPAIRED:
            of_left[displaced] = UNPAIRED
        while free != UNPAIRED:
            row = self._reached_from[free]
            given_up = of_left[row]
            of_left[row], of_right[free] = free, row
            free = given_up

    def _count(self, comparisons: int) -> None:
        self._comparisons += comparisons
        if self._comparisons > MOST_COMPARISONS:
            raise UsageError(
                f"pairing the rows gave up after {MOST_COMPARISONS:,} comparisons, because too "
                f"many of the {len(self._required):,} rows are nearly equal. Tighten the "
                "tolerance, or set its option `with` to an output that tells the rows apart."
            )
