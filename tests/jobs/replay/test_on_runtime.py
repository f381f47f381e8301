"""`replay --runtime` with plugged-in importers."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from junitparser import JUnitXml

from persistor.divergence.verdict import replay_here
from persistor.jobs import JobOptions, replay
from persistor.models import replayable
from persistor.reports.wording import explanation
from persistor.runtimes import preparing
from persistor.runtimes.registry import find_runtime, load_runtime
from persistor.workers.tasks import Task
from tests import faulty_importer
from tests.planted import importer, seeded, write_fixture


def suite(root, *ops):
    for op in ops:
        write_fixture(root / op, getattr(tf.math, op), x=seeded(3))
    return root


def test_each_kind_of_fault_has_its_status_and_costs_one_fixture(persistor, tmp_path):
    root, picky = suite(tmp_path / "suite", "cos", "erf", "exp", "sin", "tan"), importer("picky")
    outcome = persistor("replay", root, "--runtime", picky, "--runtime", "tensorflow")
    mine = {
        result["name"]: result
        for result in outcome.results
        if result["runtime"] == "faulty_importer.py:picky"
    }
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
    assert "this fixture passes now, but known.txt:1 lists it" in outcome.out


def test_runtime_may_say_that_it_computed_nothing(tmp_path):
    folder = write_fixture(tmp_path / "case", lambda: tf.sin(tf.constant(seeded(3))))
    runtime = faulty_importer.Folding().run
    assert replay_here("case", folder, runtime, lift=False).folded
    assert replay_here("case", folder, runtime).folded is False


@pytest.mark.parametrize(
    ("runtime", "status", "words"),
    [
        (faulty_importer.gives_a_list, "error", "must return a dict of arrays by name"),
        (lambda graph, inputs, outputs: {}, "failed", "Sin: this tensor is missing"),
        (lambda g, inputs, o: {"Sin:0": np.sin(inputs["x"], dtype=float)}, "failed", "float64"),
    ],
)
def test_answer_must_follow_the_protocol(tmp_path, runtime, status, words):
    result = replay_here("sin", suite(tmp_path, "sin") / "sin", runtime)
    assert result.status == status and words in explanation(result)
    assert (result.first_faulty_op is not None) == (status == "failed")


def test_runtime_gets_channels_first_as_it_is(published):
    seen = []

    def runtime(graph, inputs, outputs):
        seen.append(graph)
        raise NotImplementedError

    replay_here("case", published / "graphs/Conv3DBackpropInputV2/NCDHW_VALID_float32", runtime)
    [conv] = [node for node in seen[0].node if node.op == "Conv3DBackpropInputV2"]
    assert conv.attr["data_format"].s == b"NCDHW"
    assert not any(node.op == "Transpose" for graph in seen for node in graph.node)


def test_runtime_whose_passes_are_all_folded_fails_the_run(persistor, tmp_path):
    write_fixture(tmp_path / "suite/constant", lambda: tf.sin(tf.constant(seeded(3))))
    folding = importer("Folding")
    words = ("replay", "suite", "-j1", "--no-lift", "--runtime", f"{folding},{importer('sound')}")
    run = persistor(*words, "--junit", "junit.xml")
    [error] = [result for result in run.results if result["status"] != "passed"]
    assert run.status == 1 and error["runtime"].endswith(":Folding")
    assert "every pass (1) was folded" in error["message"]
    assert JUnitXml.fromfile("junit.xml").errors == 1
    suite(tmp_path / "suite", "cos")
    assert persistor(*words).status == 0


def test_replay_and_its_search_run_on_dask(persistor, tmp_path, cluster):
    write_fixture(tmp_path / "suite/wrong", lambda x: tf.cos(tf.sin(x)), x=seeded(3))
    write_fixture(tmp_path / "suite/crash", lambda x: tf.cos(tf.tan(x)), x=seeded(3))
    root = suite(tmp_path / "suite", "cos")
    run = persistor("replay", root, "--runtime", importer("picky"), "--scheduler", cluster)
    assert run.statuses == {"cos": "passed", "crash": "error", "wrong": "failed"}
    assert [run[name]["first_divergence"]["op"] for name in ("crash", "wrong")] == ["Tan", "Sin"]


def run_in_this_process(steps, execution):
    for step in steps:
        is_task = isinstance(step, Task)
        yield from run_in_this_process(step.then(step.work()), execution) if is_task else [step]


@pytest.mark.parametrize("all_ops", [False, True])
@pytest.mark.parametrize("divisor", ["fed", "constant"])
def test_one_op_mismatch_is_loaded_prepared_and_converted_once(
    tmp_path, monkeypatch, divisor, all_ops
):
    def build(x, y=2):
        return tf.identity(tf.raw_ops.FloorDiv(x=x, y=y))

    inputs = {"y": np.int32([2, 2])} if divisor == "fed" else {}
    folder = write_fixture(tmp_path / "case", build, x=np.int32([-7, 7]), **inputs)
    calls = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or function(*a, **k))

    count(replayable, "load_replayable")
    count(type(load_runtime(find_runtime("onnxruntime"))), "convert")
    count(preparing, "prepare")
    monkeypatch.setattr(replay, "run_tasks", run_in_this_process)
    job = replay.ReplayJob(folder, ["onnxruntime"], JobOptions(all_ops=all_ops))
    [result] = job.run(print, strict=False)
    assert (result.status, result.searched_all_ops) == ("failed", all_ops)
    assert [(op.op, op.confirmed) for op in result.faulty_ops] == [("FloorDiv", True)]
    assert calls == {"load_replayable": 1, "prepare": 1, "convert": 1}
