"""Trained and old models through a manifest, against values that others recorded for them."""

import csv
import json

import h5py
import numpy as np
import pytest
from PIL import Image
from skimage import data as photographs

from persistor import load_fixture
from tests.workspace import manifest, plain_session, write

TF1_MODELS = (
    *("estimator", "estimator_export", "saver_checkpoint", "saved_model_vocab"),
    *("frozen_dynamic_rnn", "frozen_refswitch_bn"),
)


@pytest.mark.parametrize(
    ("photo", "size", "marked"),
    [("astronaut", (513, 513), 141_503), ("chelsea", (513, 341), 133_503)],
)
def test_the_trained_deeplab_gives_a_plain_sessions_mask(persistor, test_data, photo, size, marked):
    model = test_data / "trained-models/deeplab_dm05_513.pb"
    image = Image.fromarray(getattr(photographs, photo)())
    image.save("photo.png")
    inputs = "{graph/ImageTensor:0: {image: photo.png, preprocess: deeplab}}"
    manifest(f"name: m, model: '{model}', inputs: {inputs}, outputs: [graph/SemanticPredictions:0]")
    assert persistor("generate", "--strict").status == 0
    pixels = np.asarray(image.resize(size, Image.Resampling.LANCZOS))
    mask = plain_session(model, {"graph/ImageTensor:0": [pixels]}, "graph/SemanticPredictions:0")
    assert np.array_equal(load_fixture("golden/m").predictions["SemanticPredictions"], mask)
    assert np.count_nonzero(mask == 1) == marked
    tinted = (np.asarray(Image.open("golden/m/preview.png")) != pixels).any(axis=-1)
    assert np.array_equal(tinted, mask[0] == 1)


@pytest.mark.parametrize("name", TF1_MODELS)
def test_a_tensorflow_1_model_gives_what_it_recorded(persistor, test_data, name):
    folder = test_data / "tf1-models" / name
    facts, arrays = json.loads((folder / "expected.json").read_text()), folder / "expected.npz"
    inputs = {tensor: {"file": str(arrays), "key": key} for tensor, key in facts["inputs"].items()}
    entry = {"name": "m", "model": str(folder / facts["model"]), "inputs": inputs}
    entry |= {"outputs": list(facts["outputs"]), "intermediates": True}
    write("models.yaml", json.dumps({"models": [entry]}))
    assert persistor("generate").statuses == {"m": "created"}
    recorded = {tensor: np.load(arrays)[key] for tensor, key in facts["outputs"].items()}
    load_fixture("golden/m").assert_matches(recorded, rtol=1e-5, atol=1e-6)
    assert persistor("check").statuses == persistor("replay", "golden").statuses == {"m": "passed"}


def test_every_recorded_keras_model_gives_its_predictions(persistor, test_data, published):
    with (test_data / "keras-index.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["io_file"]]
    entries, recorded = [], []
    for number, row in enumerate(rows):
        with h5py.File(published / "keras" / row["io_file"]) as recording:
            [(name, values)] = recording["inputs"].items()
            np.save(f"{number}.npy", values[()])
            [predictions] = recording["predictions"].values()
            recorded.append(predictions[()])
        model = published / "keras" / row["path"]
        entries.append(
            f"name: m{number}, model: '{model}', inputs: {{{name}: {{file: {number}.npy}}}}"
        )
    manifest(*entries)
    outcome = persistor("generate")
    assert [r["message"] for r in outcome.results if r["status"] != "created"] == []
    assert len(rows) == 33
    for number, expected in enumerate(recorded):
        [actual] = load_fixture(f"golden/m{number}").predictions.values()
        np.testing.assert_allclose(
            actual, expected, rtol=1e-4, atol=1e-5, err_msg=rows[number]["path"]
        )
    assert persistor("replay", "golden").status == 0
