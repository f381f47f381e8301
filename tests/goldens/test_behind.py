from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from persistor.fixtures.record import Behind
from persistor.goldens.behind import aligned, sampled, with_ties_forgiven
from persistor.results import TensorResult
from tests.workspace import WEIGHTS, manifest, placeholder, save_graph, write

ONE_INPUT = "inputs: {x: {value: [[1, 2, 3, 4]]}}"


def save(head, gain=1.0, bias=0.0, scope="net", path="m.pb"):
    def build():
        x = placeholder()
        with tf.name_scope(scope):
            result = head(tf.matmul(x, WEIGHTS * gain) + np.float32(bias))
        tf.identity(result, name="y")

    save_graph(path, build)


def saturated(z):
    return tf.sigmoid(z + 100)


def test_a_change_behind_a_saturated_sigmoid_fails_and_is_located(persistor):
    save(saturated)
    manifest(f"name: m, model: m.pb, {ONE_INPUT}")
    assert persistor("generate", "--strict").status == 0
    save(saturated, gain=-1)
    outcome = persistor("check")
    assert outcome.statuses == {"m": "failed"}
    assert "feeds the Sigmoid op of the output 'y'" in outcome.out
    assert outcome["m"]["first_divergence"]["node"] == "net/MatMul"
    assert persistor("check", "--atol", "0.01").status == 0
    assert persistor("generate").statuses == {"m": "updated"}


def test_logits_are_found_under_other_names_and_may_be_shifted(persistor):
    save(tf.nn.softmax, gain=50)
    manifest(f"name: m, model: m.pb, {ONE_INPUT}")
    assert persistor("generate").status == 0
    save(tf.nn.softmax, gain=50, bias=3, scope="renamed")
    assert persistor("check").status == 0
    save(tf.nn.softmax, gain=50, bias=[0.2, 0, 0], scope="renamed")
    assert persistor("check").status == 1


def test_a_model_that_lost_its_softmax_is_judged_on_its_outputs(persistor):
    save(lambda z: tf.argmax(tf.nn.softmax(z), 1))
    manifest("name: m, model: m.pb")
    assert persistor("generate").status == 0
    save(lambda z: tf.argmax(2 * z, 1))
    assert persistor("check").status == 0
    save(lambda z: tf.argmin(z, 1))
    assert persistor("check").status == 1


def test_outputs_that_share_their_logits_are_each_looked_behind(persistor):
    def save_heads(gain):
        def build():
            logits = tf.add(tf.matmul(placeholder(), WEIGHTS * gain), [100, 0, 0], name="logits")
            tf.nn.softmax(logits, name="scores")
            tf.argmax(logits, 1, name="classes")

        save_graph("m.pb", build)

    save_heads(1)
    outputs = "{logits: {atol: 9}, scores: {atol: 0.1}, classes: }"
    inputs = "{x: {random: normal, shape: [8, 4]}}"
    manifest(f"name: m, model: m.pb, inputs: {inputs}, outputs: {outputs}")
    outcome = persistor("generate")
    assert not any("classes" in warning for warning in outcome["m"]["warnings"])
    assert persistor("replay", "golden").status == 0
    save_heads(1.01)
    assert "feeds the ArgMax op of the output 'classes'" in persistor("check").out


def test_a_loosened_tolerance_lets_the_logits_move(persistor):
    save(saturated)
    manifest(f"name: m, model: m.pb, {ONE_INPUT}, tolerance: {{atol: 0.01}}")
    assert persistor("generate").status == 0
    save(saturated, gain=-1)
    assert persistor("check").status == 0


def test_a_large_mask_keeps_a_small_sample_of_its_logits(persistor):
    def mask(z):
        grid = np.random.default_rng(0).normal(size=(200, 200, 3)).astype("f4")
        return tf.argmax(z * grid + [100, 0, 0], -1)

    save(mask)
    manifest(f"name: m, model: m.pb, {ONE_INPUT}")
    assert persistor("generate", "--strict").status == persistor("replay", "golden").status == 0
    [logits] = load_fixture("golden/m").intermediates.values()
    assert logits.size < 20_000
    save(mask, gain=1.01)
    assert persistor("check")["m"]["first_divergence"]["node"] == "net/MatMul"


def test_an_end_inside_a_function_of_a_frozen_graph_is_looked_behind(persistor):
    save(tf.function(saturated, autograph=False))
    manifest(f"name: m, model: m.pb, {ONE_INPUT}")
    assert persistor("generate").status == persistor("replay", "golden").status == 0
    assert Path("golden/m/frozen_model.pb").read_bytes() == Path("m.pb").read_bytes()
    save(tf.function(saturated, autograph=False), gain=1.01)
    assert persistor("check").statuses == {"m": "failed"}


@pytest.mark.parametrize("activation", ["'sigmoid'", "tf.function(lambda z: tf.sigmoid(z))"])
def test_the_logits_inside_a_keras_layer_are_compared(persistor, activation):
    code = f"""
        import keras, tensorflow as tf

        def build():
            start = keras.initializers.Constant
            layer = keras.layers.Dense(
                2, {activation}, kernel_initializer=start(GAIN), bias_initializer=start(100)
            )
            return keras.Sequential([keras.Input([4], name="x"), layer])
    """
    write("b.py", code.replace("GAIN", "1.0"))
    manifest(f"name: m, builder: b.py:build, {ONE_INPUT}")
    assert persistor("generate").status == 0
    [logits] = load_fixture("golden/m").intermediates.values()
    assert logits.tolist() == [[110, 110]]
    write("b.py", code.replace("GAIN", "1.01"))
    assert persistor("check").statuses == {"m": "failed"}


def test_masked_logits_are_equal_whatever_number_masks_them():
    golden, actual = np.float32([[1, 2, -1e9]]), np.float32([[4, 5, -np.inf]])
    np.testing.assert_array_equal(*aligned(golden, actual, -1))


def test_a_sample_has_values_of_every_channel():
    channels = np.broadcast_to(np.arange(64.0), (1, 64, 64, 64))
    assert set(sampled(channels, None)) == set(range(64))


@pytest.mark.parametrize(
    ("logit_error", "flipped", "passes"), [(1e-7, 2, True), (0.0, 2, False), (1e-7, 200, False)]
)
def test_a_few_pixels_may_flip_only_if_rounding_moved_the_logits(logit_error, flipped, passes):
    found = [TensorResult("y", False, mismatched=flipped), TensorResult("z", True, logit_error)]
    judged = with_ties_forgiven(found, {"z": Behind("y", "ArgMax")}, {"y": np.zeros(10_000)})
    assert judged[0].passed is passes
