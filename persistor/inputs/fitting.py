"""Converts an array to the dtype of a model's input, and checks that no value changes."""

from decimal import Decimal

import numpy as np

from persistor.errors import InputError
from persistor.tensors import STRING, TensorSpec, as_array, dtype_name, is_inexact, shape_text


def fit(value: object, spec: TensorSpec) -> np.ndarray:
    """Converts `value` to an array with the dtype of the model input `spec`.

    Raises InputError if the shape is wrong, or if a value would change by more than float rounding.
    """
    array = as_array(value, spec.name)
    check_shape(array.shape, spec)
    if array.dtype == spec.dtype:
        return array
    if isinstance(value, list | tuple) and spec.dtype.kind in "iu" and _may_be_rounded(array):
        # The list is converted item by item, because a float64 array rounds large integers.
        items = np.asarray(value, dtype=object).flat
        whole = [exact_integer(np.asarray(item).item(), spec) for item in items]
        return np.array(whole, spec.dtype).reshape(array.shape)
    wanted, given = dtype_name(spec.dtype), dtype_name(array.dtype)
    if array.size == 0:
        return np.empty(array.shape, spec.dtype)
    if STRING in (array.dtype, spec.dtype):
        hint = " In a manifest, put text in quotes." if spec.dtype == STRING else ""
        raise InputError(f"input '{spec.name}' takes dtype {wanted}, and was given {given}.{hint}")
    with np.errstate(all="ignore"):
        cast = (array if spec.dtype.kind == "c" else array.real).astype(spec.dtype)
        changed = _changed(array, cast)
    if changed.any():
        place = np.unravel_index(int(np.argmax(changed)), array.shape)
        raise InputError(
            f"input '{spec.name}' takes dtype {wanted}, and the {given} value {array[place]} at "
            f"{shape_text(map(int, place))} does not fit it. Convert the values yourself, or "
            "choose a preprocessing that suits the model."
        )
    return cast


def check_shape(shape: tuple[int, ...], spec: TensorSpec) -> None:
    if fits(shape, spec):
        return
    hint = ""
    if fits((1, *shape), spec):
        hint = " Add the batch dimension."
    elif shape and (fits(shape[1:], spec) or fits((1, *shape[1:]), spec)):
        hint = " To feed a file one row at a time, set the option `per_run: true` in the manifest."
    raise InputError(
        f"input '{spec.name}' takes shape {shape_text(spec.shape)}, "
        f"and was given {shape_text(shape)}.{hint}"
    )


def fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    wanted = shape if spec.shape is None else spec.shape
    sizes = zip(wanted, shape, strict=False)
    return len(wanted) == len(shape) and all(size in (None, given) for size, given in sizes)


def _changed(array: np.ndarray, cast: np.ndarray) -> np.ndarray:
    if is_inexact(cast.dtype):
        changed = np.isfinite(array) & ~np.isfinite(cast)
    elif is_inexact(array.dtype):
        values = array.real.astype(np.float64)
        # The largest int64 rounds up as a float, so a saturated cast would look exact.
        limit = 2.0 if cast.dtype == np.bool_ else float(np.iinfo(cast.dtype).max + 1)
        changed = (cast != values) | (values >= limit)
    else:
        changed = cast != array
    if array.dtype.kind == "c" and cast.dtype.kind != "c":
        changed = changed | (array.imag != 0)
    return np.asarray(changed)


def _may_be_rounded(array: np.ndarray) -> bool:
    """Whether the array has floats so large that neighbouring integers round to the same one."""
    return array.dtype == np.float64 and bool(np.any(np.abs(array) >= 2**53))


def exact_integer(number: float | Decimal, spec: TensorSpec) -> int:
    exact, limits = Decimal(number), np.iinfo(spec.dtype)
    is_in_range = exact.is_finite() and limits.min <= exact <= limits.max
    if not is_in_range or exact != int(exact):
        raise InputError(
            f"input '{spec.name}' takes dtype {spec.dtype.name}, and the value {exact:.24g} does "
            f"not fit it. Give whole numbers from {limits.min} to {limits.max}."
        )
    return int(exact)
