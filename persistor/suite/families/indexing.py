"""Ops that pick or place values by index or by condition."""

from typing import TypedDict, Unpack

import numpy as np

from persistor.suite.cases import Reference, summed
from persistor.suite.definitions import (
    Definition,
    DefinitionOptions,
    Variation,
    case,
    define,
    extend,
)
from persistor.suite.labels import (
    COMMON,
    EVERY,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    REAL,
    STRING,
    Edge,
    without,
)
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    among,
    between,
    const,
    data,
    fed,
    large,
    nan_in_first,
    small,
)
from persistor.suite.wiring import Operand

_flags = between(0, 1)


class _IndexPolicy(TypedDict, total=False):
    bad_indices_policy: str
    edge: Edge


_IGNORED: _IndexPolicy = {"bad_indices_policy": "IGNORE", "edge": Edge.OUT_OF_RANGE}
_GATHERS: dict[str, tuple[Operand, Operand]] = {
    "duplicates": (data(5, 3), fed([4, 0, 2, 4])),
    "matrix_of_indices": (data(5, 2), fed([[4, 0, 1], [2, 2, 3]])),
    "scalar_index": (data(4, 3), 2),
    "vector_of_one": (data(4, 3), [2]),
    "constant_table": (const(data(9, 4)), fed([[8, 0, 3], [5, 5, 1]])),
    "no_indices": (data(4, 3), fed([])),
}


def _gather(
    x: np.ndarray, indices: np.ndarray, axis: np.ndarray | int, batch_dims: int
) -> np.ndarray:
    axis, batch_dims = int(axis) % x.ndim, batch_dims + (indices.ndim if batch_dims < 0 else 0)
    if not batch_dims:
        return np.take(x, indices, axis)
    return np.stack(
        [_gather(*pair, axis - 1, batch_dims - 1) for pair in zip(x, indices, strict=True)]
    )


