"""Arithmetic ops with two or more inputs."""

import numpy as np

from persistor.suite.cases import EXACT, FUNCTION, RELATIVE, ROUNDED, Accuracy, scipy, summed
from persistor.suite.definitions import (
    NEIGHBOURS,
    NOT_FINITE,
    SPECIAL,
    Variation,
    binary,
    case,
    define,
    extend,
)
from persistor.suite.labels import (
    COMMON,
    COMPLEX,
    EVERY,
    FLOATS,
    INT32,
    INT64,
    REAL,
    SIGNED,
    WIDE_FLOATS,
    WIDE_INTEGERS,
    WRAPPING,
    Edge,
)
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    among,
    arranged,
    between,
    const,
    crossed,
    data,
    either_sign,
    fed,
    fraction,
    full_range,
    large,
    nan_in_first,
    nonzero,
    not_finite,
    positive,
    small,
)

_NUMBERS = (*REAL, *COMPLEX)
_third_of_range = arranged(full_range, lambda values: values // 3)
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


BY_CONSTANT = case("by_constant_power_of_two", data(3, 7), 4, on=INT32, edge=Edge.BROADCAST)
FRACTIONAL_DIVISORS = case(
    "fractional_divisors",
    *crossed((7.3, -7.3, 0.2, -0.2), (1.5, -2.5, 0.375)),
    on=WIDE_FLOATS,
    edge=Edge.MIXED_SIGNS,
)
NEAR_THE_LIMITS = case("near_the_limits", full_range(3, 5), _third_of_range(3, 5), on=WIDE_INTEGERS)


def _by_neutral(value: float) -> Variation:
    """Returns a test such as `x + 0`, in which removing the op would lose the broadcast shape."""
    neutral = const(np.full((2, 1, 1), value).tolist())
    return case("neutral_constant_broadcasts", data(3, 4), neutral, edge=Edge.BROADCAST)


def _truncated(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y)


def _divided(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _truncated(x, y) if x.dtype.kind in "iu" else x / y


# Odd quarters divided by whole numbers: the quotient is never close to an integer.
_quarters = Sampler(
    lambda bits, shape, dtype: (
        data.draw(bits, shape, dtype)
        if "int" in dtype
        else np.array(between(-20, 19).draw(bits, shape, "int32")) / 2 + 0.25
    ),
    (Edge.MIXED_SIGNS,),
)
_divisors = either_sign(among(2, 3, 5, 1, edges=()))
_powers = between(-2, 3, integers=(0, 3))
_zero_first = case("zero_first", *crossed((0.0, 2.0), (0.0, -1.0, 3.0, INF, NAN)), edge=Edge.ZERO)
_zero_second = case(
    "zero_second",
    *crossed((0.0, -1.5, 3.0, INF, NAN), (0.0, -0.0, 2.0)),
    on=WIDE_FLOATS,
    edge=Edge.ZERO,
)
_above_one = between(1.5, 5)
_at_zero = case("zero_and_far", positive(3), fed([0.0, 1.0, 60.0]), edge=Edge.ZERO)
_nan_second = case("nan", positive(3), nan_in_first(positive)(3))
# Runtimes have a kernel of their own for each of these ways to broadcast against an image.
_BROADCASTS = {
    "one_value": (1, 1, 1, 1),
    "batch": (2, 1, 1, 1),
    "channels": (17,),
    "batch_and_channels": (2, 1, 1, 17),
    "pixels": (2, 3, 5, 1),
    "rows": (3, 1, 1),
    "columns": (5, 1),
    "higher_rank": (1, 1, 1, 1, 1),
}
_AGAINST_IMAGE = [
    case(f"{name}_{form}", *operands, edge=(Edge.BROADCAST, Edge.WIDE))
    for name, shape in _BROADCASTS.items()
    for form, operands in {
        "right": (nonzero(2, 3, 5, 17), nonzero(*shape)),
        "left": (nonzero(*shape), nonzero(2, 3, 5, 17)),
        "constant_left": (const(nonzero(*shape)), nonzero(2, 3, 5, 17)),
    }.items()
]

OPS = [
    extend(("AddV2", "Sub", "Mul", "RealDiv", "Maximum"), *_AGAINST_IMAGE, accuracy=ROUNDED),
    binary(
        ("Add", "AddV2"),
        small,
        small,
        np.add,
        NOT_FINITE,
        LARGE_INTEGERS,
        WRAPS_AROUND,
        case("long", small(1031), small(1031)),
        _by_neutral(0),
        dtypes=EVERY,
    ),
    binary(
        "Sub",
        small,
        small,
        np.subtract,
        NOT_FINITE,
        LARGE_INTEGERS,
        WRAPS_AROUND,
        _by_neutral(0),
        dtypes=_NUMBERS,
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
        _by_neutral(1),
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
        _by_neutral(1),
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
        BY_CONSTANT,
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
        BY_CONSTANT,
        FRACTIONAL_DIVISORS,
        NEAR_THE_LIMITS,
    ),
    binary(
        "TruncateDiv",
        _quarters,
        _divisors,
        _truncated,
        NOT_FINITE,
        ALL_SIGNS,
        LARGE_BY_SMALL,
        LARGE_QUOTIENT,
        BY_CONSTANT,
        FRACTIONAL_DIVISORS,
    ),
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
        BY_CONSTANT,
        FRACTIONAL_DIVISORS,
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
        BY_CONSTANT,
        FRACTIONAL_DIVISORS,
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
        _by_neutral(1),
        case("constant_inverse_root", positive(3, 7), -0.5),
        case(
            "large_exponent",
            *crossed((-1.0, 1.0, -1.0078125, 0.9921875), (301.0, -300.0)),
            edge=Edge.LARGE,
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
        case(
            "large",
            fed([2**30 + 46339, -7, 2**24 + 1]),
            fed([2**30, 4090, 2**24]),
            on=INT32,
            edge=Edge.LARGE,
        ),
        case("large", fed([3_000_000_001, 2**60 + 3]), fed([-6, 2**60]), on=INT64, edge=Edge.LARGE),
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
    binary(
        "Igamma",
        positive,
        positive,
        scipy("special.gammainc"),
        _at_zero,
        _nan_second,
        accuracy=FUNCTION,
    ),
    binary(
        "Igammac",
        positive,
        positive,
        scipy("special.gammaincc"),
        _at_zero,
        _nan_second,
        accuracy=FUNCTION,
    ),
    binary(
        "Zeta",
        _above_one,
        positive,
        scipy("special.zeta"),
        case("nan", fed([NAN, 2.0, 3.0]), positive(3)),
        case("nan_offset", fed([2.0, 2.5, 3.0]), nan_in_first(positive)(3)),
        accuracy=RELATIVE,
    ),
    binary(
        "Polygamma",
        among(1, 2, 3, edges=()),
        positive,
        scipy("special.polygamma"),
        case("nan", fed([1, 2, 3]), nan_in_first(positive)(3)),
        accuracy=RELATIVE,
    ),
    define(
        "AddN",
        case("three", (small(3, 5), small(3, 5), small(3, 5))),
        case("one", (small(3, 5),)),
        case("two_scalars", (small(), small())),
        case("eleven", tuple(small(2, 3) for _ in range(11)), on=COMMON),
        case("same_operand_twice", (small(3, 5),) * 2 + (const(small(3, 5)),)),
        case("not_finite", crossed(SPECIAL, SPECIAL)),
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
        case("large", large(3, 5), -(2**26) - 2**25 - 1, 2**26 + 2**25 + 1, on=INT32),
        case("equal_limits", data(3, 5), 1.5, 1.5, uniform=True, edge=Edge.TIES),
        case("scalar", fed(7.5), 1.0, 5.0),
        case("empty", data(0, 3), 1.0, 5.0),
        reference=np.clip,
    ),
    define(
        "Betainc",
        case("values", positive(3, 5), positive(3, 5), fraction(3, 5)),
        case("limits", positive(3), positive(3), fed([0.0, 0.5, 1.0]), edge=Edge.THRESHOLD),
        case("nan", positive(3), positive(3), nan_in_first(fraction)(3)),
        accuracy=Accuracy(4, 0.25),
        reference=scipy("special.betainc"),
    ),
    define(
        "SigmoidGrad",
        case("values", fraction(3, 5), data(3, 5)),
        case("not_finite", fraction(3, 5), not_finite(3, 5)),
        accuracy=FUNCTION,
        reference=lambda y, dy: dy * y * (1 - y),
    ),
]
