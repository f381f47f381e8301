"""A file gives the same values whatever its user has set, and the user's settings stay."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from persistor import load_fixture
from persistor.errors import ModelError
from persistor.models.library_settings import watch_library_variables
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


KERAS_3 = "from tensorflow.keras.layers import Activation"
LEGACY_IMPORTS = {
    "layers": KERAS_3,
    "attribute": "import tensorflow as tf; Activation = tf.keras.layers.Activation",
    "compat": "from tensorflow.compat.v1.keras.layers import Activation",
    "restored": f"{KERAS_3}; del os.environ['TF_USE_LEGACY_KERAS']",
}


def test_a_builder_that_asks_for_keras_2_gets_it_and_the_next_gets_keras_3(persistor):
    def entry(name, imports):
        write(f"{name}.py", f"""
            import os; {imports}
            def model():
                import tensorflow as tf
                layer, spec = Activation("hard_sigmoid"), tf.TensorSpec([3], name="x")
                return tf.function(lambda x: dict(y=layer(x))).get_concrete_function(spec)
        """)  # fmt: skip
        return f"name: {name}, builder: {name}.py:model, inputs: {{x: {{value: [-2, 1, 2]}}}}"

    entries = []
    for name, imports in LEGACY_IMPORTS.items():
        entries.append(entry(name, f"os.environ['TF_USE_LEGACY_KERAS'] = '1'; {imports}"))
        entries += [entry(f"after_{name}", KERAS_3)] if name in ("layers", "compat") else []
    manifest(*entries, entry("after_all", KERAS_3))
    done = subprocess.run([*COMMAND, "generate", "-j", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in (*LEGACY_IMPORTS, "after_layers", "after_compat", "after_all"):
        expected = [0.1, 0.7, 0.9] if name in LEGACY_IMPORTS else [1 / 6, 4 / 6, 5 / 6]
        values = load_fixture(f"golden/{name}").predictions["y"]
        np.testing.assert_allclose(values, expected, atol=1e-6, err_msg=name)


def test_a_missing_tf_keras_gets_the_command_that_installs_it(tmp_path, monkeypatch):
    path = save_bare_architecture(tf_keras, tmp_path / "model.json")
    release = tf.__version__.rpartition(".")[0]
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    with pytest.raises(ModelError, match=f"pip install --no-deps .tf-keras=={release}"):
        opened(path)
    with pytest.raises(ModelError, match="needs tf-keras"), watch_library_variables():
        monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")


def test_two_builders_can_import_a_module_that_registers_a_gradient(persistor):
    write("gradients.py", "import tensorflow as tf\ntf.RegisterGradient('Mine')(lambda op, g: g)")
    write("b.py", """
        import gradients, tensorflow as tf
        def model():
            return tf.function(tf.tanh).get_concrete_function(tf.TensorSpec([3], name="x"))
    """)  # fmt: skip
    manifest("name: first, builder: b.py:model", "name: second, builder: b.py:model")
    done = subprocess.run([*COMMAND, "generate", "-j", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert load_fixture("golden/second").predictions
