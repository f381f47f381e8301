"""Brings tensors into OpenCV's form and back: float32, two axes or more, images channels-first.

The graph's dtypes, shapes and ops decide how, and never a tensor's values.
"""

from dataclasses import dataclass, field

import numpy as np

from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.runtimes.channels import to_first, to_last
from persistor.tensors import dtype_name, is_float

_IMAGE_RANKS = (4, 5)
# These have no layout in TensorFlow, and OpenCV takes any four axes that they get for an image's.
_IMAGE_OPS = frozenset(
    {
        *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Max", "Mean", "Sum", "Pad", "MirrorPad"),
        *("Reshape", "Transpose", "LRN", "ResizeBilinear", "ResizeNearestNeighbor"),
        *("CropAndResize", "FusedResizeAndPadConv2D"),
    }
)
_MOVED = "OpenCV holds images channels-first, so their axes were moved"
_RESHAPED = "OpenCV keeps or adds axes of size 1, so an output's rank was restored"


def is_image(rank: int | None, is_first: bool | None, graph: GraphDef) -> bool:
    """Whether OpenCV holds a tensor with its axes moved, given the layout of the ops beside it."""
    if is_first is None:
        return rank in (4, None) and any(node.op in _IMAGE_OPS for node in graph.node)
    return rank in (*_IMAGE_RANKS, None) and not is_first


def input_fault(values: np.ndarray) -> str | None:
    """Why OpenCV cannot be given these values, if it cannot."""
    dtype = dtype_name(values.dtype)
    if not (is_float(values.dtype) or values.dtype.kind in "biu"):
        return f"OpenCV takes no {dtype}"
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        if is_float(values.dtype):
            is_lost = np.isinf(narrow) & np.isfinite(values)
        else:
            is_lost = narrow.astype(values.dtype) != values
    return f"OpenCV holds {dtype} as float32, and a value does not fit" if is_lost.any() else None


@dataclass
class Blobs:
    """Keeps an account of what it did."""

    notes: set[str] = field(default_factory=set)
    narrowed: dict[str, str] = field(default_factory=dict)

    def given(self, values: np.ndarray, *, is_image: bool, is_column: bool) -> np.ndarray:
        if values.dtype != np.float32:
            self.narrowed[dtype_name(values.dtype)] = "float32"
        if is_image:
            self.notes.add(_MOVED)
            values = values.transpose(to_first(values.ndim))
        elif is_column:
            values = values.reshape(-1, 1)
        return np.ascontiguousarray(np.atleast_2d(values), np.float32)

    def taken(self, blob: np.ndarray, spec: tf.TensorSpec, *, is_image: bool) -> np.ndarray:
        """`is_image` decides the layout where the shape fits either."""
        return self._typed(self._ranked(self._laid_out(blob, spec, is_image), spec), spec.dtype)

    def _laid_out(self, blob: np.ndarray, spec: tf.TensorSpec, is_image: bool) -> np.ndarray:
        if blob.ndim not in _IMAGE_RANKS or spec.shape.rank not in (None, blob.ndim):
            return blob
        moved = blob.transpose(to_last(blob.ndim))
        fits_as_it_is, fits_moved = (spec.shape.is_compatible_with(b.shape) for b in (blob, moved))
        if not (is_image if fits_as_it_is == fits_moved else fits_moved):
            return blob
        self.notes.add(_MOVED)
        return moved

    def _ranked(self, blob: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
        if spec.shape.rank in (None, blob.ndim):
            return blob
        sizes = spec.shape.as_list()
        wanted, found = [s for s in sizes if s != 1], [s for s in blob.shape if s != 1]
        if len(found) < len(wanted):  # A size that is not known is 1.
            sizes = [1 if size is None else size for size in sizes]
            wanted = [size for size in sizes if size != 1]
        if not tf.TensorShape(wanted).is_compatible_with(found):
            return blob
        self.notes.add(_RESHAPED)
        return blob.reshape([1 if size == 1 else found.pop(0) for size in sizes])

    def _typed(self, blob: np.ndarray, wanted: tf.DType) -> np.ndarray:
        """Values that an integer dtype cannot hold stay float32, and so fail."""
        if wanted == tf.float32 or not (wanted.is_floating or wanted.is_integer or wanted.is_bool):
            return blob
        self.narrowed[wanted.name] = "float32"
        with np.errstate(all="ignore"):
            typed = blob.astype(wanted.as_numpy_dtype)
        return typed if wanted.is_floating or np.array_equal(typed, blob) else blob
