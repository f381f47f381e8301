"""The public functions of persistor.graphs."""

import json
import typing

import numpy as np
import pytest

from persistor import graphs
from persistor.errors import ModelError
from persistor.graphdef.tensorflow import tf
from tests.repairing import graph_from, old_cond, old_loop

v1 = tf.compat.v1


def trained_graph(bias=0.5):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        with v1.variable_scope("body"):
            kernel = v1.get_variable("kernel", [3, 4])
        offset = v1.Variable(np.full(4, bias, np.float32), name="head/bias")
        hidden = tf.matmul(x, kernel, name="hidden")
        y = tf.add(hidden, offset, name="y")
        v1.add_to_collection("outputs", y)
        loss = tf.reduce_sum(y * v1.placeholder(tf.float32, [None, 4], "labels"))
        step = v1.train.get_or_create_global_step()
        v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss, step, name="train")
        v1.add_to_collection("model_variables", kernel)
        average = v1.Variable([0.0, 0.0], name="average", trainable=False, collections=[])
        v1.add_to_collection("moving_average_variables", average)
        v1.Variable(0, name="local", trainable=False, collections=["local_variables"])
    return graph


def save(graph, folder, kernel=1.0):
    with graph.as_default(), v1.Session() as session:
        session.run(v1.global_variables_initializer())
        session.run(v1.trainable_variables()[0].assign(tf.fill([3, 4], kernel)))
        v1.train.Saver().save(session, str(folder / "model.ckpt"))
    return folder


@pytest.fixture(scope="module", params=["live", "meta", "path"])
def model(request, tmp_path_factory):
    graph = trained_graph()
    folder = save(graph, tmp_path_factory.mktemp("checkpoint"))
    with graph.as_default():
        return {"live": graph, "meta": v1.train.export_meta_graph(), "path": folder}[request.param]


def test_only_trainable_variables_are_parameters(model):
    assert graphs.count_parameters(model) == graphs.ParameterCounts(
        total=16,
        by_scope={"body": 12, "head": 4},
        by_name={"body/kernel": 12, "head/bias": 4},
        all_variable_elements=16 + 16 + 1 + 2,
    )


def test_each_variable_is_saved_once_and_local_ones_never(model):
    assert graphs.variables_to_save(model) == [
        *("body/kernel", "head/bias", "global_step"),
        *("body/kernel/Momentum", "head/bias/Momentum", "average"),
    ]


def test_train_ops_are_not_the_trainable_variables(model):
    assert graphs.train_ops(model) == ["train"]


def test_collections_name_the_nodes_of_tensors_and_variables(model):
    found = graphs.node_names_in_collections(model)
    assert (found["outputs"], found["local_variables"]) == (["y"], ["local"])


def test_summary_of_a_training_graph(model):
    found = graphs.summary(model)
    assert [(spec.name, spec.shape) for spec in found.inputs] == [
        ("x", (None, 3)),
        ("labels", (None, 4)),
    ]
    assert found.outputs == ("y",)
    assert found.op_counts["ResourceApplyMomentum"] == 2
    assert list(found.random_ops) == ["RandomUniform"]
    assert "body/kernel" in found.stateful_ops["VarHandleOp"]


def test_fingerprints_take_any_spelling_and_default_to_the_outputs(model):
    found = graphs.fingerprints(model, ["y:0", "graph/hidden:0"])
    assert found["y:0"] == graphs.fingerprints(model)["y"] != found["graph/hidden:0"]
    assert found["y:0"].inputs == ("x",)
    assert graphs.fingerprints(model, "y", fed=["hidden"])["y"].inputs == ("hidden",)
    with pytest.raises(ModelError, match="no tensor 'hiden'.*Did you mean 'hidden'"):
        graphs.fingerprints(model, ["hiden"])


def test_checkpoints_fingerprint_covers_its_weights(tmp_path):
    first, same, other = (
        graphs.fingerprints(save(trained_graph(), tmp_path / str(number), kernel))
        for number, kernel in enumerate([1.0, 1.0, 2.0])
    )
    assert first == same != other


def test_without_weights_a_variable_counts_by_its_initial_value():
    first, other = (graphs.fingerprints(trained_graph(bias), ["hidden", "y"]) for bias in (1, 2))
    assert first["hidden"] == other["hidden"]
    assert first["y"] != other["y"]


def test_collections_are_followed_through_lists_and_dicts():
    with tf.Graph().as_default() as graph:
        a, b, c = (tf.constant(1.0, name=name) for name in "abc")
        circular = [c]
        circular.append(circular)
        graph.add_to_collection("nested", {"one": [a, (b.op, a)], "two": circular, "n": 3})
        graph.add_to_collection("numbers", 7)
    assert graphs.node_names_in_collections(graph) == {"nested": ["a", "b", "c"]}


def test_collection_defs_import_again_with_control_flow_contexts():
    with trained_graph().as_default() as graph:
        count = old_loop(lambda i: i < 3, lambda i: i + 1, [tf.constant(0)])
        chosen = old_cond(tf.constant(True), lambda: tf.constant(1), lambda: tf.constant(2))
        graph.add_to_collection("nested", {"tensors": [count, chosen]})
        for key, value in {"text": "é", "whole": 3, "real": 0.5, "object": object()}.items():
            graph.add_to_collection(key, value)
    meta = v1.MetaGraphDef(
        graph_def=graph.as_graph_def(), collection_def=graphs.collection_defs(graph)
    )
    with tf.Graph().as_default() as again:
        v1.train.import_meta_graph(meta)
    for key in ("while_context", "cond_context", "trainable_variables", "train_op"):
        names = [item.name for item in graph.get_collection(key)]
        assert names
        assert [item.name for item in again.get_collection(key)] == names
    assert len(again.get_collection("nested")) == 2
    values = [again.get_collection(key) for key in ("text", "whole", "real", "object")]
    assert values == [["é".encode()], [3], [0.5], []]


