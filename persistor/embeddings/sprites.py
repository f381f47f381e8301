"""Makes the projector's sprite: one picture with the thumbnails in an n by n grid of cells.

A sprite is made from an image for each point, or from a user's own sprite, whose grid may differ.
"""

import io
import itertools
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from persistor.errors import InputError
from persistor.files import check_has_content, shown
from persistor.inputs.pictures import TransparencyError, open_picture
from persistor.tensors import as_array, is_float, shape_text

Size = tuple[int, int]
_Picture = np.ndarray | Image.Image | str | os.PathLike[str]

_MAX_SIDE = 8192
_PHOTO_SIDE = 128
_CHANNEL_COUNTS = (1, 2, 3, 4)
# Resampling leaves values a little outside the range that they were meant to have.
_OVERSHOOT = 1e-3
# Floats that all stay below this, such as 0..16, would look black on a scale of 0..255.
_TOO_DARK = 32

# These three are for guessing the cell size of a user's sprite.
_SMALLEST_GUESS = 4
_MAX_ASPECT_RATIO = 3
_JPEG_NOISE = 8


@dataclass(frozen=True)
class Sprite:
    png: bytes
    cell: Size
    """The width and height of one thumbnail."""


def _cells_per_side(count: int) -> int:
    return math.isqrt(count - 1) + 1


def make_sprite(images: object, count: int) -> Sprite:
    """Tiles `count` images (arrays, Pillow images or paths) into one, shrinking them if needed."""
    items = _as_items(images)
    if len(items) != count:
        raise InputError(
            f"there are {len(items):,} images and {count:,} vectors. Give one image for each."
        )
    side, (low, high) = _cells_per_side(count), _value_range(items)
    thumbnails = (_thumbnail(item, low, high, _MAX_SIDE // side) for item in items)
    # The images of one array have the same size, so only the first is needed to choose the cell.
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
    """Whether the shape of `array` suggests a batch of pictures, and not a batch of sequences."""
    if not _holds_numbers(array) or array.ndim not in (3, 4):
        return False
    if array.ndim == 3:
        return bool(array.shape[1] == array.shape[2] > max(_CHANNEL_COUNTS))
    return array.shape[3] in (1, 3, 4) or array.shape[1] in (1, 3)


def _as_items(images: object) -> Sequence[_Picture] | np.ndarray:
    if isinstance(images, str | os.PathLike) or not isinstance(images, Iterable):
        raise InputError(
            f"images is a {type(images).__name__}. Give an image for each point. "
            "To use an existing sprite file, call `save_as_embedding`."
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
    """Returns the pixel values to draw as black and as white. All images use the same range."""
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
    """Opens a picture. If it needs a background, it gets black or white, whichever shows it."""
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


def read_sprite(path: Path, count: int, thumbnail_size: int | Sequence[int] | None) -> Sprite:
    check_has_content(path, InputError)
    try:
        with Image.open(path, formats=("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP")) as sheet:
            sheet.load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{shown(path)} cannot be read as an image ({error}). Save it as PNG."
        ) from error
    cell = _guess_cell(path, sheet, count) if thumbnail_size is None else _as_size(thumbnail_size)
    place = f"{shown(path)} is {sheet.width} x {sheet.height} pixels"
    if cell is None:
        raise InputError(
            f"{place}, and does not look like a grid of {count:,} thumbnails. "
            "Give thumbnail_size=(width, height)."
        )
    columns, rows = sheet.width // cell[0], sheet.height // cell[1]
    if sheet.width % cell[0] or sheet.height % cell[1] or columns * rows < count:
        raise InputError(
            f"{place}, which is not a grid of {count:,} or more thumbnails of "
            f"{cell[0]} x {cell[1]}. Check thumbnail_size, which is (width, height)."
        )
    if columns == rows and max(sheet.size) <= _MAX_SIDE and sheet.format == "PNG":
        return Sprite(path.read_bytes(), cell)
    return make_sprite([_cut(sheet, cell, index) for index in range(count)], count)


def _as_size(size: int | Sequence[int]) -> Size:
    sides = np.ravel(size)
    if len(sides) not in (1, 2) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise InputError(f"thumbnail_size is {size!r}. Pass a pixel count or (width, height).")
    return int(sides[0]), int(sides[-1])


def _guess_cell(path: Path, sheet: Image.Image, count: int) -> Size | None:
    """Guesses the thumbnail size of the sprite `sheet` from its blank cells, or returns None."""
    grey, side = np.asarray(sheet.convert("L")), _cells_per_side(count)
    standard = _cell_of_grid(sheet, side)
    padded = _cell_of_grid(sheet, math.isqrt(count) + 1)  # Scripts often use this grid.
    usual = [cell for cell in (padded, standard) if cell]
    oblong = list(_square_cells(sheet, count))
    most = min(sheet.size) // _SMALLEST_GUESS
    larger = filter(None, (_cell_of_grid(sheet, n) for n in range(side + 1, most + 1)))
    cells = dict.fromkeys([*usual, *oblong, *larger])
    fitting = [cell for cell in cells if _is_blank_from(grey, cell, count)]
    full = [cell for cell in fitting if count * math.prod(cell) == grey.size]
    exact = [c for c in fitting if c not in full and not _is_blank_from(grey, c, count - 1)]
    likely = exact or full or [cell for cell in fitting if cell in usual or cell in oblong]
    if len(likely) == 1:
        return likely[0]
    if not likely and not standard:
        return None
    # A strip of 16 squares is also 4 by 4 cells that are 16 times as wide as high.
    cell = min(likely or usual[-1:], key=lambda cell: max(cell) > _MAX_ASPECT_RATIO * min(cell))
    warnings.warn(
        f"{shown(path)} does not show the size of its thumbnails, so persistor assumed "
        f"{cell[0]} x {cell[1]}. Give thumbnail_size=(width, height) to be sure.",
        stacklevel=4,
    )
    return cell


def _cell_of_grid(sheet: Image.Image, side: int) -> Size | None:
    is_whole = sheet.width % side == 0 and sheet.height % side == 0
    return (sheet.width // side, sheet.height // side) if is_whole else None


def _square_cells(sheet: Image.Image, count: int) -> Iterator[Size]:
    """Yields each square size at which `count` thumbnails end in the last row of `sheet`."""
    common = math.gcd(*sheet.size)
    for side in range(_SMALLEST_GUESS, common + 1):
        if common % side == 0 and math.ceil(count / (sheet.width // side)) == sheet.height // side:
            yield side, side


def _is_blank_from(grey: np.ndarray, cell: Size, index: int) -> bool:
    """Whether the sprite `grey` is blank from thumbnail number `index` to its end."""
    row, column = divmod(index, grey.shape[1] // cell[0])
    top, bottom = row * cell[1], (row + 1) * cell[1]
    parts = [part for part in (grey[top:bottom, column * cell[0] :], grey[bottom:]) if part.size]
    ends = [end for part in parts for end in (part.min(), part.max())]
    return not ends or int(np.ptp(ends)) <= _JPEG_NOISE


def _cut(sheet: Image.Image, cell: Size, index: int) -> Image.Image:
    row, column = divmod(index, sheet.width // cell[0])
    left, top = column * cell[0], row * cell[1]
    return sheet.crop((left, top, left + cell[0], top + cell[1]))
