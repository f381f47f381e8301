"""Users' suites, each run by a pytest of its own."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from junitparser import JUnitXml

from persistor import load_fixture
from tests.stored_fixtures import store


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_text(textwrap.dedent(text))


def run(*options, **variables):
    """What went wrong in each test, by name (empty for a pass), and the output."""
    plugins = ["-p", "no:cacheprovider", "-p", "no:hypothesispytest", "--assert=plain"]  # Faster.
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=run.xml", *plugins]
    done = subprocess.run(
        [*command, *options], capture_output=True, text=True, env=os.environ | variables
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    faults = {
        case.name: "".join(f"{type(r).__name__}: {r.message}" for r in case.result)
        for suite in JUnitXml.fromfile("run.xml")
        for case in suite
    }
    assert done.returncode == any(f.startswith(("Failure", "Error")) for f in faults.values())
    return faults, done.stdout


IMPORTER = """
    import pytest

    @pytest.mark.persistor_fixtures({})
    def test_importer(persistor_fixture):
        persistor_fixture.assert_matches({{"y": persistor_fixture.inputs["x"] * 2}})
"""


def test_each_fixture_is_a_test_that_fails_alone():
    right, wrong = ("ops/double", "edited", "broken", "mended"), ("ops/triple", "known")
    for name, y in {**dict.fromkeys(right, 2.0), **dict.fromkeys(wrong, 3.0)}.items():
        store(f"golden/{name}", inputs={"x": [1.0]}, predictions={"y": [y]})
    Path("golden/edited/y.prediction.csv").write_text("2.00000001\n")
    Path("golden/broken/fixture.json").write_text('{"format": 1, "tensors": [')
    write("tests/test_it.py", IMPORTER.format('"../golden", expect="known.txt"'))
    write("tests/known.txt", "known  # triples\nmended\n")
    faults, _ = run("-n", "2")
    assert len(faults) == 6
    assert faults["test_importer[ops/double]"] == ""
    assert "golden 3.0, actual 2.0" in faults["test_importer[ops/triple]"]
    assert "y.prediction.csv was changed" in faults["test_importer[edited]"]
    assert "fixture.json is damaged" in faults["test_importer[broken]"]
    assert faults["test_importer[known]"].startswith(
        "Skipped: tests/known.txt:1 lists this fixture"
    )
    assert faults["test_importer[mended]"].startswith("Failure: [XPASS(strict)]")


def test_known_failures_take_globs_rules_and_pinned_statuses():
    with tf.Graph().as_default() as graph:
        tf.negative(tf.compat.v1.placeholder(tf.float64, name="x"), "y")
    data = graph.as_graph_def().SerializeToString()
    for name in ("glob/wrong", "glob/right", "pinned", "moved", "cured", "other"):
        y = 2.0 if name in ("glob/right", "cured") else 3.0
        store(f"golden/{name}", inputs={"x": [1.0]}, predictions={"y": [y]})
    store("golden/rule", inputs={"x": [1.0]}, predictions={"y": [-1.0]}, graph=data)
    replaying = """
    @pytest.mark.persistor_fixtures("golden/rule", expect="rules.txt")
    def test_replay(persistor_replay):
        persistor_replay(lambda graph, inputs, outputs: {outputs[0]: inputs["x"]})
    """
    write("test_it.py", IMPORTER.format('"golden", expect="known.txt", runtime="mine"') + replaying)
    lines = ["glob/*", "pinned [mine] status=failed", "moved status=unsupported", "op=Neg"]
    write("known.txt", "\n".join([*lines, "cured status=failed", "other [litert]"]))
    write("rules.txt", "op=Neg dtype=float64 status=failed")
    faults, out = run()
    assert {name: fault.partition(":")[0] for name, fault in faults.items()} == {
        **{f"test_importer[{name}]": "Skipped" for name in ("glob/wrong", "pinned", "rule")},
        **{f"test_importer[{name}]": "Failure" for name in ("moved", "cured", "other")},
        "test_importer[glob/right]": "",
        "test_replay[rule]": "Skipped",
    }
    assert "known.txt:3 expects unsupported, not failed" in out and "runtime='litert'" in out


def test_a_test_that_has_no_fixtures_fails_and_stops_no_other():
    Path("empty").mkdir()
    for name, arguments in {"empty": '"empty"', "typo": '"emty"', "bare": ""}.items():
        write(f"test_{name}.py", IMPORTER.format(arguments).replace("importer", name))
    write("test_more.py", "def test_unmarked(persistor_fixture): pass\ndef test_other(): pass")
    faults, _ = run()
    assert "empty holds no fixtures" in faults["test_empty[no fixtures]"]
    assert "Did you mean 'empty'?" in faults["test_typo[no fixtures]"]
    assert "the marker takes one folder" in faults["test_bare[no fixtures]"]
    assert "does not name a folder of fixtures" in faults["test_unmarked"]
    assert faults["test_other"] == ""


def test_a_replay_names_the_op_and_another_tools_fixture_gets_its_graphs_dtypes():
    with tf.Graph().as_default() as graph:
        tf.abs(tf.negative(tf.compat.v1.placeholder(tf.int64, name="x")), "y")
    data = graph.as_graph_def().SerializeToString()
    store("golden/a", inputs={"x": [3]}, predictions={"y": [3]}, graph=data)
    for file in ("fixture.json", "dtypes"):
        Path("golden/a", file).unlink()
    write(
        "test_it.py",
        """
        import pytest

        pytestmark = pytest.mark.persistor_fixtures("golden/a")

        def lazy(graph, inputs, outputs):
            return dict.fromkeys(outputs, -next(iter(inputs.values())))

        def test_dtype(persistor_fixture): assert persistor_fixture.inputs["x"].dtype == "int64"
        def test_wrong(persistor_replay): persistor_replay(lazy)
        def test_raises(persistor_replay): persistor_replay(lambda *_: 1 / 0)
        """,
    )
    faults, _ = run()
    assert faults["test_dtype[a]"] == ""
    assert "First divergence: 'y' (Abs" in faults["test_wrong[a]"]
    assert faults["test_raises[a]"] == "Failure: ZeroDivisionError: division by zero"


REGRESSION = """
    import os, numpy as np, pytest

    Y = float(os.environ.get("Y", 1))

    def test_two(golden):
        golden.check({"y:0": np.float32([Y, 2])}, inputs={"x": [int(os.environ.get("X", 0))]})
        golden.check(np.arange(3), name="counts")

    class TestGroup:
        @pytest.mark.parametrize("word", ["../a", ".._a"])
        def test_word(self, golden, word):
            golden.check({"word": word})
