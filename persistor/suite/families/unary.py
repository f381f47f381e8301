"""Functions of one value: arithmetic, rounding, the math library and activations."""

import numpy as np

from persistor.suite.cases import EXACT, FUNCTION, RELATIVE, ROUNDED, Accuracy, Reference, scipy
from persistor.suite.definitions import Definition, Variation, case, define
from persistor.suite.labels import (
    COMMON,
    COMPLEX,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    REAL,
    SIGNED,
    WIDE_FLOATS,
    Dtypes,
    Edge,
)
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    Values,
    between,
    data,
    fed,
    full_range,
    nonzero,
    not_finite,
    off_steps,
    positive,
    small,
)
from persistor.suite.wiring import Node

_NUMBERS = (*REAL, *COMPLEX)
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _both_signs(*magnitudes: float) -> Values:
    return fed([sign * magnitude for magnitude in magnitudes for sign in (-1, 1)])


_wide = between(-7, 7, integers=(-100, 100))
_inside_one = between(-0.97, 0.97)

# Values for which exp(x), exp(2x) or x * x overflows, in each float dtype.
LARGE = (
    case(
        "large",
        _both_signs(9.5, 20, 45.5, 87, 120, 400, 1e3, 1e10, 1e30),
        on=WIDE_FLOATS,
        edge=Edge.LARGE,
    ),
    case("large", _both_signs(6.5, 10, 20, 300, 6e4), on=("float16",), edge=Edge.LARGE),
)
LARGE_POSITIVE = case("large", fed([300.5, 7e4, 3e9, 1e20, 1e36]), on=WIDE_FLOATS, edge=Edge.LARGE)
TINY = case(
    "tiny",
    _both_signs(1e-3, 2e-5, 3e-8, 1e-12, 1e-18, 1e-30),
    on=WIDE_FLOATS,
    edge=Edge.TINY,
    accuracy=RELATIVE,
)
TINY_POSITIVE = case(
    "tiny",
    fed([1e-3, 2e-7, 3e-11, 1e-15, 1e-30]),
    on=WIDE_FLOATS,
    edge=Edge.TINY,
    accuracy=RELATIVE,
)
MANY_TURNS = case("many_turns", _both_signs(10.5, 100.25, 1000.5, 12345.5), edge=Edge.LARGE)
ZEROS_AND_ONES = case("zeros_and_ones", fed([0.0, -0.0, 1.0, -1.0, 0.5]), edge=Edge.ZERO)
OUTSIDE_DOMAIN = case("outside_domain", fed([-5.0, -1.5, -0.5, 0.5, 1.5, 5.0]), edge=Edge.NAN)
FULL_RANGE = case("full_range", full_range(2, 5), on=("int32", "int64", "uint8", "uint32"))
STEPS = (
    case("halves", _both_signs(0.5, 1.5, 2.5, 3.5, 4.5, 100.5), on=FLOATS, edge=Edge.THRESHOLD),
    case("whole_numbers", _both_signs(0.0, 1.0, 2.0, 7.0), edge=Edge.THRESHOLD),
    # The neighbours of 0.5 and of 1 in float32, which floor(x + 0.5) or an epsilon gets wrong.
    case(
        "next_to_steps",
        _both_signs(0.5 - 2**-25, 0.5 + 2**-24, 1 - 2**-24, 1 + 2**-23, 2**-60),
        on=WIDE_FLOATS,
        edge=Edge.THRESHOLD,
    ),
    case(
        "beyond_integers",
        _both_signs(2**23 + 1, 2**31 + 0.75, 2**52 + 1, 1e19, 1e30),
        on=WIDE_FLOATS,
        edge=Edge.LARGE,
    ),
)


def unary(
    ops: str | tuple[str, ...],
    domain: Sampler,
    reference: Reference,
    *others: Variation,
    accuracy: Accuracy = FUNCTION,
    dtypes: Dtypes = REAL,
    lowest: float = -INF,
) -> Definition:
    return define(
        ops,
        case("values", domain(3, 7)),
        case("scalar", domain()),
        case("empty", domain(2, 0, 3)),
        case("long_rank_6", domain(1, 1, 1, 1, 1, 1031)),
        case(
            "not_finite",
            fed([NAN, 0.75, INF, 1.5, lowest, -0.5, NAN, 0.25, 2.0]),
            on=("float32", "float16"),
        ),
        *others,
        accuracy=accuracy,
        reference=reference,
        dtypes=dtypes,
    )


