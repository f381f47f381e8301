from pathlib import Path

import pytest
import tensorflow as tf

from persistor import load_fixture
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


def test_a_random_model_is_added_to_compare_shapes(persistor):
    save_graph("m.pb", lambda: placeholder() + tf.random.normal([4]))
    assert "compare: shape" in persistor("add", "m.pb").out
    assert persistor("generate").status == 0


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
