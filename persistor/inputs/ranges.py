"""The ranges from which default inputs are drawn, one range for each run.

One range is not enough: values in 0..1 never reach the 6 of a ReLU6, and pixels up to 255 hide a
wrong epsilon. Nothing here loads TensorFlow.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from persistor.manifest.spec import RandomInput
from persistor.tensors import TensorSpec, float_limits, is_inexact


@dataclass(frozen=True)
class _Range:
    floats: RandomInput
    integers: tuple[float, float]
    """The lower and upper end for an integer input, as fractions of that input's usual span."""


FIRST_RANGE = "0..1"
"""In this range every input gets what `random: uniform` or `random: integers` would draw."""
RANGES = {
    FIRST_RANGE: _Range(RandomInput(), (0, 1)),
    "normal": _Range(RandomInput("normal"), (0, 1)),
    "0..255": _Range(RandomInput(high=255), (0, 1 / 8)),
    "normal times 32": _Range(RandomInput("normal", std=32), (3 / 4, 1)),
    # These are near quiet audio, decibels, cepstra, and raw measurements such as prices.
    "normal times 0.01": _Range(RandomInput("normal", std=0.01), (3 / 8, 5 / 8)),
    "-100..0": _Range(RandomInput(low=-100, high=0), (0, 1 / 2)),
    "normal times 4": _Range(RandomInput("normal", std=4), (1 / 2, 1)),
    "normal times 1000": _Range(RandomInput("normal", std=1000), (0, 1)),
}
"""The ranges in the order of their use. fixture.json stores their names."""

_MASK_NAME = re.compile("mask", re.IGNORECASE)
_ZEROS_AND_ONES = RandomInput("integers", low=0, high=2)
# A wide integer type that holds neither ids nor a mask mostly holds pixels or bytes.
_BYTES = range(256)


def rule_in_range(
    name: str, spec: TensorSpec, shape: tuple[int, ...], ids: Mapping[str, range]
) -> RandomInput:
    """Returns the rule that draws the input `spec` in the range `name`.

    `ids` has the valid values of each of the model's inputs that indexes a table.
    """
    is_wide_integer = spec.dtype.kind in "iu" and spec.dtype.itemsize > 2
    if name == FIRST_RANGE:
        rule = RandomInput()
    elif spec.dtype == np.bool_:
        rule = _ZEROS_AND_ONES
    elif spec.name in ids:
        rule = _id_rule(ids[spec.name], spec.dtype)
    # A vector of integers may be a shape, where large values would exhaust the memory. Integers
    # beside ids are a mask, even if their name does not say so.
    elif _MASK_NAME.search(spec.name) or (is_wide_integer and (len(shape) < 2 or ids)):
        rule = _ZEROS_AND_ONES
    elif is_inexact(spec.dtype):
        rule = RANGES[name].floats
    else:
        limits = np.iinfo(spec.dtype)
        span = _BYTES if is_wide_integer else range(limits.min, limits.max + 1)
        low, high = (span.start + int(share * len(span)) for share in RANGES[name].integers)
        rule = RandomInput("integers", low=low, high=high)
    return replace(rule, shape=shape)


def _id_rule(ids: range, dtype: np.dtype) -> RandomInput:
    most = 2 ** (float_limits(dtype).nmant + 1) if is_inexact(dtype) else np.iinfo(dtype).max
    return RandomInput("integers", low=max(ids.start, 0), high=min(ids.stop, int(most) + 1))
