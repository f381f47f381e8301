"""The points of an embedding: checked, and written as exact text."""

from collections.abc import Iterator

import numpy as np

from persistor.errors import InputError
from persistor.fixtures.codec import encode_numbers
from persistor.tensors import as_array, dtype_name, is_float, shape_text

_VALUES_A_CHUNK = 1 << 18


def as_vectors(values: object) -> np.ndarray:
    """One flattened row a point. Raises for what the projector would hide or choke on."""
    array = as_array(values, "vectors")
    if not (is_float(array.dtype) or array.dtype.kind in "biu"):
        raise InputError(
            f"the vectors have dtype {dtype_name(array.dtype)}. The projector takes real numbers."
        )
    if array.ndim < 2 or len(array) < 2 or array[0].size < 2:
        raise InputError(
            f"the vectors have shape {shape_text(array.shape)}, which the projector would not "
            "show. It needs a row for each of at least 2 points, with at least 2 values each."
        )
    vectors = array.reshape(len(array), -1)
    for start, rows in _in_chunks(vectors):
        with np.errstate(all="ignore"):  # The projector holds float32, so more is infinite to it.
            is_finite = np.isfinite(rows.astype(np.float32, copy=False))
        if not is_finite.all():
            row, column = np.argwhere(~is_finite)[0]
            value = float(rows[row, column])
            raise InputError(
                f"the vectors hold {'NaN' if np.isnan(value) else value} at row {start + row}, "
                f"column {column}, and the projector needs finite float32 values. "
                "Leave out such rows, or replace the values."
            )
    return vectors


def tsv_chunks(vectors: np.ndarray) -> Iterator[bytes]:
    width = vectors.shape[1]
    for _, rows in _in_chunks(vectors):
        text = np.frombuffer(bytearray().join(encode_numbers(rows)), np.uint8)
        value_ends = np.flatnonzero(text == ord("\n")).reshape(-1, width)
        text[value_ends[:, :-1]] = ord("\t")
        yield text.tobytes()


def _in_chunks(vectors: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    step = max(1, _VALUES_A_CHUNK // vectors.shape[1])
    return ((start, vectors[start : start + step]) for start in range(0, len(vectors), step))
