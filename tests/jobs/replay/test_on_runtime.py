"""`replay --runtime` with plugged-in importers."""

import numpy as np
import pytest
import tensorflow as tf

from persistor.jobs.replay.worker import replay_here
from tests import faulty_importer
from tests.planted import importer, seeded, write_fixture


def suite(root, *ops):
    for op in ops:
        write_fixture(root / op, getattr(tf.math, op), x=seeded(3))
    return root


def test_each_kind_of_fault_has_its_status_and_costs_one_fixture(persistor, tmp_path):
    root, picky = suite(tmp_path / "suite", "cos", "erf", "exp", "sin", "tan"), importer("picky")
    outcome = persistor("replay", root, "--runtime", picky, "--runtime", "tensorflow")
    mine = {result["name"]: result for result in outcome.results if result["runtime"] == picky}
    assert {name: result["status"] for name, result in mine.items()} == {
        "cos": "passed", "erf": "unsupported", "exp": "error", "sin": "failed", "tan": "error",
    }  # fmt: skip
    assert mine["erf"]["unsupported_ops"] == ["Erf"]
    assert "faulty_importer.py:" in mine["exp"]["message"] and "SIGSEGV" in mine["tan"]["message"]
    rows = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert {"sin failed: Sin passed", "Erf 1 unsupported 1 passed"} <= set(rows)
    assert outcome.status == 1


def test_known_failures_pass_and_new_or_cured_ones_do_not(persistor, tmp_path):
    root, known = suite(tmp_path / "suite", "cos", "erf"), tmp_path / "known.txt"
    words = ("replay", root, "--runtime", importer("picky"), "--expect", known)
    known.write_text("erf [litert]\n")
    assert persistor(*words).status == 1
    known.write_text("erf  # not yet\n")
    outcome = persistor(*words)
    assert outcome.status == 0 and outcome["erf"]["expected_failure"]
    outcome = persistor("replay", root, "--expect", known)
    assert outcome.status == 1
    assert "it passes now, but known.txt:1 lists it" in outcome.out


def test_runtime_may_say_that_it_computed_nothing(tmp_path):
    folder = write_fixture(tmp_path / "case", lambda: tf.sin(tf.constant(seeded(3))))
    runtime = faulty_importer.Folding().run
    assert replay_here("case", folder, runtime, lift=False).folded
    assert replay_here("case", folder, runtime).folded is False


@pytest.mark.parametrize(
    ("runtime", "status", "words"),
    [
        (faulty_importer.gives_a_list, "error", "must give a dict of arrays by name"),
        (lambda graph, inputs, outputs: {}, "failed", "Sin: missing"),
        (lambda g, inputs, o: {"Sin:0": np.sin(inputs["x"], dtype=float)}, "failed", "float64"),
    ],
)
def test_answer_is_held_to_the_protocol(tmp_path, runtime, status, words):
    result = replay_here("sin", suite(tmp_path, "sin") / "sin", runtime)
    assert result.status == status and words in result.message
    assert (result.first_divergence is not None) == (status == "failed")


def test_runtime_gets_channels_first_as_it_is(published):
    seen = []

    def runtime(graph, inputs, outputs):
        seen.append(graph)
        raise NotImplementedError

    replay_here("case", published / "graphs/Conv3DBackpropInputV2/NCDHW_VALID_float32", runtime)
    [conv] = [node for node in seen[0].node if node.op == "Conv3DBackpropInputV2"]
    assert conv.attr["data_format"].s == b"NCDHW"
    assert not any(node.op == "Transpose" for graph in seen for node in graph.node)