def _scattered(function: np.ufunc) -> Reference:
    def reference(x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        result = x.copy()
        inside = np.all(indices < x.shape[: indices.shape[-1]], axis=-1)
        function.at(result, tuple(indices[inside].T), updates[inside])
        return result

    return reference


def _tensor_scatter(
    op: str, values: Sampler, *others: Variation, **options: Unpack[DefinitionOptions]
) -> Definition:
    return define(
        op,
        case("elements", values(3, 4), fed([[2, 1], [0, 3], [1, 0]]), values(3)),
        case("rows", values(5, 3), [[3], [0]], values(2, 3), on=COMMON),
        case(
            "matrix_of_indices",
            values(3, 4, 2),
            fed([[[0, 1], [2, 3]], [[1, 1], [2, 0]]]),
            values(2, 2, 2),
        ),
        case("infinities", fed([1.0, INF, 3.0, -INF]), fed([[1], [2]]), fed([5.0, -INF])),
        case("large", large(5), fed([[3], [1]]), large(2), on=INT64),
        case("long", values(2100), fed([[2099], [257], [2049]]), values(3)),
        case("no_updates", values(3, 2), data(0, 1), values(0, 2)),
        case("ignores_bad_index", values(4), fed([[1], [9], [3]]), values(3), **_IGNORED),
        *others,
        **options,
    )


def _with_duplicates(values: Sampler) -> Variation:
    return case(
        "duplicates",
        values(4, 3),
        fed([[2], [0], [2], [2], [0]]),
        values(5, 3),
        on=COMMON,
        edge=Edge.DUPLICATES,
    )


_ONE_NAN = case("nan", nan_in_first(small)(4), fed([[2], [1]]), nan_in_first(small)(2))


def _select(op: str, *others: Variation, reference: Reference) -> Definition:
    return define(
        op,
        case("values", _flags(3, 5), data(3, 5), data(3, 5)),
        case("scalar_condition", fed(False), data(2, 3), data(2, 3)),
        case(
            "nan_not_taken",
            fed([True, False, True, False]),
            fed([1.0, NAN, 3.0, NAN]),
            fed([NAN, 2.0, NAN, 4.0]),
            on=FLOATS,
        ),
        case(
            "infinity_not_taken",
            fed([True, False, True, False]),
            fed([1.0, INF, 3.0, -INF]),
            fed([-INF, 2.0, INF, 4.0]),
        ),
        case("far_apart", _flags(8), between(1e20, 1e30)(8), data(8), edge=Edge.LARGE),
        case("scalars", fed(True), data(), data()),
        case("empty", _flags(0, 3), data(0, 3), data(0, 3)),
        *others,
        moves_data=True,
        dtypes=(*REAL, *STRING),
        reference=reference,
    )


def _select_rows(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(condition.T, x.T, y.T).T


def _one_hot(
    indices: np.ndarray, depth: np.ndarray, on: np.ndarray, off: np.ndarray, axis: int
) -> np.ndarray:
    return np.moveaxis(np.where(indices[..., None] == np.arange(int(depth)), on, off), -1, axis)


OPS = [
    define(
        "GatherV2",
        case("middle_axis", data(2, 5, 3), fed([[4, 0], [2, 4]]), 1, edge=Edge.DUPLICATES),
        *(case(name, *operands, 0) for name, operands in _GATHERS.items()),
        case("negative_axis", data(2, 3, 4), [3, 0, 1], -1, on=COMMON, edge=Edge.DEFAULTS_LEFT_OUT),
        case("scalar_index_last_axis", data(2, 3, 4), fed(1), 2),
        case("batch_dims_1", data(3, 5), fed([[4, 0], [1, 1], [2, 3]]), 1, batch_dims=1, on=COMMON),
        case(
            "batch_dims_1_later_axis",
            data(2, 3, 4, 2),
            fed([[3, 0, 1], [2, 2, 0]]),
            2,
            batch_dims=1,
        ),
        case("batch_dims_2", data(2, 3, 4), between(0, 3)(2, 3, 2), 2, batch_dims=2),
        case("batch_dims_one_index_each", data(3, 4, 2), fed([3, 0, 2]), 1, batch_dims=1),
        case("negative_batch_dims", data(3, 5), fed([[4, 0], [1, 1], [2, 3]]), 1, batch_dims=-1),
        case("rank_5", data(2, 2, 3, 2, 2), fed([2, 0]), -3),
        case("long", data(2100), fed([2099, 2049, 257, 0]), 0),
        case("to_scalar", data(5), fed(3), 0),
        case("negative_axis_equal_sizes", data(3, 3, 3), fed([2, 0, 1]), -2),
        case(
            "batch_dims_1_negative_axis",
            data(3, 4, 4),
            fed([[3, 0], [1, 2], [2, 2]]),
            -1,
            batch_dims=1,
        ),
        case("many_indices", const(data(300, 17)), between(0, 299)(2, 67), 0, edge=Edge.WIDE),
        moves_data=True,
        dtypes=EVERY,
        reference=_gather,
    ),
    define(
        "Gather",
        *(case(name, *operands) for name, operands in _GATHERS.items()),
        case("unvalidated", *_GATHERS["duplicates"], validate_indices=False, edge=Edge.DUPLICATES),
        moves_data=True,
        reference=lambda x, indices: x[indices],
    ),
    define(
        "GatherNd",
        case("slices", data(3, 4, 2), fed([[2, 1], [0, 3], [2, 1]]), edge=Edge.DUPLICATES),
        case("elements", data(4, 4), [[2, 1], [0, 3], [3, 0]], on=COMMON),
        case("rows", data(4, 3), fed([[3], [1]])),
        case("one_index", data(3, 4, 2), fed([2, 1])),
        case("matrix_of_indices", data(3, 4, 2), between(0, 2)(2, 3, 2)),
        case("rank_5", data(2, 3, 2, 3, 2), fed([[1, 2, 0, 1, 1], [0, 1, 1, 2, 0]])),
        case("long", data(2100, 2), fed([[2099, 1], [257, 0], [2049, 1]])),
        case("no_indices", data(3, 4), data(0, 2)),
        case("ignores_bad_index", data(3, 2), fed([[1], [7], [0]]), **_IGNORED),
        moves_data=True,
        reference=lambda x, indices: x[tuple(np.moveaxis(indices, -1, 0))],
    ),
    define(
        "ScatterNd",
        case("elements", fed([[2, 1], [0, 3], [1, 0]]), data(3), [3, 4]),
        case(
            "duplicates_add_up",
            fed([[2], [0], [2], [2]]),
            small(4, 3),
            [4, 3],
            on=COMMON,
            edge=Edge.DUPLICATES,
            accuracy=summed(2),
        ),
        case("matrix_of_indices", [[[0, 1], [2, 3]], [[1, 1], [2, 0]]], data(2, 2, 2), [3, 4, 2]),
        case("long", fed([[2099], [257], [2049]]), data(3), [2100]),
        case("no_updates", data(0, 1), data(0, 2), [3, 2]),
        case("ignores_bad_index", fed([[1], [9], [3]]), data(3), [4], **_IGNORED),
        moves_data=True,
        reference=lambda indices, updates, shape: _scattered(np.add)(
            np.zeros(shape, updates.dtype), indices, updates
        ),
    ),
    # Duplicate indices are not tested, because TensorFlow does not say which update wins.
    _tensor_scatter("TensorScatterUpdate", data, moves_data=True),
    _tensor_scatter(
        "TensorScatterAdd",
        small,
        _with_duplicates(small),
        _ONE_NAN,
        accuracy=summed(2),
        reference=_scattered(np.add),
        dtypes=(*FLOATS, *INTEGERS),
    ),
    _tensor_scatter(
        "TensorScatterSub",
        small,
        _with_duplicates(small),
        _ONE_NAN,
        accuracy=summed(2),
        reference=_scattered(np.subtract),
        dtypes=(*FLOATS, *INTEGERS),
    ),
    _tensor_scatter(
        "TensorScatterMax", data, _with_duplicates(data), reference=_scattered(np.maximum)
    ),
    _tensor_scatter(
        "TensorScatterMin", data, _with_duplicates(data), reference=_scattered(np.minimum)
    ),
    _select(
        "Select",
        case(
            "condition_picks_rows",
            fed([True, False, False]),
            data(3, 3),
            data(3, 3),
            on=COMMON,
            edge=Edge.BROADCAST,
        ),
        case(
            "condition_picks_blocks",
            fed([False, True]),
            data(2, 3, 4),
            data(2, 3, 4),
            edge=Edge.BROADCAST,
        ),
        reference=_select_rows,
    ),
    _select(
        "SelectV2",
        case(
            "condition_picks_columns",
            fed([True, False, False]),
            data(3, 3),
            data(3, 3),
            on=COMMON,
            edge=Edge.BROADCAST,
        ),
        case("all_broadcast", _flags(2, 1, 4), data(3, 1), data(4), edge=Edge.BROADCAST),
        case("constant_mask_value", _flags(3, 4), data(3, 4), -INF, edge=Edge.BROADCAST),
        case(
            "broadcast_rank_5",
            _flags(2, 1, 2, 1, 2),
            data(1, 3, 1, 2, 1),
            data(2),
            edge=Edge.BROADCAST,
        ),
        reference=np.where,
    ),
    define(
        "Where",
        case("matrix", among(0, 0, 1, 3)(3, 4)),
        case("vector", _flags(9), on=("bool",)),
        case("rank_5", _flags(2, 1, 3, 2, 2), on=("bool",)),
        case("none", among(0)(2, 3), on=("bool",), edge=Edge.EMPTY),
        case(
            "negative_and_fractions",
            fed([0.0, -0.0, -2.0, 0.25, NAN, -INF, 0.0]),
            edge=(Edge.MIXED_SIGNS, Edge.ZERO),
        ),
        case("tiny", fed([0.0, 1e-30, 0.0, -1e-20]), edge=Edge.TINY),
        case("tiny", fed([0.0, 1e-300, 0.0, -1e-50]), on=("float64",), edge=Edge.TINY),
        case("negative", fed([0, -2, 256, 0, 1]), on=INT32, edge=Edge.MIXED_SIGNS),
        case("high_bits", fed([0, 2**32, 0, -(2**40)]), on=INT64, edge=Edge.LARGE),
        dtypes=without(REAL, "float16"),
        reference=np.argwhere,
    ),
    define(
        "OneHot",
        case("vector", fed([2, 0, 3]), 4, 1, 0),
        case("on_and_off_values", fed([2, 0, 3]), 5, 7, -2, on=COMMON),
        case("far_apart_values", fed([2, 0, 1]), 3, 0.5, -1e30, edge=Edge.LARGE),
        case("infinite_off_value", fed([2, 0, 1]), 3, 0.0, -INF),
        case("large_values", fed([1, 0]), 3, 2**53 + 1, -3, on=INT64, edge=Edge.LARGE),
        case("negative_index", fed([1, -1, -3, 0]), 3, 1, 0, on=COMMON),
        case("index_beyond_depth", fed([1, 3, 7, 0]), 3, 1, 0, edge=Edge.OUT_OF_RANGE),
        case("first_axis", fed([[2, 0, 3], [1, 1, 0]]), 4, 1, 0, axis=0),
        case("middle_axis", fed([[2, 0, 1], [1, 1, 0]]), 3, 1, 0, axis=1),
        case("default_axis", fed([[2, 0, 3], [1, 1, 0]]), 4, 1, 0, edge=Edge.DEFAULTS_LEFT_OUT),
        case("int32_indices", fed([2, -1, 0], "int32"), 3, 1, 0),
        case("uint8_indices", fed([2, 200, 0], "uint8"), 3, 1, 0, edge=Edge.OUT_OF_RANGE),
        case("fractions", fed([2, 0, 1]), 3, 0.9, 0.05, on=FLOATS),
        case("nan_on_value", fed([2, 0, 1]), 3, NAN, 1.0),
        case("deep", fed([299, 257, 1]), 300, 1, 0),
        case("scalar", fed(2), 4, 1, 0),
        case("empty", fed([]), 3, 1, 0),
        reference=_one_hot,
    ),
    define(
        "DynamicPartition",
        case("rows", data(5, 2), fed([1, 0, 2, 0, 1]), num_partitions=3),
        case("elements", data(2, 3), fed([[1, 0, 1], [0, 0, 1]]), num_partitions=2),
        case("one_is_empty", data(4), fed([2, 0, 0, 2]), num_partitions=3, edge=Edge.EMPTY),
        moves_data=True,
        reference=lambda x, parts, num_partitions: tuple(
            x[parts == n] for n in range(num_partitions)
        ),
    ),
    define(
        ("DynamicStitch", "ParallelDynamicStitch"),
        case("rows", (fed([3, 0]), fed([1, 4, 2])), (data(2, 2), data(3, 2))),
        case("mixed_ranks", (4, [[0, 5], [2, 1]], [3]), (data(2), data(2, 2, 2), data(1, 2))),
        moves_data=True,
    ),
    extend(
        "DynamicStitch",
        case(
            "last_duplicate_wins",
            (fed([0, 1, 2]), fed([1, 3, 1])),
            (data(3), data(3)),
            on=COMMON,
            edge=Edge.DUPLICATES,
        ),
    ),
]
