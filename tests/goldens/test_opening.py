"""An entry comes out the same whatever its worker did before."""

from pathlib import Path

import numpy as np

from persistor import load_fixture
from tests.workspace import manifest, write

SCALING = """
    import numpy as np, tensorflow as tf
    def times(weights):
        return tf.function(lambda x: x * weights, input_signature=[tf.TensorSpec([3])])
"""
ONES = "inputs: {x: {value: [1, 1, 1]}}"


def output(name):
    [values] = load_fixture(f"golden/{name}").predictions.values()
    return values


def test_each_builder_gets_the_helper_beside_it_and_leaves_no_bytecode(persistor):
    for folder, factor in (("two", 2), ("three", 3)):
        write(f"{folder}/helper.py", f"FACTOR = {factor}.0")
        write(f"{folder}/b.py", SCALING + "    import helper; m = lambda: times(helper.FACTOR)")
    manifest(*(f"name: {name}, builder: {name}/b.py:m, {ONES}" for name in ("two", "three")))
    persistor("generate", "-j", 1)
    assert (output("two").tolist(), output("three").tolist()) == ([2] * 3, [3] * 3)
    assert not list(Path().rglob("__pycache__"))


def test_what_a_builders_file_draws_as_it_loads_is_the_same_for_every_entry(persistor):
    write("b.py", SCALING + """
    OWN, LOADED = np.random.default_rng(7), np.random.rand(3)
    m = lambda n: times(np.float32(OWN.random(3) + LOADED))
    """)  # fmt: skip
    manifest(f"name: 'm{{n}}', builder: b.py:m, matrix: {{n: [1, 2]}}, {ONES}")
    persistor("generate", "-j", 1)
    expected = np.float32(np.random.default_rng(7).random(3) + np.random.RandomState(0).rand(3))
    assert output("m1").tolist() == output("m2").tolist() == expected.tolist()


def test_switches_that_one_builder_throws_do_not_reach_the_next(persistor):
    write("b.py", """
        import os, tensorflow.compat.v1 as tf
        def dense():
            import keras
            assert "LEFT_BEHIND" not in os.environ
            return keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
        def messy():
            import keras
            keras.config.set_floatx("float64")
            os.environ["LEFT_BEHIND"] = "1"
            tf.disable_v2_behavior()
            tf.InteractiveSession(graph=tf.Graph())
            tf.sin(tf.placeholder("float32", [3]))
            return tf.get_default_graph()
    """)  # fmt: skip
    dense = "builder: b.py:dense, inputs: {input_layer: {value: [[1, 2, 3]]}}"
    manifest(f"name: first, {dense}", "name: messy, builder: b.py:messy", f"name: last, {dense}")
    outcome = persistor("generate", "-j", 1)
    assert outcome.status == 0, outcome.text
    assert output("last").dtype == np.float32
    assert output("last").tolist() == output("first").tolist()


def test_whatever_a_builder_leaves_behind_the_next_entry_is_as_in_a_new_worker(persistor):
    write("b.py", """
        import os, keras, tensorflow as tf
        def probe():
            assert not keras.saving.get_custom_objects()
            assert keras.config.dtype_policy().name == "float32"
            assert not hasattr(tf.constant(1), "astype") and not tf.config.optimizer.get_jit()
            return tf.function(lambda x: tf.nn.relu(x - 2), input_signature=[tf.TensorSpec([3])])
        def messy(deed):
            with open("workers.txt", "a") as log:
                print(deed, os.getpid(), file=log)
            model = probe()
            DEEDS[deed]()
            return model
        def undoable():
            keras.saving.register_keras_serializable()(probe)
            keras.config.set_dtype_policy("mixed_float16")
        DEEDS = {
            "undoable": undoable,
            "numpy": tf.experimental.numpy.experimental_enable_numpy_behavior,
            "patch": lambda: setattr(tf.nn, "relu", tf.abs),
            "alias": lambda: keras.saving.get_custom_objects().update(relu=tf.abs),
        }
    """)  # fmt: skip
    manifest(
        "name: '{deed}', builder: b.py:messy, matrix: {deed: [undoable, numpy, patch, alias]}",
        f"name: last, builder: b.py:probe, {ONES}",
    )
    outcome = persistor("generate", "-j", 1)
    assert outcome.status == 0, outcome.text
    assert output("last").tolist() == [0, 0, 0]
    workers = dict(line.split() for line in Path("workers.txt").read_text().splitlines())
    assert workers["undoable"] == workers["numpy"] != workers["patch"]


def test_a_builder_that_asks_for_legacy_keras_gets_it_and_no_other_does(persistor):
    write("b.py", """
        import os, tensorflow as tf
        def model(legacy):
            if legacy:
                os.environ["TF_USE_LEGACY_KERAS"] = "1"
            curve = tf.keras.activations.hard_sigmoid
            return tf.function(lambda x: curve(x), input_signature=[tf.TensorSpec([3])])
    """)  # fmt: skip
    names = {"before": "false", "legacy": "true", "after": "false"}
    entry = "name: {}, builder: b.py:model, args: {{legacy: {}}}, {}"
    manifest(*(entry.format(name, legacy, ONES) for name, legacy in names.items()))
    outcome = persistor("generate", "-j", 1)
    assert outcome.status == 0, outcome.text
    np.testing.assert_allclose([output(name)[0] for name in names], [2 / 3, 0.7, 2 / 3], 1e-6)


def test_a_seed_that_one_builder_gives_tf_keras_does_not_reach_the_next(persistor):
    write("b.py", """
        import tf_keras as keras
        def dense():
            return keras.Sequential([keras.Input([3], name="x"), keras.layers.Dense(2)])
        def seeding():
            keras.utils.set_random_seed(5)
            return dense()
    """)  # fmt: skip
    dense = "builder: b.py:dense, inputs: {x: {value: [[1, 2, 3]]}}"
    manifest(f"name: first, {dense}", "name: seeds, builder: b.py:seeding", f"name: last, {dense}")
    assert persistor("generate", "-j", 1).status == 0
    assert output("last").tolist() == output("first").tolist()
