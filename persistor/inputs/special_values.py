"""Mixes NaN, infinities and the ends of a dtype's range into a random input."""

from collections.abc import Sequence

import numpy as np

from persistor.errors import InputError
from persistor.inputs.fitting import fit
from persistor.manifest.recipe import ALL_SPECIAL
from persistor.tensors import TensorSpec, float_limits, is_inexact

# One value in this many is replaced, or more where that is needed to hold each kind once.
_SPACING = 4


def with_special_values(
    values: np.ndarray, wanted: Sequence[str | float], generator: np.random.Generator, name: str
) -> np.ndarray:
    known = _named_values(values.dtype)
    items = list(known) if tuple(wanted) == ALL_SPECIAL else wanted
    if unknown := [item for item in items if isinstance(item, str) and item not in known]:
        raise InputError(
            f"input '{name}' has dtype {values.dtype.name}, which has no {unknown[0]}. "
            f"Under `special`, it takes numbers and {', '.join(known)}."
        )
    if values.size < len(items):
        raise InputError(
            f"input '{name}' has {values.size} values, too few for {len(items)} special ones. "
            "Give it a larger shape, or list fewer."
        )
    scalar = TensorSpec(name, values.dtype, ())
    special = [known[item] if isinstance(item, str) else fit(item, scalar) for item in items]
    count = max(values.size // _SPACING, len(special))
    places = np.argsort(generator.random(values.size), kind="stable")[:count]
    mixed = values.copy()
    mixed.reshape(-1)[places] = np.resize(np.array(special, values.dtype), count)
    return mixed


def _named_values(dtype: np.dtype) -> dict[str, float]:
    if is_inexact(dtype):
        limits = float_limits(dtype)
        ends = {"min": float(limits.min), "max": float(limits.max), "tiny": float(limits.tiny)}
        return {"nan": np.nan, "inf": np.inf, "-inf": -np.inf, "zero": 0.0, "-zero": -0.0, **ends}
    if dtype == np.bool_:
        return {"min": False, "max": True}
    return {"zero": 0, "min": int(np.iinfo(dtype).min), "max": int(np.iinfo(dtype).max)}
