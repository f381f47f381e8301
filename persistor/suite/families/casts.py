"""Ops that change a tensor's dtype, or that simulate or undo quantisation."""

from typing import TypedDict, Unpack

import numpy as np

from persistor.suite.cases import summed
from persistor.suite.definitions import Variation, case, define
from persistor.suite.labels import (
    COMMON,
    COMPLEX,
    FLOAT32,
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
    Values,
    among,
    arranged,
    between,
    data,
    fed,
    full_range,
    not_finite,
    off_steps,
)
from persistor.suite.wiring import Node, Operand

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


_STEP = summed(1)
# The ranges have steps of a power of two, so each value's distance from a step is exact.
_quarters_off_steps = arranged(
    between(-40, 40), lambda x: (np.floor(x) * 5 + 0.25 + np.floor(x) % 2 / 2) / 32
)
_HALF_STEPS = fed([(step + 0.5) / 32 for step in (-4, -3, -2, -1, 0, 1, 2, 3)])


class _RangeOptions(TypedDict, total=False):
    narrow_range: bool
    num_bits: int
    edge: Edge


# Each test's values, minimum, maximum and attributes, by name.
_RANGES: dict[str, tuple[Values, float, float, _RangeOptions]] = {
    "eight_bits": (_quarters_off_steps(3, 7), -4.0, 3.96875, {}),
    "narrow_range": (_quarters_off_steps(3, 7), -3.96875, 3.96875, {"narrow_range": True}),
    "four_bits": (fed([-9.0, -3.3, -0.6, 0.1, 0.4, 1.9, 3.1, 9.0]), -4.0, 3.5, {"num_bits": 4}),
    "zero_is_nudged": (fed([-2.0, -0.4, 0.0, 0.3, 1.1, 2.2, 9.0]), -1.1, 2.4, {"num_bits": 3}),
    "range_above_zero": (fed([-1.0, 0.1, 0.7, 2.1, 3.4, 3.9, 9.0]), 0.5, 4.0, {"num_bits": 3}),
    "range_below_zero": (
        fed([1.0, -0.1, -0.7, -2.1, -3.4, -3.9, -9.0]),
        -4.0,
        -0.5,
        {"num_bits": 3},
    ),
    "half_steps": (_HALF_STEPS, -4.0, 3.96875, {"edge": Edge.THRESHOLD}),
    "zero_point_at_a_half": (
        fed([-2.0, -1.4, 0.1, 1.9, 2.4, 9.0]),
        -1.25,
        2.25,
        {"num_bits": 3, "edge": Edge.THRESHOLD},
    ),
    "sixteen_bits": (
        arranged(_quarters_off_steps, lambda x: x / 256 + 3)(3, 7),
        0.0,
        65535 / 8192,
        {"num_bits": 16},
    ),
    "infinities": (fed([-INF, 0.5, INF]), -4.0, 3.96875, {}),
}
_CHANNEL_RANGES = ([-4.0, 0.0, -1.1], [3.5, 15.0, 6.4])
_by_channel = fed([[-9.0, -1.0, -0.7], [0.6, 3.3, 0.1], [1.9, 7.8, 2.1], [9.0, 20.0, 9.0]])


class _Mode(TypedDict, total=False):
    mode: str
    narrow_range: bool
    axis: int


def _dequantize(
    name: str, quantised: str, least: Operand, most: Operand, **attributes: Unpack[_Mode]
) -> Variation:
    stored = quantised.removeprefix("q")
    values = Node("Bitcast", data(4, 3, dtype=stored), type=quantised)
    return case(name, values, least, most, **attributes)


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
    define(
        "FakeQuantWithMinMaxArgs",
        *(
            case(name, x, min=least, max=most, **options)
            for name, (x, least, most, options) in _RANGES.items()
        ),
        case("defaults", fed([-7.0, -2.5, 0.1, 1.0, 3.3, 7.0]), edge=Edge.DEFAULTS_LEFT_OUT),
        accuracy=_STEP,
        dtypes=FLOAT32,
    ),
    define(
        "FakeQuantWithMinMaxVars",
        *(
            case(name, x, least, most, **options)
            for name, (x, least, most, options) in _RANGES.items()
        ),
        accuracy=_STEP,
        dtypes=FLOAT32,
    ),
    define(
        "FakeQuantWithMinMaxVarsPerChannel",
        case("four_bits", _by_channel, *_CHANNEL_RANGES, num_bits=4),
        case("narrow_range", _by_channel, *_CHANNEL_RANGES, num_bits=4, narrow_range=True),
        case("image", _quarters_off_steps(1, 2, 3, 2), [-4.0, -2.0], [3.96875, 5.96875]),
        accuracy=_STEP,
        dtypes=FLOAT32,
    ),
    define(
        "QuantizeAndDequantizeV4",
        case(
            "range_given",
            _quarters_off_steps(3, 7),
            -4.0,
            3.96875,
            range_given=True,
            on=WIDE_FLOATS,
        ),
        case("range_from_values", fed([-3.0, -0.9, 0.2, 1.3, 3.5]), 0.0, 0.0, num_bits=4),
        case(
            "uneven_range", fed([-3.1, -0.9, 0.2, 1.3, 3.3]), 0.0, 0.0, num_bits=4, on=WIDE_FLOATS
        ),
        case(
            "next_to_half_steps",
            fed([(step + 0.5 + side / 2**12) / 32 for step in (2, 3) for side in (-1, 1)]),
            -4.0,
            3.96875,
            range_given=True,
            edge=Edge.THRESHOLD,
        ),
        case(
            "unsigned",
            fed([-1.0, 0.2, 1.3, 3.1, 9.0]),
            0.0,
            7.5,
            range_given=True,
            signed_input=False,
            num_bits=4,
        ),
        case(
            "narrow_range",
            fed([-9.0, -0.9, 0.2, 1.3, 9.0]),
            -3.5,
            3.5,
            range_given=True,
            narrow_range=True,
            num_bits=4,
        ),
        case("halves_to_even", _HALF_STEPS, -4.0, 3.96875, range_given=True, edge=Edge.THRESHOLD),
        case(
            "halves_up",
            _HALF_STEPS,
            -4.0,
            3.96875,
            range_given=True,
            round_mode="HALF_UP",
            edge=Edge.THRESHOLD,
        ),
        case(
            "by_channel",
            fed([[-4.0, 7.0], [0.6, 3.3], [1.9, -5.8]]),
            [0.0, 0.0],
            [0.0, 0.0],
            num_bits=4,
            axis=1,
        ),
        accuracy=_STEP,
    ),
    define(
        "Dequantize",
        _dequantize("min_combined", "quint8", -1.0, 6.96875),
        _dequantize("min_combined_signed", "qint8", -1.0, 6.96875),
        _dequantize("min_first", "quint8", -1.0, 6.96875, mode="MIN_FIRST"),
        _dequantize("scaled", "qint8", -4.0, 2.0, mode="SCALED"),
        _dequantize("scaled_narrow_range", "qint8", -4.0, 2.0, mode="SCALED", narrow_range=True),
        _dequantize(
            "scaled_by_channel", "qint8", [-4.0, -1.0, -8.0], [3.0, 2.0, 8.0], mode="SCALED", axis=1
        ),
        accuracy=_STEP,
    ),
]