def _predicate(op: str, reference: Reference) -> Definition:
    return define(
        op,
        case("values", not_finite(3, 7)),
        case("extremes", fed([3.4e38, -3.4e38, 0.0, 1.2e-38, NAN, INF, -INF]), edge=Edge.LARGE),
        case("beyond_float32", fed([1e300, -1e300, NAN, INF, -INF]), on=FLOAT64, edge=Edge.LARGE),
        case("scalar", fed(NAN)),
        case("empty", data(0, 3)),
        reference=reference,
    )


def _relu6(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(x, 0, 6))


def _elu(x: np.ndarray, factor: float = 1) -> np.ndarray:
    return np.where(x < 0, factor * np.expm1(x), x)


def _leaky_relu(x: np.ndarray, alpha: float) -> np.ndarray:
    return np.where(x > 0, x, x * float(np.float32(alpha)))


def _reciprocal_of(result: Node) -> Node:
    """Returns 1 / `result`, which turns 0 and -0 into infinities that a comparison tells apart."""
    return Node("Reciprocal", result)


OPS = [
    unary(
        "Abs",
        data,
        np.abs,
        ZEROS_AND_ONES,
        FULL_RANGE,
        *LARGE,
        case("negative_zero", fed([-0.0, 0.0, -2.0]), then=_reciprocal_of, edge=Edge.ZERO),
        accuracy=EXACT,
    ),
    unary(
        "Neg",
        data,
        np.negative,
        FULL_RANGE,
        case("negative_zero", fed([-0.0, 0.0, -2.0]), then=_reciprocal_of, edge=Edge.ZERO),
        accuracy=EXACT,
        dtypes=_NUMBERS,
    ),
    unary(
        "Sign",
        data,
        np.sign,
        ZEROS_AND_ONES,
        TINY,
        FULL_RANGE,
        case(
            "beyond_float32", _both_signs(1e-300, 1e300), on=FLOAT64, edge=(Edge.TINY, Edge.LARGE)
        ),
        case("zero", fed([-3, 0, 4, 0]), on=SIGNED, edge=Edge.ZERO),
        accuracy=EXACT,
    ),
    unary(
        "Square",
        small,
        np.square,
        case("large", fed([46339, -4097, 30001]), on=INT32, edge=Edge.LARGE),
        case("large", fed([3_000_000_001, -94906267]), on=INT64, edge=Edge.LARGE),
        accuracy=ROUNDED,
        dtypes=_NUMBERS,
    ),
    unary(
        ("Reciprocal", "Inv"),
        nonzero,
        np.reciprocal,
        ZEROS_AND_ONES,
        TINY,
        accuracy=ROUNDED,
        dtypes=(*FLOATS, *COMPLEX),
    ),
    unary(
        "Sqrt",
        positive,
        np.sqrt,
        ZEROS_AND_ONES,
        LARGE_POSITIVE,
        TINY_POSITIVE,
        accuracy=ROUNDED,
        dtypes=_NUMBERS,
    ),
    unary(
        "Rsqrt",
        positive,
        lambda x: 1 / np.sqrt(x),
        ZEROS_AND_ONES,
        LARGE_POSITIVE,
        TINY_POSITIVE,
        accuracy=RELATIVE,
    ),
    unary("Floor", off_steps, np.floor, *STEPS, accuracy=EXACT),
    unary("Ceil", off_steps, np.ceil, *STEPS, accuracy=EXACT),
    unary("Rint", off_steps, np.rint, *STEPS, accuracy=EXACT),
    unary("Round", off_steps, np.round, *STEPS, FULL_RANGE, accuracy=EXACT),
    unary(
        "Exp",
        data,
        np.exp,
        *LARGE,
        ZEROS_AND_ONES,
        case("near_overflow", fed([80.0, 88.25, 88.625, 89.0]), accuracy=RELATIVE, edge=Edge.LARGE),
        case("small_results", between(-80, -10)(9), accuracy=RELATIVE, edge=Edge.TINY),
        dtypes=_NUMBERS,
    ),
    unary("Expm1", data, np.expm1, *LARGE, TINY),
    unary("Log", positive, np.log, ZEROS_AND_ONES, LARGE_POSITIVE, TINY_POSITIVE, dtypes=_NUMBERS),
    unary(
        "Log1p", between(-0.9, 4), np.log1p, ZEROS_AND_ONES, OUTSIDE_DOMAIN, LARGE_POSITIVE, TINY
    ),
    unary("Sin", _wide, np.sin, MANY_TURNS, TINY),
    unary("Cos", _wide, np.cos, MANY_TURNS, ZEROS_AND_ONES),
    unary("Tan", between(-1.4, 1.4), np.tan, MANY_TURNS, TINY),
    unary("Asin", _inside_one, np.arcsin, ZEROS_AND_ONES, OUTSIDE_DOMAIN, TINY),
    unary("Acos", _inside_one, np.arccos, ZEROS_AND_ONES, OUTSIDE_DOMAIN),
    unary("Atan", _wide, np.arctan, *LARGE, TINY),
    unary("Sinh", data, np.sinh, *LARGE, TINY),
    unary("Cosh", data, np.cosh, *LARGE, ZEROS_AND_ONES),
    unary("Tanh", data, np.tanh, *LARGE, TINY),
    unary("Asinh", _wide, np.arcsinh, *LARGE, TINY),
    unary("Acosh", between(1.05, 9), np.arccosh, ZEROS_AND_ONES, OUTSIDE_DOMAIN, LARGE_POSITIVE),
    unary("Atanh", _inside_one, np.arctanh, ZEROS_AND_ONES, OUTSIDE_DOMAIN, TINY),
    unary("Erf", data, scipy("special.erf"), *LARGE, TINY),
    unary(
        "Erfc",
        data,
        scipy("special.erfc"),
        *LARGE,
        case("tail", between(3, 8)(9), on=WIDE_FLOATS, accuracy=Accuracy(10), edge=Edge.TINY),
    ),
    unary(
        "Erfinv",
        _inside_one,
        scipy("special.erfinv"),
        ZEROS_AND_ONES,
        case(
            "tails", _both_signs(1 - 2**-7, 1 - 2**-10), accuracy=Accuracy(10), edge=Edge.THRESHOLD
        ),
    ),
    unary(
        "Lgamma",
        positive,
        scipy("special.gammaln"),
        case("negative", fed([-0.5, -1.25, -2.75, -6.5]), edge=Edge.MIXED_SIGNS),
        case("poles", fed([0.0, -1.0, -4.0, 1.0, 3.0]), edge=Edge.ZERO),
        case("large", fed([40.5, 200.0, 1e6]), edge=Edge.LARGE),
        lowest=-2.5,  # At minus infinity, C gives infinity and SciPy its opposite.
    ),
    unary(
        "Digamma",
        positive,
        scipy("special.digamma"),
        case("negative", fed([-0.25, -1.25, -2.75]), edge=Edge.MIXED_SIGNS),
        LARGE_POSITIVE,
    ),
    unary("Sigmoid", _wide, scipy("special.expit"), *LARGE, ZEROS_AND_ONES),
    unary(
        "Softplus",
        _wide,
        lambda x: np.logaddexp(x, 0),
        *LARGE,
        case("around_thresholds", between(-25, 25)(51), on=WIDE_FLOATS),
        # Softplus must be positive, as models divide by it. A naive log(1 + exp(x)) gives 0 here.
        case("small_results", between(-60, -18)(9), accuracy=Accuracy(20), edge=Edge.TINY),
    ),
    unary("Softsign", _wide, lambda x: x / (1 + np.abs(x)), *LARGE, TINY),
    unary(
        "Relu",
        data,
        lambda x: np.maximum(x, 0),
        ZEROS_AND_ONES,
        FULL_RANGE,
        *LARGE,
        TINY,
        accuracy=EXACT,
    ),
    unary(
        "Relu6",
        between(-4, 10),
        _relu6,
        case("at_limits", fed([-1, 0, 5, 6, 7]), on=COMMON, edge=Edge.THRESHOLD),
        case("high_bits", fed([2**32 + 1, 3, 1 - 2**32]), on=INT64, edge=Edge.LARGE),
        *LARGE,
        accuracy=EXACT,
    ),
    unary("Elu", data, _elu, ZEROS_AND_ONES, *LARGE),
    unary("Selu", data, lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA), ZEROS_AND_ONES, *LARGE),
    unary(
        "LeakyRelu",
        data,
        _leaky_relu,
        case("small_alpha", data(3, 7), alpha=0.03125),
        case("alpha_above_one", data(3, 7), alpha=2.5),
        case("negative_alpha", data(3, 7), alpha=-0.75),
        case("zero_alpha", data(3, 7), alpha=0.0),
        case("default_alpha", data(3, 7), edge=Edge.DEFAULTS_LEFT_OUT),
        accuracy=ROUNDED,
    ),
    _predicate("IsFinite", np.isfinite),
    _predicate("IsInf", np.isinf),
    _predicate("IsNan", np.isnan),
]
