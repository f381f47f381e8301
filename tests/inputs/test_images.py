import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from persistor.errors import InputError
from persistor.inputs.pictures import needs_background, open_picture
from persistor.inputs.preprocessing import image_batch
from persistor.manifest.spec import Preprocess
from persistor.tensors import STRING, TensorSpec
from tests.workspace import ROOT

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 80, 3), np.uint8)
PHOTO = Image.fromarray(PIXELS)
BILINEAR = Image.Resampling.BILINEAR


@pytest.fixture
def photo(tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def batch(paths, shape, dtype="f4", **steps):
    return image_batch(paths, Preprocess(**steps), TensorSpec("x", np.dtype(dtype), shape))


def reopened(image, path, **options):
    image.save(path, **options)
    return np.asarray(open_picture(path))


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("resize_only", np.asarray(PHOTO.resize((24, 28), BILINEAR))),
        ("hub", np.asarray(PHOTO.resize((24, 28), BILINEAR)) / 255),
        (
            "inception",
            np.asarray(PHOTO.crop((5, 3, 75, 45)).resize((24, 28), BILINEAR)) / 127.5 - 1,
        ),
        (
            "vgg",
            np.asarray(PHOTO.resize((53, 32), BILINEAR))[2:30, 14:38] - [123.68, 116.78, 103.94],
        ),
    ],
)
def test_a_preset_takes_its_size_from_the_input(photo, preset, expected):
    actual = batch([photo], (None, 28, 24, 3), preset=preset)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected[np.newaxis], atol=1e-5)


def test_deeplab_fits_the_longest_side_with_lanczos(photo):
    expected = np.asarray(PHOTO.resize((513, 307), Image.Resampling.LANCZOS))
    assert np.array_equal(batch([photo], (1, None, None, 3), "u1", preset="deeplab"), [expected])


def test_steps_apply_in_order(photo):
    steps = {"channels": "bgr", "range": (0, 1), "mean": (0.1, 0.2, 0.3), "std": (2,)}
    expected = (PIXELS[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 2
    np.testing.assert_allclose(batch([photo], None, **steps)[0], expected, atol=1e-7)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((None, 48, 80, 1), np.asarray(PHOTO.convert("L"))[np.newaxis, ..., np.newaxis]),
        ((None, 48, 80), np.asarray(PHOTO.convert("L"))[np.newaxis]),
        ((None, 3, 48, 80), PIXELS.transpose(2, 0, 1)[np.newaxis]),
        ((48, 80, 3), PIXELS),
    ],
)
def test_the_inputs_shape_decides_channels_and_layout(photo, shape, expected):
    assert np.array_equal(batch([photo], shape, preset="resize_only"), expected)


def test_an_input_of_strings_gets_the_file_itself(photo):
    assert batch([photo], (), STRING).item() == photo.read_bytes()


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, PIXELS[:, ::-1]), (3, PIXELS[::-1, ::-1]), (4, PIXELS[::-1]),
        (5, PIXELS.transpose(1, 0, 2)), (6, np.rot90(PIXELS)),
        (7, np.rot90(PIXELS, 2).transpose(1, 0, 2)), (8, np.rot90(PIXELS, -1)), (99, PIXELS),
    ],
)  # fmt: skip
@pytest.mark.parametrize("ending", ["png", "tiff"])
def test_a_rotated_photograph_comes_out_upright(tmp_path, orientation, stored, ending):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(np.ascontiguousarray(stored))
    assert np.array_equal(reopened(image, tmp_path / f"p.{ending}", exif=exif), PIXELS)


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_broken_exif_is_ignored(tmp_path, exif):
    clean = reopened(PHOTO, tmp_path / "clean.jpg")
    assert np.array_equal(reopened(PHOTO, tmp_path / "broken.jpg", exif=exif), clean)


