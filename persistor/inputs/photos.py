"""Opens photographs as people have them, as upright 8-bit RGB."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from persistor.errors import InputError
from persistor.files import refuse_placeholder_file, shown
from persistor.inputs import tiffs

MAX_PIXELS = 250_000_000

_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Not EPS, for one, which Pillow hands to an outside interpreter.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "TGA", "ICO")


def open_photo(path: Path) -> Image.Image:
    refuse_placeholder_file(path, InputError)
    Image.init()
    # Pillow's own limit is below what the largest cameras take.
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with (
            warnings.catch_warnings(action="ignore"),
            # Given the path, Pillow maps a plain TIFF into memory, and scrambles a rotated one.
            path.open("rb") as file,
            Image.open(file, formats=formats) as image,
        ):
            refuse_too_many_pixels(image.size, shown(path))
            if isinstance(image, TiffImageFile):
                tiffs.refuse_misread(image, path)
            image.load()
            turn = _turn(image)
            pixels = _as_rgb(image, path)
        return pixels if turn is None else pixels.transpose(turn)
    except UnidentifiedImageError as error:
        raise InputError(
            f"{shown(path)} is damaged, or not an image that Pillow reads. Save it as PNG or JPEG."
        ) from error
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(
            f"{shown(path)} is truncated or damaged ({error}). Copy it again."
        ) from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


def refuse_too_many_pixels(size: tuple[int, int], what: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(
            f"{what} is {size[0]} x {size[1]} pixels, and the limit is {MAX_PIXELS:,}. "
            "Scale it down."
        )


def _turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the EXIF block, and fails where a camera broke it.
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:
        return None


def _as_rgb(image: Image.Image, path: Path) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255.
        black, white = 0, 1 if image.mode == "F" else 65535
        if isinstance(image, TiffImageFile):
            black, white = tiffs.black_and_white(image)
        values, full = np.asarray(image), max(black, white)
        if not 0 <= values.min() <= values.max() <= full:
            raise InputError(
                f"{shown(path)} has values outside 0..{full}, so their scale is unknown. "
                "Save it with 8 or 16 bits, or feed it as a .npy file."
            )
        brightness = black - values if black else values
        image = Image.fromarray(np.rint(brightness * (255 / full)).astype(np.uint8))
    return image.convert("RGB")
