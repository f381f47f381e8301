"""Inputs that are not plain numbers: ids, and the parts of ragged and sparse tensors."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import yaml

from persistor import load_fixture
from tests.workspace import manifest, placeholder, save_graph


def table(rows, width=3):
    return np.random.default_rng(0).normal(size=(rows, width)).astype(np.float32)


def added(persistor, model):
    """The rules that `add` wrote, and the fixture, which must be free of warnings."""
    outcome = persistor("add", model, "--name", "m")
    assert outcome.status == 0, outcome.err
    outcome = persistor("generate", "--strict")
    assert outcome.status == 0, outcome.text
    [entry] = yaml.safe_load(Path("models.yaml").read_text())["models"]
    return entry["inputs"], load_fixture("golden/m")


def export(function, *specs):
    module = tf.Module()
    module.call = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, "saved", signatures=module.call)
    return "saved"


def test_a_zeroed_embedding_fails_the_check_of_an_added_model(persistor):
    def save(rows):
        save_graph("m.pb", lambda: tf.gather(rows, placeholder((None, None), "int32"), name="y"))

    save(table(1000))
    assert added(persistor, "m.pb")[0]["x"]["high"] == 1000
    save(table(1000) * (np.arange(1000) < 2)[:, None])
    assert persistor("check").statuses == {"m": "failed"}


def test_check_repeats_the_recorded_warning_of_narrow_ids(persistor):
    save_graph("m.pb", lambda: tf.gather(table(1000), placeholder((1, 8), "int32"), name="y"))
    manifest("name: m, model: m.pb, inputs: {x: {random: integers, low: 0, high: 2}}")
    persistor("generate")
    outcome = persistor("check", "--strict")
    assert (outcome.status, outcome.statuses) == (1, {"m": "passed"})
    assert "only 2 of the 1,000 rows" in outcome["m"]["warnings"][0]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_keras_ids_take_their_tables_ranges_and_a_mask_keeps_its_own(persistor, library):
    words = library.Input((12,), name="words")
    segments, mask = (library.Input((12,), dtype="int32", name=n) for n in ("segments", "mask"))
    embedded = [
        library.layers.Embedding(rows, 3, embeddings_initializer="glorot_normal")(ids)
        for rows, ids in ((500, words), (2, segments))
    ]
    summed = library.layers.Flatten()(library.layers.Add()(embedded))
    joined = library.layers.Concatenate()([summed, library.layers.Dense(2)(mask)])
    path = "m.keras" if library is keras else "m.h5"
    library.Model([words, segments, mask], joined).save(path)
    rules, fixture = added(persistor, path)
    highs = {name: rule.get("high") for name, rule in rules.items()}
    assert highs == {"words": 500, "segments": 2, "mask": None}
    assert fixture.inputs["words"].max() > 250 and fixture.inputs["mask"].max() == 1


def test_few_ids_get_a_larger_batch_and_a_narrow_dtype_caps_the_range(persistor):
    def build():
        few = tf.gather(table(900), placeholder((None,), "int64", "few"))
        small = tf.cast(placeholder((None,), "int8", "small"), tf.int32)
        tf.add(few, tf.gather(table(300), small), name="y")

    save_graph("m.pb", build)
    rules, _ = added(persistor, "m.pb")
    assert (rules["few"]["shape"], rules["small"]["high"]) == ([16], 128)


def test_ids_in_a_sliver_of_their_table_get_a_warning_and_spread_ones_do_not(persistor):
    save_graph("m.pb", lambda: tf.gather(table(30_000), placeholder([None], "int32"), name="y"))
    rules = {
        "default": "{random: integers, shape: [16]}",
        "sliver": "{random: integers, shape: [500], low: 9000, high: 9200}",
        "padded": "{value: [0, 0, 0, 5001, 5002, 5003]}",
        "spread": "{random: integers, shape: [16], high: 30000}",
        "sentence": "{value: [101, 1996, 4937, 2938, 1012, 102, 0, 0]}",
        "single": "{value: [17000]}",
    }
    manifest(*(f"name: {name}, model: m.pb, inputs: {{x: {rule}}}" for name, rule in rules.items()))
    for command in ("generate", "check"):
        outcome = persistor(command, "-j", 1)
        warned = {result["name"] for result in outcome.results if result["warnings"]}
        assert warned == {"default", "sliver", "padded"}
        assert "'x' touches only 2 of the 30,000 rows" in outcome["default"]["warnings"][0]
    assert set(load_fixture("golden/default").inputs["x"].tolist()) == {0, 1}


def test_a_ragged_keras_input_gets_row_splits_that_fit_its_values(persistor):
    x = tf_keras.Input((None, 2), ragged=True, name="x")
    model = tf_keras.Model(x, tf_keras.layers.GRU(2, name="y")(x))
    model.save("saved")
    _, fixture = added(persistor, "saved")
    ragged = tf.RaggedTensor.from_row_splits(fixture.inputs["args_0"], fixture.inputs["args_0_1"])
    assert len(set(ragged.row_lengths().numpy())) > 1
    fixture.assert_matches({"y": model(ragged).numpy()})


def test_nested_ragged_ids_beside_a_dense_input(persistor):
    def call(ids, scale):
        rows = tf.ragged.map_flat_values(tf.gather, table(700), ids)
        return {"y": tf.reduce_sum(tf.reduce_sum(rows, 2), 1) * scale}

    specs = tf.RaggedTensorSpec([None, None, None], tf.int32), tf.TensorSpec([None, 3])
    rules, fixture = added(persistor, export(call, *specs))
    given = fixture.inputs
    ids = tf.RaggedTensor.from_nested_row_splits(given["ids"], [given["ids_1"], given["ids_2"]])
    assert rules["ids"]["high"] == 700
    fixture.assert_matches({"y": call(ids, given["scale"])["y"].numpy()})


@pytest.mark.parametrize("kind", ["row_splits", "row_lengths", "value_rowids"])
def test_a_partition_is_known_by_its_use_whatever_its_name(persistor, kind):
    make = getattr(tf.RaggedTensor, f"from_{kind}")

    def build():
        values, partition = placeholder((None, 2), name="a"), placeholder([None], "int64", "b")
        ragged = make(values, partition)
        # An assertion leaves a Shape op unused, which would count as an output that never changes.
        shapes = [op for op in values.graph.get_operations() if op.type == "Shape"]
        with tf.control_dependencies(shapes):
            ragged = ragged.with_values(tf.identity(ragged.values))
        tf.identity(ragged.to_tensor(), "y")

    save_graph("m.pb", build)
    _, fixture = added(persistor, "m.pb")
    ragged = make(fixture.inputs["a"], fixture.inputs["b"])
    assert ragged.row_lengths().numpy().tolist() == [3, 1, 2]
    np.testing.assert_array_equal(fixture.predictions["y"], ragged.to_tensor())


def test_a_sparse_input_gets_ordered_indices_inside_a_shape_that_the_model_takes(persistor):
    def call(x):
        return {"y": tf.sparse.sparse_dense_matmul(x, table(37))}

    _, fixture = added(persistor, export(call, tf.SparseTensorSpec([None, None])))
    dense = tf.sparse.to_dense(tf.SparseTensor(*(fixture.inputs[n] for n in ("x", "x_1", "x_2"))))
    assert dense.shape == (3, 37)
    fixture.assert_matches({"y": dense.numpy() @ table(37)})


def test_a_sparse_placeholder_of_ids(persistor):
    def build():
        ids = tf.compat.v1.sparse_placeholder(tf.int64, name="ids")
        tf.identity(tf.nn.embedding_lookup_sparse(tf.constant(table(600)), ids, None), "y")

    save_graph("m.pb", build)
    rules, fixture = added(persistor, "m.pb")
    assert (rules["ids/values"]["high"], fixture.predictions["y"].shape) == (600, (3, 3))
