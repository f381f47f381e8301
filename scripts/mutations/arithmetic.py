"""Wrong elementwise kernels and casts."""

import math

import numpy as np
from numpy import exp, log, sqrt, where

from .call import Call, Outputs, run_op
from .mutant import (
    Kernel,
    attribute,
    forced,
    formula,
    half_away,
    on_operands,
    operand,
    result,
    through,
    when,
    wrong,
)

_BROADCASTING = (
    "Add AddV2 Sub Mul RealDiv Div FloorDiv FloorMod Pow Maximum Minimum SquaredDifference Atan2 "
    "Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr BitwiseAnd DivNoNan "
    "SelectV2"
)


def _repeated_flat(call: Call) -> Outputs:
    shape = np.broadcast_shapes(*(given.shape for given in call.operands))
    return on_operands(call, lambda given: np.resize(given, shape)).run()


def _aligned_left(call: Call) -> Outputs:
    rank = max(given.ndim for given in call.operands)
    return on_operands(call, lambda x: x.reshape(x.shape + (1,) * (rank - x.ndim))).run()


def _to_integer(call: Call) -> bool:
    return call[0].dtype.kind == "f" and "int" in call["DstT"]


def _saturated(call: Call) -> Outputs:
    limits = np.iinfo(call["DstT"]) if "int" in call["DstT"] else None
    return np.clip(call[0].astype(np.int64), limits.min, limits.max) if limits else call.run()


def _without_neutral(neutral: int) -> Kernel:
    """Drops an operand that changes no value, and with it the shape that it broadcasts to."""
    return when(lambda c: c[1].size and (c[1] == neutral).all(), formula(lambda x, y: x))


def _erf_by_tanh(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.tanh(2 / math.sqrt(math.pi) * (x + 0.08943 * x**3)))


