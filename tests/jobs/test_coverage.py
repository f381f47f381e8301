import json
from pathlib import Path

import numpy as np
import tensorflow as tf

from persistor.cli import main
from persistor.suite.catalogue import cases_of
from tests.planted import seeded, write_fixture
from tests.workspace import placeholder, save_graph


def covered(folder, *words):
    status = main(["coverage", str(folder), "--json", "c.json", *words])
    return status, json.loads(Path("c.json").read_text())


def test_it_tells_what_fixtures_hold_from_what_they_lack(persistor, capsys):
    def build(x):
        return tf.cumsum(tf.math.log(x), axis=-1, reverse=True)

    write_fixture(Path("f/a"), build, x=seeded(2, 3))
    Path("f/broken").mkdir()
    Path("f/broken/frozen_model.pb").write_text("<b>")
    persistor("suite", "Sin", "-o", "f")
    status, report = covered("f", "--html", "c.html")
    found = report["ops"]["Cumsum"]
    assert (status, report["fixtures"]) == (0, 1 + len(cases_of("Sin")))
    assert (found["dtypes"]["held"], "int32" in found["dtypes"]["lacking"]) == (["float32"], True)
    assert "reverse=true" in found["attributes"]["held"]
    assert {"reverse=false", "exclusive=true"} <= set(found["attributes"]["lacking"])
    # The logarithm makes the NaN, so it is seen only by running the graph.
    assert {"NaN", "negative index"} <= set(found["edges"]["held"])
    assert "empty" in found["edges"]["lacking"]
    assert not any(report["ops"]["Sin"][aspect]["lacking"] for aspect in ("dtypes", "edges"))
    assert ("Conv2D" in report["lacking_ops"], list(report["not_counted"])) == (True, ["broken"])
    assert "Cumsum (in 1) lacks" in capsys.readouterr().out
    assert "exclusive=true" in Path("c.html").read_text()


def test_a_model_as_the_target_wants_its_own_dtypes_and_attributes(persistor):
    save_graph("m.pb", lambda: tf.sin(tf.nn.leaky_relu(placeholder(dtype="float64"), 0.25)))
    write_fixture(Path("f/a"), tf.nn.leaky_relu, x=np.float32([1, -1]))
    status, report = covered("f", "--like", "m.pb", "--strict")
    found = report["ops"]["LeakyRelu"]
    assert (status, report["lacking_ops"]) == (1, ["Sin"])
    assert (found["dtypes"]["lacking"], found["attributes"]["lacking"]) == (
        ["float64"],
        ["alpha=0.25"],
    )


def test_published_fixtures_are_counted(persistor, published):
    folder = published / "graphs/Conv3DBackpropInputV2"
    _, report = covered(folder, "--like", str(folder / "NCDHW_VALID_float32"))
    assert "data_format=NCDHW" in report["ops"]["Conv3DBackpropInputV2"]["attributes"]["held"]
    assert (report["lacking_ops"], report["not_counted"]) == ([], {})
