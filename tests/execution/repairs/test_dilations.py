import numpy as np
import pytest

from persistor.graphdef.tensorflow import tf
from tests.repairing import graph_from, noise, run_repaired, stock_value

IMAGE, VOLUME = noise(1, 7, 8, 2), noise(1, 5, 7, 8, 2)
FLAT, DEEP = noise(2, 3, 2, 2), noise(2, 2, 3, 2, 2)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_dilated_3d_convolution_equals_tensorflows_space_to_batch(padding):
    graph = graph_from(
        lambda: tf.raw_ops.Conv3D(
            input=np.moveaxis(VOLUME, -1, 1),
            filter=DEEP,
            strides=[1] * 5,
            padding=padding,
            dilations=[1, 1, 1, 3, 2],
            data_format="NCDHW",
        )
    )
    values, repairs = run_repaired(graph)
    expected = stock_value(lambda: tf.nn.convolution(VOLUME, DEEP, 1, padding, dilations=[1, 3, 2]))
    np.testing.assert_allclose(np.moveaxis(values["out"], 1, -1), expected, atol=1e-5)
    assert sorted(repairs) == ["channels-first", "dilations"]


def test_dilated_depthwise_convolution():
    options = {"filter": FLAT, "strides": [1] * 4, "padding": "SAME"}
    graph = graph_from(
        lambda: tf.raw_ops.DepthwiseConv2dNative(input=IMAGE, dilations=[1, 3, 2, 1], **options)
    )
    expected = stock_value(lambda: tf.nn.depthwise_conv2d(IMAGE, dilations=[3, 2], **options))
    np.testing.assert_allclose(run_repaired(graph)[0]["out"], expected, atol=1e-5)


def test_dilated_transposed_convolution():
    graph = graph_from(
        lambda: tf.nn.conv2d_transpose(IMAGE, FLAT, IMAGE.shape, 1, "SAME", dilations=2)
    )
    expected = stock_value(
        lambda: tf.nn.atrous_conv2d_transpose(IMAGE, FLAT, IMAGE.shape, 2, "SAME")
    )
    np.testing.assert_allclose(run_repaired(graph)[0]["out"], expected, atol=1e-5)
