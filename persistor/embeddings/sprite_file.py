"""A sprite that someone else made: finds its cells, and lays them out as the projector needs."""

import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from persistor.embeddings.sprite import MAX_SIDE, Sprite, cells_a_side, make_sprite
from persistor.errors import InputError
from persistor.files import refuse_placeholder_file, shown

Size = tuple[int, int]

_SMALLEST_GUESS = 4
_MOST_STRETCHED = 3
_JPEG_NOISE = 8


def read_sprite(path: Path, count: int, thumbnail_size: int | Sequence[int] | None) -> Sprite:
    refuse_placeholder_file(path, InputError)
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
            f"{place}, which is no evident grid of {count:,} thumbnails. "
            "Give thumbnail_size=(width, height)."
        )
    columns, rows = sheet.width // cell[0], sheet.height // cell[1]
    if sheet.width % cell[0] or sheet.height % cell[1] or columns * rows < count:
        raise InputError(
            f"{place}, which is no grid of {count:,} or more thumbnails of {cell[0]} x {cell[1]}. "
            "Check thumbnail_size, which is (width, height)."
        )
    if columns == rows and max(sheet.size) <= MAX_SIDE and sheet.format == "PNG":
        return Sprite(path.read_bytes(), cell)
    return make_sprite([_cut(sheet, cell, index) for index in range(count)], count)


def _as_size(size: int | Sequence[int]) -> Size:
    sides = np.ravel(size)
    if len(sides) not in (1, 2) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise InputError(f"thumbnail_size is {size!r}. Give pixels: one side, or (width, height).")
    return int(sides[0]), int(sides[-1])


def _guess_cell(path: Path, sheet: Image.Image, count: int) -> Size | None:
    """The cell of the grid in which the blank cells are just the spare ones."""
    grey, side = np.asarray(sheet.convert("L")), cells_a_side(count)
    standard = _cell_of_grid(sheet, side)
    roomy = _cell_of_grid(sheet, math.isqrt(count) + 1)  # As `int(sqrt(count)) + 1` makes it.
    usual = [cell for cell in (roomy, standard) if cell]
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
    cell = min(likely or usual[-1:], key=lambda cell: max(cell) > _MOST_STRETCHED * min(cell))
    warnings.warn(
        f"{shown(path)} does not show the size of its thumbnails, which is taken to be "
        f"{cell[0]} x {cell[1]}. Give thumbnail_size=(width, height) to be sure.",
        stacklevel=4,
    )
    return cell


def _cell_of_grid(sheet: Image.Image, side: int) -> Size | None:
    is_whole = sheet.width % side == 0 and sheet.height % side == 0
    return (sheet.width // side, sheet.height // side) if is_whole else None


def _square_cells(sheet: Image.Image, count: int) -> Iterator[Size]:
    """The square cells with which `count` thumbnails reach the sheet's last row."""
    common = math.gcd(*sheet.size)
    for side in range(_SMALLEST_GUESS, common + 1):
        if common % side == 0 and math.ceil(count / (sheet.width // side)) == sheet.height // side:
            yield side, side


def _is_blank_from(grey: np.ndarray, cell: Size, index: int) -> bool:
    """Whether that cell and all after it are of one shade."""
    row, column = divmod(index, grey.shape[1] // cell[0])
    top, bottom = row * cell[1], (row + 1) * cell[1]
    parts = [part for part in (grey[top:bottom, column * cell[0] :], grey[bottom:]) if part.size]
    ends = [end for part in parts for end in (part.min(), part.max())]
    return not ends or int(np.ptp(ends)) <= _JPEG_NOISE


def _cut(sheet: Image.Image, cell: Size, index: int) -> Image.Image:
    row, column = divmod(index, sheet.width // cell[0])
    left, top = column * cell[0], row * cell[1]
    return sheet.crop((left, top, left + cell[0], top + cell[1]))
