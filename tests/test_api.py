from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from persistor import Fixture, PersistorError, TensorFlowPersistor, load_fixture
from persistor.api import ComparisonOptions
from persistor.compare.tolerance import comparison, comparison_names
from persistor.fixtures.record import Owner, Provenance, read_record
from persistor.fixtures.store import Store
from persistor.fixtures.stored import damage
from tests.workspace import WEIGHTS, placeholder, plain_session, save_dense, tree

X = np.random.default_rng(0).random((2, 4))

pytestmark = pytest.mark.usefixtures("persistor")


def quiet(name="f"):
    return TensorFlowPersistor(name, verbose=False)


def texts(folder="golden/f"):
    return {name: content.decode() for name, content in tree(folder).items()}


def test_the_keyword_types_name_every_option_of_every_comparison():
    options = {key for name in comparison_names() for key in comparison(name).options}
    options |= {"snr", "scale", "log_error"}
    assert {key.removesuffix("_") for key in ComparisonOptions.__annotations__} == options


class TestRun:
    def test_outputs_may_be_a_live_graphs_own_tensors(self):
        with tf.Graph().as_default() as graph:
            x = placeholder()
            fetches = {"sine": tf.sin(x, name="y")}
        made = quiet().run(graph, {x: X}, fetches.values())
        np.testing.assert_allclose(made.predictions["y"], np.sin(X), rtol=1e-6)
        with pytest.raises(PersistorError, match="Pass a dict"):
            quiet().run(graph, X, tolerance=0.1)

    def test_a_frozen_graph_is_stored_as_fed_and_as_returned(self):
        save_dense()
        made = quiet().run("dense.pb", inputs={"graph/x:0": X}, outputs=["graph/y:0"])
        loaded = load_fixture("golden/f")
        assert (loaded.inputs["x"].dtype, list(loaded.predictions)) == (np.float32, ["y"])
        loaded.assert_matches(made.predictions, rtol=0, atol=0)
        loaded.assert_matches({"y": X.astype("f4") @ WEIGHTS})

    def test_a_live_keras_model_gives_its_own_prediction_and_a_graph_that_agrees(self):
        pixels = keras.Input([4], name="pixels")
        dropped = keras.layers.Dropout(0.5)(pixels)
        model = keras.Model(pixels, keras.layers.Dense(3, name="scores")(dropped))
        fixture = quiet().run(model, X, tolerance={"atol": 1e-6})
        fixture.assert_matches({"scores": model.predict(X, verbose=0)})
        stored = plain_session("golden/f/frozen_model.pb", {"graph/pixels:0": X}, "graph/scores:0")
        load_fixture("golden/f").assert_matches({"scores": stored})

    def test_a_failed_run_keeps_the_old_fixture(self):
        save_dense()
        quiet().run("dense.pb", X)
        before = tree("golden")
        with pytest.raises(PersistorError, match="takes shape"):
            quiet().run("dense.pb", X.T)
        assert tree("golden") == before

    def test_a_weak_golden_warns(self):
        save_dense()
        with pytest.warns(UserWarning, match="could hardly fail"):
            quiet().run("dense.pb", np.zeros((2, 4)))

    @pytest.mark.parametrize(("tags", "factor"), [(None, 2), ("serve", 2), ([], 3), ((), 3)])
    def test_empty_tags_choose_the_untagged_graph(self, tags, factor):
        v1 = tf.compat.v1
        builder = v1.saved_model.Builder("saved")
        for own_tags, own_factor in ((["serve"], 2.0), ([], 3.0)):
            with tf.Graph().as_default(), v1.Session() as session:
                x = placeholder()
                signature = v1.saved_model.predict_signature_def({"x": x}, {"y": x * own_factor})
                signatures = {"serving_default": signature}
                if own_tags:
                    builder.add_meta_graph_and_variables(session, own_tags, signatures)
                else:
                    builder.add_meta_graph(own_tags, signatures)
        builder.save()
        [values] = quiet().run("saved", X, tags=tags).predictions.values()
        np.testing.assert_array_equal(values, X.astype("f4") * factor)

    def test_an_empty_list_of_outputs_is_not_taken_for_the_default(self):
        save_dense()
        with pytest.raises(PersistorError, match="`outputs` is empty"):
            quiet().run("dense.pb", X, outputs=[])

    def test_a_manifests_golden_is_not_replaced_or_added_to(self):
        save_dense()
        owner = Owner("generate", "models.yaml")
        Store(Path("golden"), owner).put("f", Fixture({}, {"y": X}), Provenance())
        before = tree("golden")
        for call in (lambda: quiet().run("dense.pb", X), lambda: quiet().save_input(X, "x")):
            with pytest.raises(PersistorError, match="holds a golden of the manifest models.yaml"):
                call()
        assert tree("golden") == before

    def test_a_model_that_lies_in_the_folder_is_not_lost(self):
        tfp = quiet()
        save_dense("golden/f/frozen_model.pb")
        before = tree("golden")
        with tf.Graph().as_default() as other:
            tf.cos(placeholder(), "y")
        for model, store_graph in (("golden/f/frozen_model.pb", False), (other, True)):
            with pytest.raises(PersistorError, match="would overwrite .*frozen_model.pb"):
                tfp.run(model, X, ["y"], store_graph=store_graph)
        assert tree("golden") == before

    def test_a_name_cannot_leave_the_base_folder(self):
        with pytest.raises(PersistorError, match="leads out of"):
            quiet("../up").save_input(X, "x")


