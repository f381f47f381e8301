import runpy
from pathlib import Path

import pytest
import tensorflow as tf

from persistor import load_fixture
from persistor.cli import main
from persistor.jobs import add
from persistor.manifest.loading import read_manifest
from tests.workspace import ROOT, placeholder, save_dense, save_graph, write


def test_add_makes_the_manifest_and_appends_without_losing_comments(persistor):
    save_dense()
    assert persistor("add", "dense.pb", "-m", "suite/models.yaml").status == 0
    path = Path("suite/models.yaml")
    write(path, f"# Mine.\n{path.read_text()}defaults: {{seed: 3}}  # Also mine.\n")
    persistor("add", "dense.pb", "-m", path)
    persistor("add", ROOT / "scripts/models/digits.keras", "-m", path, "--name", "1.10")
    created = dict.fromkeys(["dense", "dense_2", "1.10"], "created")
    assert persistor("generate", "-m", path).statuses == created
    assert path.read_text().count("ine.") == 2


def test_switches_and_unknown_sizes_get_values_that_run(persistor):
    def build():
        x = tf.matmul(placeholder(None), tf.ones([37, 2]) * [1, 2]) * placeholder(
            None, name="keep_prob"
        )
        tf.where(placeholder((), "bool", "is_training"), -x, x, name="y")

    save_graph("m.pb", build)
    assert persistor("add", "m.pb").status == persistor("generate").status == 0
    inputs = load_fixture("golden/m").inputs
    assert (inputs["x"].shape, inputs["keep_prob"], inputs["is_training"]) == ((1, 37), 1, False)


def test_switches_are_set_for_inference_whatever_their_names_and_defaults(persistor):
    def build():
        v1 = tf.compat.v1
        kept = v1.nn.dropout(placeholder(), keep_prob=placeholder(None, name="p"))
        kept = v1.nn.dropout(kept, keep_prob=placeholder((), name="drop"))
        tf.identity(tf.nn.dropout(kept, v1.placeholder_with_default(0.5, [], "q")), "y")

    save_graph("m.pb", build)
    assert persistor("add", "m.pb").status == persistor("generate", "--strict").status == 0
    fixture = load_fixture("golden/m")
    assert [fixture.inputs[name] for name in ("p", "drop", "q")] == [1, 1, 0]
    fixture.assert_matches({"y": fixture.inputs["x"]})


def test_a_random_model_is_added_to_compare_shapes(persistor):
    save_graph("m.pb", lambda: placeholder() + tf.random.normal([4]))
    assert "compare: shape" in persistor("add", "m.pb").out
    assert persistor("generate").status == 0


def parsed(text):
    features = {
        "dense": tf.io.FixedLenFeature([5, 8], tf.float32),
        "id": tf.io.FixedLenFeature([], tf.int64),
        "words": tf.io.VarLenFeature(tf.string),
    }
    found = tf.io.parse_example(text, features)
    return found["dense"] * tf.cast(found["id"] * found["words"].dense_shape[1], tf.float32)


def parsed_by_tensorflow_1(text):
    arguments = {"names": [], "sparse_keys": ["words"], "sparse_types": [tf.string]}
    dense = {"dense_keys": ["v"], "dense_defaults": [tf.zeros([0])], "dense_shapes": [[3]]}
    return tf.raw_ops.ParseExample(serialized=text, **arguments, **dense).dense_values[0]


@pytest.mark.parametrize(
    ("shape", "decode", "result"),
    [
        ([None], parsed, (1, 5, 8)),
        (None, parsed_by_tensorflow_1, (1, 3)),
        (None, tf.io.decode_jpeg, (8, 8, 3)),
        ([None], lambda x: tf.map_fn(tf.io.decode_png, x, fn_output_signature="uint8"), None),
        ([None], lambda x: tf.stack(tf.io.decode_csv(x, [[0.0]] * 3, ";")), (3, 1)),
    ],
    ids=["example", "old_example", "image", "images", "csv"],
)
def test_a_string_that_is_decoded_gets_a_sample_of_its_kind(persistor, shape, decode, result):
    save_graph("m.pb", lambda: tf.identity(decode(placeholder(shape, "string")), "y"))
    mine = write("m.input1.jpg", "mine")
    added = persistor("add", "m.pb")
    assert added.status == persistor("generate").status == 0, added.err
    values = load_fixture("golden/m").predictions["y"]
    assert (values.shape, values.any(), mine.read_text()) == (
        result or (1, 32, 32, 3),
        True,
        "mine",
    )
    assert len(list(Path().glob("m.input*"))) <= 2


