"""Functions of two values or more: arithmetic, comparisons, logic and bits."""

import numpy as np

from persistor.suite.accuracy import (
    EXACT,
    FUNCTION,
    RELATIVE,
    ROUNDED,
    Accuracy,
    summed,
)
from persistor.suite.definitions import (
    Definition,
    Variation,
    case,
    define,
)
from persistor.suite.dtypes import (
    COMMON,
    COMPLEX,
    EVERY,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    REAL,
    SIGNED,
    WIDE_FLOATS,
    WRAPPING,
    Dtypes,
)
from persistor.suite.edges import Edge
from persistor.suite.references import Reference, scipy
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    among,
    between,
    const,
    crossed,
    data,
    either_sign,
    fed,
    fraction,
    full_range,
    large,
    nonzero,
    not_finite,
    positive,
    small,
)

_NUMBERS = (*REAL, *COMPLEX)
_SPECIAL = (NAN, INF, -INF, 0.0, 1.5, -2.0)
_repeated = among(2, 1, 5)
_shifts = between(0, 7)

NOT_FINITE = case("not_finite", *crossed(_SPECIAL, _SPECIAL), on=("float32", "float16"))
ALL_SIGNS = case(
    "all_signs",
    *crossed((7, -7, 6, -6, 1, -1, 0), (2, -2, 3, -3)),
    on=(*SIGNED, *WIDE_FLOATS),
    edge=(Edge.MIXED_SIGNS, Edge.ZERO),
)
LARGE_INTEGERS = case("large", large(2, 5), large(2, 5), on=("int32", "int64", "uint32", "uint64"))
LARGE_BY_SMALL = case(
    "large_by_small", large(2, 5), nonzero(2, 5), on=("int32", "int64", "uint32", "uint64")
)
WRAPS_AROUND = case("wraps_around", full_range(3, 5), full_range(3, 5), on=WRAPPING)
FULL_RANGE = case("full_range", full_range(3, 5), full_range(3, 5), on=INTEGERS)
BY_ZERO = case(
    "by_zero", *crossed((1.5, -2.0, 0.0), (0.0, -0.0, 4.0)), edge=(Edge.ZERO, Edge.INFINITY)
)
FAR_APART = case(
    "far_apart",
    fed([1e30, -1e-20, 3e18, 1e-15, 5.0]),
    fed([1e5, 1e-10, -2e19, 1e15, 1e-9]),
    edge=(Edge.LARGE, Edge.TINY),
    accuracy=RELATIVE,
)
LARGE_QUOTIENT = case(
    "large_quotient",
    fed([1e10, -3e12, 16777215.0, 2.5e15]),
    fed([3.0, 7.0, -10.0, 0.375]),
    on=WIDE_FLOATS,
    edge=Edge.LARGE,
)
NEIGHBOURS = (
    case(
        "neighbours",
        *crossed(*[(2**24, 2**24 + 1, 2**31 - 1, 2**31 - 2, -(2**31))] * 2),
        on=INT32,
        edge=Edge.LARGE,
    ),
    case(
        "neighbours",
        *crossed(*[(1, 2**32 + 1, 2**53, 2**53 + 1, -(2**63), 2**63 - 1)] * 2),
        on=INT64,
        edge=Edge.LARGE,
    ),
    case(
        "neighbours",
        *crossed(*[(1.0, 1 + 2**-23, 1 + 2**-50, 0.0, -0.0, 1e-30)] * 2),
        on=WIDE_FLOATS,
        edge=(Edge.THRESHOLD, Edge.ZERO),
    ),
    case("top_bit", *crossed(*[(1, 127, 128, 255)] * 2), on=("uint8",), edge=Edge.LARGE),
    case(
        "top_bit",
        *crossed(*[(1, 2**31 - 1, 2**31, 2**32 - 1)] * 2),
        on=("uint32",),
        edge=Edge.LARGE,
    ),
)


def binary(
    ops: str | tuple[str, ...],
    left: Sampler,
    right: Sampler,
    reference: Reference,
    *others: Variation,
    accuracy: Accuracy = ROUNDED,
    dtypes: Dtypes = REAL,
) -> Definition:
    return define(
        ops,
        case("values", left(3, 7), right(3, 7)),
        case(
            "broadcast_both", left(3, 1, 5), right(4, 1), on=(*COMMON, "bool"), edge=Edge.BROADCAST
        ),
        case("broadcast_left", left(4), right(2, 4, 4), edge=Edge.BROADCAST),
        case("broadcast_rank_6", left(2, 1, 3, 2, 2, 2), right(2, 1, 1, 2, 1), edge=Edge.BROADCAST),
        case("constant_channels", left(2, 3, 3, 3), const(right(3)), edge=Edge.BROADCAST),
        case(
            "constant_scalar_left",
            const(left()),
            right(3, 7),
            edge=Edge.BROADCAST,
            uniform=dtypes == ("bool",),
        ),
        case("scalar_right", left(3, 7), right(), edge=Edge.BROADCAST, uniform=dtypes == ("bool",)),
        case("scalars", left(), right()),
        case("empty", left(0, 3), right(1, 3), edge=Edge.BROADCAST),
        *others,
        accuracy=accuracy,
        reference=reference,
        dtypes=dtypes,
    )


