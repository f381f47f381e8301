"""Numbers for an input of integers, taken one by one: a float64 on the way would round them."""

from decimal import Decimal

import numpy as np

from persistor.errors import InputError
from persistor.tensors import TensorSpec


def may_be_rounded(array: np.ndarray) -> bool:
    """Whether it holds floats too large to tell one integer from the next."""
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


def exact_integers(numbers: list | tuple, spec: TensorSpec) -> np.ndarray:
    """An array of the input's dtype, from nested lists that mix integers and floats."""
    items = np.asarray(numbers, dtype=object)
    whole = [exact_integer(np.asarray(item).item(), spec) for item in items.flat]
    return np.array(whole, spec.dtype).reshape(items.shape)