def test_annotated_assets_lose_their_scopes_and_folders():
    with tf.Graph().as_default() as graph:
        for key, file in [("scope/words", "old.txt"), ("words", "/data/words.txt")]:
            graph.add_to_collection("tft_asset_key_collection", key)
            graph.add_to_collection("tft_asset_filename_collection", file)
        graph.add_to_collection("asset_filepaths", tf.constant("C:\\data\\tags.txt", name="tags"))
    assert graphs.asset_annotations(graph) == {"words": "words.txt", "tags": "tags.txt"}
    graph.add_to_collection("tft_asset_key_collection", "lonely")
    with pytest.raises(ModelError, match="3 asset key.* but 2 file"):
        graphs.asset_annotations(graph)


def test_frozen_graph_has_float_constants_for_parameters_and_no_collections():
    graph = graph_from(lambda: tf.reshape(tf.constant(np.ones([2, 3]), name="layer/w"), [6]))
    graph.node.add(name="strange", op="Custom", input=["out"])
    assert graphs.count_parameters(graph).by_name == {"layer/w": 6}
    assert graphs.summary(graph).unknown_ops == {"Custom": ["strange"]}
    assert graphs.collection_defs(graph) == graphs.asset_annotations(graph) == {}
    assert graphs.train_ops(graph) == graphs.variables_to_save(graph) == []


def test_variable_of_unknown_size_is_named_not_guessed():
    with tf.Graph().as_default() as graph:
        v1.Variable(v1.placeholder(tf.float32), name="open", validate_shape=False)
    assert graphs.count_parameters(graph).uncounted == ("open",)


def test_tensorflow_2_saved_model_counts_by_its_objects(tmp_path):
    (tmp_path / "words.txt").write_text("a\n")
    module = tf.Module()
    module.weights = [tf.Variable(tf.ones(3)), tf.Variable(tf.ones(2))]
    module.mean = tf.Variable(tf.ones(4), trainable=False, name="mean")
    module.words = tf.saved_model.Asset(tmp_path / "words.txt")
    scale = tf.function(lambda x: {"scaled": x * module.weights[0]}, autograph=False)
    signature = scale.get_concrete_function(tf.TensorSpec([3], name="x"))
    tf.saved_model.save(module, str(tmp_path / "model"), signature)
    counts = graphs.count_parameters(tmp_path / "model")
    assert (counts.total, counts.all_variable_elements) == (5, 9)
    assert counts.by_name == {"Variable": 3, "Variable_1": 2}
    assert list(graphs.asset_annotations(tmp_path / "model").values()) == ["words.txt"]
    assert graphs.fingerprints(tmp_path / "model")["scaled"].inputs == ("x",)
    assert graphs.count_parameters(signature.graph).total == 3
    with pytest.raises(ModelError, match="no signature 'serving'.*serving_default"):
        graphs.summary(tmp_path / "model", signature="serving")


@pytest.mark.parametrize("name", ["model.h5", "saved"])
def test_frozen_keras_layer_is_not_trainable(tmp_path, name):
    import tf_keras

    layers = [tf_keras.Input([3]), tf_keras.layers.Dense(4), tf_keras.layers.Dense(2, name="top")]
    keras_model = tf_keras.Sequential(layers)
    layers[1].trainable = False
    keras_model.save(tmp_path / name)
    counts = graphs.count_parameters(tmp_path / name)
    assert (counts.by_scope, counts.all_variable_elements) == ({"top": 10}, 26)
    assert list(graphs.fingerprints(tmp_path / name)) == ["top"]


def test_what_is_no_model_or_no_option_is_refused():
    with pytest.raises(ModelError, match="a list cannot be inspected"):
        graphs.summary([])
    with pytest.raises(ModelError, match="`tags` is for a SavedModel"):
        graphs.summary(tf.Graph(), tags=["serve"])
    with pytest.raises(TypeError, match="'tag'"):
        graphs.summary(tf.Graph(), tag="serve")


def test_every_public_name_is_typed():
    assert all(typing.get_type_hints(getattr(graphs, name)) for name in graphs.__all__)


def test_checkpoint_of_tensorflow_1_gives_what_it_recorded(test_data):
    folder = test_data / "tf1-models" / "saver_checkpoint"
    expected = json.loads((folder / "expected.json").read_text())
    assert graphs.count_parameters(folder) == graphs.ParameterCounts(
        **expected["trainable_parameters"], all_variable_elements=expected["all_variable_elements"]
    )
    assert graphs.train_ops(folder) == expected["train_ops"]
    found = graphs.collection_defs(folder)
    for key, tensors in expected["collections"].items():
        assert list(found[key].node_list.value) == tensors


def test_saved_model_of_tensorflow_1_names_its_vocabulary(test_data):
    folder = test_data / "tf1-models" / "saved_model_vocab"
    expected = json.loads((folder / "expected.json").read_text())
    assert list(graphs.asset_annotations(folder / "model").values()) == expected["assets"]