class TestFileByFile:
    def test_a_deeplab_script_writes_the_files_that_the_java_reader_takes(self, monkeypatch):
        monkeypatch.setenv("DL4J_TEST_RESOURCES", "resources")
        tfp = TensorFlowPersistor(save_dir="deeplab", verbose=False)
        tfp._save_input(np.array([[1, 255]], np.uint8), "graph/ImageTensor:0")
        tfp._save_predictions({"graph/SemanticPredictions:0": np.array([[15]])})
        tfp._save_node_dtypes({"graph/ImageTensor:0": "uint8"})
        assert texts("resources/src/main/resources/tf_graphs/examples/deeplab") == {
            "dtypes": "graph/ImageTensor uint8\ngraph/SemanticPredictions int64\n",
            "graph/ImageTensor.placeholder.csv": "1\n255\n",
            "graph/ImageTensor.placeholder.shape": "1\n2\n",
            "graph/SemanticPredictions.prediction.csv": "15\n",
            "graph/SemanticPredictions.prediction.shape": "1\n1\n",
        }

    @pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 1, 0)])
    @pytest.mark.parametrize("kind", ["uint8", np.uint8, tf.uint8])
    def test_a_declared_dtype_wins_in_any_order_and_gets_plain_digits(self, order, kind):
        tfp = quiet()
        calls = [lambda: tfp.save_input([7.0], "x"), lambda: tfp.save_node_dtypes({"x:0": kind})]
        for index in order:
            calls[index]()
        assert (texts()["dtypes"], texts()["x.placeholder.csv"]) == ("x uint8\n", "7\n")

    def test_a_float64_input_is_left_to_the_readers_default(self):
        quiet().save_input(X, "x")
        quiet().save_predictions({"y:1": X})
        assert texts()["dtypes"] == "y.1 float64\n"
        assert np.array_equal(load_fixture("golden/f").inputs["x"], X.astype("f4"))

    def test_values_that_do_not_fit_the_declared_dtype_are_refused(self):
        tfp = quiet()
        tfp.save_input([0.5], "x")
        with pytest.raises(PersistorError, match="'x' is declared int32"):
            tfp.save_node_dtypes({"x": "int32"})
        with pytest.raises(PersistorError, match="Did you mean 'float32'"):
            tfp.save_node_dtypes({"x": "flaot32"})

    def test_the_files_replay_beside_the_scripts_own_graph(self, persistor):
        Path("golden/f").mkdir(parents=True)
        save_dense("golden/f/frozen_model.pb")
        quiet()._save_input(X, "graph/x:0")
        quiet()._save_predictions({"graph/y:0": X.astype("f4") @ WEIGHTS})
        assert persistor("replay", "golden").statuses == {"f": "passed"}


