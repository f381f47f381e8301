"""Models that TensorFlow 1.15 saved, against the values that it recorded."""

import json

import numpy as np
import pytest

from persistor.execution.session import GraphRunner
from persistor.models.opening import open_model
from persistor.reports.sentences import sentence
from persistor.tensors import as_array, plain_name
from tests.saved_models import assert_close, run_model, run_plainly

RESTORED = ["estimator", "estimator_export", "saver_checkpoint", "saved_model_vocab"]


@pytest.mark.parametrize("name", [*RESTORED, "frozen_dynamic_rnn", "frozen_refswitch_bn"])
def test_model_and_its_stored_graph_give_what_tensorflow_1_recorded(test_data, name):
    folder = test_data / "tf1-models" / name
    facts = json.loads((folder / "expected.json").read_text())
    arrays = np.load(folder / "expected.npz")
    inputs = {plain_name(tensor): as_array(arrays[key]) for tensor, key in facts["inputs"].items()}
    expected = {plain_name(tensor): arrays[key] for tensor, key in facts["outputs"].items()}

    run, frozen = run_model(folder / facts["model"], inputs, list(facts["outputs"]), ["*"])

    with GraphRunner(frozen.graph, [*inputs, *expected]) as runner:
        results = [run.predictions, run.intermediates, runner.run(inputs, list(expected))]
    if name in RESTORED:
        results.append(run_plainly(frozen.graph, inputs, expected))
    for values in results:
        for tensor in expected:
            assert_close(values[tensor], expected[tensor])
    assert run.warnings == ()
    assert any("dropout" in sentence(note) for note in run.notes) == (name == "estimator")


def test_earlier_step_is_chosen_by_its_prefix(test_data):
    folder = test_data / "tf1-models" / "estimator"
    arrays = np.load(folder / "expected.npz")
    run, _ = run_model(folder / "model.ckpt-20", {"IteratorGetNext": arrays["x"]}, ["hidden/Tanh"])
    assert_close(run.predictions["hidden/Tanh"], arrays["hidden_step_20"])


@pytest.mark.parametrize(
    ("name", "outputs", "inputs"),
    [
        ("estimator", ["logits/BiasAdd"], ["IteratorGetNext"]),
        ("saver_checkpoint", ["probabilities"], ["is_training", "keep_prob", "x"]),
    ],
)
def test_training_graph_offers_its_predictions(test_data, name, outputs, inputs):
    model = open_model(test_data / "tf1-models" / name)
    assert model.own_outputs() == outputs
    assert sorted(spec.name for spec in model.open_inputs(outputs)) == inputs


def test_switches_fed_for_training_draw_a_warning(test_data):
    folder = test_data / "tf1-models" / "saver_checkpoint"
    x = np.load(folder / "expected.npz")["x"]
    run, _ = run_model(folder, {"x": x, "is_training": True, "keep_prob": np.float32(0.5)})
    (warning,) = map(sentence, run.warnings)
    assert "batch's own statistics" in warning
    assert "dropout is on" in warning
    assert "is_training, keep_prob" in warning
