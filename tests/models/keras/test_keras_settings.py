"""A file gives the same values whatever its user has set, and the user's settings stay."""

import json
import os
import subprocess

import numpy as np
import pytest
import tf_keras

from persistor import load_fixture
from tests.keras_runs import assert_close, opened, predict, sample
from tests.workspace import COMMAND, manifest, run_python, write

pytestmark = pytest.mark.filterwarnings("ignore")
X = sample(2, 3, 3, 2) / 100
EXPECTED = X.reshape(2, -1) / np.linalg.norm(X.reshape(2, -1), axis=1, keepdims=True)
SETTINGS = {"floatx": "float16", "epsilon": 0.5, "image_data_format": "channels_first"}


def save_bare_architecture(keras, path):
    """As in early files, the layers store neither a dtype nor an ordering."""

    def without_settings(part):
        return {key: value for key, value in part.items() if key not in ("dtype", "data_format")}

    stack = [keras.Input((3, 3, 2), name="x"), keras.layers.Flatten()]
    live = keras.Sequential([*stack, keras.layers.UnitNormalization(name="y")])
    path.write_text(json.dumps(json.loads(live.to_json(), object_hook=without_settings)))
    return path


def test_a_file_is_opened_under_the_defaults_and_the_callers_settings_stay(keras, tmp_path):
    path = save_bare_architecture(keras, tmp_path / "model.json")
    keras.backend.set_floatx("float64")
    keras.backend.set_image_data_format("channels_first")
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        values = predict(opened(path), X)
        assert keras.backend.floatx() == "float64"
        assert keras.backend.image_data_format() == "channels_first"
        assert keras.mixed_precision.global_policy().name == "mixed_float16"
    finally:
        keras.backend.set_floatx("float32")
        keras.backend.set_image_data_format("channels_last")
        keras.mixed_precision.set_global_policy("float32")
    assert values.dtype == np.float32
    assert_close(values, EXPECTED)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The environment of a user whose keras.json changes everything."""
    monkeypatch.chdir(tmp_path)
    write("home/keras.json", json.dumps({**SETTINGS, "backend": "not_installed"}))
    return os.environ | {"KERAS_HOME": str(tmp_path / "home")}


def test_neither_keras_json_nor_a_variable_reaches_a_worker(home, tmp_path):
    save_bare_architecture(tf_keras, tmp_path / "model.json")
    np.save("x.npy", X)
    write("home/datasets/kept.txt", "downloaded before")
    write("b.py", """
        import os, keras, tensorflow as tf
        def model():
            assert tf.keras.Model is keras.Model and os.environ["TF_MODEL_DIR"] == "mine"
            assert not {"TF_XLA_FLAGS", "ONEDNN_DEFAULT_FPMATH_MODE"} & set(os.environ)
            assert os.environ["ONEDNN_MAX_CPU_ISA"] == "AVX2"
            assert os.path.isfile(keras.utils.get_file("kept.txt", "file:///missing"))
            assert keras.config.epsilon() == 1e-7
            stack = [keras.layers.Flatten(), keras.layers.UnitNormalization(name="y")]
            return keras.Sequential([keras.Input((3, 3, 2), name="x"), *stack])
    """)  # fmt: skip
    fed = "inputs: {x: {file: x.npy}}"
    manifest(f"name: file, model: model.json, {fed}", f"name: built, builder: b.py:model, {fed}")
    variables = {
        "TF_USE_LEGACY_KERAS": "1",
        "KERAS_NNX_ENABLED": "true",
        "TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
        "ONEDNN_DEFAULT_FPMATH_MODE": "BF16",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "TF_MODEL_DIR": "mine",
    }
    command = [*COMMAND, "generate", "-j", "1"]
    done = subprocess.run(command, env=home | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("file", "built"):
        values = load_fixture(f"golden/{name}").predictions["y"]
        assert values.dtype == np.float32
        assert_close(values, EXPECTED)


def test_python_opens_a_file_although_keras_json_names_a_missing_backend(home, tmp_path):
    import keras

    save_bare_architecture(keras, tmp_path / "model.json")
    write("home/keras.json", json.dumps({**SETTINGS, "backend": "jax"}))
    write("jax.py", "raise ModuleNotFoundError('jax')")
    np.save("x.npy", X)
    code = """
        import numpy as np
        from persistor import TensorFlowPersistor
        made = TensorFlowPersistor("m", base_dir=".").run("model.json", np.load("x.npy"))
        np.save("y.npy", made.predictions["y"])
        import keras
        print(keras.config.floatx())
    """
    done = run_python(code, env=home)
    assert done.stdout.splitlines()[-1:] == ["float16"], done.stderr
    assert_close(np.load("y.npy"), EXPECTED)