"""
GOLDEN = Path("test_it.golden/test_two")


def stored_bytes():
    return {path: path.read_bytes() for path in GOLDEN.parent.rglob("*") if path.is_file()}


def test_a_golden_fails_when_created_then_guards_until_updated():
    write("test_it.py", REGRESSION)
    faults, _ = run("-n", "2")
    assert all(fault.startswith("Failure") and "was made" in fault for fault in faults.values())
    assert len(list(GOLDEN.parent.glob("*/fixture.json"))) == 4
    before = stored_bytes()

    faults, _ = run(Y="5")
    assert "golden 1.0, actual 5.0" in faults.pop("test_two")
    assert list(faults.values()) == ["", ""]
    assert stored_bytes() == before

    faults, output = run("--golden-update", "-n", "1", Y="5")
    assert not any(faults.values())
    assert [line for line in output.splitlines() if "golden updated" in line] == [
        f"golden updated: {GOLDEN}"
    ]
    np.testing.assert_array_equal(load_fixture(GOLDEN).predictions["y"], [5, 2])


def test_an_update_leaves_values_within_tolerance_and_mends_damage():
    write("test_it.py", REGRESSION)
    assert all(run("--golden-update")[0].values())
    before = stored_bytes()
    (GOLDEN / "y.prediction.csv").write_text("1.00000001\n2\n")
    fault = run(X="1")[0]["test_two"]
    assert "y.prediction.csv was changed" in fault
    assert "input x: 1 of 1 values differ" in fault
    assert not any(run("--golden-update")[0].values())
    assert not any(run("--golden-update", Y="1.00001")[0].values())
    assert stored_bytes() == before


def test_checks_that_could_mislead_fail():
    for name in ("tightened", "loosened", "lost", "gained", "dtype"):
        store(f"test_it.golden/test_{name}", predictions={"a": [1.0], "b": [2.0]})
    store("test_it.golden/test_twice", predictions={"output": [1]})
    write("test_it.golden/test_foreign/notes.txt", "mine")
    write(
        "test_it.py",
        """
        def test_tightened(golden): golden.check({"a": [1.00001], "b": [2.0]}, rtol=0, atol=0)
        def test_loosened(golden): golden.check({"a": [1.4], "b": [2.0]}, atol=0.5)
        def test_lost(golden): golden.check({"a": [1.0]})
        def test_gained(golden): golden.check({"a": [1.0], "b": [2.0], "c": [3.0]})
        def test_dtype(golden): golden.check({"a": [1], "b": [2.0]})
        def test_nothing(golden): golden.check({})
        def test_twice(golden): golden.check([1]), golden.check([2])
        def test_foreign(golden): golden.check([1])
        def test_weak(golden): golden.check([float("nan")])
        """,
    )
    faults, _ = run()
    assert faults.pop("test_loosened") == ""
    expected = {
        "test_tightened": "a: 1 of 1 values differ",
        "test_lost": "b: this tensor is missing",
        "test_gained": "c: the golden has no such tensor",
        "test_dtype": "dtype is int64",
        "test_nothing": "no outputs to check",
        "test_twice": "a different `name=`",
        "test_foreign": "holds files that persistor did not write",
        "test_weak": "every value of the output 'output' is NaN",
    }
    assert {name: text for name, text in faults.items() if expected[name] not in text} == {}


def test_a_suite_that_does_not_use_it_loads_nothing():
    write(
        "test_it.py",
        """
        import sys

        def test_light(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("persistor")
            ours = {name for name in sys.modules if name.startswith("persistor")}
            assert ours == {"persistor", "persistor.pytest_plugin"}
            assert not {"numpy", "tensorflow"} & set(sys.modules)
        """,
    )
    assert run()[0] == {"test_light": ""}


@pytest.mark.parametrize(
    ("home", "options", "value"),
    [
        ("conftest.py", ("--golden-update", "all"), "all"),
        ("suite/deep/conftest.py", (), "none"),
        ("other_plugin.py", ("-p", "other_plugin", "--golden-update=all"), "all"),
    ],
)
def test_a_suites_own_fixture_and_option_of_the_same_name_win(home, options, value):
    write(
        home,
        """
        import pytest

        def pytest_addoption(parser):
            parser.addoption("--golden-update", default="none")

        @pytest.fixture(name="golden")
        def mine(request):
            return request.config.getoption("--golden-update")
        """,
    )
    write("suite/deep/test_it.py", f"def test_mine(golden): assert golden == {value!r}")
    assert run(*options)[0] == {"test_mine": ""}


def test_inputs_are_held_as_tightly_as_the_check_asks_and_keep_their_own_dtype():
    write(
        "test_it.py",
        """
        import os
        X = float(os.environ.get("X", 1))
        def test_exact(golden): golden.check([2.0], inputs=[X], rtol=0, atol=0)
        def test_one_name(golden): golden.check({"x": [0.5]}, inputs={"x": [3]})
        """,
    )
    run()
    faults, _ = run(X="1.000001")
    assert "input input: 1 of 1 values differ" in faults["test_exact"]
    assert faults["test_one_name"] == ""


def test_running_a_failed_test_again_does_not_pass_a_golden_that_was_missing():
    write(
        "test_it.py",
        """
        attempts = []

        def test_new(golden): golden.check([1.0])

        def test_new_and_flaky(golden):
            golden.check([1.0])
            attempts.append(1)
            assert len(attempts) > 1
        """,
    )
    faults, out = run("--reruns", "1")
    assert "2 failed" in out and all("Nothing was compared" in f for f in faults.values())
    assert not any(run("--reruns", "1")[0].values())


def test_ids_that_differ_only_in_case_get_their_own_folders_and_old_goldens_are_found():
    store("test_it.golden/test_word[Old]", predictions={"output": "Old"})
    write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.parametrize("word", ["a", "A", "Old", "old"])
        def test_word(golden, word): golden.check(word)

        def test_names(golden): golden.check([1], name="n"), golden.check([2], name="N")
        """,
    )
    assert [name for name, fault in run()[0].items() if not fault] == ["test_word[Old]"]
    folders = [path.parent.name for path in Path("test_it.golden").glob("*/fixture.json")]
    assert len({name.lower() for name in folders}) == len(folders) == 6
    assert not any(run()[0].values())


