import json
from pathlib import Path

import tensorflow as tf

from tests.workspace import manifest, placeholder, save_graph, write


def noisy(seed=None):
    x = placeholder((2, 50))
    tf.add(x, tf.random.uniform([2, 50], seed=seed, name="noise"), name="y")


def test_a_random_output_is_an_error_that_names_the_op_unless_shapes_are_compared(persistor):
    save_graph("m.pb", noisy)
    manifest("name: values, model: m.pb", "name: shapes, model: m.pb, compare: shape")
    outcome = persistor("generate")
    assert outcome.statuses == {"values": "error", "shapes": "created"}
    assert "'noise/RandomUniform' (RandomUniform)" in outcome["values"]["message"]
    assert persistor("check", "shapes", "--strict").status == 0
    assert persistor("replay", "golden", "--strict").status == 0
    assert persistor("generate", "shapes", "--force").statuses == {"shapes": "unchanged"}


def test_random_ops_in_builders_and_keras_models_are_found(persistor):
    write("b.py", """
        import tensorflow as tf, tf_keras
        def function():
            noisy = tf.function(lambda x: x + tf.random.normal([9]))
            return noisy.get_concrete_function(tf.TensorSpec([9]))
        def keras():
            x = tf_keras.Input([50])
            return tf_keras.Model(x, tf_keras.layers.GaussianNoise(1.0)(x, training=True))
    """)  # fmt: skip
    manifest("name: function, builder: b.py:function", "name: keras, builder: b.py:keras")
    for result in persistor("generate").results:
        assert (result["status"], "(RandomStandardNormal)" in result["message"]) == ("error", True)


def test_a_seeded_op_gets_a_warning_that_lasts_and_fails_strict_runs(persistor):
    save_graph("m.pb", lambda: noisy(seed=1))
    manifest("name: m, model: m.pb")
    for command, status in [
        ("generate", "created"),
        ("generate", "unchanged"),
        ("check", "passed"),
    ]:
        outcome = persistor(command)
        assert (outcome.status, outcome["m"]["status"]) == (0, status)
        assert "seeded random op 'noise/RandomUniform'" in outcome["m"]["warnings"][0]
        assert persistor(command, "--strict").status == 1


def test_a_random_op_that_changes_nothing_passes_and_its_own_values_are_left_out(persistor):
    def build():
        kept = tf.random.uniform([2, 50], name="noise") >= placeholder((), name="rate")
        tf.multiply(placeholder((2, 50)), tf.cast(kept, tf.float32), name="y")

    save_graph("m.pb", build)
    inputs = "{x: {random: normal}, rate: {value: 0}}"
    manifest(f"name: m, model: m.pb, inputs: {inputs}, intermediates: true")
    assert persistor("generate", "--strict").status == persistor("check", "--strict").status == 0
    left_out = json.loads(Path("golden/m/fixture.json").read_text())["left_out"]
    assert left_out == {"noise/RandomUniform": "random on every run"}


def test_outputs_that_could_hardly_fail_get_warnings(persistor):
    def build():
        x = placeholder((2, 50))
        tf.sin(x, name="sound")
        tf.add(x * 1e-9, 0.5, name="flat")
        tf.multiply(x, [1e-7] * 40 + [1.0] * 10, name="tiny")
        tf.cos(tf.range(9.0), name="unfed")

    save_graph("m.pb", build)
    manifest("name: m, model: m.pb, inputs: {x: {random: uniform}}")
    outcome = persistor("generate")
    warned = sorted(warning.split("'")[1] for warning in outcome["m"]["warnings"])
    assert (outcome.status, warned) == (0, ["flat", "unfed"])
    assert persistor("check", "--strict").status == 1


def test_an_output_that_is_all_nan_is_an_error_unless_it_is_allowed(persistor):
    save_graph("m.pb", lambda: tf.sqrt(-1 - tf.square(placeholder()), name="y"))
    manifest("name: m, model: m.pb", "name: meant, model: m.pb, allow_weak: [y]")
    outcome = persistor("generate", "-j", 1)
    assert outcome.statuses == {"m": "error", "meant": "created"}
    assert "every value of the output 'y' is NaN" in outcome["m"]["message"]


