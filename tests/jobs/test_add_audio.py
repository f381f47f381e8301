from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from tests.workspace import placeholder, plain_session, save_graph


def test_add_makes_a_wav_for_decode_wav(persistor):
    save_graph("ears.pb", lambda: tf.abs(tf.audio.decode_wav(placeholder((), "string")).audio))
    assert persistor("add", "ears.pb").status == 0
    assert persistor("generate").status == 0
    content = Path("ears.input1.wav").read_bytes()
    fixture = load_fixture("golden/ears")
    assert fixture.inputs["x"].item() == content
    assert fixture.predictions["Abs"].max() == 0.5
    assert persistor("replay", "golden").status == 0


@pytest.mark.parametrize("name", ["CRNN_S", "DS_CNN_S"])
def test_trained_keyword_spotters_are_added(persistor, test_data, name):
    [model] = (test_data / "shipped-models").rglob(f"{name}.pb")
    assert persistor("add", model).status == 0
    assert persistor("generate").status == 0
    feeds = {"graph/wav_data:0": Path(f"{name}.input1.wav").read_bytes()}
    np.testing.assert_allclose(
        load_fixture(f"golden/{name}").predictions["labels_softmax"],
        plain_session(model, feeds, "graph/labels_softmax:0"),
        atol=1e-6,
    )
