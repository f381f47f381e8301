"""Ops that sort, search or compare sets."""

from typing import Literal

import numpy as np

from persistor.suite.cases import Reference, Unordered
from persistor.suite.definitions import Definition, case, define
from persistor.suite.labels import (
    COMMON,
    FLOATS,
    INT64,
    INTEGERS,
    REAL,
    STRING,
    WIDE,
    WIDE_FLOATS,
    Edge,
)
from persistor.suite.values import INF, NAN, among, arranged, between, data, fed, last_bits
from persistor.suite.wiring import Node

_repeated = among(4, 1, 7, 2, 9)
_ascending = arranged(data, np.sort)
_ANY_ORDER = Unordered("output", axis=-1, with_outputs=("output:1",))


def _top_k(x: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    backwards = np.argsort(x[..., ::-1], axis=-1, kind="stable")[..., ::-1]
    indices = (x.shape[-1] - 1 - backwards)[..., : int(k)]
    return np.take_along_axis(x, indices, -1), indices


def _unique(x: np.ndarray, axis: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
    along = None if axis is None or not axis.size else axis.item()
    values, first, inverse, counts = np.unique(x, True, True, True, axis=along)
    order = np.argsort(first)
    return np.take(values, order, along), np.argsort(order)[inverse.ravel()], counts[order]


def _searched(side: Literal["left", "right"]) -> Reference:
    return lambda rows, values: np.stack(
        [np.searchsorted(*pair, side) for pair in zip(rows, values, strict=True)]
    )


def _bound(op: str, side: Literal["left", "right"]) -> Definition:
    return define(
        op,
        case("rows", _ascending(2, 6), data(2, 5)),
        case(
            "equal_values",
            fed([[1, 3, 3, 3, 8]]),
            fed([[3, 1, 8, 0, 9]]),
            on=COMMON,
            edge=(Edge.TIES, Edge.OUT_OF_RANGE),
        ),
        case("last_bits", arranged(last_bits, np.sort)(2, 6), last_bits(2, 5), on=WIDE),
        case("infinities", fed([[-INF, 0.0, 1.0, INF]]), fed([[INF, -INF, 3e38, -3e38]])),
        reference=_searched(side),
    )


_IN_TOP_K = {
    "values": (fed([[0.5, -1.0, 2.0, 1.5, 0.25]] * 5), fed([0, 3, 1, 4, 2]), 3),
    "ties_all_count": (fed([[1.0, 1.0, 1.0], [2.0, 1.0, 1.0], [3.0, 2.0, 1.0]]), fed([2, 2, 2]), 2),
    "target_not_finite": (
        fed([[NAN, 1.0, 0.0], [2.0, 1.0, 0.0], [INF, 1.0, 0.0]]),
        fed([0, 0, 0]),
        1,
    ),
}

OPS = [
    define(
        "TopKV2",
        case("rows", data(3, 7), 3),
        case("ties_take_lower_index", among(1, 4, 6)(3, 9), 5, on=COMMON),
        case("many_ties", among(1, 4)(70), 40),
        case("one", data(2, 3, 5), 1),
        case("whole_row", data(2, 6), 6, on=COMMON),
        case("all_negative", between(-90, -1)(2, 6), 2, on=COMMON),
        case("infinities", fed([[1.0, -INF, INF, 3e38, -2.0], [-INF, -3e38, 0.0, -1.0, -INF]]), 4),
        case(
            "neighbours",
            fed([2**53, 2**53 + 1, -(2**63), 2**32, 2**53 + 2]),
            4,
            on=INT64,
            edge=Edge.LARGE,
        ),
        case("last_bits", last_bits(2, 7), 4, on=WIDE),
        case("long", data(2, 1031), 4),
        case("rank_5", data(2, 1, 2, 2, 4), 2, edge=Edge.DEFAULTS_LEFT_OUT),
        case("unsorted", data(9), 4, sorted=False, unordered=_ANY_ORDER),
        case("none", data(2, 4), 0, edge=Edge.EMPTY),
        case("indices_only", data(3, 7), 3, then=lambda y: y.output(1)),
        case(
            "twice_first_indices_unused",
            data(2, 9),
            5,
            then=lambda y: Node("TopKV2", Node("Neg", y), 2),
        ),
        case("twice", data(2, 9), 5, then=lambda y: Node("TopKV2", y.output(0), 2)),
        case("hundreds", data(2, 1031), 300),
        reference=_top_k,
    ),
    define(
        "NthElement",
        case("rows", data(3, 7), 2),
        case("reverse", data(3, 7), 2, reverse=True),
        case("ties", _repeated(3, 7), 3),
        case("last_bits", last_bits(3, 7), 2, on=WIDE),
        reference=lambda x, n, reverse: np.sort(x)[..., -1 - n if reverse else n],
    ),
    define(
        "InTopK",
        *(case(name, scores, targets, k=k) for name, (scores, targets, k) in _IN_TOP_K.items()),
    ),
    define("InTopKV2", *(case(name, *operands) for name, operands in _IN_TOP_K.items())),
    define(
        ("Unique", "UniqueWithCounts"),
        case("first_seen_order", _repeated(12), on=(*FLOATS, *INTEGERS)),
        case("words", between(0, 4)(12), on=(*STRING, "bool"), uniform=True),
        case("all_different", data(7), uniform=True),
        case("signs", fed([3, -3, 0, -3, 2, 3, -3]), on=COMMON, edge=Edge.MIXED_SIGNS),
        case("neighbours", fed([2**53 + 1, 2**53, 1, 2**32 + 1, 2**53]), on=INT64, edge=Edge.LARGE),
        case("last_bits", last_bits(7), on=WIDE, uniform=True),
        case("empty", data(0)),
        dtypes=(*REAL, *STRING),
        reference=_unique,
    ),
    define(
        ("UniqueV2", "UniqueWithCountsV2"),
        case("rows", fed([[3, 1], [0, 2], [3, 1], [1, 3], [3, 1]]), [0], edge=Edge.TIES),
        case("columns", fed([[3, 0, 3, 1], [1, 2, 1, 3]]), [-1], edge=Edge.TIES),
        case("no_axis", _repeated(12), []),
        case("second_axis", fed([[3, 0, 3, 1], [1, 2, 1, 3]]), [1], edge=Edge.TIES),
        case("last_bits", last_bits(4, 2), [0], on=WIDE, uniform=True),
        reference=_unique,
    ),
    define(
        "ListDiff",
        case(
            "keeps_order_and_duplicates",
            fed([5, 1, 7, 5, 2, 9, 1]),
            fed([2, 8, 1]),
            edge=Edge.DUPLICATES,
        ),
        case("last_bits", last_bits(9), last_bits(3), on=WIDE),
        case("nothing_removed", data(4), fed([])),
        case("everything_removed", fed([1, 2]), fed([2, 1]), edge=Edge.EMPTY),
        case(
            "neighbours",
            fed([2**53 + 1, 2**53, 2**32 + 1, 1]),
            fed([2**53, 1]),
            on=INT64,
            edge=Edge.LARGE,
        ),
        reference=lambda x, y: (x[~np.isin(x, y)], np.flatnonzero(~np.isin(x, y))),
    ),
    define(
        "Bucketize",
        case("values", between(-9, 9)(3, 5), boundaries=[-4.5, 0.5, 2.5, 6.5]),
        case(
            "on_boundaries",
            fed([-1, 0, 1, 3, 10, 11]),
            boundaries=[0.0, 3.0, 10.0],
            on=COMMON,
            edge=Edge.THRESHOLD,
        ),
        case(
            "next_to_boundaries",
            fed([1 - 2**-24, 1.0, 3 - 2**-50, 3 + 2**-22]),
            boundaries=[1.0, 3.0],
            on=WIDE_FLOATS,
            edge=Edge.THRESHOLD,
        ),
        case(
            "beyond_int32",
            fed([2**32 + 1, 1, -(2**32) + 1]),
            boundaries=[0.0, 3.0],
            on=INT64,
            edge=Edge.LARGE,
        ),
        case("infinities", fed([-INF, 1.0, INF]), boundaries=[0.0, 3.0]),
        case("empty", data(0, 2), boundaries=[0.0]),
        reference=lambda x, boundaries: np.digitize(x, boundaries),
    ),
    _bound("LowerBound", "left"),
    _bound("UpperBound", "right"),
    define(
        "DenseToDenseSetOperation",
        *(
            case(
                name,
                fed([[5, 1, 2, 2], [7, 3, 4, 9]]),
                fed([[2, 8, 5], [9, 6, 6]]),
                set_operation=operation,
                validate_indices=name != "union",
                edge=Edge.DUPLICATES,
            )
            for name, operation in {
                "a_minus_b": "a-b",
                "b_minus_a": "b-a",
                "intersection": "intersection",
                "union": "union",
            }.items()
        ),
        case(
            "last_bits",
            last_bits(1, 5),
            last_bits(1, 2),
            set_operation="a-b",
            on=("int32", "int64"),
        ),
        uniform=True,
    ),
]
