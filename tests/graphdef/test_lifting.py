import numpy as np
import tensorflow as tf

from persistor.graphdef.editing import lift_constants
from persistor.graphdef.graph import Graph
from tests.faulty_importer import sound
from tests.planted import seeded


def lifted(build, **inputs):
    """The names that were lifted, once it is sure that the values stay the same."""
    with tf.Graph().as_default() as graph:
        outputs = [tensor.name for tensor in tf.nest.flatten(build())]
    before = graph.as_graph_def()
    after, values = lift_constants(Graph(before), outputs)
    assert {n.name for n in after if n.op == "Placeholder"} == {*values, *inputs}
    np.testing.assert_equal(
        sound(after.proto, inputs | values, outputs), sound(before, inputs, outputs)
    )
    return set(values)


def constant(name, *shape):
    return tf.constant(seeded(*shape), name=name)


def test_data_is_lifted_and_filters_and_axes_stay():
    def build():
        image = tf.nn.conv2d(constant("image", 1, 4, 4, 2), constant("f", 2, 2, 2, 2), 1, "SAME")
        return tf.reduce_sum(tf.reshape(image + constant("other", 2), [4, 8]), [1])

    assert lifted(build) == {"image", "other"}


def test_weights_of_a_model_with_inputs_stay():
    def build():
        x = tf.compat.v1.placeholder(tf.float32, [2], "x")
        return [x * tf.exp(constant("weight", 2)), tf.sin(constant("alone", 2))]

    assert lifted(build, x=seeded(2)) == {"alone"}


def test_scalar_is_lifted_only_where_there_is_no_other_data():
    assert lifted(lambda: constant("data", 3) * constant("factor")) == {"data"}
    assert lifted(lambda: tf.sin(constant("only"))) == {"only"}


def test_constant_that_also_sets_a_shape_stays():
    def build():
        sizes = tf.constant([2, 2], name="sizes")
        return tf.reshape(constant("data", 4), sizes * 1) + tf.cast(sizes, tf.float32)

    assert lifted(build) == {"data"}


def test_data_whose_shape_alone_sets_a_shape_is_lifted():
    def build():
        data = constant("data", 2, 3)
        return tf.reshape(tf.sin(data), tf.reverse(tf.raw_ops.Shape(input=data), [0]))

    assert lifted(build) == {"data"}


def test_data_reaches_the_output_through_a_loop_and_a_tensor_array():
    def build():
        tf.compat.v1.disable_control_flow_v2()
        try:
            return tf.map_fn(lambda row: row * constant("inside", 3), constant("rows", 2, 3))
        finally:
            tf.compat.v1.enable_control_flow_v2()

    assert lifted(build) == {"rows"}