def test_grey_palette_alpha_and_cmyk_give_their_colours(tmp_path):
    grey = PIXELS[..., 0]
    assert np.array_equal(
        reopened(Image.fromarray(grey), tmp_path / "g.png"), np.dstack([grey] * 3)
    )
    indexed = Image.frombytes("P", (80, 48), grey.tobytes())
    indexed.putpalette(PIXELS.reshape(-1, 3)[:256].tobytes())
    looked_up = PIXELS.reshape(-1, 3)[grey]
    assert np.array_equal(reopened(indexed, tmp_path / "p.png", transparency=3), looked_up)
    with_alpha = Image.fromarray(np.dstack([PIXELS, grey]))
    assert np.array_equal(reopened(with_alpha, tmp_path / "a.png"), PIXELS)
    orange = Image.new("CMYK", (16, 16), (0, 128, 255, 0))
    np.testing.assert_allclose(reopened(orange, tmp_path / "c.jpg")[8, 8], [255, 127, 0], atol=2)


@pytest.mark.parametrize("ending", ["png", "tiff", "pgm"])
def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path, ending):
    deep = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(reopened(deep, tmp_path / f"d.{ending}")[..., 1], PIXELS[..., 0])


def claiming_to_be_huge(png):
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda png: png[:2000], "truncated or damaged"),
        (lambda png: b"text", "not an image"),
        (lambda png: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (claiming_to_be_huge, "60000 x 60000 pixels, and the limit is 250,000,000"),
    ],
)
def test_a_bad_image_is_named(photo, spoil, message):
    photo.write_bytes(spoil(photo.read_bytes()))
    with pytest.raises(InputError, match=f"photo.png.*{message}"):
        open_picture(photo)


def test_a_preset_needs_a_size_and_a_batch_one_size(photo, tmp_path):
    with pytest.raises(InputError, match="no size to resize to"):
        batch([photo], (None, None, None, 3), preset="hub")
    PHOTO.resize((9, 9)).save(tmp_path / "small.png")
    with pytest.raises(InputError, match="A batch needs one size"):
        batch([photo, tmp_path / "small.png"], None)


