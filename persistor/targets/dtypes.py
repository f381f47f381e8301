"""Other dtypes for the same values: quantised, or of another width."""

from dataclasses import dataclass

import numpy as np

from persistor.inputs.fitting import fit
from persistor.targets.ports import Port, Quantisation
from persistor.tensors import STRING, TensorSpec, dtype_name, is_float

# A few values outside the range that a converter saw are usual.
_MOST_CLIPPED = 0.1


@dataclass(frozen=True)
class Adapted:
    values: np.ndarray
    phrases: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def family(dtype: np.dtype) -> str:
    return "float" if is_float(dtype) else "integer" if dtype.kind in "iu" else dtype.kind


def unlikeness(golden: np.dtype, port: Port) -> int | None:
    """0 for a dtype of the golden's family, 1 for other numbers, None for text against numbers."""
    if port.dtype is None:
        return 0
    if (golden == STRING) != (port.dtype == STRING):
        return None
    families = {family(port.dtype), *(["float"] if port.quantisation else [])}
    return int(family(golden) not in families)


def as_input(name: str, values: np.ndarray, port: Port) -> Adapted:
    """Raises an InputError where a cast would change a value."""
    if port.dtype is None:
        return Adapted(values)
    if values.dtype == port.dtype:
        taken = f"taken to be quantised already ({port.quantisation})"
        return Adapted(values, (taken,) if port.quantisation else ())
    if port.quantisation and values.dtype != STRING:
        return _quantised(name, values, port.dtype, port.quantisation)
    cast = fit(values, TensorSpec(port.name, port.dtype, None))
    return Adapted(cast, (f"cast from {dtype_name(values.dtype)} to {dtype_name(port.dtype)}",))


def as_output(values: np.ndarray, port: Port, golden: np.dtype) -> Adapted:
    """In the golden's dtype, where it is of that family. Integers are cast only if all stay."""
    given = dtype_name(values.dtype)
    if values.dtype == golden:
        return Adapted(values)
    if (steps := port.quantisation) and is_float(golden):
        real = (values.astype(np.float64) - steps.zero_point) * steps.scale
        return Adapted(real.astype(golden), (f"dequantised from {given} ({steps})",))
    if family(values.dtype) != family(golden):
        return Adapted(values)
    with np.errstate(all="ignore"):
        cast = values.astype(golden)
    if golden.kind in "iu" and not np.array_equal(cast, values):
        return Adapted(values)
    return Adapted(cast, (f"cast from {given} to {dtype_name(golden)}",))


def _quantised(name: str, values: np.ndarray, dtype: np.dtype, steps: Quantisation) -> Adapted:
    limits = np.iinfo(dtype)
    levels = np.nan_to_num(values.astype(np.float64) / steps.scale)
    # Halves go away from zero, as in LiteRT's own Quantize.
    levels = np.trunc(levels + np.copysign(0.5, levels)) + steps.zero_point
    # The end of a range, such as 1.0 for -1..1, often lies one step outside.
    clipped = np.count_nonzero((levels < limits.min - 1) | (levels > limits.max + 1))
    low, high = ((end - steps.zero_point) * steps.scale for end in (limits.min, limits.max))
    phrases = [f"quantised to {dtype_name(dtype)} ({steps})"]
    warnings = []
    if clipped:
        phrases.append(f"clipped to {low:.3g}..{high:.3g}")
    if clipped > _MOST_CLIPPED * values.size:
        warnings.append(
            f"over {_MOST_CLIPPED:.0%} of '{name}' lies outside {low:.3g}..{high:.3g}, the range "
            "of the target's input. Check the preprocessing, and the data it was quantised with."
        )
    fed = np.asarray(np.clip(levels, limits.min, limits.max), dtype)
    return Adapted(fed, tuple(phrases), tuple(warnings))
