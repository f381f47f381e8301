"""Opens a picture file as upright 8-bit RGB, or raises an error if it would be misread."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL import TiffImagePlugin as tiff

from persistor.errors import InputError
from persistor.files import check_has_content, shown

Colour = tuple[int, int, int]

MAX_PIXELS = 250_000_000

_MAX_INSPECTED_PIXELS = 2**22
# Colours count as the same if no channel differs by more than this.
_SIMILAR_LEVELS = 16
# Dropping alpha may erase this much visible area for each unit of area that it keeps: little beside
# flat colours, and more beside the changing colours of a photograph, whose shadows are not ink.
_MAX_ERASED_RATIO_FLAT, _MAX_ERASED_RATIO_PHOTO = 0.25, 2
# It may erase this many strokes for each change of colour that it keeps. A photograph changes
# colour at almost every pixel, so a few black hairs at the edge of a cut-out stay far below this.
_MAX_ERASED_STROKES = 0.01

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Other formats are left out for safety: for EPS, Pillow would run an external interpreter.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "TGA", "ICO")

_WHITE_IS_ZERO, _YCBCR = 0, 6
_SIGNED = 2
_SEPARATE_PLANES = 2
_LOWEST_BIT_FIRST = 2


class TransparencyError(InputError):
    """A picture needs a background colour, because dropping its alpha channel would erase it."""

    background: Colour
    """A background colour on which the picture is visible: black or white."""


def open_picture(
    path: Path, background: Colour | None = None, decoder: str = "pillow"
) -> Image.Image:
    """Returns the picture (an animation's first frame) as RGB, rotated as its EXIF data says.

    Transparent pixels get the colour `background`. If that is None, the alpha channel is dropped,
    unless this would erase the picture. `decoder="tensorflow"` affects only JPEG files.
    """
    with _opened(path) as image:
        image.load()
        turn = _exif_rotation(image)
        if decoder == "tensorflow" and image.format in ("JPEG", "MPO"):
            pixels = _decode_jpeg_with_tensorflow(path)
        else:
            pixels = _without_alpha(_as_8_bits(image, path), background, path)
    return pixels if turn is None else pixels.transpose(turn)


def needs_background(path: Path) -> bool:
    """Whether dropping the alpha channel would erase the picture, as with black ink on black."""
    with contextlib.suppress(InputError), _opened(path) as image:
        return image.has_transparency_data and _erased_colour(image.convert("RGBA")) is not None
    return False


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Opens an image lazily. Pillow's errors, also those in the `with` block, become InputError."""
    check_has_content(path, InputError)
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
            check_pixel_count(image.size, shown(path))
            if isinstance(image, tiff.TiffImageFile) and (kind := _unsupported_tiff_kind(image)):
                raise InputError(
                    f"{shown(path)} is a TIFF {kind}. Save it as PNG, or feed its values as a .npy "
                    "file."
                )
            yield image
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


def check_pixel_count(size: tuple[int, int], what: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(
            f"{what} is {size[0]} x {size[1]} pixels, and the limit is {MAX_PIXELS:,}. "
            "Scale it down."
        )


def _exif_rotation(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the EXIF block, and fails if that is malformed.
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _as_8_bits(image: Image.Image, path: Path) -> Image.Image:
    """Scales a 16-bit or float greyscale image to 0..255. Pillow alone would clip the values."""
    if not image.mode.startswith(("I", "F")):
        return image
    full, is_inverted = 65535, False
    if isinstance(image, tiff.TiffImageFile):
        full = 2 ** _bits(image) - 1
        is_inverted = image.tag_v2.get(tiff.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    values, full = np.asarray(image), 1 if image.mode == "F" else full
    if not 0 <= values.min() <= values.max() <= full:
        raise InputError(
            f"{shown(path)} has values outside 0..{full}, so their scale is unknown. "
            "Save it with 8 or 16 bits, or feed it as a .npy file."
        )
    brightness = full - values if is_inverted else values
    grey = Image.fromarray(np.rint(brightness * (255 / full)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _without_alpha(image: Image.Image, background: Colour | None, path: Path) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba = image.convert("RGBA")
    if background is not None:
        return Image.alpha_composite(Image.new("RGBA", rgba.size, background), rgba).convert("RGB")
    ink = _erased_colour(rgba)
    if ink is None:
        return rgba.convert("RGB")
    name, level = ("white", 255) if ink.mean() < 128 else ("black", 0)
    error = TransparencyError(
        f"{shown(path)} is drawn on a transparent background, and the drawing would be lost "
        f"without its alpha channel. Add the step `background: {name}` to `preprocess`."
    )
    error.background = (level, level, level)
    raise error


def _erased_colour(rgba: Image.Image) -> np.ndarray | None:
    """Returns the colour of the shapes that dropping alpha would erase, or None if little is lost.

    A transparent pixel still has an RGB colour. Dropping alpha makes that the background, and
    visible shapes of the same colour disappear, such as black ink on black.
    """
    step = 1 + math.isqrt(rgba.width * rgba.height // _MAX_INSPECTED_PIXELS)
    pixels = np.asarray(rgba)[::step, ::step]
    if pixels[..., 3].min() == pixels[..., 3].max():
        return None
    ink = _erased_strokes_colour(pixels)
    return _erased_area_colour(pixels.reshape(-1, 4)) if ink is None else ink


def _erased_strokes_colour(pixels: np.ndarray) -> np.ndarray | None:
    """Finds lines and text that only alpha draws, also where the picture has other colours.

    An erased stroke is a part of a row or column that goes from transparent to visible and back,
    with no change in its RGB colour.
    """
    lowest, highest = int(pixels[..., 3].min()), int(pixels[..., 3].max())
    inks, kept_changes = [], 0
    for lines in (pixels, pixels.swapaxes(0, 1)):
        colours, alpha = lines[..., :3], lines[..., 3]
        is_new_colour = np.ones(alpha.shape, bool)
        is_new_colour[:, 1:] = (colours[:, 1:] != colours[:, :-1]).any(axis=2)
        is_visible = alpha > (lowest + highest) // 2
        kept_changes += int((is_new_colour & is_visible)[:, 1:].sum())
        # The faint pixels of a smoothed edge count as neither transparent nor visible.
        counted = np.flatnonzero(is_visible | (alpha == lowest))
        visible, colour_run = is_visible.ravel()[counted], np.cumsum(is_new_colour)[counted]
        edges = np.flatnonzero(visible[1:] != visible[:-1])
        before, after = edges[:-1], edges[1:] + 1
        is_erased = ~visible[before] & (colour_run[before] == colour_run[after])
        inks.append(colours[np.unravel_index(counted[before[is_erased]], alpha.shape)])
    ink = np.concatenate(inks)
    return ink.mean(axis=0) if len(ink) > _MAX_ERASED_STROKES * kept_changes else None


def _erased_area_colour(pixels: np.ndarray) -> np.ndarray | None:
    """Finds large visible areas that are close to the usual colour of the transparent pixels."""
    colours, opacity = pixels[:, :3], pixels[:, 3] / 255
    is_hidden = opacity < (opacity.min() + opacity.max()) / 2
    hidden_colour = np.asarray(np.median(colours[is_hidden], axis=0))
    blends_in = np.abs(colours - hidden_colour).max(axis=1) <= _SIMILAR_LEVELS
    if blends_in[is_hidden].mean() < 0.5:
        return None
    erased = np.abs(opacity[blends_in] - np.median(opacity[blends_in])).sum()
    is_changing = (colours != np.roll(colours, 1, axis=0)).any(axis=1)
    allowed = opacity * np.where(is_changing, _MAX_ERASED_RATIO_PHOTO, _MAX_ERASED_RATIO_FLAT)
    return hidden_colour if erased > allowed[~blends_in].sum() else None


def _decode_jpeg_with_tensorflow(path: Path) -> Image.Image:
    # TensorFlow uses a faster and less exact inverse DCT, which Pillow does not offer.
    from persistor.graphdef.tensorflow import tf

    try:
        with tf.init_scope():
            return Image.fromarray(np.asarray(tf.io.decode_jpeg(path.read_bytes(), channels=3)))
    except tf.errors.OpError as error:
        raise InputError(
            f"TensorFlow cannot decode {shown(path)}. Save it again as a JPEG, or add "
            "`decoder: pillow` under `preprocess`."
        ) from error


def _unsupported_tiff_kind(image: tiff.TiffImageFile) -> str | None:
    """Returns the words for an error message if Pillow would misread this TIFF, or else None."""
    tags = image.tag_v2
    if _SIGNED in tags.get(tiff.SAMPLEFORMAT, ()) or image.mode == "I":
        return "of signed or 32-bit integers, which have no agreed black and white"
    if image.mode.startswith("P") and 0 < max(tags[tiff.COLORMAP]) < 256:
        return "whose palette has 8 bits a colour, where the format calls for 16"
    if image.info["compression"] != "raw":
        is_swapped = image.mode == "F" and tags.prefix == tiff.MM
        return "of compressed big-endian floats, which Pillow misreads" if is_swapped else None
    # Pillow 11 reads these as if they were RGB.
    if tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == _YCBCR and image.mode == "RGB":
        return "of uncompressed YCbCr, which this Pillow misreads"
    if tags.get(tiff.PLANAR_CONFIGURATION) == _SEPARATE_PLANES and not _has_plain_planes(image):
        return f"with uncompressed {_bits(image)}-bit planes of a kind that Pillow misreads"
    return None


def _has_plain_planes(image: tiff.TiffImageFile) -> bool:
    """Whether Pillow reads this TIFF's separate colour planes correctly. It never converts them."""
    tags = image.tag_v2
    if image.mode == "F":
        return bool(tags.prefix == tiff.II)
    return (
        (_bits(image) == 8 or image.mode == "1")
        and tags.get(tiff.PHOTOMETRIC_INTERPRETATION) != _WHITE_IS_ZERO
        and tags.get(tiff.FILLORDER) != _LOWEST_BIT_FIRST
    )


def _bits(image: tiff.TiffImageFile) -> int:
    return int(image.tag_v2.get(tiff.BITSPERSAMPLE, (1,))[0])
