"""Ops that reduce axes: sums, extremes, the indices of extremes, and cumulative sums."""

from typing import Unpack

import numpy as np

from persistor.suite.cases import (
    EXACT,
    RELATIVE,
    Accuracy,
    ArrayFunction,
    Axes,
    Reference,
    summed,
    truncated_mean,
)
from persistor.suite.definitions import Definition, Variation, case, define, extend
from persistor.suite.labels import (
    COMMON,
    COMPLEX,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    REAL,
    SIGNED,
    WIDE,
    Dtypes,
    Edge,
)
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    among,
    arranged,
    between,
    data,
    either_sign,
    fed,
    fraction,
    full_range,
    large,
    last_bits,
    small,
)

_ROWS_NOT_FINITE = [
    [NAN, 1.0, 2.0, -3.0],
    [1.0, NAN, -2.0, 3.0],
    [1.0, 2.0, 3.0, NAN],
    [INF, 1.0, -2.0, 0.5],
    [1.0, -INF, 2.0, 0.5],
    [INF, 2.0, -INF, 0.5],
    [-INF, -INF, -INF, -INF],
    [INF, INF, INF, INF],
    [0.0, INF, 1.0, 2.0],
    [1.5, 2.0, -1.0, 0.5],
]
_factors = either_sign(between(0.6, 1.5, integers=(1, 2)))
_mostly_true = among(*[True] * 7, False, edges=())
_mostly_false = among(*[False] * 7, True, edges=())

NOT_FINITE = case("not_finite", fed(_ROWS_NOT_FINITE), 1, on=FLOATS)
LARGE_INTEGERS = case("large", large(3, 5), 1, on=("int32", "int64"))
ONE_SIGN = (
    case("all_negative", between(-9, -1)(3, 5), 1, on=COMMON),
    case("all_positive", between(1, 90)(3, 5), 1, on=COMMON),
)
EMPTY_AXIS = case("empty_axis", data(3, 0), 1, on=(*COMMON, "bool"))


def _over_axes(function: ArrayFunction) -> Reference:
    def reference(x: np.ndarray, axes: np.ndarray, keep_dims: bool) -> np.ndarray:
        return function(x, axis=tuple(axes.ravel()), keepdims=keep_dims)

    return reference


def reduction(
    op: str,
    values: Sampler,
    function: ArrayFunction,
    *others: Variation,
    accuracy: Accuracy = EXACT,
    dtypes: Dtypes = REAL,
) -> Definition:
    return define(
        op,
        case("middle_axis", values(3, 4, 5), [1]),
        case("last_axis_negative", values(3, 4, 5), -1, on=(*COMMON, "bool")),
        case("first_axis_keep_dims", values(3, 4, 5), [0], keep_dims=True),
        case("unsorted_axes", values(2, 7, 3), [2, -3]),
        case("spatial_axes", values(2, 2, 3, 5), [1, 2]),
        case("spatial_axes_keep_dims", values(2, 2, 3, 5), [1, 2], keep_dims=True),
        case("channels", values(2, 3, 3, 3), [3]),
        case("negative_axes_keep_dims", values(3, 4, 5, 2), [-1, -3], keep_dims=True),
        case("other_sizes_of_one", values(1, 3, 1, 7), [1]),
        case("all_axes", values(2, 3, 4), [0, 1, 2]),
        case("all_axes_keep_dims", values(2, 3, 4), [0, 1, 2], keep_dims=True),
        case("no_axes", values(3, 4), []),
        case("axis_of_one", values(3, 1, 4), [1], edge=Edge.DEFAULTS_LEFT_OUT),
        case("rank_6", values(2, 2, 3, 1, 2, 3), [1, 3, -2]),
        case("scalar", values(), []),
        case("empty_result", values(0, 3), 1),
        *others,
        reference=_over_axes(function),
        accuracy=accuracy,
        dtypes=dtypes,
    )


def _norm(x: np.ndarray, **options: Unpack[Axes]) -> np.ndarray:
    return np.asarray(np.sqrt(np.sum(np.abs(x * 1.0) ** 2, **options)))


