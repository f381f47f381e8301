"""Ops on sparse and ragged tensors."""

from persistor.suite.cases import ROUNDED, summed
from persistor.suite.definitions import case, define
from persistor.suite.labels import COMMON, INT64, WIDE_FLOATS, Edge
from persistor.suite.values import data, fed, large, nan_in_first, not_finite, small

_PLACES = [[0, 1], [0, 3], [2, 0], [3, 2]]
_SPLITS = [0, 3, 3, 4, 6]


OPS = [
    define(
        "SparseToDense",
        case("matrix", fed(_PLACES), [4, 5], data(4), 0),
        case("default_value", fed(_PLACES), [4, 5], data(4), -7, on=COMMON),
        case("one_value_for_all", fed([1, 4]), [6], data(), 2),
        case("scalar_index", fed(2), [4], data(), 0),
        case("unsorted", fed(_PLACES[::-1]), [4, 5], data(4), 0, validate_indices=False),
        case("no_values", data(0, 2), [2, 3], data(0), 5),
        moves_data=True,
    ),
    define(
        "SparseFillEmptyRows",
        case("gaps", fed(_PLACES), data(4), [6, 5], 9),
        case("no_gaps", fed([[0, 1], [1, 0]]), data(2), [2, 3], 9, uniform=True),
        case("no_values", data(0, 2), data(0), [3, 2], 9),
        moves_data=True,
    ),
    define(
        "SparseReshape",
        case("regroup", fed(_PLACES), fed([4, 6]), [3, 2, 4]),
        case("inferred", fed(_PLACES), fed([4, 6]), [-1, 8], edge=Edge.NEGATIVE_INDEX),
        case("no_values", data(0, 2), fed([4, 6]), [24]),
        case(
            "large", fed([[2**20 + 1, 2**20], [3, 7]]), fed([2**21, 2**21]), [-1], edge=Edge.LARGE
        ),
        dtypes=INT64,
    ),
    define(
        "SparseTensorDenseAdd",
        case("matrix", fed(_PLACES), small(4), [4, 5], small(4, 5)),
        case("not_finite", fed(_PLACES), small(4), [4, 5], not_finite(4, 5)),
        case("large", fed(_PLACES), large(4), [4, 5], large(4, 5), on=INT64),
        accuracy=ROUNDED,
    ),
    define(
        "SparseTensorDenseMatMul",
        case("values", fed(_PLACES), small(4), [4, 5], small(5, 3)),
        case("adjoint_a", fed(_PLACES), small(4), [4, 4], small(4, 3), adjoint_a=True),
        case("adjoint_b", fed(_PLACES), small(4), [4, 4], small(4, 4), adjoint_b=True),
        case("nan_stays_in_its_row", fed(_PLACES), nan_in_first(small)(4), [4, 5], small(5, 3)),
        accuracy=summed(2),
    ),
    define(
        "RaggedTensorToTensor",
        case(
            "row_splits", [-1, -1], data(6), 9, (fed(_SPLITS),), row_partition_types=["ROW_SPLITS"]
        ),
        case(
            "cropped_and_padded",
            [5, 2],
            data(6),
            9,
            (fed(_SPLITS),),
            row_partition_types=["ROW_SPLITS"],
        ),
        case(
            "row_ids",
            -1,
            data(6),
            9,
            (5, fed([0, 0, 0, 2, 3, 3])),
            row_partition_types=["FIRST_DIM_SIZE", "VALUE_ROWIDS"],
        ),
        case(
            "two_levels",
            -1,
            data(6),
            9,
            (fed([0, 1, 4]), fed(_SPLITS)),
            row_partition_types=["ROW_SPLITS"] * 2,
        ),
        case(
            "rows_of_vectors",
            [-1, -1, 2],
            data(6, 2),
            9,
            (fed(_SPLITS),),
            row_partition_types=["ROW_SPLITS"],
        ),
        moves_data=True,
    ),
    define(
        "RaggedTensorToSparse",
        case("one_level", (fed(_SPLITS),), data(6)),
        case("two_levels", (fed([0, 1, 4]), fed(_SPLITS)), data(6, 2)),
        moves_data=True,
    ),
    define(
        "RaggedGather",
        case(
            "rows",
            (fed(_SPLITS),),
            data(6),
            fed([3, 1, 0, 3]),
            OUTPUT_RAGGED_RANK=1,
            edge=Edge.DUPLICATES,
        ),
        case(
            "matrix_of_indices",
            (fed(_SPLITS),),
            data(6),
            fed([[3, 1], [0, 2]]),
            OUTPUT_RAGGED_RANK=2,
        ),
        case(
            "two_levels", (fed([0, 1, 4]), fed(_SPLITS)), data(6), fed([1, 0]), OUTPUT_RAGGED_RANK=2
        ),
        moves_data=True,
    ),
    define(
        "RaggedRange",
        case(
            "both_directions",
            fed([2, 5, 8, 9]),
            fed([9, 5, 3, 1]),
            fed([3, 1, -2, 1]),
            edge=Edge.MIXED_SIGNS,
        ),
        case(
            "fractions",
            fed([0.1, 2.3]),
            fed([1.0, 1.0]),
            fed([0.35, -0.4]),
            on=WIDE_FLOATS,
            accuracy=summed(1),
        ),
        case("large", fed([2**53 + 1]), fed([2**53 + 7]), fed([2]), on=INT64, edge=Edge.LARGE),
        case("scalar_start_and_step", 0, fed([3, 0, 2]), 1, on=COMMON, edge=Edge.BROADCAST),
    ),
]
