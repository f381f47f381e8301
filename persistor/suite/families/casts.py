"""Ops that change a tensor's dtype."""

import numpy as np

from persistor.suite.definitions import Variation, case, define
from persistor.suite.labels import (
    COMMON,
    COMPLEX,
    FLOAT64,
    FLOATS,
    HALVES,
    INT32,
    INT64,
    INTEGERS,
    REAL,
    WIDE_FLOATS,
    Edge,
)
from persistor.suite.values import (
    INF,
    NAN,
    among,
    arranged,
    between,
    data,
    fed,
    full_range,
    not_finite,
    off_steps,
)
from persistor.suite.wiring import Node

_TARGETS = (*REAL, "complex64")
# Casting a float that does not fit an integer is undefined, so these fit every dtype.
_fits_everywhere = arranged(between(0, 100), lambda values: np.concatenate([values[1:], [0]]))
_SAME_WIDTH = {
    "float32": "int32", "float64": "int64", "float16": "int16", "bfloat16": "uint16",
    "int32": "uint32", "int64": "uint32", "int16": "uint16", "int8": "uint8",
    "uint8": "int8", "uint16": "int16", "uint32": "int32", "uint64": "int64",
}  # fmt: skip


def _to(target: str) -> Variation:
    """Returns a test that casts to `target`, from all real dtypes if `target` is a common one."""
    sources = (
        REAL
        if target in ("float32", "int32", "bool")
        else ("float32", "int32", "int64", "uint8", "bool")
    )
    return case(f"to_{target}", _fits_everywhere(12), DstT=target, on=sources)


def _cast(x: np.ndarray, DstT: str) -> np.ndarray:
    return x != 0 if DstT == "bool" else x


OPS = [
    define(
        "Cast",
        case("signed_to_float32", data(3, 7), DstT="float32"),
        *map(_to, _TARGETS),
        *(
            case(
                f"truncates_to_{target}",
                fed([-2.75, -2.5, -1.5, -0.75, -0.25, 0.5, 0.75, 1.5, 2.5, 3.96875]),
                DstT=target,
                on=FLOATS,
                edge=(Edge.MIXED_SIGNS, Edge.THRESHOLD),
            )
            for target in ("int32", "int64", "int8")
        ),
        case(
            "top_half_to_uint8",
            fed([127.5, 128.0, 200.75, 255.0, 255.5]),
            DstT="uint8",
            edge=Edge.LARGE,
        ),
        case(
            "fractions_to_bool",
            fed([0.0, -0.0, 0.25, -0.5, 1e-30, 256.0, -1.0, NAN, INF]),
            DstT="bool",
            on=WIDE_FLOATS,
            edge=Edge.ZERO,
        ),
        case(
            "low_bits_clear_to_bool",
            fed([0, -1, 2, 256, 65536, -(2**31)]),
            DstT="bool",
            on=("int32", "int64"),
            edge=Edge.ZERO,
        ),
        case(
            "high_bits_to_bool",
            fed([0, 2**32, -(2**40), 1]),
            DstT="bool",
            on=INT64,
            edge=Edge.LARGE,
        ),
        *(
            case(
                f"wraps_to_{target}",
                full_range(2, 5),
                DstT=target,
                on=("int32", "int64", "uint8", "int8", "uint32"),
            )
            for target in ("uint8", "int8", "int16", "int32", "uint32", "int64")
        ),
        *(
            case(
                f"rounds_to_{target}",
                full_range(2, 5),
                DstT=target,
                on=("int32", "int64", "uint32", "uint64"),
            )
            for target in WIDE_FLOATS
        ),
        case(
            "large_to_int64",
            fed([3e9, -5e12, 2.0**53 + 2, 9e18]),
            DstT="int64",
            on=WIDE_FLOATS,
            edge=Edge.LARGE,
        ),
        case(
            "large_to_int32",
            fed([16777217.5, -2147483000.25, 70000.75]),
            DstT="int32",
            on=WIDE_FLOATS,
            edge=Edge.LARGE,
        ),
        case(
            "ties_to_float16",
            fed([2049.0, 2051.0, -2049.0, 1 + 2**-11, 65519.0, 65520.0, -1e6]),
            DstT="float16",
            edge=(Edge.THRESHOLD, Edge.LARGE),
        ),
        case(
            "ties_to_bfloat16",
            fed([257.0, 259.0, -257.0, 258.5, 259.5, 1e30]),
            DstT="bfloat16",
            edge=Edge.THRESHOLD,
        ),
        case(
            "overflows_to_float32",
            fed([1e300, -1e39, 1 + 2**-24, 1 + 3 * 2**-24]),
            DstT="float32",
            on=FLOAT64,
            edge=(Edge.LARGE, Edge.THRESHOLD),
        ),
        *(
            case(f"not_finite_to_{target}", not_finite(12), DstT=target)
            for target in ("float64", *HALVES)
        ),
        case("real_part", data(2, 5), DstT="float32", on=COMPLEX),
        case(
            "through_int32",
            off_steps(3, 5),
            DstT="int32",
            then=lambda y: Node("Cast", y, DstT="float32"),
        ),
        case(
            "through_float16",
            data(3, 5),
            DstT="float16",
            then=lambda y: Node("Cast", y, DstT="float32"),
        ),
        case(
            "through_bool",
            among(0, 2, -3)(3, 5),
            DstT="bool",
            then=lambda y: Node("Cast", y, DstT="float32"),
            on=COMMON,
        ),
        case("truncate_to_bfloat16", data(3, 7), DstT="bfloat16", Truncate=True),
        *(
            case(
                f"full_range_to_{target}",
                full_range(2, 5),
                DstT=target,
                on=("int8", "int16", "uint16"),
            )
            for target in ("int32", "float32")
        ),
        case("scalar", fed(-2.5), DstT="int32"),
        case("empty", data(0, 3), DstT="int32"),
        dtypes=(*REAL, *COMPLEX),
        reference=_cast,
    ),
    define(
        "Bitcast",
        case("bits", data(2, 3), type=_SAME_WIDTH),
        case("to_bytes", data(2, 3), type="uint8", on=COMMON),
        case("from_bytes", data(3, 4), type="int32", on=("uint8",)),
        case("to_float32", fed([0x3F800000, -0x3FB70A3D, 0x7F800000]), type="float32", on=INT32),
        case("high_and_low_halves", full_range(2, 3), type="int32", on=INT64),
        case("empty", data(0, 3), type="int32"),
        dtypes=(*FLOATS, *INTEGERS),
    ),
]
