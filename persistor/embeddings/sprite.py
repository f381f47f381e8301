"""Thumbnails to a sprite: one picture of n by n equal cells."""

import io
import itertools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from persistor.errors import InputError
from persistor.inputs.pictures import TransparencyError, open_picture
from persistor.tensors import as_array, is_float, shape_text

_Picture = np.ndarray | Image.Image | str | os.PathLike[str]

MAX_SIDE = 8192

_PHOTO_SIDE = 128
_CHANNEL_COUNTS = (1, 2, 3, 4)
# Resampling leaves values a little outside the range that they were meant to have.
_OVERSHOOT = 1e-3
# Floats that all stay below this, such as 0..16, would look black on a scale of 0..255.
_TOO_DARK = 32


@dataclass(frozen=True)
class Sprite:
    png: bytes
    cell: tuple[int, int]
    """Width, height."""


def cells_a_side(count: int) -> int:
    return math.isqrt(count - 1) + 1


def make_sprite(images: object, count: int) -> Sprite:
    """A sprite of arrays, Pillow images or image files, shrunk as far as the limit demands."""
    items = _as_items(images)
    if len(items) != count:
        raise InputError(
            f"there are {len(items):,} images and {count:,} vectors. Give one image for each."
        )
    side, (low, high) = cells_a_side(count), _value_range(items)
    thumbnails = (_thumbnail(item, low, high, MAX_SIDE // side) for item in items)
    # The images of one array are all alike, so the first tells the cell and the rest need not wait.
    seen = list(itertools.islice(thumbnails, 1 if isinstance(items, np.ndarray) else None))
    sizes = {thumbnail.size for thumbnail in seen}
    width, height = (max(sides) for sides in zip(*sizes, strict=True))
    modes = {thumbnail.mode for thumbnail in seen}
    is_see_through = len(sizes) > 1 or not modes <= {"L", "RGB"}
    mode = "RGBA" if is_see_through else "RGB" if "RGB" in modes else "L"
    sheet = Image.new(mode, (side * width, side * height))
    for index, thumbnail in enumerate(itertools.chain(seen, thumbnails)):
        row, column = divmod(index, side)
        left, top = (width - thumbnail.width) // 2, (height - thumbnail.height) // 2
        sheet.paste(thumbnail, (column * width + left, row * height + top))
    png = io.BytesIO()
    sheet.save(png, "PNG", compress_level=1)
    return Sprite(png.getvalue(), (width, height))


def looks_like_images(array: np.ndarray) -> bool:
    """Whether a model's input is plainly a batch of pictures, and not of sequences, say."""
    if not _holds_numbers(array) or array.ndim not in (3, 4):
        return False
    if array.ndim == 3:
        return array.shape[1] == array.shape[2] > max(_CHANNEL_COUNTS)
    return array.shape[3] in (1, 3, 4) or array.shape[1] in (1, 3)


def _as_items(images: object) -> Sequence[_Picture] | np.ndarray:
    if isinstance(images, str | os.PathLike) or not isinstance(images, Iterable):
        raise InputError(
            f"images is a {type(images).__name__}. Give an image for each point; "
            "`save_as_embedding` takes a ready-made sprite."
        )
    if isinstance(images, np.ndarray) and images.dtype.kind == "U":
        images = images.tolist()
    if len(getattr(images, "shape", ())) > 1:
        return as_array(images, "images")
    return [
        item if isinstance(item, Image.Image | str | os.PathLike) else as_array(item, "images")
        for item in images
    ]


def _holds_numbers(array: np.ndarray) -> bool:
    return is_float(array.dtype) or array.dtype.kind in "biu"


def _value_range(items: Sequence[_Picture] | np.ndarray) -> tuple[float, float]:
    """The values that stand for black and white: the same for all, so that they compare."""
    arrays = [items] if isinstance(items, np.ndarray) else items
    ends, are_fractions = [], False
    for array in arrays:
        if not isinstance(array, np.ndarray) or array.dtype == np.uint8 or not array.size:
            continue
        if not _holds_numbers(array):
            raise InputError("images must hold real numbers. Decode them, or give their paths.")
        ends += [float(array.min()), float(array.max())]
        are_fractions |= array.dtype.kind not in "iu"
    if not all(map(math.isfinite, ends)):
        raise InputError("the images hold NaN or an infinity. Replace those values.")
    low, high = min(ends, default=0), max(ends, default=0)
    usual = [(0, 1), (-1, 1)] if are_fractions else []
    if not are_fractions or high > _TOO_DARK:
        usual.append((0, 255))
    for black, white in usual:
        if black - _OVERSHOOT <= low and high <= white + _OVERSHOOT:
            return black, white
    return low, high if high > low else low + 1


def _thumbnail(item: _Picture, low: float, high: float, largest: int) -> Image.Image:
    if isinstance(item, np.ndarray | np.generic):
        image = Image.fromarray(_pixels(np.asarray(item), low, high))
    elif isinstance(item, Image.Image):
        if item.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
            return _thumbnail(np.asarray(item), *_value_range(np.asarray(item)), largest)
        image = item.convert("RGBA" if item.has_transparency_data else "RGB")
    else:
        image, largest = _open_file(Path(item)), min(largest, _PHOTO_SIDE)
    ratio = largest / max(image.size)
    if ratio >= 1:
        return image
    size = (max(1, round(image.width * ratio)), max(1, round(image.height * ratio)))
    return image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)


def _open_file(path: Path) -> Image.Image:
    try:
        return open_picture(path)
    except TransparencyError as error:
        return open_picture(path, error.background)


def _pixels(array: np.ndarray, low: float, high: float) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] not in _CHANNEL_COUNTS and len(array) in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    has_channels = array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS
    if not array.size or not (array.ndim == 2 or has_channels):
        raise InputError(
            f"an image has shape {shape_text(array.shape)}. Reshape each to [height, width], or "
            "to [height, width, channels] with 1, 3 or 4 channels."
        )
    if has_channels and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype == np.uint8:
        return array
    levels = (array.astype(np.float64) - low) * (255 / (high - low))
    return np.rint(levels).clip(0, 255).astype(np.uint8)
