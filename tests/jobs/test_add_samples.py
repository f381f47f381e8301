import wave
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import yaml
from PIL import Image

from persistor import load_fixture
from tests.workspace import WEIGHTS, placeholder, save_dense, save_graph, write

DATA = np.arange(20, dtype="f4").reshape(5, 4)


def entry():
    return yaml.safe_load(Path("models.yaml").read_text())["models"][-1]


def added(persistor, model, data):
    done = persistor("add", model, "--inputs", data)
    assert done.status == 0, done.err
    assert persistor("generate", "-j1").status == 0
    return entry()


def test_an_npz_gives_its_held_out_samples_and_their_labels(persistor):
    save_dense()
    np.savez("d.npz", x_train=DATA[:2], y_train=[0, 1], x_test=DATA, y_test=[0, 1, 2, 0, 1])
    assert added(persistor, "dense.pb", "d.npz")["labels"] == {"file": "d.npz", "key": "y_test"}
    np.testing.assert_allclose(load_fixture("golden/dense").predictions["y"], DATA @ WEIGHTS, 1e-5)


def test_rows_become_runs_for_a_fixed_batch_and_other_inputs_are_guessed(persistor):
    save_graph("m.pb", lambda: tf.add(placeholder([1, 4]), placeholder([], name="gain"), "y"))
    np.save("d.npy", DATA)
    added(persistor, "m.pb", "d.npy")
    runs = load_fixture("golden/m").runs
    np.testing.assert_array_equal([run.predictions["y"][0] for run in runs], DATA + 1)


def test_a_folder_of_pictures_gives_cases_and_its_other_files_are_ignored(persistor):
    save_graph("m.pb", lambda: tf.negative(placeholder([None, 2, 2, 3]), "y"))
    write("photos [new]/notes.txt", "mine")
    for name, level in (("a.PNG", 10), ("b.bmp", 200)):
        Image.new("RGB", (4, 4), (level, 0, 0)).save(f"photos [new]/{name}")
    added(persistor, "m.pb", "photos [new]")
    reds = [load_fixture(f"golden/m/{name}").predictions["y"][0, 0, 0, 0] for name in "ab"]
    assert reds == [-10, -200]


def test_clips_in_subfolders_are_cut_to_the_length_that_the_model_takes(persistor):
    save_graph("m.pb", lambda: tf.negative(placeholder([1, 4]), "y"))
    Path("clips/yes").mkdir(parents=True)
    with wave.open("clips/yes/one.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.int16([2**14, -(2**13), 0, 2**12, 7, 7]).tobytes())
    added(persistor, "m.pb", "clips")
    assert load_fixture("golden/m/one").inputs["x"].tolist() == [[0.5, -0.25, 0, 0.125]]


@pytest.mark.parametrize(
    ("arrays", "fault"),
    [
        ({"a": DATA[:, :3]}, "no array of d.npz fits an input. The file has a [5, 3]"),
        ({"a": DATA, "b": DATA}, "cannot tell which array"),
        ({"x": DATA[:, :3]}, "the array 'x' of d.npz does not fit"),
    ],
)
def test_data_that_does_not_fit_adds_nothing(persistor, arrays, fault):
    save_dense()
    np.savez("d.npz", **arrays)
    done = persistor("add", "dense.pb", "--inputs", "d.npz")
    assert done.status == 1 and fault in done.err and not Path("models.yaml").exists()


def test_state_that_is_an_input_and_an_output_is_carried(persistor):
    def build():
        total = placeholder([1, 4]) + placeholder([1, 4], name="state_in")
        tf.identity(total, "state_out")
        tf.negative(total, "y")

    save_graph("m.pb", build)
    np.savez("d.npz", x=DATA)
    assert added(persistor, "m.pb", "d.npz")["state"] == {"state_in": "state_out"}
    runs = load_fixture("golden/m").runs
    np.testing.assert_array_equal([run.predictions["y"][0] for run in runs], -DATA.cumsum(0))