def _extreme(op: str, function: ArrayFunction, of_nothing: tuple[float, int]) -> Definition:
    def fold(x: np.ndarray, **options: Unpack[Axes]) -> np.ndarray:
        if x.size:
            return function(x, **options)
        return function(x, **options, initial=of_nothing[0 if x.dtype.kind == "f" else 1])

    return reduction(
        op,
        data,
        fold,
        NOT_FINITE,
        LARGE_INTEGERS,
        *ONE_SIGN,
        EMPTY_AXIS,
        case("long", data(2, 1031), 1),
        case("huge", either_sign(between(1e37, 3e38))(8, 2), 1, edge=Edge.LARGE),
    )


def _place(op: str, function: ArrayFunction) -> Definition:
    return define(
        op,
        case("middle_axis", data(3, 4, 5), 1, on=(*FLOATS, *INTEGERS)),
        case("one_of_each", fed([[False, True, False], [True, False, True]]), 0, on=("bool",)),
        case("last_axis_negative", data(3, 4, 5), -1, on=COMMON),
        case("first_axis", data(3, 4, 5), 0, edge=Edge.DEFAULTS_LEFT_OUT),
        case("vector", data(7), 0),
        case("rank_5", data(2, 3, 2, 3, 2), -2),
        case("all_negative", between(-90, -1)(4, 5), 1, on=COMMON),
        case("all_positive", between(1, 90)(4, 5), 1),
        case("long", data(3, 2500), 1),
        case("infinities", fed([[1.0, INF, -INF], [-INF, 0.0, INF], [INF, 3e38, -3e38]]), 1),
        case(
            "neighbours",
            fed([[2**53, 2**53 + 1], [2**53 + 1, 2**53], [2**32, 1]]),
            1,
            on=INT64,
            edge=Edge.LARGE,
        ),
        case(
            "neighbours",
            fed([[2**24, 2**24 + 1], [2**24 + 1, 2**24]]),
            1,
            on=("int32", "float64"),
            edge=Edge.LARGE,
        ),
        # The raw op promises nothing here, but tf.argmax and tf.argmin, which only wrap this
        # op, are documented to return the smallest index.
        case("ties_take_first", among(1, 4)(6, 7), 1, on=COMMON),
        case("ties_across_rows", among(1, 4)(7, 6), 0, on=COMMON),
        case("ties_in_long_rows", among(*range(20))(4, 200), 1),
        case(
            "only_infinities",
            fed([[-INF, -INF, -INF], [INF, INF, INF], [1.0, 3.0, 0.0]]),
            1,
            edge=Edge.TIES,
        ),
        case("last_bits", last_bits(6, 5), 1, on=WIDE),
        case("channels", data(2, 3, 3, 3), 3),
        case("other_sizes_of_one", data(1, 4, 1, 5), 1),
        case("empty_result", data(0, 3), 1),
        reference=lambda x, axis: function(x, axis),
    )


def _scan(
    op: str, values: Sampler, function: np.ufunc, accuracy: Accuracy, *others: Variation
) -> Definition:
    def reference(x: np.ndarray, axis: np.ndarray, exclusive: bool, reverse: bool) -> np.ndarray:
        rows = np.moveaxis(x, int(axis), 0)[:: -1 if reverse else 1]
        if exclusive:
            rows = np.concatenate([np.full_like(rows[:1], function.identity), rows[:-1]])
        return np.moveaxis(function.accumulate(rows)[:: -1 if reverse else 1], 0, int(axis))

    return define(
        op,
        case("middle_axis", values(2, 4, 3), 1),
        case("exclusive", values(3, 5), 1, exclusive=True, on=COMMON),
        case("reverse", values(3, 5), 0, reverse=True, on=COMMON),
        case("exclusive_reverse", values(2, 3, 5), -1, exclusive=True, reverse=True, on=COMMON),
        case("negative_axis_rank_5", values(2, 3, 1, 2, 2), -4),
        case("not_finite", fed(_ROWS_NOT_FINITE), 1),
        case("not_finite_exclusive", fed(_ROWS_NOT_FINITE), 1, exclusive=True),
        case("empty", values(3, 0), 1),
        *others,
        reference=reference,
        accuracy=accuracy,
    )