MUTANTS = [
    *wrong("Softplus", "exp overflows", formula(lambda x: np.log1p(exp(x)))),
    *wrong("Softplus", "is x above 5", result(lambda out, x: where(x > 5, x, out))),
    *wrong(
        "Softplus", "1 + exp(x) rounds to 1", result(lambda o, x: where(x < 0, log(1 + exp(x)), o))
    ),
    *wrong("Sigmoid", "exp(x) / (1 + exp(x))", formula(lambda x: exp(x) / (1 + exp(x)))),
    *wrong("Sigmoid", "input is clamped to 8", operand(0, lambda x: np.clip(x, -8, 8))),
    *wrong("Tanh", "exp overflows", result(lambda o, x: where(np.isinf(exp(2 * x)), np.nan, o))),
    *wrong("Tanh", "cancels near 0", formula(lambda x: 1 - 2 / (exp(2 * x) + 1))),
    *wrong("Sinh", "cancels near 0", formula(lambda x: (exp(x) - exp(-x)) / 2)),
    *wrong("Expm1", "exp(x) - 1", formula(lambda x: exp(x) - 1), "float32"),
    *wrong("Log1p", "log(1 + x)", formula(lambda x: log(1 + x)), "float32"),
    *wrong("Log", "adds an epsilon", operand(0, lambda x: x + 1e-12)),
    *wrong("Log Sqrt Rsqrt", "takes the absolute value", operand(0, abs), "float32"),
    *wrong("Log Sqrt", "clamps at 0", operand(0, lambda x: np.maximum(x, 0)), "float32"),
    *wrong("Log Rsqrt Reciprocal", "0 gives 0", result(lambda out, x: where(x == 0, 0, out))),
    *wrong("Rsqrt Reciprocal", "adds an epsilon", operand(0, lambda x: x + 1e-12), "float32"),
    *wrong("Exp", "clamps its input to 80", operand(0, lambda x: np.clip(x, -80, 80)), "float32"),
    *wrong("Exp Square Cosh", "saturates", result(lambda o, x: np.nan_to_num(o, nan=np.nan))),
    *wrong(
        "Asinh", "cancels below 0", result(lambda o, x: where(x < -1, log(x + sqrt(x * x + 1)), o))
    ),
    *wrong(
        "Asinh Acosh", "x * x overflows", result(lambda o, x: where(np.isinf(x * x), o * np.inf, o))
    ),
    *wrong("Atanh", "cancels near 0", formula(lambda x: log((1 + x) / (1 - x)) / 2), "float32"),
    *wrong("Asin Acos", "clamps its input", operand(0, lambda x: np.clip(x, -1, 1)), "float32"),
    *wrong(
        "Sin Cos Tan",
        "reduces by a rounded 2 pi",
        operand(0, lambda x: np.fmod(x, 2 * np.pi)),
        "float32",
    ),
    *wrong("Erf", "is the tanh approximation", formula(_erf_by_tanh)),
    *wrong("Erfc", "1 - erf(x)", formula(lambda x: 1 - run_op("Erf", x))),
    *wrong("Lgamma", "is NaN below 0", result(lambda out, x: where(x < 0, np.nan, out))),
    *wrong("Lgamma", "gamma overflows", result(lambda out, x: log(exp(out.astype("f4"))))),
    *wrong("Digamma", "has no reflection", result(lambda out, x: where(x < 0, np.nan, out))),
    *wrong("Elu Selu", "exp(x) - 1 cancels", operand(0, lambda x: where(x < 0, log(exp(x)), x))),
    *wrong("Elu Selu", "exp overflows in a mask", result(lambda out, x: out + 0 * exp(x))),
    *wrong(
        "Selu",
        "has rounded constants",
        formula(lambda x: 1.05 * where(x > 0, x, 1.67 * np.expm1(x))),
    ),
    *wrong("Softsign", "forgets the absolute value", formula(lambda x: x / (1 + x))),
    *wrong("Relu", "multiplies by a mask", formula(lambda x: x * (x > 0))),
    *wrong("Relu Relu6", "NaN gives 0", result(lambda out, x: where(x > 0, out, 0))),
    *wrong("Relu6", "has no upper bound", forced("Relu")),
    *wrong("LeakyRelu", "max(x, alpha x)", lambda c: np.maximum(c[0], c["alpha"] * c[0])),
    *wrong(
        "LeakyRelu",
        "has ONNX's default",
        attribute("alpha", lambda a: 0.01 if abs(a - 0.2) < 1e-6 else a),
    ),
    *wrong("LeakyRelu", "alpha 0 counts as absent", attribute("alpha", lambda a: a or 0.2)),
    *wrong("LeakyRelu", "drops alpha's sign", attribute("alpha", abs)),
    *wrong("Round Rint", "halves go up", formula(lambda x: np.floor(np.float64(x) + 0.5))),
    *wrong("Rint", "halves go away from 0", formula(half_away)),
    *wrong(
        "Floor Ceil Round Rint",
        "goes through int32",
        result(lambda o, x: where(np.isfinite(o), o.astype("i4"), o)),
    ),
    *wrong("Floor", "truncates", formula(np.trunc)),
    *wrong("Ceil", "floor(x) + 1", formula(lambda x: np.floor(x) + 1)),
    *wrong("Floor", "trunc(x) - 1 below 0", formula(lambda x: np.trunc(x) - (x < 0))),
    *wrong("Sign", "0 gives 1", result(lambda out, x: where(x == 0, 1, out))),
    *wrong("Sign", "NaN gives 0", result(lambda out, x: where(x != x, 0, out))),
    *wrong("Abs", "sqrt(x * x)", formula(lambda x: sqrt(x * x)), "float32"),
    *wrong("Abs Neg Square", "int32 goes through float32", through("float32"), "int32"),
    *wrong("ComplexAbs", "the squares overflow", formula(lambda z: sqrt(z.real**2 + z.imag**2))),
    *wrong("Angle", "atan(y / x)", formula(lambda z: np.arctan(z.imag / z.real))),
    *wrong("IsFinite", "NaN is finite", formula(lambda x: ~np.isinf(x))),
    *wrong("IsFinite", "infinity is finite", formula(lambda x: x == x)),
    *wrong("IsInf", "misses minus infinity", formula(lambda x: x == np.inf)),
    *wrong("IsInf IsNan", "is 'not finite'", formula(lambda x: ~np.isfinite(x))),
    *wrong("Invert", "negates", formula(np.negative)),
    *wrong("FloorMod", "has the dividend's sign", formula(np.fmod), "int32"),
    *wrong("FloorMod", "floats have the dividend's sign", formula(np.fmod), "float32"),
    *wrong("FloorMod", "is never negative", formula(lambda x, y: x % abs(y))),
    *wrong(
        "FloorMod",
        "adds y to a remainder of 0",
        result(lambda o, x, y: where((o == 0) & (x * 1.0 * y < 0), y, o)),
    ),
    *wrong("Mod TruncateMod", "has the divisor's sign", formula(np.mod), "int32"),
    *wrong("Mod TruncateMod", "floats have the divisor's sign", formula(np.mod), "float32"),
    *wrong("FloorDiv", "floats are truncated", formula(lambda x, y: np.trunc(x / y)), "float32"),
    *wrong(
        "FloorDiv",
        "subtracts 1 when exact",
        formula(lambda x, y: np.trunc(x / y) - (x / y < 0)),
        "int32",
    ),
    *wrong("TruncateDiv", "floors", formula(np.floor_divide), "int32"),
    *wrong(
        "Add AddV2 Sub Mul Div FloorDiv FloorMod TruncateDiv Maximum Minimum Pow Equal NotEqual "
        "Less Greater LessEqual GreaterEqual SquaredDifference Mod TruncateMod",
        "int32 goes through float32",
        through("float32"),
        "int32",
    ),
    *wrong(
        "AddV2 Sub Mul FloorDiv FloorMod Maximum Equal Less Greater",
        "int64 goes through float64",
        through("float64"),
        "int64",
    ),
    *wrong("AddV2", "saturates", formula(lambda x, y: np.clip(x.astype(int) + y, 0, 255)), "uint8"),
    *wrong(
        "Less Greater Maximum Minimum FloorDiv RightShift",
        "uint8 is signed",
        lambda c: on_operands(c, lambda x: x.astype("i1")).run(),
        "uint8",
    ),
    *wrong(
        "RealDiv Div",
        "division by 0 gives 0",
        result(lambda o, x, y: where(y == 0, 0, o)),
        "float32",
    ),
    *wrong("RealDiv", "adds an epsilon", operand(1, lambda y: y + 1e-12), "float32"),
    *wrong("DivNoNan", "divides by 0", forced("RealDiv")),
    *wrong(
        "DivNoNan", "only NaN becomes 0", formula(lambda x, y: where(np.isnan(x / y), 0, x / y))
    ),
    *wrong(
        "DivNoNan MulNoNan", "hides NaN in x", result(lambda o, x, y: where(np.isfinite(o), o, 0))
    ),
    *wrong("MulNoNan", "multiplies by 0", forced("Mul")),
    *wrong("MulNoNan", "tests x as well", result(lambda o, x, y: where(x == 0, 0, o))),
    *wrong(
        "Mul", "0 times anything is 0", result(lambda o, x, y: where((x == 0) | (y == 0), 0, o))
    ),
    *wrong("Xdivy", "0 / 0 is NaN", forced("RealDiv")),
    *wrong("Xlogy", "0 log 0 is NaN", formula(lambda x, y: x * log(y))),
    *wrong("Xlog1py", "0 log 0 is NaN", formula(lambda x, y: x * np.log1p(y))),
    *wrong("Xlog1py", "log(1 + y)", operand(1, lambda y: (1 + y) - 1), "float32"),
    *wrong(
        "Pow",
        "a negative base gives NaN",
        result(lambda o, x, y: where(x < 0, np.nan, o)),
        "float32",
    ),
    *wrong("Pow", "drops the base's sign", operand(0, abs), "float32"),
    *wrong(
        "Pow",
        "0 to the 0 is 0",
        result(lambda o, x, y: where((x == 0) & (y == 0), 0, o)),
        "float32",
    ),
    *wrong("Atan2", "atan(y / x)", formula(lambda y, x: np.arctan(y / x))),
    *wrong(
        "Atan2",
        "the origin gives NaN",
        result(lambda o, y, x: where((x == 0) & (y == 0), np.nan, o)),
    ),
    *wrong("Atan2", "y = 0 gives 0", result(lambda o, y, x: where(y == 0, 0, o))),
    *wrong("Maximum", "skips NaN", formula(np.fmax)),
    *wrong("Maximum", "loses NaN in x", formula(lambda x, y: where(x > y, x, y))),
    *wrong("Maximum", "loses NaN in y", formula(lambda x, y: where(x < y, y, x))),
    *wrong("Minimum", "loses NaN in x", formula(lambda x, y: where(x < y, x, y))),
    *wrong("Minimum", "loses NaN in y", formula(lambda x, y: where(x > y, y, x))),
    *wrong(
        "SquaredDifference",
        "expands the square",
        result(
            lambda o, x, y: where(
                np.isfinite(x * x + y * y), where(abs(x) > 100, x * x - 2 * x * y + y * y, o), o
            )
        ),
        "float32",
    ),
    *wrong("GreaterEqual", "is 'not less'", formula(lambda x, y: ~(x < y))),
    *wrong("LessEqual", "is 'not greater'", formula(lambda x, y: ~(x > y))),
    *wrong("Greater", "is 'not less or equal'", formula(lambda x, y: ~(x <= y))),
    *wrong("Less", "is 'not greater or equal'", formula(lambda x, y: ~(x >= y))),
    *wrong("Less Greater", "includes equality", result(lambda o, x, y: o | (x == y))),
    *wrong("LessEqual GreaterEqual", "excludes equality", result(lambda o, x, y: o & (x != y))),
    *wrong("Less", "subtracts, and overflows", formula(lambda x, y: x - y < 0), "int32"),
    *wrong("Equal", "has a tolerance", result(lambda o, x, y: o | (abs(x - y) < 1e-6)), "float32"),
    *wrong(
        "NotEqual", "has a tolerance", result(lambda o, x, y: o & ~(abs(x - y) < 1e-6)), "float32"
    ),
    *wrong("Equal", "NaN equals NaN", result(lambda o, x, y: o | ((x != x) & (y != y))), "float32"),
    *wrong(
        "Equal",
        "-0 differs from 0",
        result(lambda o, x, y: o & (np.signbit(x) == np.signbit(y))),
        "float32",
    ),
    *wrong("Equal", "x - y == 0", formula(lambda x, y: x - y == 0), "float32"),
    *wrong("NotEqual", "is 'less or greater'", formula(lambda x, y: (x < y) | (x > y)), "float32"),
    *wrong(
        "ApproximateEqual", "includes the tolerance", lambda c: abs(c[0] - c[1]) <= c["tolerance"]
    ),
    *wrong("LogicalOr", "is exclusive", formula(np.logical_xor)),
    *wrong("RightShift", "shifts zeros in", formula(lambda x, y: x.astype("u4") >> y), "int32"),
    *wrong("BitwiseAnd BitwiseOr BitwiseXor", "drops signs", operand(0, abs)),
    *wrong(_BROADCASTING, "broadcasts by repeating the flat data", _repeated_flat),
    *wrong(
        _BROADCASTING,
        "broadcasts only its second operand",
        when(lambda c: c[0].size < c.array().size, _repeated_flat),
    ),
    *wrong("AddV2 Sub Mul RealDiv SelectV2", "broadcasts from the left", _aligned_left),
    *wrong(
        "Sub RealDiv Pow Less",
        "swaps a scalar x to the right",
        when(lambda c: c[0].ndim == 0 < c[1].ndim, lambda c: run_op(c.op, c[1], c[0])),
    ),
    *wrong(
        "AddV2 Mul Relu Cast Identity",
        "a scalar becomes a vector",
        result(lambda o, *_: np.atleast_1d(o)),
    ),
    *wrong("AddN", "adds only two", formula(lambda *terms: sum(terms[:2]))),
    *wrong("Select", "a vector picks columns", formula(np.where)),
    *wrong(
        "SelectV2",
        "a vector picks rows",
        when(lambda c: c[0].shape == c[1].shape[:1], forced("Select")),
    ),
    *wrong("SelectV2", "multiplies by a mask", formula(lambda m, x, y: m * x + ~m * y), "float32"),
    *wrong(
        "ClipByValue",
        "NaN is clipped",
        formula(lambda x, low, high: np.fmin(np.fmax(x, low), high)),
    ),
    *wrong(
        "ClipByValue",
        "takes one bound for all",
        formula(lambda x, low, high: np.clip(x, low.flat[0], high.flat[0])),
    ),
    *wrong("BiasAdd", "ignores NCHW", formula(np.add)),
    *wrong(
        "BiasAdd",
        "prefers axis 1",
        when(lambda c: c[0].shape[1] == c[1].size, forced(data_format="NCHW")),
    ),
    *wrong("Cast", "rounds to an integer", when(_to_integer, formula(np.rint))),
    *wrong("Cast", "floors", when(_to_integer, formula(np.floor))),
    *wrong(
        "Cast",
        "only positives are true",
        when(lambda c: c["DstT"] == "bool", formula(lambda x: x > 0)),
    ),
    *wrong(
        "Cast",
        "truncates before bool",
        when(lambda c: c["DstT"] == "bool", formula(np.trunc)),
        "float32",
    ),
    *wrong(
        "Cast",
        "bool is the low byte",
        when(lambda c: c["DstT"] == "bool", formula(lambda x: x & 255)),
        "int32",
    ),
    *wrong(
        "Cast",
        "NaN is false",
        when(lambda c: c["DstT"] == "bool", formula(lambda x: abs(x) > 0)),
        "float32",
    ),
    *wrong("Cast", "integers saturate", _saturated, "int32"),
    *wrong("Cast", "integers go through float32", through("float32"), "int32"),
    *wrong("Cast", "int64 goes through float64", through("float64"), "int64"),
    *wrong("Cast", "uint8 is signed", formula(lambda x: x.astype("i1")), "uint8"),
    *wrong(
        "Cast",
        "truncates to bfloat16",
        when(lambda c: c["DstT"] == "bfloat16", forced(Truncate=True)),
        "float32",
    ),
    *wrong(
        "Cast",
        "float16 saturates",
        when(lambda c: c["DstT"] == "float16", operand(0, lambda x: np.clip(x, -65504, 65504))),
        "float32",
    ),
    *wrong(
        "Bitcast",
        "is big-endian",
        when(lambda c: c.array().ndim > c[0].ndim, result(lambda o, x: o[..., ::-1])),
    ),
    *wrong("AddV2 Sub", "drops zeros that broadcast", _without_neutral(0)),
    *wrong("Mul RealDiv Pow", "drops ones that broadcast", _without_neutral(1)),
    *wrong(
        "Equal",
        "a tensor equals itself",
        when(lambda c: c[0] is c[1], result(lambda o, *_: np.ones_like(o))),
    ),
    *wrong(
        "NotEqual",
        "a tensor equals itself",
        when(lambda c: c[0] is c[1], result(lambda o, *_: np.zeros_like(o))),
    ),
    *wrong(
        "Div TruncateDiv",
        "shifts for a power of two",
        when(lambda c: c[1].size == 1 and c[1].item() in (2, 4, 8), forced("FloorDiv")),
        "int32",
    ),
    *wrong(
        "Mod TruncateMod",
        "masks for a power of two",
        when(lambda c: c[1].size == 1 and c[1].item() in (2, 4, 8), forced("FloorMod")),
        "int32",
    ),
    *wrong(
        "FloorDiv",
        "(x - y + 1) / y overflows",
        lambda c: c.having(
            0, where((c[0] < 0) != (c[1] < 0), c[0] - c[1] + np.sign(c[1]), c[0])
        ).run("TruncateDiv"),
        "int32",
    ),
    *wrong(
        "FloorMod",
        "(x % y + y) % y overflows",
        formula(lambda x, y: np.fmod(np.fmod(x, y) + y, y)),
        "int32",
    ),
    *wrong(
        "FloorMod",
        "x - y * floor(x / y) cancels",
        result(lambda o, x, y: where(np.isfinite(y), x - y * np.floor(x / y), o)),
        "float32",
    ),
    *wrong(
        "FloorDiv FloorMod TruncateDiv Mod",
        "the divisor is whole",
        operand(1, lambda y: where(abs(y) > 1, np.trunc(y), y)),
        "float32",
    ),
    *wrong(
        "TruncateDiv",
        "goes through int32",
        result(lambda o, *_: where(np.isfinite(o), o.astype("i4"), o)),
        "float32",
    ),
    *wrong("Pow", "the exponent is whole", operand(1, np.trunc), "float32"),
    *wrong("Pow", "an odd power loses its sign", result(lambda o, *_: abs(o)), "int32"),
    *wrong("Exp", "overflows at 88", result(lambda o, x: where(x > 88, np.inf, o)), "float32"),
    *wrong("Exp", "underflows at -20", result(lambda o, x: where(x < -20, 0, o)), "float32"),
    *wrong(
        "Lgamma",
        "a pole gives NaN",
        result(lambda o, x: where(np.isinf(o) & np.isfinite(x), np.nan, o)),
    ),
    *wrong("Igamma Igammac", "x = 0 gives NaN", result(lambda o, a, x: where(x == 0, np.nan, o))),
    *wrong(
        "Erfinv",
        "is linear in its tails",
        operand(0, lambda x: where(abs(x) < 1, np.clip(x, -0.99, 0.99), x)),
    ),
    *wrong("Neg", "0 - x", formula(lambda x: 0 - x), "float32"),
    *wrong(
        "Less Greater Maximum Minimum",
        "uint16 is signed",
        lambda c: on_operands(c, lambda x: x.astype("i2")).run(),
        "uint16",
    ),
    *wrong("Cast", "uint16 is signed", formula(lambda x: x.astype("i2")), "uint16"),
    *wrong("Cast", "uint32 is signed", formula(lambda x: x.astype("i4")), "uint32"),
    *wrong("Cast", "int8 is unsigned", formula(lambda x: x.astype("u1")), "int8"),
    *wrong("Cast", "true is -1", formula(lambda x: -x.astype("i1")), "bool"),
    *wrong("ClipByValue", "int32 goes through float32", through("float32"), "int32"),
]