@pytest.mark.parametrize("place", ["arguments", "environment", "configuration"])
def test_the_update_option_may_stand_in_a_file_of_arguments(place):
    store("test_it.golden/test_it", predictions={"output": [1]})
    write("test_it.py", "def test_it(golden): golden.check([2])")
    write("options.txt", "--golden-update\ntest_it.py\n")
    write("pytest.ini", "[pytest]\n" + "addopts = @options.txt" * (place == "configuration"))
    variables = {"PYTEST_ADDOPTS": "@options.txt"} if place == "environment" else {}
    assert run(*["@options.txt"] * (place == "arguments"), **variables)[0] == {"test_it": ""}
    assert load_fixture("test_it.golden/test_it").predictions["output"] == [2]


def test_a_run_fails_if_every_pass_of_an_importer_is_folded():
    with tf.Graph().as_default() as graph:
        tf.negative(tf.compat.v1.placeholder(tf.float64, name="x"), "y")
    data = graph.as_graph_def().SerializeToString()
    for name, x in (("a", 1.0), ("b", 2.0)):
        store(f"golden/{name}", inputs={"x": [x]}, predictions={"y": [-x]}, graph=data)
    write(
        "test_it.py",
        """
        import pytest
        from persistor.runtimes import Folded

        pytestmark = pytest.mark.persistor_fixtures("golden")

        def test_all(persistor_replay):
            persistor_replay(lambda _, fed, __: Folded({"y": -fed["x"]}))

        def test_some(persistor_replay):
            persistor_replay(lambda _, f, __: (Folded if f["x"] > 1 else dict)({"y": -f["x"]}))
        """,
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-n1"], capture_output=True, text=True)
    assert (done.returncode, "4 passed" in done.stdout) == (1, True), done.stdout
    assert re.findall(
        r"ERROR (\S+): the importer computed nothing: every passing fixture was constant-folded",
        done.stdout,
    ) == ["test_it.py::test_all"]
