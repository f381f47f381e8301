"""The Keras files that Deeplearning4j publishes, and a trained classifier."""

import csv

import h5py
import numpy as np
import pytest

from persistor.errors import ModelError
from tests.keras_runs import assert_close, opened, predict, run_and_replay


@pytest.fixture(scope="module")
def index(test_data):
    with (test_data / "keras-index.tsv").open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def test_every_recorded_prediction_is_matched(published, index):
    recorded = [row for row in index if row["io_file"]]
    assert len(recorded) == 33
    for row in recorded:
        model = opened(published / "keras" / row["path"])
        with h5py.File(published / "keras" / row["io_file"]) as file:
            (inputs,), (expected,) = file["inputs"].values(), file["predictions"].values()
            assert_close(predict(model, inputs[()].astype(np.float32)), expected[()])
        model.close()


def test_all_of_keras_1_and_a_sample_of_the_rest_freeze_faithfully(published, index):
    old = [row for row in index if row["keras_version"].startswith("1")]
    loadable = [row for row in index if row["loads_tf_keras"] == "yes"]
    assert (len(old), len(loadable)) == (13, 290)
    generator = np.random.default_rng(0)
    for row in [*old, *loadable[::25]]:
        model = opened(published / "keras" / row["path"])
        inputs = {}
        for spec in model.open_inputs(model.own_outputs()):
            shape = [size or 4 for size in spec.shape]
            inputs[spec.name] = generator.uniform(0, 2, shape).astype(spec.dtype)
        assert run_and_replay(model, inputs, intermediates=["*"]).intermediates
        model.close()


def test_every_other_file_gets_its_cause(published, index):
    keras = published / "keras"
    models = {keras / row["path"]: row for row in index}
    refused = 0
    for path in keras.rglob("*.h5"):
        row = models.get(path)
        if row is None:
            cause = "is a recording" if "inputs_and_outputs" in path.name else "no architecture"
        elif row["loads_tf_keras"] == "no" and row["keras_version"].startswith("2"):
            cause = "bytecode of another Python version"
        else:
            continue
        with pytest.raises(ModelError, match=cause):
            opened(path, trust=True)
        refused += 1
    assert refused == 76


def test_a_trained_classifier_gives_what_tf_keras_predicts(test_data):
    import tf_keras

    path = test_data / "trained-models" / "mini_xception.hdf5"
    plain = tf_keras.models.load_model(path, compile=False)
    faces = np.random.default_rng(0).uniform(-1, 1, (2, *plain.input_shape[1:])).astype(np.float32)
    assert_close(predict(opened(path), faces), plain(faces).numpy())