def test_scaled_pixels_are_not_cut_down_to_uint8(photo):
    with pytest.raises(InputError, match="takes dtype uint8"):
        batch([photo], (1, 8, 8, 3), "u1", preset="hub")


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_a_rotated_tiff_without_compression_comes_out_upright(tmp_path, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = PHOTO.convert(mode)
    lying = upright.transpose(Image.Transpose.ROTATE_90)
    assert np.array_equal(reopened(lying, tmp_path / "scan.tif", exif=exif), upright.convert("RGB"))


@pytest.mark.parametrize(
    ("count", "steps"),
    [(800, {"size": (1000, 1000)}), (1200, {"longer_side": 1000}), (200_000, {})],
)
def test_a_batch_past_the_limit_is_refused_before_a_second_image_is_opened(photo, count, steps):
    with pytest.raises(InputError, match="'x' would hold .* the limit is 2,147,483,647"):
        batch([photo] + [photo.with_name("absent.png")] * (count - 1), None, **steps)


def test_a_batch_of_the_wrong_shape_is_refused_before_a_second_image_is_opened(photo):
    with pytest.raises(InputError, match=r"was given \[2, 48, 80, 3\]"):
        batch([photo, photo.with_name("absent.png")], (1, 48, 80, 3))


def drawing(ink, hidden):
    image = Image.new("RGBA", (32, 32), (*hidden, 0))
    ImageDraw.Draw(image).ellipse((6, 6, 24, 24), outline=(*ink, 255), width=2)
    return image


def as_palette(image):
    indexed = Image.fromarray((np.asarray(image)[..., 3] > 0).astype(np.uint8))
    indexed.putpalette([0, 0, 0, 0, 0, 0])
    indexed.info["transparency"] = 0
    return indexed


BLACK, WHITE, RED = (0, 0, 0), (255, 255, 255), (200, 0, 0)
WITH_RED_DOT = drawing(BLACK, BLACK)
WITH_RED_DOT.paste((*RED, 255), (14, 14, 18, 18))
ABOVE_RED_BAR = Image.new("RGBA", (200, 200))
ABOVE_RED_BAR.paste(drawing(BLACK, BLACK))
ABOVE_RED_BAR.paste((*RED, 255), (0, 50, 200, 200))
EDGE_TO_EDGE = Image.new("RGBA", (32, 32))
EDGE_TO_EDGE.paste((*BLACK, 255), (0, 0, 32, 8))
EDGE_TO_EDGE.paste((*RED, 255), (0, 20, 32, 32))
ON_BANDS = Image.fromarray(np.repeat(np.uint8([90, 0, 255]), [320, 384, 320]).reshape(32, 32))
ON_BANDS.putalpha(drawing(BLACK, BLACK).getchannel("A"))


@pytest.mark.parametrize(
    "image",
    [
        drawing(BLACK, BLACK),
        drawing(WHITE, WHITE),
        drawing((9, 9, 9), BLACK),
        drawing(BLACK, BLACK).convert("LA"),
        as_palette(drawing(BLACK, BLACK)),
        WITH_RED_DOT,
        ABOVE_RED_BAR,
        EDGE_TO_EDGE,
        ON_BANDS,
    ],
    ids=[
        "black",
        "white",
        "nearly black",
        "grey",
        "palette",
        "partly red",
        "mostly red",
        "bars",
        "bands",
    ],
)
def test_a_drawing_that_needs_its_alpha_needs_a_background(tmp_path, image):
    image.save(path := tmp_path / "ink.png")
    with pytest.raises(InputError, match=r"ink\.png.*`background: (white|black)`"):
        batch([path], None)
    rgba = np.asarray(image.convert("RGBA"))
    expected = np.where(rgba[..., 3:] > 0, rgba[..., :3], (0, 90, 0))
    assert np.array_equal(batch([path], None, background=(0, 90, 0))[0], expected)


def test_a_background_shows_through_half_transparent_pixels(tmp_path):
    Image.new("RGBA", (2, 2), (0, 100, 255, 51)).save(path := tmp_path / "veil.png")
    assert batch([path], None, background=WHITE)[0, 0, 0].tolist() == [204, 224, 255]


@pytest.mark.parametrize("kind", ["opaque", "veiled", "masked", "cut out", "red ink"])
def test_a_picture_that_survives_without_alpha_keeps_its_colours(tmp_path, kind):
    colours = np.asarray(Image.open(ROOT / "scripts/photos/coffee.png").convert("RGB"))
    alpha = np.full(colours.shape[:2], 128 if kind == "veiled" else 255, np.uint8)
    if kind in ("masked", "cut out"):
        alpha[:, : alpha.shape[1] // 2] = 0
    if kind == "cut out":
        colours = colours * (alpha[..., np.newaxis] > 0)
    image = (
        drawing(RED, BLACK) if kind == "red ink" else Image.fromarray(np.dstack([colours, alpha]))
    )
    assert np.array_equal(reopened(image, tmp_path / "p.png"), np.asarray(image)[..., :3])


@pytest.mark.parametrize("size", [32, 200])
@pytest.mark.parametrize("kind", ["dark photograph", "red ink"])
def test_a_cut_out_with_a_smooth_edge_keeps_its_colours(tmp_path, kind, size):
    mask = Image.new("L", (800, 800))
    ImageDraw.Draw(mask).ellipse((50, 50, 750, 750), outline=255, width=250)
    alpha = np.asarray(mask.resize((size, size), BILINEAR))
    coffee = Image.open(ROOT / "scripts/photos/coffee.png").convert("RGB").resize((size, size))
    colours = RED if kind == "red ink" else np.clip(np.asarray(coffee, int) - 130, 0, 255)
    colours = np.uint8(colours * (alpha[..., np.newaxis] > 0))
    image = Image.fromarray(np.dstack([colours, alpha]))
    assert np.array_equal(reopened(image, tmp_path / "p.png"), colours)


def test_only_a_drawing_on_transparency_needs_a_background(photo, tmp_path):
    for name, colour in (("ink.png", "black"), ("cut-out.png", "red")):
        drawing = Image.new("RGBA", (20, 20))
        ImageDraw.Draw(drawing).rectangle((5, 5, 15, 15), colour)
        drawing.save(tmp_path / name)
    names = ["ink.png", "cut-out.png", photo.name, "missing.png"]
    assert [name for name in names if needs_background(tmp_path / name)] == ["ink.png"]
