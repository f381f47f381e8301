"""Fits an array to a model's input, without changing what it says."""

import numpy as np

from persistor.errors import InputError
from persistor.inputs.whole_numbers import exact_integers, may_be_rounded
from persistor.tensors import STRING, TensorSpec, as_array, dtype_name, is_inexact, shape_text


def fit(value: object, spec: TensorSpec) -> np.ndarray:
    """The array in the input's dtype. Raises if its shape differs, or a value would change."""
    array = as_array(value, spec.name)
    refuse_wrong_shape(array.shape, spec)
    if array.dtype == spec.dtype:
        return array
    if isinstance(value, list | tuple) and spec.dtype.kind in "iu" and may_be_rounded(array):
        return exact_integers(value, spec)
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


def refuse_wrong_shape(shape: tuple[int, ...], spec: TensorSpec) -> None:
    if fits(shape, spec):
        return
    hint = " Add the batch dimension." if fits((1, *shape), spec) else ""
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