class TestBuildSaveFrozenGraph:
    @pytest.fixture
    def script(self):
        with tf.Graph().as_default():
            x = placeholder(name="input")
            weights = tf.compat.v1.Variable(WEIGHTS, name="w")
            hidden = tf.matmul(x, weights, name="hidden")
            y = tf.where(tf.greater(hidden, 0, name="positive"), hidden, -hidden, name="output")
            tfp = quiet().set_placeholders([x]).set_output_tensors([y]).set_test_data({"input": X})
            yield tfp, weights

    def test_a_trained_session_is_frozen_with_its_intermediates(self, script, persistor):
        tfp, weights = script
        with tf.compat.v1.Session() as session:
            session.run(weights.assign(2 * WEIGHTS))
            [values] = tfp.set_training_sess(session).build_save_frozen_graph()
            assert np.array_equal(session.run(weights), 2 * WEIGHTS)
        np.testing.assert_allclose(values, np.abs(X @ WEIGHTS * 2), atol=1e-6)
        intermediates = load_fixture("golden/f").intermediates
        np.testing.assert_allclose(intermediates["hidden"], X @ WEIGHTS * 2, atol=1e-6)
        assert intermediates["positive"].dtype == bool
        assert persistor("replay", "golden").statuses == {"f": "passed"}

    def test_without_a_session_variables_take_their_initial_values(self, script):
        [values] = script[0].set_skip_boolean(True).build_save_frozen_graph()
        np.testing.assert_allclose(values, np.abs(X @ WEIGHTS), atol=1e-6)
        assert "positive" not in load_fixture("golden/f").intermediates
        script[0].build_save_frozen_graph(skip_intermediate=True)
        assert not load_fixture("golden/f").intermediates

    def test_missing_test_data_is_named(self, script):
        with pytest.raises(PersistorError, match="no test data for input"):
            script[0].set_test_data({}).build_save_frozen_graph()

    def test_a_script_for_a_random_op_still_runs(self, persistor):
        with tf.Graph().as_default():
            tfp = quiet().set_placeholders([]).set_output_tensors([tf.random.normal([9], name="y")])
            assert tfp.set_test_data({}).build_save_frozen_graph()[0].shape == (9,)
        assert persistor("replay", "golden").statuses == {"f": "passed"}


class TestDefaultGraph:
    @pytest.fixture(autouse=True)
    def graph_mode(self):
        """As after `disable_v2_behavior()`, which cannot be undone."""
        with context.graph_mode():
            tf.compat.v1.reset_default_graph()
            yield
            tf.compat.v1.reset_default_graph()

    def script(self, name="f"):
        x = placeholder(name="input")
        y = tf.matmul(x, tf.Variable(WEIGHTS), name="output")
        return quiet(name).set_placeholders([x]).set_output_tensors([y]).set_test_data({"input": X})

    def test_the_next_script_can_use_the_same_names(self):
        for name in ("one", "two"):
            self.script(name).build_save_frozen_graph()
            assert list(load_fixture(f"golden/{name}").predictions) == ["output"]

    @pytest.mark.parametrize("outputs", [None, ["output"]])
    def test_a_fixture_can_be_built_twice(self, outputs):
        tfp = self.script()
        if outputs:
            tfp.set_output_tensors(outputs).set_placeholders(["input"])
        for _ in range(2):
            np.testing.assert_allclose(*tfp.build_save_frozen_graph(), X @ WEIGHTS, atol=1e-6)

    def test_a_sessions_block_keeps_its_graph(self):
        tfp = self.script()
        with tf.compat.v1.Session() as session:
            tfp.build_save_frozen_graph()
        assert tf.compat.v1.get_default_graph() is session.graph


