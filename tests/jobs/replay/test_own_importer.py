"""An importer's file, `--baseline` and `--debug`, through the command."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.planted import seeded, write_fixture
from tests.workspace import write

IMPORTER = """
    import os, pathlib
    import numpy as np

    KERNELS = {"Sin": np.sin, "Cos": np.cos, "Identity": np.copy}

    def run(graph, inputs, outputs):
        print("acme is converting")
        wrong, values = pathlib.Path("wrong").read_text().split(), dict(inputs)
        for node in (node for node in graph.node if node.name not in inputs):
            if node.op == "Tan":
                os._exit(3)
            if node.op == "Exp":
                try:
                    {}[os.environ.get("ACME_CODE", "alpha")]
                except KeyError as error:
                    raise RuntimeError("conversion failed") from error
            if node.op == "ArgMax":
                return {node.name: values["x"].argmax(0).astype(np.int32)}
            if node.op != "Const":
                kernel = KERNELS.get(node.op, np.copy)
                values[node.name] = kernel(values[node.input[0]]) + (node.op in wrong)
        return {name: values[name] for name in outputs}
"""


@pytest.fixture(autouse=True)
def _importer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("acme/importer.py", IMPORTER)
    write("wrong", "")


def fixtures(*ops):
    for op in ops:
        write_fixture(Path("suite", op).absolute(), getattr(tf.math, op), x=seeded(3))


def describe(keys):
    write("acme/importer.yaml", "").write_text(f"name: acme\nfunction: importer.py:run\n{keys}")
    return "replay", "suite", "-j1", "--runtime", "acme/importer.yaml"


def test_only_fixtures_within_the_claims_decide(persistor):
    fixtures("sin", "argmax", "erf", "tan")
    write_fixture(Path("suite/double").absolute(), tf.sin, x=np.float64([1, 2]))
    words = describe("ops: [Sin, ArgMax]\ndtypes: [float32]\nnarrowed: {int64: int32}")
    run = persistor(*words, "--write-expect", "known.txt", "--markdown", "summary.md")
    assert run.status == 0
    outside = {r["name"]: r.get("outside_claims") for r in run.results}
    assert outside == {
        "argmax": None, "sin": None, "erf": ["Erf"], "tan": ["Tan"], "double": ["float64"]
    }  # fmt: skip
    assert (run["erf"]["status"], run["tan"]["status"]) == ("failed", "error")
    assert run["argmax"]["adaptations"] == ["the runtime computes int64 in int32"]
    assert "acme passes 2 of 2 cases within its claims (100%)" in run.out
    assert "it passes 1 of 3, and gives wrong values for 1" in run.out
    assert "`acme` passes 2 of 2 cases within its claims" in Path("summary.md").read_text()
    assert "[acme]" not in Path("known.txt").read_text()


def test_run_with_nothing_claimed_fails(persistor):
    fixtures("sin")
    run = persistor(*describe("ops: [Cos, Sinn]"))
    assert "claims the op 'Sinn', which no fixture has. Did you mean 'Sin'?" in run.err
    assert "'Cos'" not in run.err
    assert run.status == 1 and "no fixture is within the importer's claims" in run.out


def test_variable_is_passed_on_and_hidden_and_the_cause_is_kept(persistor, monkeypatch):
    fixtures("exp")
    monkeypatch.setenv("ACME_CODE", "q7w8e9")
    run = persistor(*describe("env: [ACME_CODE]"))
    assert "RuntimeError: conversion failed. Caused by KeyError: '<hidden>'" in run.out
    assert "q7w8e9" not in run.text + json.dumps(run.results)


def test_baseline_fails_only_for_a_regression(persistor):
    fixtures("sin", "cos", "erf")
    words = describe("")
    write("wrong", "Sin")
    assert persistor(*words, "--json", "old.json").status == 1
    fixtures("sqrt")
    for wrong, status, trends in [
        ("", 0, {"sin": "fixed", "sqrt": "new"}),
        ("Sin Cos", 1, {"cos": "regressed", "sqrt": "new"}),
    ]:
        write("wrong", wrong)
        run = persistor(*words, "--baseline", "old.json")
        assert run.status == status
        assert {r["name"]: r["baseline"] for r in run.results if "baseline" in r} == trends
    assert "Since the baseline: 0 fixed, 1 regressed, 1 new and failing." in run.out


@pytest.mark.parametrize(
    ("before", "status"), [({"status": "failed"}, 0), ({"status": "unsupported"}, 1)]
)
def test_baseline_of_one_fixture_from_the_last_release_is_read(persistor, before, status):
    fixtures("erf")
    old = {"name": ".", "runtime": "cmd:python serve.py", "tensors": [], **before}
    write("old.json", json.dumps({"version": 1, "results": [old]}))
    words = ("replay", "suite/erf", "--runtime", "acme/importer.py:run", "--baseline", "old.json")
    assert persistor(*words).status == status


@pytest.mark.parametrize(
    "content", ["", "[]", '{"results": [{"name": "x", "status": "passed", "runtime": "acme"}]}']
)
def test_baseline_that_cannot_show_a_regression_is_refused(persistor, content):
    fixtures("sin")
    write("old.json", content)
    run = persistor(*describe(""), "--baseline", "old.json")
    assert run.status == 2 and "old.json" in run.err


def kept_folder(run):
    return Path(re.search(r"files are kept in (.*)", run.err)[1])


def test_debug_shows_a_functions_output_and_traceback(persistor):
    fixtures("exp")
    run = persistor(*describe(""), "--debug")
    assert run.statuses == {"exp": "error"}
    assert run.err.count("acme is converting") == 1
    assert 'importer.py", line' in run.err and "KeyError: 'alpha'" in run.err
    assert np.array_equal(np.load(kept_folder(run) / "exp/run0/0.npy"), seeded(3))
    shutil.rmtree(kept_folder(run))


def test_debug_keeps_a_request_that_the_command_can_be_given_again(persistor):
    fixtures("sin")
    write(
        "acme/serve.py",
        """
        import json, sys, numpy as np
        for request in map(json.loads, sys.stdin):
            np.save(request["outputs"][0]["file"], np.sin(np.load(request["inputs"]["x"])))
            print(json.dumps({"status": "ok"}), flush=True)
        """,
    )
    write("acme/importer.yaml", f"name: acme\ncommand: {sys.executable} serve.py")
    run = persistor("replay", "suite", "--runtime", "acme/importer.yaml", "--debug")
    assert run.status == 0
    request = (kept_folder(run) / "sin/run0/request.json").read_text()
    assert Path(json.loads(request)["graph"]).is_file()
    command = [sys.executable, "acme/serve.py"]
    assert "ok" in subprocess.check_output(command, input=request, text=True, timeout=60)
    shutil.rmtree(kept_folder(run))


def test_pytest_goes_by_the_importers_name_and_claims(tmp_path):
    fixtures("sin", "cos", "erf")
    describe("ops: [Sin, Cos]")
    write("wrong", "Sin")
    write("known.txt", "sin [acme] op=Sin status=failed")
    write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.persistor_fixtures("suite", expect="known.txt")
        def test_it(persistor_replay):
            persistor_replay("acme/importer.yaml")
        """,
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    out = subprocess.run(command, capture_output=True, text=True, timeout=600).stdout
    assert "1 passed, 1 skipped, 1 xfailed" in out
