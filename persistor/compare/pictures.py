"""Tensors as pictures: images, masks and maps of error."""

import colorsys
import io

import numpy as np
from PIL import Image

from persistor.compare.differences import widen
from persistor.tensors import STRING, is_float

_SMALLEST_SIDE = 8
_GOLDEN_ANGLE = 0.618034
# Class 0, the background, is black; neighbouring ids get hues far apart.
PALETTE = np.array(
    [(0, 0, 0), *(colorsys.hsv_to_rgb(i * _GOLDEN_ANGLE % 1, 0.85, 255) for i in range(255))],
    np.uint8,
)


def picture_planes(array: np.ndarray) -> np.ndarray | None:
    """A batch as (sample, height, width, channel), where the array is shaped like pictures."""
    if array.dtype == STRING or array.dtype.kind == "c" or array.size == 0:
        return None
    if array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (1, 3, 4)):
        array = array[np.newaxis]
    if array.ndim == 3:
        array = array[..., np.newaxis]
    elif array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[-1] > 4:
        array = array.transpose(0, 2, 3, 1)
    return array if array.ndim == 4 and min(array.shape[1:3]) >= _SMALLEST_SIDE else None


def is_mask(planes: np.ndarray) -> bool:
    if is_float(planes.dtype) or planes.shape[-1] != 1:
        return False
    return planes.dtype != np.uint8 or int(planes.max()) < 64  # More is a grey image.


def mask_colours(labels: np.ndarray) -> np.ndarray:
    ids = labels.astype(np.int64)
    return PALETTE[np.where(ids == 0, 0, (ids - 1) % 255 + 1)]


def value_range(*arrays: np.ndarray) -> tuple[float, float]:
    if all(array.dtype == np.uint8 for array in arrays):
        return 0.0, 255.0
    values = np.concatenate([widen(array).ravel() for array in arrays])
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)


def image_colours(plane: np.ndarray, low: float, high: float) -> np.ndarray:
    """RGB pixels for (height, width, channel) values; other channel counts show their mean."""
    with np.errstate(all="ignore"):
        values = widen(plane)
        values = values[..., :3] if plane.shape[-1] in (3, 4) else values.mean(-1, keepdims=True)
        scaled = np.nan_to_num((values - low) / ((high - low) or 1.0) * 255)
    return np.broadcast_to(scaled.round().clip(0, 255).astype(np.uint8), (*plane.shape[:2], 3))


def png_bytes(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
