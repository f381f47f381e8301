import numpy as np
import pytest
import tensorflow as tf

from persistor.graphdef.graph import Graph
from persistor.models.training_mode import switch_off_dropout
from persistor.reports.sentences import sentence
from tests.saved_models import X, assert_close, control_flow, ops_of, run_model, run_plainly, v1

VERSIONS = pytest.mark.parametrize("version", [1, 2])


def noise(x):
    return tf.random.uniform(tf.shape(x))


def alpha_dropout(x):
    kept = tf.cast(noise(x) >= 0.4, tf.float32)
    return 0.9 * (x * kept - 1.76 * (1 - kept)) + 0.6


DROPOUTS = {
    "floor": lambda x: tf.realdiv(x, 0.6) * tf.floor(0.6 + noise(x)),
    "reciprocal": lambda x: x * tf.math.reciprocal(0.6) * tf.floor(0.6 + noise(x)),
    "cast": lambda x: x * (1 / (1 - tf.constant(0.4))) * tf.cast(noise(x) >= 0.4, tf.float32),
    "select": lambda x: tf.nn.dropout(x, 0.4),
    "keep_prob": lambda x: v1.nn.dropout(x, keep_prob=0.6),
    "tensor_rate": lambda x: tf.nn.dropout(x, tf.constant(0.4)),
    "noise_shape": lambda x: tf.nn.dropout(x, 0.4, noise_shape=[1, 3]),
    "stateless": lambda x: tf.nn.experimental.stateless_dropout(x, 0.4, [1, 2]),
    "half": lambda x: x + tf.cast(tf.nn.dropout(tf.ones_like(x, tf.float16), 0.3) - 1, tf.float32),
    "twice": lambda x: tf.nn.dropout(tf.nn.dropout(x, 0.4), 0.2),
    "constant_branch": lambda x: tf.cond(
        tf.constant(True), lambda: tf.nn.dropout(x, 0.4), lambda: x
    ),
}


def graph_of(build, version=2):
    with control_flow(version), tf.Graph().as_default() as graph:
        tf.identity(build(v1.placeholder(tf.float32, [None, 3], "x")), "y")
    return Graph(graph.as_graph_def())


def warnings_of(graph, **inputs):
    run, _ = run_model(graph, {"x": X, **inputs}, ["y"])
    assert len(run.notes) == len(run.warnings)
    return " ".join(map(sentence, run.warnings))


def fused(x, training=True):
    stats = [] if training else [tf.zeros(3), tf.ones(3)]
    images = tf.reshape(x, [-1, 1, 1, 3])
    return v1.nn.fused_batch_norm(images, tf.ones(3), tf.zeros(3), *stats, is_training=training)[0]


def squared_difference(x):
    mean = tf.reduce_mean(x, 0)
    variance = tf.reduce_mean(tf.math.squared_difference(x, tf.stop_gradient(mean)), 0)
    return (x - mean) * tf.math.rsqrt(variance + 1e-3)


def mean_of_squares(x):
    mean = tf.reduce_mean(x, 0)
    return (x - mean) / tf.sqrt(tf.reduce_mean(tf.square(x), 0) - tf.square(mean) + 1e-3)


def powers(x):
    centred = x - tf.reduce_mean(x, 0)
    return centred / (tf.reduce_mean(centred**2, 0) + 1e-3) ** 0.5


def unfused(x, axis=0):
    mean, variance = tf.nn.moments(x, [axis], keepdims=axis > 0)
    return tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3)


@VERSIONS
@pytest.mark.parametrize("form", DROPOUTS)
def test_every_form_of_dropout_is_found_and_bypassed_exactly(form, version):
    graph = graph_of(DROPOUTS[form], version)
    assert "dropout is on" in warnings_of(graph)
    off, names = switch_off_dropout(graph, ["x"])
    assert names
    np.testing.assert_array_equal(run_plainly(off, {"x": X}, ["y"])["y"], X)
    assert warnings_of(off) == ""