def _comparison(
    op: str, reference: Reference, *others: Variation, dtypes: Dtypes = REAL
) -> Definition:
    signs = case(
        "all_signs",
        *crossed(*[(7, -7, 2, -2, 0)] * 2),
        on=(*SIGNED, *FLOAT32),
        edge=(Edge.MIXED_SIGNS, Edge.ZERO),
    )
    return binary(
        op, _repeated, _repeated, reference, NOT_FINITE, signs, *NEIGHBOURS, *others, dtypes=dtypes
    )


def _truncated(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _divided(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _truncated(x, y) if x.dtype.kind in "iu" else x / y


# Odd quarters over whole numbers: the quotient is never near a step, in any float.
_quarters = Sampler(
    lambda bits, shape, dtype: (
        data.draw(bits, shape, dtype)
        if "int" in dtype
        else np.array(between(-20, 19).draw(bits, shape, "int32")) / 2 + 0.25
    ),
    (Edge.MIXED_SIGNS,),
)
_divisors = either_sign(among(2, 3, 5, 1, edges=()))
_mismatched = case("incompatible_shapes", data(2, 3), data(4), incompatible_shape_error=False)
_powers = between(-2, 3, integers=(0, 3))
_zero_first = case("zero_first", *crossed((0.0, 2.0), (0.0, -1.0, 3.0, INF, NAN)), edge=Edge.ZERO)
_zero_second = case(
    "zero_second",
    *crossed((0.0, -1.5, 3.0, INF, NAN), (0.0, -0.0, 2.0)),
    on=WIDE_FLOATS,
    edge=Edge.ZERO,
)
_above_one = between(1.5, 5)

OPS = [
    binary(
        ("Add", "AddV2"),
        small,
        small,
        np.add,
        NOT_FINITE,
        LARGE_INTEGERS,
        WRAPS_AROUND,
        case("long", small(1031), small(1031)),
        dtypes=EVERY,
    ),
    binary(
        "Sub", small, small, np.subtract, NOT_FINITE, LARGE_INTEGERS, WRAPS_AROUND, dtypes=_NUMBERS
    ),
    binary(
        "Mul",
        small,
        small,
        np.multiply,
        NOT_FINITE,
        LARGE_BY_SMALL,
        WRAPS_AROUND,
        FAR_APART,
        case(
            "by_constant_zero",
            fed([NAN, INF, 2.0, -1.0]),
            const([1.0, 0.0, 0.0, 3.0]),
            edge=Edge.ZERO,
        ),
        dtypes=_NUMBERS,
    ),
    binary(
        "RealDiv",
        data,
        nonzero,
        np.divide,
        NOT_FINITE,
        BY_ZERO,
        FAR_APART,
        dtypes=(*FLOATS, *COMPLEX),
    ),
    binary(
        "Div",
        data,
        nonzero,
        _divided,
        NOT_FINITE,
        ALL_SIGNS,
        BY_ZERO,
        LARGE_BY_SMALL,
        dtypes=_NUMBERS,
    ),
    binary(
        "DivNoNan",
        data,
        nonzero,
        lambda x, y: np.where(y == 0, 0, x / y),
        _zero_second,
        FAR_APART,
        case("not_finite", *crossed((NAN, INF, 1.5), (NAN, INF, -2.0))),
    ),
    binary(
        "MulNoNan", small, small, lambda x, y: np.where(y == 0, 0, x * y), NOT_FINITE, _zero_second
    ),
    binary(
        "FloorDiv",
        _quarters,
        _divisors,
        lambda x, y: np.floor(x / y) if x.dtype.kind == "f" else x // y,
        NOT_FINITE,
        ALL_SIGNS,
        BY_ZERO,
        LARGE_BY_SMALL,
        LARGE_QUOTIENT,
    ),
    binary("TruncateDiv", _quarters, _divisors, _truncated, NOT_FINITE, ALL_SIGNS, LARGE_BY_SMALL),
    binary(
        "FloorMod",
        _quarters,
        _divisors,
        np.mod,
        NOT_FINITE,
        ALL_SIGNS,
        BY_ZERO,
        LARGE_BY_SMALL,
        case("near_the_limits", full_range(3, 5), full_range(3, 5), on=("int32", "int64", "int8")),
        LARGE_QUOTIENT,
    ),
    binary(
        ("Mod", "TruncateMod"),
        _quarters,
        _divisors,
        np.fmod,
        NOT_FINITE,
        ALL_SIGNS,
        LARGE_BY_SMALL,
        LARGE_QUOTIENT,
    ),
    binary(
        "Pow",
        between(0.25, 4, integers=(-4, 4)),
        _powers,
        np.power,
        NOT_FINITE,
        case(
            "negative_base",
            *crossed((-2.0, -0.5, -1.0), (2.0, 3.0, -1.0, -2.0, 0.5, 0.0)),
            on=WIDE_FLOATS,
            edge=(Edge.MIXED_SIGNS, Edge.NAN),
        ),
        case("zeros_and_ones", *crossed((0.0, 1.0), (0.0, 2.0, -1.0, 0.5, NAN)), edge=Edge.ZERO),
        case("large", fed([3, -7, 0, 46339]), fed([19, 11, 0, 2]), on=INT32, edge=Edge.LARGE),
        case("large", fed([3, -7, 0, 11]), fed([39, 21, 0, 17]), on=INT64, edge=Edge.LARGE),
        *(
            case(f"constant_{name}", data(3, 7), exponent)
            for name, exponent in {"square": 2.0, "cube": 3.0, "root": 0.5, "inverse": -1.0}.items()
        ),
        accuracy=RELATIVE,
    ),
    binary("Maximum", data, data, np.maximum, NOT_FINITE, *NEIGHBOURS, accuracy=EXACT),
    binary("Minimum", data, data, np.minimum, NOT_FINITE, *NEIGHBOURS, accuracy=EXACT),
    binary(
        "SquaredDifference",
        small,
        small,
        lambda x, y: (x - y) ** 2,
        NOT_FINITE,
        case("close_and_large", between(1000, 1001)(9), between(1000, 1001)(9), edge=Edge.LARGE),
        accuracy=Accuracy(2),
    ),
    binary(
        "Atan2",
        data,
        data,
        np.arctan2,
        NOT_FINITE,
        case(
            "on_the_axes", *crossed(*[(0.0, -0.0, 2.0, -3.0)] * 2), on=WIDE_FLOATS, edge=Edge.ZERO
        ),
        FAR_APART,
        accuracy=FUNCTION,
    ),
    binary("Xdivy", data, nonzero, lambda x, y: np.where(x == 0, 0, x / y), _zero_first),
    binary(
        "Xlogy",
        data,
        positive,
        lambda x, y: np.where(x == 0, 0, x * np.log(y)),
        _zero_first,
        accuracy=FUNCTION,
    ),
    binary(
        "Xlog1py",
        data,
        positive,
        lambda x, y: np.where(x == 0, 0, x * np.log1p(y)),
        _zero_first,
        case("tiny", data(3), fed([1e-6, -1e-9, 1e-20]), accuracy=RELATIVE, edge=Edge.TINY),
        accuracy=FUNCTION,
    ),
    binary("Igamma", positive, positive, scipy("special.gammainc"), accuracy=FUNCTION),
    binary("Igammac", positive, positive, scipy("special.gammaincc"), accuracy=FUNCTION),
    binary("Zeta", _above_one, positive, scipy("special.zeta"), accuracy=RELATIVE),
    binary(
        "Polygamma",
        among(1, 2, 3, edges=()),
        positive,
        scipy("special.polygamma"),
        accuracy=RELATIVE,
    ),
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
        # Exactly at the tolerance, the kernel says yes and its documentation no.
        case(
            "near_tolerance",
            fed([1.0, 1.0, 1.0, 1.0]),
            fed([1.499, 1.501, 0.499, 0.501]),
            tolerance=0.5,
            edge=Edge.THRESHOLD,
        ),
        case("not_finite", *crossed(_SPECIAL, _SPECIAL)),
        reference=lambda x, y, tolerance: np.abs(x - y) < tolerance,
        dtypes=FLOATS,
    ),
    define(
        "AddN",
        case("three", (small(3, 5), small(3, 5), small(3, 5))),
        case("one", (small(3, 5),)),
        case("two_scalars", (small(), small())),
        case("eleven", tuple(small(2, 3) for _ in range(11)), on=COMMON),
        case("same_operand_twice", (small(3, 5),) * 2 + (const(small(3, 5)),)),
        case("not_finite", crossed(_SPECIAL, _SPECIAL)),
        case("large", (large(5), large(5), large(5)), on=("int32", "int64")),
        case("empty", (small(0, 3), small(0, 3))),
        accuracy=summed(2),
        reference=sum,
    ),
    define(
        "ClipByValue",
        case("scalar_limits", between(-4, 10)(3, 7), 1, 5),
        case(
            "tensor_limits",
            between(-9, 9)(3, 5),
            between(-5, -1)(3, 5),
            between(1, 5)(3, 5),
            on=COMMON,
        ),
        case("negative_limits", data(3, 7), -2.0, -0.5),
        case("not_finite", not_finite(3, 7), -1.0, 2.0),
        case("open_above", not_finite(3, 7), 0.0, INF),
        case("large", large(3, 5), -(2**58) - 1, 2**58 + 2**57 + 1, on=INT64),
        case("scalar", fed(7.5), 1.0, 5.0),
        case("empty", data(0, 3), 1.0, 5.0),
        reference=np.clip,
    ),
    define(
        "Betainc",
        case("values", positive(3, 5), positive(3, 5), fraction(3, 5)),
        case("limits", positive(3), positive(3), fed([0.0, 0.5, 1.0]), edge=Edge.THRESHOLD),
        accuracy=Accuracy(4, 0.25),
        reference=scipy("special.betainc"),
    ),
    define(
        "SigmoidGrad",
        case("values", fraction(3, 5), data(3, 5)),
        accuracy=FUNCTION,
        reference=lambda y, dy: dy * y * (1 - y),
    ),
]
