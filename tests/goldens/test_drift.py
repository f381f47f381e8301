"""Values that moved must wait for --accept, whatever else is stale."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from tests.workspace import COMMAND, manifest, placeholder, save_dense, save_graph, tree, write

BUILDER = """
import pathlib, tensorflow as tf
def build():
    @tf.function(input_signature=[tf.TensorSpec([5]), tf.TensorSpec([5])])
    def f(a, b):
        return {"y": tf.sin(a) * 1.0, "z": tf.cos(b) * 2.0}
    return f
"""
INPUTS = "inputs: {a: {random: normal}, b: {random: normal}}"
ENTRY = f"name: m, builder: b.py:build, {INPUTS}"
RECORD = Path("golden/m/fixture.json")


def replace_in(path, old, new):
    assert old.encode() in Path(path).read_bytes()
    Path(path).write_bytes(Path(path).read_bytes().replace(old.encode(), new.encode()))


@pytest.fixture
def drifted(persistor):
    """A golden as an older TensorFlow, with another sine, would have left it."""
    write("b.py", BUILDER.replace("tf.sin", "tf.tanh"))
    manifest(ENTRY)
    persistor("generate", "--golden", "old")
    write("b.py", BUILDER)
    persistor("generate")
    record, old = (json.loads(p.read_text()) for p in (RECORD, Path("old/m/fixture.json")))
    file = "y.prediction.csv"
    Path("golden/m", file).write_bytes(Path("old/m", file).read_bytes())
    record["files"][file] = old["files"][file]
    record["environment"]["libraries"]["tensorflow"] = "2.0.0"
    RECORD.write_text(json.dumps(record, indent=2))


@pytest.mark.parametrize(
    "unrelated",
    [
        lambda: manifest(ENTRY + ", store_graph: false"),
        lambda: manifest(ENTRY + ", outputs: [y], intermediates: true"),
        lambda: manifest(ENTRY.replace("b: {random: normal", "b: {random: uniform")),
        lambda: replace_in("b.py", "\n", "\r\n"),
        lambda: replace_in("b.py", "2.0}", "3.0}  # Another z."),
        lambda: replace_in(RECORD, '  "repairs"', '<<<<<<< HEAD\n  "repairs"'),
        lambda: Path("golden/m/frozen_model.pb").unlink(),
        lambda: Path("golden/m/y.prediction.csv").unlink(),
        lambda: replace_in("golden/m/y.prediction.csv", "\n", "\r\n"),
    ],
    ids=[
        "graph",
        "outputs",
        "other_input",
        "crlf",
        "other_output",
        "conflict",
        "no_graph",
        "no_values",
        "crlf_golden",
    ],
)
def test_drift_waits_for_accept_whatever_else_is_stale(persistor, drifted, unrelated):
    unrelated()
    before = tree("golden")
    outcome = persistor("generate")
    assert (outcome.status, outcome.statuses, tree("golden")) == (1, {"m": "failed"}, before)
    assert f"tensorflow 2.0.0 is now {tf.__version__}" in outcome.out
    assert [tensor["name"] for tensor in outcome["m"]["tensors"]] == ["y"]
    assert persistor("generate", "--accept").statuses == {"m": "updated"}
    fixture = load_fixture("golden/m")
    np.testing.assert_allclose(fixture.predictions["y"], np.sin(fixture.inputs["a"]), atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda: replace_in("b.py", "1.0", "4.0"),
        lambda: manifest(ENTRY + ", seed: 3"),
        lambda: manifest(ENTRY.replace("a: {random: normal", "a: {random: uniform")),
    ],
    ids=["model", "seed", "input"],
)
def test_a_change_that_explains_the_values_updates_them(persistor, drifted, change):
    change()
    assert persistor("generate").statuses == {"m": "updated"}


def test_swapped_operands_are_a_change_although_the_fingerprint_is_the_same(persistor):
    manifest("name: m, model: m.pb")
    for names, status in (("ab", "created"), ("ba", "updated")):
        save_graph("m.pb", lambda n=names: placeholder(name=n[0]) - placeholder(name=n[1]))
        assert persistor("generate").statuses == {"m": status}


def test_an_imported_module_makes_a_golden_stale(persistor):
    write("b.py", "from scale import SCALE" + BUILDER.replace("2.0", "SCALE"))
    write("scale.py", "SCALE = 2.0")
    manifest(ENTRY)
    persistor("generate")
    write("scale.py", "SCALE = 30.0")
    assert "the model changed (scale.py)" in persistor("generate")["m"]["message"]


def test_no_tolerance_on_the_command_line_overwrites_a_protected_golden(persistor, drifted):
    replace_in(RECORD, '  "repairs"', '<<<<<<< HEAD\n  "repairs"')
    before = tree("golden")
    assert persistor("generate", "--rtol", "1").status == 2
    assert persistor("generate", "--force", "--rtol", "1", "--atol", "1").status == 1
    assert tree("golden") == before


def test_a_model_that_is_replaced_during_the_run_is_not_stored(persistor):
    write("b.py", BUILDER + "pathlib.Path('weights').write_text('new')")
    write("weights", "old")
    manifest(ENTRY + ", depends: weights")
    assert "weights changed during the run" in persistor("generate")["m"]["message"]
    assert not RECORD.exists()


def interrupt(words, is_due):
    with subprocess.Popen([*COMMAND, *words.split()], stdout=subprocess.DEVNULL) as process:
        while not is_due():
            assert process.poll() is None
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM


def test_an_interrupted_run_reports_a_golden_whose_worker_had_not_answered_yet(persistor):
    hang = "import time\nfrom persistor.fixtures.store import Store\nput = Store.put\n"
    write("b.py", hang + "Store.put = lambda *a: (put(*a), time.sleep(300))" + BUILDER)
    manifest(ENTRY, ENTRY.replace("name: m", "name: later"))
    interrupt("generate -j 1 --json r.json", RECORD.exists)
    results = json.loads(Path("r.json").read_text())["results"]
    assert [(r["name"], r["status"]) for r in results] == [("m", "created"), ("later", "error")]


def test_an_interrupted_replay_counts_each_runtime(persistor):
    save_dense()
    manifest("name: m, model: dense.pb")
    persistor("generate")
    write(
        "slow.py", "import time\ndef run(*_):\n  time.sleep(1), open('began', 'w'), time.sleep(300)"
    )
    words = "replay golden -j 1 --runtime tensorflow,slow.py:run --junit r.xml"
    interrupt(words, Path("began").exists)
    root = ElementTree.parse("r.xml").getroot()
    assert (root.get("tests"), root.get("errors"), root.get("skipped")) == ("2", "1", None)
