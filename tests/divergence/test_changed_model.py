import functools
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

from persistor.compare import Tolerance
from persistor.divergence.changed_model import model_divergence
from persistor.fixtures.fixture import FixtureData
from persistor.graphdef.graph import Graph
from persistor.reports.sentences import sentence
from tests.faulty_importer import sound
from tests.planted import seeded
from tests.saved_models import control_flow

INPUTS = {"x": seeded(2, 4)}


def network(*, nudge=0.0, alpha=0.2, extra=None, scope="layer", gain=1.0):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2, 4], "x")
        for number in range(4):
            weights = seeded(4, 4, seed=number) + np.float32(nudge * (number == 2))
            weights = tf.identity(tf.constant(weights, name=f"{scope}{number}/weights"))
            x = tf.matmul(x, weights, name=f"{scope}{number}/product")
            x = tf.nn.leaky_relu(x, alpha if number == 1 else 0.2, f"{scope}{number}/active")
            x = tf.add(extra(x) if extra and number == 1 else x, 0.5)
        tf.sin(x * gain, name="y")
    return graph.as_graph_def()


def golden_of(graph, *, intermediates=False, keep_graph=True):
    names = [node.name for node in graph.node if node.name != "x"] if intermediates else []
    values = {name: np.asarray(v) for name, v in sound(graph, INPUTS, ["y", *names]).items()}
    data = graph.SerializeToString() if keep_graph else None
    return FixtureData(INPUTS, {"y": values["y"]}, {name: values[name] for name in names}, data)


def blame(golden, graph):
    found = model_divergence(golden, Graph(graph), lambda _: Tolerance())
    return found and (found.node, found.change and sentence(found.change))


@pytest.mark.parametrize("stored", [{}, {"intermediates": True, "keep_graph": False}])
def test_changed_weight_leads_to_the_op_and_the_constant(stored):
    found = blame(golden_of(network(), **stored), network(nudge=0.1))
    assert found == ("layer2/product", "the constant 'layer2/weights'")


@pytest.mark.parametrize("is_inside", [False, True])
def test_changed_weight_of_a_tensorflow_1_loop_leads_to_the_op_inside(is_inside):
    def looping(nudge):
        with tf.Graph().as_default() as graph, control_flow(1):
            weights = functools.partial(tf.constant, seeded(4, 4, seed=1) + nudge, name="weights")
            outer = weights()

            def body(count, h):
                h = tf.tanh(tf.matmul(h, seeded(4, 4), name="first") * 0.5)
                return count + 1, tf.matmul(h, weights() if is_inside else outer, name="second")

            x = tf.compat.v1.placeholder(tf.float32, [2, 4], "x")
            tf.sin(tf.compat.v1.while_loop(lambda count, _: count < 3, body, [0, x])[1], name="y")
        assert "Enter" in {op.type for op in graph.get_operations()}
        return graph.as_graph_def()

    constant = "while/weights" if is_inside else "weights"
    found = blame(golden_of(looping(0.0)), looping(0.1))
    assert found == ("while/second", f"the constant '{constant}'")


def test_slight_change_is_blamed_and_not_what_amplifies_it():
    found = blame(golden_of(network(gain=3000.0)), network(gain=3000.0, nudge=1e-6))
    assert found == ("layer2/product", "the constant 'layer2/weights'")


def test_changed_attribute_is_given_with_its_old_value():
    assert blame(golden_of(network()), network(alpha=0.3)) == ("layer1/active", "alpha was 0.2")


def test_inserted_op_is_blamed():
    found = blame(golden_of(network()), network(extra=lambda x: tf.tanh(x, name="new")))
    assert found == ("new", "the old graph has no such node")


def test_harmless_op_that_shifts_later_names_is_not_blamed():
    changed = network(extra=lambda x: tf.add(x, 0.0), nudge=0.1)
    assert blame(golden_of(network()), changed)[0] == "layer2/product"


def test_op_that_now_does_nothing_is_blamed():
    assert blame(golden_of(network()), network(alpha=1.0)) == ("layer1/active", "alpha was 0.2")


def test_renamed_model_is_matched_by_its_values():
    assert blame(golden_of(network()), network(scope="new", nudge=0.1))[0] == "new2/product"


def test_nothing_is_blamed_without_a_change_or_without_evidence():
    golden = golden_of(network())
    assert blame(replace(golden, predictions={"y": seeded(2, 4)}), network()) is None
    assert blame(golden_of(network(), keep_graph=False), network(nudge=0.1)) is None
    assert blame(replace(golden, graph=b"damaged"), network(nudge=0.1)) is None


def test_stored_graph_that_reads_a_file_is_not_run(tmp_path):
    (tmp_path / "number").write_text("2")

    def reading(x):
        return x * tf.strings.to_number(tf.io.read_file(str(tmp_path / "number")))

    assert blame(golden_of(network(extra=reading)), network()) is None


def test_model_with_other_inputs_and_outputs_does_not_raise():
    for output in ("y", "z"):
        with tf.Graph().as_default() as other:
            tf.sin(tf.compat.v1.placeholder(tf.float32, [3], "w"), name=output)
        assert blame(golden_of(network(), intermediates=True), other.as_graph_def()) is None


def test_check_names_the_keras_layer_whose_weight_changed(persistor, tmp_path):
    layers = [keras.layers.Dense(3, "tanh", name=name) for name in ("one", "two", "three")]
    model = keras.Sequential([keras.Input((4,), name="x"), *layers])
    model.set_weights([seeded(*w.shape, seed=n) for n, w in enumerate(model.get_weights())])
    model.save(tmp_path / "model.keras")
    (tmp_path / "models.yaml").write_text(
        "models:\n"
        "  - {name: graph, model: model.keras}\n"
        "  - {name: layers, model: model.keras, intermediates: true, store_graph: false}\n"
    )
    assert persistor("generate", "-j1").status == 0
    layers[1].kernel.assign(seeded(3, 3, seed=9))
    model.save(tmp_path / "model.keras")
    outcome = persistor("check", "-j1")
    assert outcome["layers"]["first_divergence"]["node"] == "two"
    found = outcome["graph"]["first_divergence"]
    assert "two" in found["node"] and found["op"] == "MatMul"
    assert "two" in found["attributes"]["changed"]
