"""TIFFs written by tifffile, which shares no code with Pillow."""

import itertools

import numpy as np
import pytest
import tifffile

from persistor.errors import InputError
from persistor.inputs.pictures import open_picture

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)
GREY = PIXELS[..., 0]


@pytest.fixture
def read(tmp_path):
    def read(samples, tags=None, **options):
        tifffile.imwrite(tmp_path / "scan.tif", samples, **options)
        with tifffile.TiffFile(tmp_path / "scan.tif", mode="r+b") as file:
            for name, value in (tags or {}).items():
                file.pages[0].tags[name].overwrite(value)
        return np.asarray(open_picture(tmp_path / "scan.tif"))

    return read


def at_full_scale(pixels, dtype):
    if np.dtype(dtype).kind == "f":
        return (pixels / 255).astype(dtype)
    return np.rint(pixels / 255 * np.iinfo(dtype).max).astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_white_is_zero_comes_out_the_right_way_round(read, dtype, compression):
    samples = at_full_scale(255 - GREY, dtype)
    pixels = read(samples, photometric="miniswhite", compression=compression)
    assert np.array_equal(pixels[..., 0], GREY)


def test_twelve_bits_are_scaled_as_twelve(read):
    samples = np.rint(GREY / 255 * 4095).astype(">u2")
    bits = np.unpackbits(samples[..., np.newaxis].view(np.uint8), axis=-1)[..., 4:]
    packed = np.packbits(bits.reshape(len(GREY), -1), axis=-1)
    pixels = read(packed, {"BitsPerSample": 12, "ImageWidth": GREY.shape[1]})
    assert np.array_equal(pixels[..., 0], GREY)


@pytest.mark.parametrize(("dtype", "compression"), [("u1", None), ("u1", "zlib"), ("u2", "zlib")])
def test_planes_give_their_colours(read, dtype, compression):
    planes = at_full_scale(PIXELS, dtype).transpose(2, 0, 1)
    pixels = read(planes, photometric="rgb", planarconfig="separate", compression=compression)
    assert np.array_equal(pixels, PIXELS)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        *[(GREY.astype(dtype), {}, "signed or 32-bit") for dtype in ("i1", "i2", "i4", "u4")],
        (np.float32(GREY > 99), {"byteorder": ">", "compression": "zlib"}, "big-endian floats"),
        (GREY, {"colormap": np.uint16([range(256)] * 3)}, "palette has 8 bits"),
        (
            at_full_scale(PIXELS, "u2").transpose(2, 0, 1),
            {"photometric": "rgb", "planarconfig": "separate"},
            "uncompressed 16-bit planes",
        ),
    ],
)
def test_what_would_be_misread_is_refused_with_its_cause(read, samples, options, message):
    with pytest.raises(InputError, match=f"scan.tif is a TIFF .*{message}.*Save it as PNG"):
        read(samples, **options)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_every_layout_is_read_right_or_refused(read, dtype):
    grey = np.dstack([GREY] * 3)
    kinds = [
        (GREY, {"photometric": "minisblack"}, grey),
        (GREY, {"photometric": "miniswhite"}, 255 - grey),
        (PIXELS, {"photometric": "rgb"}, PIXELS),
        (PIXELS.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, PIXELS),
    ]
    layouts = itertools.product(kinds, "<>", [None, "zlib"], [None, (16, 16)])
    for (stored, options, expected), order, compression, tile in layouts:
        options = {**options, "byteorder": order, "compression": compression, "tile": tile}
        try:
            pixels = read(at_full_scale(stored, dtype), **options)
        except InputError as error:
            assert dtype != "u1", error
        else:
            assert np.array_equal(pixels, expected), options