class TestTheRestOfTheClass:
    def test_the_folder_is_there_for_a_scripts_own_files(self, monkeypatch):
        monkeypatch.setenv("DL4J_TEST_RESOURCES", "resources")
        from persistor import BASE_DIR

        assert BASE_DIR == quiet("a/b").BASE_DIR == TensorFlowPersistor.BASE_DIR
        assert Path(BASE_DIR) == Path("resources/src/main/resources/tf_graphs/examples")
        assert Path(BASE_DIR, "a/b").is_dir()

    def test_nested_and_ragged_outputs_come_back_as_a_session_gives_them(self, persistor):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = placeholder([2, 4])
            ragged = tf.RaggedTensor.from_nested_row_lengths(-x[0], [[2, 1], [1, 0, 3]])
            outputs = [tf.unstack(x), [tf.math.top_k(x, 2), [ragged]]]
            expected = session.run(outputs, {x: X})
            tfp = quiet().set_placeholders([x]).set_output_tensors(outputs)
            rows, [top, [pieces]] = tfp.set_test_data({"x": X}).build_save_frozen_graph()
        np.testing.assert_equal([rows, top.indices], [expected[0], expected[1][0].indices])
        assert pieces.to_list() == expected[1][1][0].to_list()
        assert len(load_fixture("golden/f").predictions) == 7
        assert persistor("replay", "golden").statuses == {"f": "passed"}

    def test_name_chooses_the_kind_of_file(self):
        tfp = quiet()
        tfp._save_input([1], "a", name="prediction")
        tfp._save_predictions({"b:0": [2]}, name="label")
        tfp._save_intermediate([3], "block____c.1")
        tfp._save_intermediate([4], "block/d:0", name="prediction_inbw")
        assert {file: text for file, text in texts().items() if file.endswith(".csv")} == {
            "a.prediction.csv": "1\n",
            "b.label.csv": "2\n",
            "block____c.1.prediction_inbw.csv": "3\n",
            "block____d.0.prediction_inbw.csv": "4\n",
        }
        with pytest.raises(PersistorError, match="Pass one word"):
            tfp._save_input([1], "a", name="../up")

    @pytest.mark.parametrize("key", ["x", "import/x:0"])
    def test_an_external_graphs_intermediates_are_written(self, key):
        save_dense()
        tfp = quiet().set_output_tensors(["import/y:0"])
        graph = tfp.load_external_graph("dense.pb")
        outputs = tfp._save_intermediate_nodes2(input_dict={key: X}, graph=graph)
        np.testing.assert_allclose(outputs["import/y.0"], X @ WEIGHTS, atol=1e-6)
        sines = np.loadtxt("golden/f/import____z.0.prediction_inbw.csv")
        np.testing.assert_allclose(sines, np.sin(X).ravel(), rtol=1e-6)
        with pytest.raises(PersistorError, match="no data for import/x"):
            tfp._save_intermediate_nodes2({}, graph)

    def test_a_stored_fixture_stays_whole_when_a_script_adds_to_it(self, persistor):
        save_dense()
        tfp = quiet()
        tfp.run("dense.pb", X)
        tfp._save_intermediate_nodes({"x": X})
        tfp.write_frozen_graph_txt()
        folder = Path("golden/f")
        assert np.array_equal(load_fixture(folder).intermediates["weights"], WEIGHTS)
        assert not damage(folder, read_record(folder))
        assert persistor("replay", "golden").statuses == {"f": "passed"}
        for file in ("frozen_model.pb", "frozen_graph.pbtxt"):
            with tf.compat.v1.Session(graph=tfp.load_frozen_graph(file)) as session:
                np.testing.assert_allclose(session.run("y:0", {"x:0": X}), X @ WEIGHTS, atol=1e-6)

    def test_a_complex_output_gets_no_warning_about_the_java_reader(self, recwarn):
        with tf.Graph().as_default():
            made = quiet().set_output_tensors([tf.complex(1.0, 2.0, "y")]).build_save_frozen_graph()
        assert made == [1 + 2j] and not [w for w in recwarn if "cannot read" in str(w.message)]
