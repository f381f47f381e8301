"""Calls the NumPy or SciPy function that an op's definition names."""

import inspect
import pkgutil
import warnings
from collections.abc import Callable
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from persistor.suite.registry import signature
from persistor.suite.wiring import WiredNode
from persistor.tensors import DTYPES, Arrays, is_inexact

Reference = Callable[..., ArrayLike]
"""A function of the op's operands.

A function of the catalogue's own also gets the attributes that it names as parameters. It returns
an array, or a tuple for the first few outputs.
"""


ArrayFunction = Callable[..., np.ndarray]


class Axes(TypedDict, total=False):
    """What a NumPy reduction runs over."""

    axis: int | tuple[int, ...]
    keepdims: bool


def scipy(name: str) -> ArrayFunction:
    """A function of SciPy's, imported when it is called: only the checks need it installed."""
    return lambda *args, **options: pkgutil.resolve_name(f"scipy.{name}")(*args, **options)


def truncated_mean(x: np.ndarray, **options: Unpack[Axes]) -> np.ndarray:
    """NumPy's mean, but that of integers is exact and rounds towards zero."""
    if x.dtype.kind == "f":
        return np.mean(x, **options)
    total = np.sum(x, **options)
    return np.sign(total) * (np.abs(total) // np.sum(np.ones_like(x), **options))


def call_reference(reference: Reference, node: WiredNode, arrays: Arrays) -> dict[str, np.ndarray]:
    flat = iter(_widened(arrays[wire.node]) for wire in node.inputs)
    operands = [
        [next(flat) for _ in range(port.length(node.attributes))] if port.count else next(flat)
        for port in signature(node.op).inputs
    ]
    named = list(inspect.signature(reference).parameters) if inspect.isfunction(reference) else []
    attributes = {name: node.attributes[name] for name in named if name in node.attributes}
    with warnings.catch_warnings(action="ignore"):  # NaN and empty means are the point.
        found = reference(*operands, **attributes)
        results = found if isinstance(found, tuple) else (found,)
        pairs = zip(node.outputs, results, strict=False)
        return {wire.name: np.asarray(array).astype(DTYPES[wire.dtype]) for wire, array in pairs}


def _widened(array: np.ndarray) -> np.ndarray:
    if not is_inexact(array.dtype):
        return array
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
