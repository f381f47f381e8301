import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

from persistor.errors import ModelError
from persistor.models.opening import open_model
from persistor.models.protocol import OpenOptions
from tests.saved_models import X, assert_close, run_model, v1


@pytest.fixture(scope="module")
def graph():
    with tf.Graph().as_default() as built:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        shift = v1.placeholder_with_default(1.0, [], "shift")
        hidden = tf.add(x, shift, "body/hidden")
        tf.multiply(hidden, v1.placeholder(tf.float32, [], "gain"), "prediction")
    return built.as_graph_def()


@pytest.fixture
def frozen(graph, tmp_path):
    (tmp_path / "frozen.pb").write_bytes(graph.SerializeToString())
    return tmp_path / "frozen.pb"


def test_every_spelling_finds_a_tensor(frozen):
    model = open_model(frozen)
    assert {model.find_input(name).name for name in ("x", "x:0", "graph/x:0")} == {"x"}
    assert model.own_outputs() == ["prediction"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("predictions:0", "no tensor 'predictions:0' in frozen.pb. Did you mean 'prediction'"),
        ("hidden", "Did you mean 'body/hidden'"),
        ("prediction:1", r"has 1 output\(s\)"),
    ],
)
def test_wrong_name_gets_the_nearest(frozen, name, message):
    with pytest.raises(ModelError, match=message):
        open_model(frozen).find_output(name)


def test_missing_feed_is_named_and_a_default_is_not_missing(frozen):
    with pytest.raises(ModelError, match=r"also need gain\. Add"):
        run_model(frozen, {"x": X})
    assert_close(run_model(frozen, {"x": X}, ["body/hidden"])[0].predictions["body/hidden"], X + 1)


def test_inner_tensor_can_be_fed_and_the_users_file_is_stored(frozen):
    run, stored = run_model(frozen, {"body/hidden": X, "gain": np.float32(2)})
    assert_close(run.predictions["prediction"], X * 2)
    assert stored.data == frozen.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_graph_is_stored_in_binary(graph, tmp_path, encoding):
    (tmp_path / "graph.pbtxt").write_text(text_format.MessageToString(graph), encoding)
    run, stored = run_model(tmp_path / "graph.pbtxt", {"x": X, "gain": np.float32(2)})
    assert_close(run.predictions["prediction"], (X + 1) * 2)
    assert v1.GraphDef.FromString(stored.data) == graph


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda _: b"", "is empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_file_is_named(frozen, damage, message):
    frozen.write_bytes(damage(frozen.read_bytes()))
    with pytest.raises(ModelError, match=message):
        open_model(frozen)


def test_saved_models_own_file_points_to_its_folder(tmp_path):
    tf.saved_model.save(tf.Module(), str(tmp_path))
    with pytest.raises(ModelError, match="a SavedModel's file.*Use the folder"):
        open_model(tmp_path / "saved_model.pb")


def test_graph_with_variables_is_said_not_to_be_frozen():
    with tf.Graph().as_default() as graph:
        tf.multiply(v1.placeholder(tf.float32, name="x"), v1.Variable(2.0, name="w"), "y")
    with pytest.raises(ModelError, match="not frozen.*'w'.*checkpoint or SavedModel"):
        run_model(graph, {"x": X}, ["y"])


def test_folder_above_a_model_lists_it(frozen):
    with pytest.raises(ModelError, match="path of one of the models in that folder: frozen.pb"):
        open_model(frozen.parent)


@pytest.mark.parametrize(
    "option",
    [{"signature": "serve"}, {"tags": ()}, {"weights": "w.h5"}, {"custom_objects": {"a": 1}}],
)
def test_option_for_another_kind_is_refused(frozen, option):
    with pytest.raises(ModelError, match=f"is a frozen graph, and `{next(iter(option))}` is only"):
        open_model(frozen, OpenOptions(**option))


def test_live_function_is_opened_and_other_objects_are_not():
    function = tf.function(lambda x: x + 1, input_signature=[tf.TensorSpec([4, 3], name="x")])
    for source in (function, function.get_concrete_function()):
        (prediction,) = run_model(source, {"x": X})[0].predictions.values()
        assert_close(prediction, X + 1)
    with pytest.raises(ModelError, match="a list is not a model"):
        open_model([])


def test_yaml_is_not_called_a_damaged_graph(tmp_path):
    (tmp_path / "net.yaml").write_text("class_name: Sequential")
    with pytest.raises(ModelError, match="Convert a Keras architecture to JSON"):
        open_model(tmp_path / "net.yaml")


def test_module_is_asked_for_one_of_its_functions():
    with pytest.raises(ModelError, match="Module may have several functions"):
        open_model(tf.Module())


def test_table_that_nothing_fills_is_named_as_the_cause():
    with tf.Graph().as_default() as graph:
        table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int32)
        tf.raw_ops.LookupTableFindV2(table_handle=table, keys="a", default_value=0, name="y")
    with pytest.raises(ModelError, match="nothing fills its lookup table"):
        run_model(graph, {}, ["y"])


def test_graph_that_writes_a_file_needs_trust(tmp_path):
    with tf.Graph().as_default() as graph:
        write = tf.io.write_file(str(tmp_path / "marker"), "")
        with tf.control_dependencies([write]):
            tf.constant(1, name="y")
    with pytest.raises(ModelError, match="writes files"):
        run_model(graph, {}, ["y"], ["*"])
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("shape", [(1, 600, 40, 3), (1, 40, 560, 3)])
def test_image_too_large_for_deeplab_is_explained(test_data, shape):
    deeplab = test_data / "trained-models" / "deeplab_dm05_513.pb"
    with pytest.raises(ModelError, match="too large.*at most 513.*`preprocess: deeplab`"):
        run_model(deeplab, {"ImageTensor": np.zeros(shape, np.uint8)}, ["SemanticPredictions"])
