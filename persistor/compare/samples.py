"""A tensor as the vectors that a comparison judges one by one."""

from collections.abc import Iterator

import numpy as np

from persistor.compare.differences import BLOCK
from persistor.tensors import dtype_name, is_float


def is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" or is_float(dtype)


def dtype_misfit(values: np.ndarray) -> str:
    return f"its dtype is {dtype_name(values.dtype)}"


def axis_misfit(values: np.ndarray, axis: int) -> str | None:
    return None if -values.ndim <= axis < values.ndim else f"it has no axis {axis}"


def vectors_along(values: np.ndarray, axis: int) -> np.ndarray:
    """(sample, position along the axis), which must not be empty."""
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def shape_without(values: np.ndarray, axis: int) -> tuple[int, ...]:
    return np.moveaxis(values, axis, -1).shape[:-1]


def row_blocks(*tables: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Whole rows, few enough to widen. A table without rows gives one empty block."""
    step = max(1, BLOCK // max(tables[0].shape[1], 1))
    for start in range(0, max(len(tables[0]), 1), step):
        yield tuple(table[start : start + step] for table in tables)
