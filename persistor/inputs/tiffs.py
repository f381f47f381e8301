"""What a TIFF's tags say about its samples, where Pillow does not heed them."""

from pathlib import Path

from PIL import TiffImagePlugin as tiff

from persistor.errors import InputError
from persistor.files import shown

_WHITE_IS_ZERO, _YCBCR = 0, 6
_SIGNED = 2
_SEPARATE_PLANES = 2
_LOWEST_BIT_FIRST = 2


def refuse_misread(image: tiff.TiffImageFile, path: Path) -> None:
    """Refuses a TIFF that would come out as another picture than it holds."""
    if fault := _fault(image):
        raise InputError(
            f"{shown(path)} is a TIFF {fault}. Save it as PNG, or feed its values as a .npy file."
        )


def black_and_white(image: tiff.TiffImageFile) -> tuple[int, int]:
    """The values that stand for them, in a grey image of more than 8 bits."""
    full = 1 if image.mode == "F" else 2 ** _bits(image) - 1
    is_inverted = image.tag_v2.get(tiff.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return (full, 0) if is_inverted else (0, full)


def _fault(image: tiff.TiffImageFile) -> str | None:
    tags = image.tag_v2
    if _SIGNED in tags.get(tiff.SAMPLEFORMAT, ()) or image.mode == "I":
        return "of signed or 32-bit integers, which have no agreed black and white"
    if image.mode.startswith("P") and 0 < max(tags[tiff.COLORMAP]) < 256:
        return "whose palette has 8 bits a colour, where the format calls for 16"
    if image.info["compression"] != "raw":
        is_swapped = image.mode == "F" and tags.prefix == tiff.MM
        return "of compressed big-endian floats, which Pillow misreads" if is_swapped else None
    # Pillow 11 takes these for RGB.
    if tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == _YCBCR and image.mode == "RGB":
        return "of uncompressed YCbCr, which this Pillow misreads"
    if tags.get(tiff.PLANAR_CONFIGURATION) == _SEPARATE_PLANES and not _has_plain_planes(image):
        return f"with uncompressed {_bits(image)}-bit planes of a kind that Pillow misreads"
    return None


def _has_plain_planes(image: tiff.TiffImageFile) -> bool:
    """Whether each plane's bytes are already as Pillow keeps them, since it copies them so."""
    tags = image.tag_v2
    if image.mode == "F":
        return tags.prefix == tiff.II
    return (
        (_bits(image) == 8 or image.mode == "1")
        and tags.get(tiff.PHOTOMETRIC_INTERPRETATION) != _WHITE_IS_ZERO
        and tags.get(tiff.FILLORDER) != _LOWEST_BIT_FIRST
    )


def _bits(image: tiff.TiffImageFile) -> int:
    return image.tag_v2.get(tiff.BITSPERSAMPLE, (1,))[0]
