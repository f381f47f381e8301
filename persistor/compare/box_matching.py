"""Pairs one sample's golden boxes with its actual boxes, each at most once.

Taking the best overlap first is not enough: of two boxes that nearly coincide, one may take the
only partner that the other could have. So each box that counts looks for an augmenting path among
the acceptable pairs, first from the golden's side and then from the other. Boxes that are left over
are paired by their overlap alone, to say how near they came.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from persistor.compare.agreement import reaches

UNPAIRED = -1

Rows = int | np.ndarray
Relation = Callable[[Rows, Rows], np.ndarray]
"""Of golden rows and actual rows, which are broadcast against each other."""


def box_ious(golden: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Of corners on the last axis. 0 for a box without an area."""
    one, other = np.moveaxis(golden, -1, 0), np.moveaxis(actual, -1, 0)
    lows, highs = map(np.maximum, one[:2], other[:2]), map(np.minimum, one[2:], other[2:])
    with np.errstate(all="ignore"):
        both = _area(*lows, *highs)
        ious = both / (_area(*one) + _area(*other) - both)
    return np.where(np.isfinite(ious), ious, 0.0)


def _area(left: np.ndarray, top: np.ndarray, right: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(right - left, 0.0) * np.maximum(bottom - top, 0.0))


def has_area(corners: np.ndarray) -> np.ndarray:
    return box_ious(corners, corners) > 0


@dataclass(frozen=True)
class _Side:
    counts: np.ndarray
    """For each box, whether it needs a partner."""
    partners: np.ndarray

    def unpaired(self) -> list[int]:
        return [int(row) for row in np.flatnonzero(self.counts & (self.partners == UNPAIRED))]


def pair_boxes(
    golden_counts: np.ndarray,
    actual_counts: np.ndarray,
    overlap: Relation,
    is_alike: Relation,
    threshold: float,
) -> np.ndarray:
    """The actual row for each golden row. A box that does not count may still be a partner."""
    golden, actual = (_Side(c, np.full(len(c), UNPAIRED)) for c in (golden_counts, actual_counts))
    views = [(golden, actual, overlap, is_alike)]
    views.append((actual, golden, lambda a, g: overlap(g, a), lambda a, g: is_alike(g, a)))
    for view in views:
        _pair_acceptable(*view, threshold)
    for own, other, overlaps, _ in views:
        _pair_left_over(own, other, overlaps)
    return golden.partners


def _pair_acceptable(
    own: _Side, other: _Side, overlap: Relation, is_alike: Relation, threshold: float
) -> None:
    reached_from = np.full(len(other.partners), UNPAIRED)
    for start in own.unpaired():
        queue, reached = [start], []
        for row in queue:
            found = np.flatnonzero(reached_from == UNPAIRED)
            ious = overlap(row, found)
            near = reaches(ious, threshold)
            found = found[near][np.argsort(-ious[near], kind="stable")]
            found = found[is_alike(row, found)]
            reached_from[found] = row
            reached.append(found)
            owners = other.partners[found]
            free = found[(owners == UNPAIRED) | ~own.counts[owners]]
            if free.size:
                _shift(own, other, reached_from, int(free[0]))
                # After a vain search they stay marked, since no later path can pass them.
                reached_from[np.concatenate(reached)] = UNPAIRED
                break
            queue += owners.tolist()


def _shift(own: _Side, other: _Side, reached_from: np.ndarray, free: int) -> None:
    if (displaced := other.partners[free]) != UNPAIRED:
        own.partners[displaced] = UNPAIRED
    while free != UNPAIRED:
        row = reached_from[free]
        given_up = own.partners[row]
        own.partners[row], other.partners[free] = free, row
        free = given_up


def _pair_left_over(own: _Side, other: _Side, overlap: Relation) -> None:
    def nearest(row: int) -> tuple[float, int]:
        free = np.flatnonzero(other.partners == UNPAIRED)
        ious = overlap(row, free)
        return (float(ious.max()), int(free[ious.argmax()])) if free.size else (0.0, UNPAIRED)

    for row in sorted(own.unpaired(), key=lambda row: -nearest(row)[0]):
        iou, partner = nearest(row)
        if iou > 0:
            own.partners[row], other.partners[partner] = partner, row