@VERSIONS
@pytest.mark.parametrize("rate_outside", [False, True])
def test_dropout_in_a_loop_is_bypassed(version, rate_outside):
    def build(x):
        rate = tf.constant(0.5) if rate_outside else 0.5
        return tf.while_loop(
            lambda i, _: i < 3, lambda i, h: (i + 1, tf.nn.dropout(h, rate) * 2), [0, x]
        )[1]

    graph = graph_of(build, version)
    assert "dropout is on" in warnings_of(graph)
    off, _ = switch_off_dropout(graph, ["x"])
    assert_close(run_plainly(off, {"x": X}, ["y"])["y"], X * 8)


@VERSIONS
def test_dropout_whose_noise_is_drawn_before_the_loop_is_bypassed(version):
    def build(x):
        drawn = noise(x)
        return tf.while_loop(
            lambda i, _: i < 3, lambda i, h: (i + 1, h / 0.5 * tf.floor(0.5 + drawn) * 2), [0, x]
        )[1]

    off, _ = switch_off_dropout(graph_of(build, version), ["x"])
    assert_close(run_plainly(off, {"x": X}, ["y"])["y"], X * 8)


@VERSIONS
@pytest.mark.parametrize(
    "layer", [DROPOUTS["select"], fused, unfused, squared_difference, mean_of_squares, powers]
)
def test_training_branch_counts_only_when_it_is_taken(version, layer):
    def build(x):
        training = v1.placeholder_with_default(True, [], "mode")
        return tf.cond(training, lambda: tf.reshape(layer(x), [-1, 3]), lambda: x)

    graph = graph_of(build, version)
    assert switch_off_dropout(graph, ["x"])[1] == []
    assert "for inference: mode" in warnings_of(graph)
    assert "training mode" in warnings_of(graph, mode=True)
    assert warnings_of(graph, mode=False) == ""


@VERSIONS
def test_statistics_chosen_by_a_branch_are_followed(version):
    def build(x):
        mean, variance = tf.nn.moments(x, [0])
        chosen = tf.cond(v1.placeholder(tf.bool, [], "mode"), lambda: variance, lambda: tf.ones(3))
        return tf.nn.batch_normalization(x, mean, chosen, None, None, 1e-3)

    assert "batch's own statistics" in warnings_of(graph_of(build, version), mode=True)
    assert warnings_of(graph_of(build, version), mode=False) == ""


def test_rate_that_an_input_sets_is_left_to_the_user():
    graph = graph_of(lambda x: v1.nn.dropout(x, v1.placeholder_with_default(0.5, [], "keep")))
    assert switch_off_dropout(graph, ["x"])[1] == []
    assert "for inference: keep" in warnings_of(graph)
    assert warnings_of(graph, keep=np.float32(1)) == ""


def test_dropout_that_a_bypass_would_get_wrong_stays_on_with_a_warning():
    graph = graph_of(alpha_dropout)
    off, names = switch_off_dropout(graph, ["x"])
    assert names == []
    assert "No input turns that off" in warnings_of(off)


def test_learning_phase_that_defaults_to_true_is_reported():
    def build(x):
        return x * tf.cast(v1.placeholder_with_default(True, [], "keras_learning_phase"), x.dtype)

    assert "`keras_learning_phase: {value: false}`" in warnings_of(graph_of(build))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: fused(x, training=False),
        lambda x: unfused(x, axis=1),
        lambda x: x @ unfused(tf.constant(X[:3])),
        lambda x: tf.sqrt(tf.reduce_mean(tf.math.squared_difference(x, x * 2))),
        lambda x: tf.nn.l2_normalize(x, 0),
    ],
    ids=["inference", "layer_norm", "standardised_weights", "rms_error", "unit_length"],
)
def test_lookalikes_of_batch_statistics_draw_no_warning(build):
    assert warnings_of(graph_of(build)) == ""


def test_layer_normalisation_on_the_fused_op_draws_no_warning():
    import tf_keras

    graph = graph_of(tf_keras.layers.LayerNormalization(center=False, scale=False))
    assert "FusedBatchNormV3" in ops_of(graph)
    assert warnings_of(graph) == ""