def test_a_coin_that_falls_the_same_way_twice_is_still_found_out(persistor):
    def build():
        x = placeholder()
        tf.multiply(x, tf.sign(tf.random.normal([], name="coin")), name="y")

    save_graph("m.pb", build)
    manifest("name: 'm{n}', model: m.pb, matrix: {n: [0, 1, 2, 3, 4, 5, 6, 7]}")
    assert set(persistor("generate", "-j", 1).statuses.values()) == {"error"}


def test_a_random_output_does_not_become_a_golden_by_dropping_compare_shape(persistor):
    save_graph("m.pb", noisy)
    manifest("name: m, model: m.pb, compare: shape")
    persistor("generate")
    manifest("name: m, model: m.pb")
    assert "(RandomUniform)" in persistor("generate")["m"]["message"]


def test_a_shuffled_data_set_is_random(persistor):
    def build():
        rows = tf.data.Dataset.from_tensor_slices(placeholder((50, 2)))
        tf.identity(rows.shuffle(50).batch(50).get_single_element(), "y")

    save_graph("m.pb", build)
    manifest("name: m, model: m.pb, outputs: [y]")
    assert "(ShuffleDataset" in persistor("generate")["m"]["message"]


def test_a_file_that_the_graph_chooses_to_read_is_named_in_a_lasting_warning(persistor):
    def build():
        tf.multiply(placeholder(), tf.strings.to_number(tf.io.read_file("scale.txt")), name="y")

    write("scale.txt", "3")
    save_graph("m.pb", build)
    manifest("name: m, model: m.pb")
    for command in ("generate", "check"):
        [warning] = persistor(command)["m"]["warnings"]
        assert "ReadFile op reads 'scale.txt'" in warning


def test_an_output_past_the_tensor_limit_is_refused_before_it_is_computed(persistor):
    save_graph("m.pb", lambda: tf.tile(placeholder(), [10**7, 10**7], name="y"))
    manifest("name: m, model: m.pb")
    message = persistor("generate")["m"]["message"]
    assert "'y' would hold 400,000,000,000,000 values, and the limit is" in message


def test_a_table_filled_from_a_file_gets_a_warning_unless_that_is_an_asset(persistor):
    v1 = tf.compat.v1
    write("words.txt", "a\nb\n")
    for name in ("asset", "loose"):
        with tf.Graph().as_default(), v1.Session() as session:
            table = v1.lookup.StaticHashTable(
                tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1), -1
            )
            x = placeholder([None], "string")
            signature = v1.saved_model.predict_signature_def({"x": x}, {"y": table.lookup(x)})
            assets = v1.get_collection("asset_filepaths") if name == "asset" else None
            builder = v1.saved_model.Builder(name)
            builder.add_meta_graph_and_variables(
                session,
                ["serve"],
                {"serving_default": signature},
                assets,
                main_op=table.initializer,
            )
            builder.save()
    manifest("name: '{m}', model: '{m}', matrix: {m: [asset, loose]}, inputs: {x: {value: [a, b]}}")
    outcome = persistor("generate", "-j", 1)
    assert (outcome["asset"]["status"], outcome["asset"]["warnings"]) == ("created", [])
    assert "reads 'words.txt'" in outcome["loose"]["warnings"][0]


def test_check_refuses_a_changed_model_whose_output_is_past_the_limit(persistor):
    save_graph("m.pb", lambda: tf.tile(placeholder((1, 4)), [2, 2], name="y"))
    manifest("name: m, model: m.pb")
    persistor("generate")
    save_graph("m.pb", lambda: tf.tile(placeholder((1, 4)), [10**7, 10**7], name="y"))
    assert "and the limit is" in persistor("check")["m"]["message"]
