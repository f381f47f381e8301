"""The filter `tf1_bilinear`, against TF-slim's steps done in plain TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from persistor.inputs.preprocessing import image_batch
from persistor.manifest.input_rules import parse_preprocess
from persistor.manifest.spec import Preprocess
from persistor.tensors import TensorSpec
from tests.workspace import ROOT

SHAPES = [(48, 80), (375, 500), (333, 97), (1, 1), (224, 224)]


@pytest.fixture
def preprocessed(tmp_path):
    def preprocessed(shape, steps):
        pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photo.bmp")
        steps = parse_preprocess(f"{{filter: tf1_bilinear, {steps}}}")
        spec = TensorSpec("x", np.dtype("f4"), None)
        return pixels, image_batch([tmp_path / "photo.bmp"], steps, spec)

    return preprocessed


def resized(image, size):
    return tf.compat.v1.image.resize_bilinear([image], size, align_corners=False).numpy()


@pytest.mark.parametrize("shape", SHAPES)
def test_it_resizes_as_tensorflow_1_does(preprocessed, shape):
    pixels, actual = preprocessed(shape, "size: [61, 299]")
    np.testing.assert_allclose(actual, resized(pixels, [61, 299]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_with_the_inception_preset_it_gives_slims_values(preprocessed, shape):
    pixels, actual = preprocessed(shape, "preset: inception, size: 224")
    image = tf.image.central_crop(tf.image.convert_image_dtype(pixels, tf.float32), 0.875)
    np.testing.assert_allclose(actual, (resized(image, [224, 224]) - 0.5) * 2, rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_with_the_vgg_preset_it_gives_slims_values(preprocessed, shape):
    pixels, actual = preprocessed(shape, "preset: vgg, size: 224")
    sides = tf.constant(shape, tf.float32)
    size = tf.cast(tf.math.rint(sides * (256 / tf.reduce_min(sides))), tf.int32)
    image = tf.image.resize_with_crop_or_pad(resized(pixels, size), 224, 224)
    np.testing.assert_allclose(actual, image - [123.68, 116.78, 103.94], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {}), ("RGB", {"subsampling": 0, "progressive": True}), ("L", {}), ("CMYK", {})],
)
def test_a_jpeg_is_decoded_as_slim_does_unless_pillow_is_asked_for(tmp_path, mode, options):
    path = tmp_path / "photo.jpg"
    Image.open(ROOT / "scripts/photos/chelsea.png").convert(mode).save(path, **options)
    by_tensorflow = tf.io.decode_jpeg(path.read_bytes(), channels=3).numpy()
    by_pillow = np.asarray(Image.open(path).convert("RGB"))
    assert not np.array_equal(by_tensorflow, by_pillow)
    for steps, expected in (
        (Preprocess(filter="tf1_bilinear"), by_tensorflow),
        (Preprocess(filter="tf1_bilinear", decoder="pillow"), by_pillow),
        (Preprocess(decoder="tensorflow"), by_tensorflow),
        (Preprocess(), by_pillow),
    ):
        actual = image_batch([path], steps, TensorSpec("x", np.dtype("f4"), None))
        np.testing.assert_array_equal(actual[0], expected)