def test_an_open_batch_follows_a_fixed_one_and_a_size_is_never_zero(persistor):
    def build():
        joined = tf.concat([placeholder((5, 2)), placeholder((None, 2), name="b")], 1)
        tf.image.resize(joined[..., None], placeholder([2], "int32", "size"), name="y")

    save_graph("m.pb", build)
    assert persistor("add", "m.pb").status == persistor("generate").status == 0
    inputs = load_fixture("golden/m").inputs
    assert (inputs["b"].shape, inputs["size"].tolist()) == ((5, 2), [32, 32])


def test_add_and_inspect_take_custom_objects(persistor):
    import keras

    source = write("code/own.py", "def triple(x):\n    return 3 * x\n")
    layer = keras.layers.Activation(runpy.run_path(source)["triple"], name="y")
    keras.Sequential([keras.Input((4,), name="x"), layer]).save("m.keras")
    option = ["--custom-objects", "code/own.py:triple"]
    assert "Mul" in persistor("inspect", "m.keras", *option).out
    assert persistor("add", "m.keras", "-m", "suite/models.yaml", *option).status == 0
    assert persistor("generate", "-m", "suite/models.yaml").status == 0
    fixture = load_fixture("suite/golden/m")
    fixture.assert_matches({"y": 3 * fixture.inputs["x"]})


def test_nothing_is_written_for_a_bad_model_or_a_taken_name(persistor):
    save_dense()
    write("bad.pb", "no graph")
    assert (persistor("add", "bad.pb").status, Path("models.yaml").exists()) == (1, False)
    persistor("add", "dense.pb")
    before = Path("models.yaml").read_text()
    assert persistor("add", "dense.pb", "--name", "dense").status == 2
    assert persistor("add", "dense.pb", "--name", "../x").status == 2
    assert Path("models.yaml").read_text() == before


@pytest.mark.parametrize(
    "model",
    [
        *(
            f"trained-models/{name}"
            for name in ("deeplab_dm05_513.pb", "FSRCNN_x2.pb", "mini_xception.hdf5")
        ),
        *(
            f"tf1-models/{name}"
            for name in ("estimator", "estimator_export/model", "saver_checkpoint")
        ),
        *(f"tf1-models/{name}/frozen.pb" for name in ("frozen_dynamic_rnn", "frozen_refswitch_bn")),
        "tf1-models/saved_model_vocab/model",
    ],
)
def test_an_added_real_model_generates_at_once(persistor, test_data, model):
    added = persistor("add", test_data / model)
    assert added.status == 0, added.err
    assert list(persistor("generate").statuses.values()) == ["created"]


def test_a_url_is_refused_without_showing_its_token(capsys):
    with pytest.raises(SystemExit):
        main(["add", "https://example.com/m.pb?token=S3CRET"])
    error = capsys.readouterr().err
    assert ("https://example.com/m.pb is a URL" in error, "S3CRET" in error) == (True, False)


def test_an_edit_that_is_saved_while_the_model_runs_is_kept(persistor, monkeypatch):
    save_dense()
    own_outputs = add.own_outputs

    def edit_meanwhile(model):
        write("models.yaml", "models:\n  - {name: mine, model: dense.pb}\n")
        return own_outputs(model)

    monkeypatch.setattr(add, "own_outputs", edit_meanwhile)
    assert main(["add", "dense.pb"]) == 0
    assert read_manifest(Path("models.yaml")).names == ["mine", "dense"]
