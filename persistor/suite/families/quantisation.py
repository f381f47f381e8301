"""Ops that simulate or undo quantisation."""

from typing import TypedDict, Unpack

import numpy as np

from persistor.suite.cases import summed
from persistor.suite.definitions import Variation, case, define
from persistor.suite.labels import FLOAT32, WIDE_FLOATS, Edge
from persistor.suite.values import INF, Values, arranged, between, data, fed
from persistor.suite.wiring import Node, Operand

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
