"""Comparisons, boolean logic and bits."""

import numpy as np

from persistor.suite.cases import Reference
from persistor.suite.definitions import (
    NEIGHBOURS,
    NOT_FINITE,
    SPECIAL,
    Definition,
    Variation,
    binary,
    case,
    define,
)
from persistor.suite.labels import (
    EVERY,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INTEGERS,
    REAL,
    SIGNED,
    Dtypes,
    Edge,
)
from persistor.suite.values import among, between, crossed, data, fed, full_range, not_finite

_repeated = among(2, 1, 5)
_shifts = between(0, 7)
FULL_RANGE = case("full_range", full_range(3, 5), full_range(3, 5), on=INTEGERS)


def _comparison(
    op: str, reference: Reference, *others: Variation, dtypes: Dtypes = REAL
) -> Definition:
    signs = case(
        "all_signs",
        *crossed(*[(7, -7, 2, -2, 0)] * 2),
        on=(*SIGNED, *FLOAT32),
        edge=(Edge.MIXED_SIGNS, Edge.ZERO),
    )
    itself = case("with_itself", *[not_finite(3, 4)] * 2, uniform=True)
    return binary(
        op,
        _repeated,
        _repeated,
        reference,
        NOT_FINITE,
        signs,
        itself,
        *NEIGHBOURS,
        *others,
        dtypes=dtypes,
    )


_mismatched = case("incompatible_shapes", data(2, 3), data(4), incompatible_shape_error=False)

OPS = [
    _comparison("Equal", np.equal, _mismatched, dtypes=EVERY),
    _comparison("NotEqual", np.not_equal, _mismatched, dtypes=EVERY),
    _comparison("Greater", np.greater),
    _comparison("GreaterEqual", np.greater_equal),
    _comparison("Less", np.less),
    _comparison("LessEqual", np.less_equal),
    binary(
        "LogicalAnd",
        data,
        data,
        np.logical_and,
        case("truth_table", *crossed((False, True), (False, True))),
        dtypes=("bool",),
    ),
    binary(
        "LogicalOr",
        data,
        data,
        np.logical_or,
        case("truth_table", *crossed((False, True), (False, True))),
        dtypes=("bool",),
    ),
    define(
        "LogicalNot",
        case("values", data(3, 7)),
        case("scalar", data()),
        case("empty", data(0, 2)),
        dtypes=("bool",),
        reference=np.logical_not,
    ),
    binary("BitwiseAnd", data, data, np.bitwise_and, FULL_RANGE),
    binary("BitwiseOr", data, data, np.bitwise_or, FULL_RANGE),
    binary("BitwiseXor", data, data, np.bitwise_xor, FULL_RANGE),
    define(
        "Invert",
        case("values", data(3, 7)),
        case("full_range", full_range(2, 5), on=("int32", "int64", "uint8", "uint32")),
        case("scalar", data()),
        case("empty", data(0, 2)),
        reference=np.invert,
        dtypes=INTEGERS,
    ),
    # A shift that is negative, or as wide as the dtype, is left to the implementation.
    binary(
        "LeftShift",
        between(0, 15),
        between(0, 3),
        np.left_shift,
        case("drops_high_bits", full_range(3, 5), _shifts(3, 5), on=("uint8", "uint16", "uint32")),
        case("far", fed([1, 3, 5]), fed([62, 40, 32]), on=("int64", "uint64"), edge=Edge.LARGE),
        case("negative", fed([-1, -5, 7]), fed([4, 20, 27]), edge=Edge.MIXED_SIGNS),
    ),
    binary(
        "RightShift",
        data,
        between(0, 4),
        np.right_shift,
        case("full_range", full_range(3, 5), _shifts(3, 5), on=INTEGERS),
        case("far", full_range(6), between(32, 62)(6), on=("int64", "uint64")),
    ),
    define(
        "ApproximateEqual",
        case("values", _repeated(3, 7), _repeated(3, 7), tolerance=1.5),
        case(
            "default_tolerance",
            fed([1.0, 1.0, 1e3, 0.0]),
            fed([1.000004, 1.00004, 1000.004, -4e-6]),
            edge=Edge.DEFAULTS_LEFT_OUT,
        ),
        # Exactly at the tolerance, the kernel returns true but its documentation says false.
        case(
            "near_tolerance",
            fed([1.0, 1.0, 1.0, 1.0]),
            fed([1.499, 1.501, 0.499, 0.501]),
            tolerance=0.5,
            edge=Edge.THRESHOLD,
        ),
        case(
            "large_and_close",
            fed([1e6, 1e6]),
            fed([1e6 + 1e-6, 1e6 + 1e-3]),
            on=FLOAT64,
            edge=Edge.LARGE,
        ),
        case("not_finite", *crossed(SPECIAL, SPECIAL)),
        reference=lambda x, y, tolerance: np.abs(x - y) < tolerance,
        dtypes=FLOATS,
    ),
]
