"""A sprite that someone else made: finds its cells, and lays them out as the projector needs."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from persistor.embeddings.sprite import MAX_SIDE, Sprite, cells_a_side, make_sprite
from persistor.errors import InputError
from persistor.files import refuse_placeholder_file, shown

Size = tuple[int, int]

_SMALLEST_GUESS = 4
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
    cell = _guess_cell(sheet, count) if thumbnail_size is None else _as_size(thumbnail_size)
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


def _guess_cell(sheet: Image.Image, count: int) -> Size | None:
    """Several grids may divide a picture. The true one leaves its spare cells blank."""
    side = cells_a_side(count)
    standard = _cell_of_grid(sheet, side)
    roomy = _cell_of_grid(sheet, math.isqrt(count) + 1)  # As `int(sqrt(count)) + 1` makes it.
    for cell in (roomy, standard):
        if cell and _spare_cells_are_blank(sheet, cell, count):
            return cell
    oblong = [c for c in _square_cells(sheet, count) if _spare_cells_are_blank(sheet, c, count)]
    if oblong:
        return oblong[0] if len(oblong) == 1 else None
    return standard


def _cell_of_grid(sheet: Image.Image, side: int) -> Size | None:
    is_whole = sheet.width % side == 0 and sheet.height % side == 0
    return (sheet.width // side, sheet.height // side) if is_whole else None


def _square_cells(sheet: Image.Image, count: int) -> Iterator[Size]:
    """The square cells with which `count` thumbnails reach the sheet's last row."""
    common = math.gcd(*sheet.size)
    for side in range(_SMALLEST_GUESS, common + 1):
        if common % side == 0 and math.ceil(count / (sheet.width // side)) == sheet.height // side:
            yield side, side


def _spare_cells_are_blank(sheet: Image.Image, cell: Size, count: int) -> bool:
    cells = (sheet.width // cell[0]) * (sheet.height // cell[1])
    spare = [np.asarray(_cut(sheet, cell, index).convert("L")) for index in range(count, cells)]
    return not spare or int(np.ptp(spare)) <= _JPEG_NOISE


def _cut(sheet: Image.Image, cell: Size, index: int) -> Image.Image:
    row, column = divmod(index, sheet.width // cell[0])
    left, top = column * cell[0], row * cell[1]
    return sheet.crop((left, top, left + cell[0], top + cell[1]))
