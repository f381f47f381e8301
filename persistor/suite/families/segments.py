"""Ops that reduce rows by segment id, and ops that count values."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from persistor.suite.cases import (
    EXACT,
    RELATIVE,
    Accuracy,
    ArrayFunction,
    Reference,
    summed,
    truncated_mean,
)
from persistor.suite.definitions import Definition, Variation, case, define
from persistor.suite.labels import COMMON, INT32, INT64, WIDE_FLOATS, Edge
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    between,
    const,
    data,
    either_sign,
    fed,
    large,
    small,
)

_NOT_FINITE = [[1.0, INF], [-INF, 2.0], [3.0, 0.5], [4.0, -1.0]]
_factors = either_sign(between(0.6, 1.5, integers=(1, 3)))
_negative = between(-9, -1)
_NAN = fed([1.0, NAN, 2.0, 3.0])


def _by_segment(fold: ArrayFunction, empty: Callable[[np.dtype], ArrayLike]) -> Reference:
    def reference(x: np.ndarray, ids: np.ndarray, count: np.ndarray | None = None) -> np.ndarray:
        groups = [x[ids == n] for n in range(ids.max() + 1 if count is None else count)]
        filler = np.full(x.shape[ids.ndim :], empty(x.dtype), x.dtype)
        return np.stack([fold(group, axis=0) if len(group) else filler for group in groups])

    return reference


def _sorted(
    op: str,
    values: Sampler,
    fold: ArrayFunction,
    empty: int,
    accuracy: Accuracy,
    *others: Variation,
) -> Definition:
    return define(
        op,
        case("rows", values(6, 3), fed([0, 0, 0, 1, 2, 2]), edge=Edge.DUPLICATES),
        case("skipped_ids", values(5, 2), fed([1, 1, 4, 4, 5]), on=COMMON, edge=Edge.EMPTY),
        case("all_negative", _negative(4, 2), [0, 0, 1, 1], on=COMMON),
        case("rank_3", values(4, 2, 3), [0, 1, 1, 1]),
        case("infinities", fed(_NOT_FINITE), fed([0, 0, 1, 1])),
        *others,
        accuracy=accuracy,
        reference=_by_segment(fold, lambda _: empty),
    )


def _unsorted(
    op: str,
    values: Sampler,
    accuracy: Accuracy,
    *others: Variation,
    reference: Reference | None = None,
) -> Definition:
    return define(
        op,
        case("rows", values(6, 3), fed([2, 0, 2, 1, 0, 2]), 3, edge=Edge.DUPLICATES),
        case(
            "empty_segments",
            values(4, 2),
            fed([3, 0, 3, 1]),
            6,
            on=(*COMMON, "float64", "int64"),
            edge=Edge.EMPTY,
        ),
        case("negative_ids_are_dropped", values(5, 2), fed([1, -1, 0, -2, 1]), 2, on=COMMON),
        case("all_negative", _negative(4, 2), [1, 0, 0, 1], 2),
        case("matrix_of_ids", values(2, 3, 2), fed([[1, 0, 2], [2, 2, 0]]), 3),
        case("no_rows", values(0, 2), fed([]), 2),
        *others,
        accuracy=accuracy,
        reference=reference,
    )


def _sparse(ops: tuple[str, ...], *count: int) -> Definition:
    return define(
        ops,
        case(
            "rows",
            small(5, 3),
            fed([4, 0, 2, 2, 1, 0]),
            fed([0, 0, 0, 1, 2, 2]),
            *count,
            edge=Edge.DUPLICATES,
        ),
        case("skipped_ids", small(4, 2), fed([3, 3, 0]), fed([1, 1, 3]), *count, edge=Edge.EMPTY),
        case("vector", small(6), [5, 1, 2], [0, 0, 1], *count),
        case("nan_not_picked", _NAN, [0, 2, 3], [0, 1, 1], *count),
        case("nan_picked", _NAN, [0, 1, 3], [0, 1, 1], *count),
        case("large", large(4, 2), [3, 0, 1], [0, 0, 1], *count, on=INT64),
        case(
            "long_segment",
            small(12, 2),
            between(0, 11)(21),
            [0] * 19 + [1] * 2,
            *count,
            accuracy=summed(4),
        ),
        accuracy=summed(2),
    )


def _bincount(values: np.ndarray, size: np.ndarray, weights: np.ndarray) -> np.ndarray:
    bins = values.ravel() == np.arange(int(size))[:, None]
    return np.asarray(np.where(bins, weights.ravel() if weights.size else 1, 0).sum(axis=1))


_LARGE_FACTORS = fed([2_000_000_011, -2_000_000_033, 7])
_HEAVY_WEIGHTS = (
    case("nan_weight", fed([1, 0, 2, 1]), 3, _NAN),
    case("large_weights", fed([1, 0, 2, 1]), 3, large(4), on=INT64),
)
_WITH_NAN = case("nan", _NAN, fed([0, 0, 1, 1]))
_LARGE = case("large", large(4, 2), fed([0, 0, 1, 1]), on=("int32", "int64"))
_UNSORTED_LARGE = case("large", large(4, 2), fed([1, 0, 1, 0]), 2, on=("int32", "int64"))

OPS = [
    _sorted("SegmentSum", small, np.sum, 0, summed(2), _WITH_NAN, _LARGE),
    _sorted("SegmentMean", small, truncated_mean, 0, summed(1), _WITH_NAN, _LARGE),
    _sorted(
        "SegmentProd",
        _factors,
        np.prod,
        1,
        RELATIVE,
        _WITH_NAN,
        case("large", _LARGE_FACTORS, fed([0, 0, 1]), on=INT64, edge=Edge.LARGE),
    ),
    _sorted("SegmentMax", data, np.max, 0, EXACT, _LARGE),
    _sorted("SegmentMin", data, np.min, 0, EXACT, _LARGE),
    _unsorted(
        "UnsortedSegmentSum",
        small,
        summed(2),
        _UNSORTED_LARGE,
        case("nan", _NAN, fed([1, 0, 1, 2]), 3),
        reference=_by_segment(np.sum, lambda _: 0),
    ),
    _unsorted(
        "UnsortedSegmentProd",
        _factors,
        RELATIVE,
        case("nan", _NAN, fed([1, 0, 1, 2]), 3),
        case("large", _LARGE_FACTORS, fed([1, 1, 0]), 2, on=INT64, edge=Edge.LARGE),
        reference=_by_segment(np.prod, lambda _: 1),
    ),
    _unsorted("UnsortedSegmentMax", data, EXACT, _UNSORTED_LARGE),
    _unsorted("UnsortedSegmentMin", data, EXACT, _UNSORTED_LARGE),
    _sparse(("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")),
    _sparse(
        (
            "SparseSegmentSumWithNumSegments",
            "SparseSegmentMeanWithNumSegments",
            "SparseSegmentSqrtNWithNumSegments",
        ),
        5,
    ),
    define(
        "Bincount",
        case("weights", between(0, 4)(11), 6, small(11), edge=Edge.DUPLICATES),
        case("no_weights", fed([1, 1, 4, 0, 1, 4]), 5, const([]), on=COMMON),
        case(
            "values_beyond_size",
            fed([1, 7, 2, 3, 1]),
            3,
            const([]),
            on=INT32,
            edge=Edge.OUT_OF_RANGE,
        ),
        case("empty", fed([]), 3, const([]), on=INT32),
        *_HEAVY_WEIGHTS,
        accuracy=summed(2),
        reference=_bincount,
    ),
    define(
        "DenseBincount",
        case("weights", between(0, 4)(11), 6, small(11), edge=Edge.DUPLICATES),
        case("rows", fed([[1, 1, 3], [0, 2, 9]]), 4, const([]), on=COMMON, edge=Edge.OUT_OF_RANGE),
        case("rows_with_weights", between(0, 3)(2, 5), 4, small(2, 5)),
        case("binary", fed([[1, 1, 3], [0, 2, 2]]), 4, const([]), binary_output=True, on=COMMON),
        *_HEAVY_WEIGHTS,
        accuracy=summed(2),
    ),
    define(
        "HistogramFixedWidth",
        case("values", fed([1, 3, 5, 5, 9, 11, 13, 15, 15, 15]), [0, 16], 4),
        case(
            "outside_and_on_edges",
            fed([-3.0, 0.0, 1.0, 2.0, 2.0, 4.0, 9.0]),
            [0.0, 4.0],
            4,
            edge=(Edge.THRESHOLD, Edge.OUT_OF_RANGE),
        ),
        case(
            "next_to_edges",
            fed([1 - 2**-20, 2 - 2**-40, 2 + 2**-20, 2.5]),
            [0.0, 4.0],
            4,
            on=WIDE_FLOATS,
            edge=Edge.THRESHOLD,
        ),
        case(
            "large",
            fed([2**33, 3 * 2**33, 3 * 2**33 + 5]),
            [0, 2**35],
            2,
            on=INT64,
            edge=Edge.LARGE,
        ),
    ),
]
