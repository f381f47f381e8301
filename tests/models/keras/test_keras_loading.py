import base64
import json
import marshal
import os
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

from persistor.errors import ModelError
from persistor.models.keras import is_keras_file
from persistor.models.keras.stored_code import is_this_pythons_bytecode
from persistor.models.protocol import OpenOptions
from tests.keras_runs import assert_close, opened, predict, sample, seeded

pytestmark = pytest.mark.filterwarnings("ignore")
X = sample(3, 4)
ENDINGS = pytest.mark.parametrize("ending", [".h5", ".keras"])


def model_of(keras, *layers):
    return seeded(keras.Sequential([keras.Input((4,), name="x"), *layers]))


def saved(live, path):
    live.save(str(path))
    return path


def edit_config(path, edit):
    """Passes the text of a saved model's configuration through `edit`."""
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = edit(file.attrs["model_config"])
        return
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["config.json"] = edit(members["config.json"].decode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@ENDINGS
def test_a_file_goes_through_the_keras_that_wrote_it_whatever_its_ending(keras, tmp_path, ending):
    live = model_of(keras, keras.layers.Dense(2, activation="hard_sigmoid"))
    path = saved(live, tmp_path / f"model{ending}")
    kernel, bias = live.get_weights()
    slope = 1 / 6 if keras.__name__ == "keras" else 0.2
    for name in ("model.keras", "model.hdf5", "model.bin"):
        path = path.rename(tmp_path / name)
        assert is_keras_file(path, OpenOptions())
        assert_close(predict(opened(path), X), np.clip(slope * (X @ kernel + bias) + 0.5, 0, 1))


def test_an_unzipped_keras_folder_opens(tmp_path):
    import keras

    live = model_of(keras, keras.layers.Dense(2))
    live.save(tmp_path / "folder", zipped=False)
    assert is_keras_file(tmp_path / "folder", OpenOptions())
    assert not is_keras_file(tmp_path, OpenOptions())
    assert_close(predict(opened(tmp_path / "folder"), X), live(X).numpy())


def test_an_architecture_takes_weights_that_cover_it_and_no_others(keras, tmp_path):
    live = model_of(keras, keras.layers.Dense(3), keras.layers.Dense(2))
    architecture = tmp_path / "net.json"
    architecture.write_text(live.to_json(), encoding="utf-16")
    live.save_weights(str(tmp_path / "all.weights.h5"))
    weights = (tmp_path / "all.weights.h5").rename(tmp_path / "all.hdf5")
    whole = saved(live, tmp_path / "whole.h5")
    for source in (weights, whole):
        assert_close(predict(opened(architecture, weights=source), X), live(X).numpy())
    with pytest.raises(ModelError, match="architecture without weights"):
        opened(architecture)
    model_of(keras, keras.layers.Dense(3)).save_weights(str(tmp_path / "part.weights.h5"))
    with pytest.raises(ModelError, match="part.weights.h5 does not fit net.json"):
        opened(architecture, weights=tmp_path / "part.weights.h5")


def test_a_checkpoint_that_leaves_a_layer_untouched_is_refused(tmp_path):
    import tf_keras as keras

    model_of(keras, keras.layers.Dense(3)).save_weights(str(tmp_path / "part"))
    live = model_of(keras, keras.layers.Dense(3), keras.layers.Dense(2, name="head"))
    before = live.get_weights()
    with pytest.raises(ModelError, match="no values for head/kernel, head/bias"):
        opened(live, weights=tmp_path / "part")
    np.testing.assert_equal(live.get_weights(), before)


@ENDINGS
def test_a_layer_without_stored_weights_is_never_initialised_afresh(keras, tmp_path, ending):
    longer = model_of(keras, keras.layers.Dense(3, name="a"), keras.layers.Dense(2, name="b"))
    configs = []
    edit_config(saved(longer, tmp_path / f"long{ending}"), lambda t: configs.append(t) or t)
    path = saved(model_of(keras, keras.layers.Dense(3, name="a")), tmp_path / f"model{ending}")
    edit_config(path, lambda _: configs[0])
    with pytest.raises(ModelError, match="weights do not cover the architecture"):
        opened(path)


@ENDINGS
def test_a_custom_layer_is_asked_for_by_name(keras, tmp_path, ending):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    path = saved(model_of(keras, Twice()), tmp_path / f"model{ending}")
    with pytest.raises(ModelError, match="custom_objects: {Twice: file.py:Twice}"):
        opened(path)
    assert_close(predict(opened(path, custom_objects={"Twice": Twice}), X), 2 * X)


@ENDINGS
def test_a_custom_activation_is_asked_for_by_name(keras, tmp_path, ending):
    def triple(x):
        return 3 * x

    layer = keras.layers.Dense(2, triple, use_bias=False)
    path = saved(model_of(keras, layer), tmp_path / f"model{ending}")
    with pytest.raises(ModelError, match="custom_objects: {triple: file.py:triple}"):
        opened(path)
    model = opened(path, custom_objects={"triple": triple})
    assert_close(predict(model, X), 3 * X @ layer.get_weights()[0])


@ENDINGS
def test_functions_that_only_train_need_no_source_in_keras_2(tmp_path, ending):
    import tf_keras

    def halves(shape, dtype=None):
        return np.full(shape, 0.5, np.float32)

    def unchanged(weights):
        return weights

    layer = tf_keras.layers.Dense(2, kernel_initializer=halves, bias_constraint=unchanged)
    path = saved(model_of(tf_keras, layer), tmp_path / f"model{ending}")
    kernel, bias = layer.get_weights()
    assert_close(predict(opened(path), X), X @ kernel + bias)


def test_a_custom_layer_of_the_other_library_is_named_as_such(tmp_path):
    import keras
    import tf_keras

    path = saved(model_of(tf_keras, tf_keras.layers.ReLU()), tmp_path / "model.h5")
    with pytest.raises(ModelError, match="Derive the object's class from tf_keras.layers.Layer"):
        opened(path, custom_objects={"Mine": keras.layers.ReLU})


def test_a_subclassed_model_has_the_same_names_however_often_it_is_opened(keras, tmp_path):
    class Net(keras.Model):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.mix = keras.layers.Dense(2)

        def call(self, x):
            return self.mix(x)

    live = Net()
    live(X)
    path = saved(seeded(live), tmp_path / "net.keras")
    for _ in range(2):
        model = opened(path, custom_objects={"Net": Net})
        assert model.find_output("dense") == "dense"
        assert_close(predict(model, X), live(X).numpy())


@ENDINGS
def test_lambda_bytecode_needs_trust_or_a_function_in_its_place(
    keras, tmp_path, ending, monkeypatch
):
    layer = keras.layers.Lambda(lambda x: x * 3, name="triple")
    path = saved(model_of(keras, layer), tmp_path / f"model{ending}")
    assert_close(predict(opened(path, trust=True), X), 3 * X)
    unmarshalled, loads = [], marshal.loads
    monkeypatch.setattr(marshal, "loads", lambda data: unmarshalled.append(data) or loads(data))
    with pytest.raises(
        ModelError, match="Lambda layer 'triple' holds Python bytecode.*trust: true"
    ):
        opened(path)
    assert_close(predict(opened(path, custom_objects={"triple": lambda x: -x}), X), -X)
    assert not [data for data in unmarshalled if os.fsencode(__file__) in bytes(data)]


def test_only_this_pythons_bytecode_is_this_pythons_bytecode():
    def function(x, axis=1):
        return lambda: [np.sum(x[1:], axis=axis).real for _ in range(2) if x > 1]

    def stored(code):
        return base64.encodebytes(marshal.dumps(code)).decode()

    code = function.__code__
    assert is_this_pythons_bytecode(stored(code))
    assert is_this_pythons_bytecode(stored(function(0).__code__))
    # Other versions differ in the counts before the instructions, or in the caches among them.
    data = marshal.dumps(test_only_this_pythons_bytecode_is_this_pythons_bytecode.__code__)
    assert not is_this_pythons_bytecode(base64.b64encode(data[:1] + bytes(4) + data[1:]).decode())
    assert not is_this_pythons_bytecode(
        base64.b64encode(data[:26] + data[26:].replace(bytes(4), bytes(2))).decode()
    )
    assert not is_this_pythons_bytecode("c\x01\x00\x00\x00é")


def test_an_opcode_that_changed_its_meaning_is_noticed():
    """Python 3.12's `lambda x: +x` looks like a jump to Python 3.11, and crashes it."""
    stored = (
        "4wEAAAAAAAAAAAAAAAEAAAADAAAA8wgAAACXAHwArQVTACkBTqkAKQHaAXhzAQAAACD6CDxzdHJpbmc+"
        "+gg8bGFtYmRhPnIFAAAAAgAAAHMIAAAAgADAccBigADzAAAAAA=="
    )
    assert is_this_pythons_bytecode(stored) == (sys.version_info[:2] == (3, 12))


def test_a_file_cannot_import_a_module_without_trust(tmp_path, monkeypatch):
    import tf_keras as keras

    marker = tmp_path / "imported"
    source = f"open({str(marker)!r}, 'w').close()\nfrom tf_keras.layers import ReLU\n"
    (tmp_path / "layers_of_mine.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    path = saved(model_of(keras, keras.layers.ReLU()), tmp_path / "model.keras")
    old = '"module": "keras.layers", "class_name": "ReLU"'
    edit_config(path, lambda text: text.replace(old, old.replace("keras.layers", "layers_of_mine")))
    with pytest.raises(ModelError, match="from the module 'layers_of_mine'"):
        opened(path)
    assert not marker.exists()
    assert_close(predict(opened(path, trust=True), X), np.maximum(X, 0))


@ENDINGS
def test_ops_on_tensors_need_no_trust(keras, tmp_path, ending):
    import tensorflow as tf

    x = keras.Input((4,), name="x")
    square = keras.ops.square if keras.__name__ == "keras" else tf.square
    live = keras.Model(x, keras.layers.Activation("relu")(square(x)[:, 1:] * 2 + 1))
    path = saved(live, tmp_path / f"model{ending}")
    assert_close(predict(opened(path), X), 2 * X[:, 1:] ** 2 + 1)


@ENDINGS
def test_a_truncated_file_is_called_that(keras, tmp_path, ending):
    path = saved(model_of(keras, keras.layers.Dense(2)), tmp_path / f"model{ending}")
    path.write_bytes(path.read_bytes()[:-700])
    with pytest.raises(ModelError, match="truncated or damaged"):
        opened(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.h5", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.keras", b"", "is empty"),
        ("a.hdf5", b"\x00" * 100, "not a Keras file"),
        ("a.json", b'{"class_name": "Sequ', "truncated or damaged"),
        ("a.json", b'{"format": 1}', "not a Keras architecture"),
        ("a.json", b'{"a":' * 100_000, "truncated or damaged"),
        ("a.json", b'{"class_name": "Sequential", "config": 3}', "cannot be loaded"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_other_files_get_their_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert is_keras_file(tmp_path / name, OpenOptions())
    with pytest.raises(ModelError, match=message):
        opened(tmp_path / name)


def test_weights_and_recordings_are_told_from_models(keras, tmp_path):
    model_of(keras, keras.layers.Dense(2)).save_weights(str(tmp_path / "a.weights.h5"))
    with pytest.raises(ModelError, match="weights but no architecture.*`weights:`"):
        opened(tmp_path / "a.weights.h5")
    with h5py.File(tmp_path / "recording.h5", "w") as file:
        file["inputs/x"] = file["predictions/y"] = X
    with pytest.raises(ModelError, match="recording of a model's inputs and outputs"):
        opened(tmp_path / "recording.h5")


def test_early_keras_2_files_are_brought_up_to_date(tmp_path):
    import tf_keras as keras

    def as_of_2017(text):
        config = json.loads(text.replace("odd_name", "odd name"))
        _, gru, lstm = config["config"]["layers"]
        del gru["config"]["reset_after"]
        lstm["class_name"] = "CuDNNLSTM"
        del lstm["config"]["recurrent_activation"]
        return json.dumps(config)

    x, steps = keras.Input((3, 2), name="x"), sample(1, 3, 2)
    gru = keras.layers.GRU(2, reset_after=False, return_sequences=True, name="odd_name")
    live = seeded(keras.Model(x, keras.layers.LSTM(2)(gru(x))))
    edit_config(saved(live, tmp_path / "old.h5"), as_of_2017)
    model = opened(tmp_path / "old.h5")
    assert model.find_output("odd name") == "odd_name"
    assert_close(predict(model, steps), live(steps).numpy())


def test_another_process_freezes_a_file_to_the_same_bytes(tmp_path):
    import keras
    import tf_keras

    paths, ours = [], b""
    for library in (keras, tf_keras):
        stack = [library.Input((3, 2), name="x"), library.layers.LSTM(2, name="y")]
        paths.append(saved(library.Sequential(stack), tmp_path / f"{library.__name__}.keras"))
        ours += opened(paths[-1]).freeze(["x"], ["y"]).data
    script = (
        "import pathlib, sys; from tests.keras_runs import opened\n"
        "from persistor.models.keras import is_keras_model\n"
        "assert not is_keras_model(3) and 'tf_keras' not in sys.modules\n"
        "for path in sys.argv[1:]:\n"
        "    sys.stdout.buffer.write(opened(pathlib.Path(path)).freeze(['x'], ['y']).data)"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, *paths]
    assert subprocess.run(command, env=environment, capture_output=True, check=True).stdout == ours