OPS = [
    # Beyond 65,536 values, an index or a count no longer fits 16 bits.
    extend(("Sum", "Max", "Min"), case("very_long", between(-99999, 99999)(2, 66001), 1, on=INT32)),
    extend("ArgMax", case("very_long", arranged(between(0, 99999), np.sort)(70001), 0, on=INT32)),
    reduction(
        "Sum",
        small,
        np.sum,
        NOT_FINITE,
        LARGE_INTEGERS,
        EMPTY_AXIS,
        case("long", fraction(2, 4099), 1, accuracy=Accuracy(4)),
        case("long", between(0, 9000)(2, 4099), 1, on=INT32),
        case("wraps_around", full_range(3, 5), 1, on=("uint8", "int8")),
        accuracy=summed(4),
        dtypes=(*REAL, *COMPLEX),
    ),
    reduction(
        "Mean",
        small,
        truncated_mean,
        NOT_FINITE,
        LARGE_INTEGERS,
        case("empty_axis", data(3, 0), 1),
        case("long", fraction(2, 4099), 1, accuracy=Accuracy(4)),
        case(
            "truncates",
            fed([[1, 2], [-1, -2], [3, 4], [-7, 0], [5, 5]]),
            1,
            on=SIGNED,
            edge=(Edge.MIXED_SIGNS, Edge.THRESHOLD),
        ),
        case("sum_overflows", between(20000, 60000)(3, 7), 1, on=("uint16",), edge=Edge.LARGE),
        case("sum_overflows", between(2**30, 2**31 - 1)(3, 7), 1, on=INT32, edge=Edge.LARGE),
        case("sum_overflows", between(90, 127)(3, 7), 1, on=("int8", "uint8"), edge=Edge.LARGE),
        accuracy=summed(1),
    ),
    reduction(
        "Prod",
        _factors,
        np.prod,
        NOT_FINITE,
        EMPTY_AXIS,
        case("zeros", fed([[0, 2, -3], [-1, -2, -4], [5, 0, 0]]), 1, on=COMMON, edge=Edge.ZERO),
        case("large", fed([[1291, 1289, 1283], [-4097, 4099, 3]]), 1, on=INT32, edge=Edge.LARGE),
        case(
            "large",
            fed([[2000003, 2000029, -2000039], [65537, 65539, 3]]),
            1,
            on=INT64,
            edge=Edge.LARGE,
        ),
        accuracy=RELATIVE,
    ),
    reduction(
        "EuclideanNorm",
        small,
        _norm,
        NOT_FINITE,
        EMPTY_AXIS,
        case("large", fed([[30000, 40000], [-500000, 1200000]]), 1, on=INT64, edge=Edge.LARGE),
        case("beyond_int32", fed([[-3_000_000_000, 0], [3, 4]]), 1, on=INT64, edge=Edge.LARGE),
        accuracy=RELATIVE,
    ),
    _extreme("Max", np.max, (-INF, -(2**31))),
    _extreme("Min", np.min, (INF, 2**31 - 1)),
    reduction("All", _mostly_true, np.all, EMPTY_AXIS, dtypes=("bool",)),
    reduction("Any", _mostly_false, np.any, EMPTY_AXIS, dtypes=("bool",)),
    _place("ArgMax", np.argmax),
    _place("ArgMin", np.argmin),
    _scan(
        "Cumsum",
        small,
        np.add,
        summed(4),
        LARGE_INTEGERS,
        case("long", between(0, 9)(70001), 0, on=INT32),
        case("long", fraction(4099), 0, accuracy=Accuracy(4)),
        case(
            "long_backwards",
            fraction(2, 1031),
            1,
            reverse=True,
            exclusive=True,
            accuracy=Accuracy(4),
        ),
        case("very_long", among(0, 0, 1, edges=())(300007), 0, accuracy=EXACT),
        case(
            "exclusive_after_large", fed([1.0, 2.0, 1e20, 3.0]), 0, exclusive=True, edge=Edge.LARGE
        ),
    ),
    _scan(
        "Cumprod",
        _factors,
        np.multiply,
        RELATIVE,
        case(
            "zeros_exclusive",
            fed([[2, 0, 3, 4], [-1, 5, 0, 0]]),
            1,
            exclusive=True,
            on=COMMON,
            edge=Edge.ZERO,
        ),
        case("large", fed([2000003, 2000029, -2000039]), 0, on=INT64, edge=Edge.LARGE),
    ),
    define(
        "L2Loss",
        case("values", small(3, 5)),
        case("scalar", small()),
        case("empty", small(0, 2)),
        case("infinity", fed([1.0, -INF])),
        case("nan", fed([1.0, NAN]), uniform=True),
        accuracy=RELATIVE,
        reference=lambda x: np.sum(x * x) / 2,
    ),
]
