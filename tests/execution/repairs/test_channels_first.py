import numpy as np
import pytest

from persistor.execution.session import GraphRunner
from persistor.graphdef.graph import Graph
from persistor.graphdef.tensorflow import tf
from persistor.reports.sentences import sentence
from tests.repairing import graph_from, noise, old_loop, run_repaired, stock_value

raw = tf.raw_ops


class Layout:
    """Spells one case in either layout. Shapes are given channels-last."""

    def __init__(self, first):
        self.first = first

    def axes(self, *values):
        return [values[0], values[-1], *values[1:-1]] if self.first else list(values)

    def image(self, *shape, seed=0):
        values = noise(*shape, seed=seed)
        return tf.constant(np.moveaxis(values, -1, 1) if self.first else values)

    def window(self, *strides, padding="SAME"):
        name = "N{}C".format("DHW"[-len(strides) :])
        options = {"strides": self.axes(1, *strides, 1), "data_format": "".join(self.axes(*name))}
        if isinstance(padding, str):
            return {**options, "padding": padding}
        pairs = self.axes((0, 0), *padding, (0, 0))
        return {**options, "padding": "EXPLICIT", "explicit_paddings": list(sum(pairs, ()))}

    @property
    def flat(self):
        return "NCHW" if self.first else "NHWC"


def max_pool_gradient(a):
    options = {"ksize": a.axes(1, 2, 3, 1), **a.window(2, 1)}
    image = a.image(2, 6, 7, 3)
    pooled = raw.MaxPool(input=image, **options)
    return raw.MaxPoolGrad(orig_input=image, orig_output=pooled, grad=pooled * 2, **options)


def transposed(a, sizes):
    return raw.Conv2DBackpropInput(
        input_sizes=sizes,
        filter=noise(2, 3, 3, 4),
        out_backprop=a.image(2, 3, 7, 4),
        **a.window(2, 1),
    )


def convolved(a, **options):
    return raw.Conv2D(
        input=a.image(2, 6, 7, 3), filter=noise(2, 3, 3, 4), **(options or a.window(2, 1))
    )


CASES = {
    "conv": convolved,
    "dilated": lambda a: convolved(a, dilations=a.axes(1, 2, 1, 1), **a.window(1, 1)),
    "explicit paddings": lambda a: convolved(a, **a.window(1, 2, padding=[(1, 0), (2, 3)])),
    "generic conv": lambda a: raw.Conv(
        input=a.image(2, 6, 7, 3),
        filter=noise(2, 3, 3, 4),
        **{**a.window(2, 1), "data_format": "CHANNELS_FIRST" if a.first else "CHANNELS_LAST"},
    ),
    "depthwise": lambda a: raw.DepthwiseConv2dNative(
        input=a.image(2, 6, 7, 3), filter=noise(2, 3, 3, 2), **a.window(2, 2, padding="VALID")
    ),
    "transposed": lambda a: transposed(a, a.axes(2, 6, 7, 3)),
    "transposed to spatial sizes": lambda a: transposed(a, [6, 7]),
    "conv 3-D": lambda a: raw.Conv3D(
        input=a.image(2, 4, 5, 6, 3), filter=noise(2, 1, 3, 3, 2), **a.window(1, 2, 3)
    ),
    "transposed 3-D": lambda a: raw.Conv3DBackpropInputV2(
        input_sizes=a.axes(2, 4, 5, 6, 3),
        filter=noise(2, 1, 3, 3, 2),
        out_backprop=a.image(2, 4, 3, 2, 2),
        **a.window(1, 2, 3),
    ),
    "max pool": lambda a: raw.MaxPool(
        input=a.image(2, 6, 7, 3),
        ksize=a.axes(1, 2, 3, 1),
        **a.window(2, 1, padding=[(1, 0), (2, 1)]),
    ),
    "max pool of tensors": lambda a: raw.MaxPoolV2(
        input=a.image(2, 6, 7, 3), ksize=a.axes(1, 2, 3, 1), **a.window(2, 1)
    ),
    "max pool gradient": max_pool_gradient,
    "average pool": lambda a: raw.AvgPool(
        value=a.image(2, 6, 7, 3), ksize=a.axes(1, 2, 3, 1), **a.window(2, 1)
    ),
    "max pool 3-D": lambda a: raw.MaxPool3D(
        input=a.image(2, 4, 5, 6, 3), ksize=a.axes(1, 1, 2, 3, 1), **a.window(2, 1, 3)
    ),
    "average pool 3-D": lambda a: raw.AvgPool3D(
        input=a.image(2, 4, 5, 6, 3), ksize=a.axes(1, 1, 2, 3, 1), **a.window(2, 1, 3)
    ),
    "depth to space": lambda a: tf.nn.depth_to_space(a.image(2, 2, 3, 12), 2, a.flat),
    "space to depth": lambda a: tf.nn.space_to_depth(a.image(2, 4, 6, 3), 2, a.flat),
    "bias and batch norm": lambda a: tf.compat.v1.nn.fused_batch_norm(
        tf.nn.bias_add(convolved(a), noise(4), a.flat),
        *(np.abs(noise(4, seed=seed)) for seed in range(4)),
        data_format=a.flat,
        is_training=False,
    )[0],
}


def repeated(a, loop):
    def step(count, image):
        return count + 1, raw.Conv2D(input=image, filter=noise(2, 2, 3, 3), **a.window(1, 1))

    return loop(lambda count, _: count < 3, step, [0, a.image(1, 4, 5, 3)])[1]


CASES["in a loop's function"] = lambda a: repeated(a, tf.while_loop)
CASES["in a TensorFlow 1 loop"] = lambda a: repeated(a, old_loop)


@pytest.mark.parametrize("case", CASES)
def test_channels_first_op_equals_its_channels_last_twin(case):
    values, repairs = run_repaired(graph_from(lambda: CASES[case](Layout(first=True))))
    expected = stock_value(lambda: CASES[case](Layout(first=False)))
    np.testing.assert_allclose(np.moveaxis(values["out"], 1, -1), expected, rtol=1e-5, atol=1e-6)
    assert repairs == ["channels-first"]


def test_gradient_of_a_filter_is_not_transposed():
    def gradient(a):
        return raw.Conv2DBackpropFilter(
            input=a.image(2, 6, 7, 3),
            filter_sizes=[2, 3, 3, 4],
            out_backprop=a.image(2, 3, 7, 4),
            **a.window(2, 1),
        )

    values, _ = run_repaired(graph_from(lambda: gradient(Layout(first=True))))
    np.testing.assert_array_equal(values["out"], stock_value(lambda: gradient(Layout(first=False))))


def test_repaired_node_keeps_its_name_and_can_follow_a_fed_tensor():
    def build():
        image = tf.abs(tf.compat.v1.placeholder(tf.float32), name="image")
        return tf.nn.max_pool2d(image, 2, 2, "VALID", data_format="NCHW", name="pool")

    image = noise(1, 3, 2, 2)
    with GraphRunner(Graph(graph_from(build)), ["image", "pool"]) as runner:
        pooled = runner.run({"image": image}, ["pool"])["pool"]
    np.testing.assert_array_equal(pooled, image.max(axis=(2, 3), keepdims=True))
    [repair] = runner.repairs
    assert sentence(repair) == ("channels-first: ran MaxPool as channels-last, between transposes")


def test_graph_that_runs_is_not_repaired():
    graph = graph_from(lambda: tf.nn.bias_add(noise(1, 2, 3, 3), noise(2), "NCHW"))
    assert run_repaired(graph)[1] == []
