"""Runs each reproduce.py in a process that cannot import persistor."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from persistor.divergence.bug_report import write_report
from persistor.divergence.listing import PythonWriter, normalised
from persistor.divergence.reduction import reduce_fixture, unreduced
from persistor.divergence.verdict import Replay
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store
from persistor.graphdef.graph import Graph
from persistor.graphdef.tensorflow import GraphDef
from persistor.results import ResultKey
from persistor.runtimes.registry import find_runtime, load_runtime, shipped_program
from persistor.suite.random_graphs import DTYPES, random_graph
from tests.planted import make_fixture, seeded
from tests.shipped import installed
from tests.workspace import write

# It imports TensorFlow once, and forks for each script.
SERVER = """
import json, os, runpy, signal, sys
sys.modules["persistor"] = None
import tensorflow
for line in sys.stdin:
    folder, missing, arguments = json.loads(line)
    if not os.fork():
        signal.alarm(300)
        os.chdir(folder)
        log = os.open("../log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1), os.dup2(log, 2)
        sys.modules.update(dict.fromkeys(missing))
        sys.argv[1:] = arguments
        status = runpy.run_path("reproduce.py")["main"]()
        sys.stdout.flush()
        os._exit(10 + status)
    print(os.waitstatus_to_exitcode(os.wait()[1]) - 10, flush=True)
"""
IMPORTER = """
    import json, sys
    import numpy as np

    def run(graph, inputs, outputs):
        [x] = inputs.values()
        return {name: -np.abs(x) if name.lower() == "neg" else x for name in outputs}

    if __name__ == "__main__":
        for request in map(json.loads, sys.stdin):
            inputs = {name: np.load(file) for name, file in request["inputs"].items()}
            for output in request["outputs"]:
                np.save(output["file"], run(None, inputs, [output["name"]])[output["name"]])
            print(json.dumps({"status": "ok"}), flush=True)
"""


@pytest.fixture(scope="module")
def run_script():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-I", "-c", SERVER], **pipes) as server:

        def run(folder, *arguments, missing=()):
            print(json.dumps([str(folder), missing, arguments]), file=server.stdin, flush=True)
            return int(server.stdout.readline()), (folder.parent / "log").read_text()

        yield run


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(runtime, fixture, name="bug", *, is_reduced=True):
    spec = find_runtime(installed(runtime) if runtime in ("tfjs", "dl4j") else runtime)
    replay = Replay.of(fixture, load_runtime(spec))
    small = reduce_fixture(replay, ResultKey(name, runtime)) if is_reduced else unreduced(replay)
    write_report(Store(Path.cwd()), name, small, spec, Provenance())
    return Path.cwd() / name


def text_in(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file()).decode("l1")


def tile_of_transpose(x):
    return tf.tile(tf.sigmoid(tf.abs(tf.tanh(tf.nn.elu(tf.transpose(x, [2, 0, 1]))))), [1, 2, 1])


@pytest.mark.parametrize(
    ("runtime", "library", "build", "ops"),
    [
        ("openvino", "openvino", tile_of_transpose, 2),
        ("litert", "ai_edge_litert", lambda x: seeded(6, 5, 4) - tf.transpose(tf.sin(x)), 2),
    ],
)
def test_real_bug_is_shown_without_persistor(run_script, runtime, library, build, ops):
    folder = report(runtime, make_fixture(build, x=seeded(4, 5, 6)))
    assert (folder / "reproduce.py").read_text().count("tf.raw_ops.") == 1 + ops
    status, output = run_script(folder)
    assert status == 1 and "the outputs differ" in output and tf.__version__ in output
    assert run_script(folder, missing=[library])[0] == 2


@pytest.mark.parametrize(
    "runtime", ["onnxruntime", "openvino", "litert", "opencv", "xla", "tfjs", "dl4j"]
)
def test_script_passes_where_the_runtime_is_right(run_script, runtime):
    def build(x):
        return tf.nn.relu(tf.nn.conv2d(x, seeded(3, 3, 3, 8), 1, "SAME")), tf.tanh(x)

    later = [{"x": seeded(2, 4, 5, 3, seed=1)}]
    fixture = make_fixture(build, any_batch=True, later=later, x=seeded(1, 4, 5, 3))
    folder = report(runtime, fixture, is_reduced=False)
    assert str(Path.home()) + os.sep not in text_in(folder)
    if runtime in ("tfjs", "dl4j"):
        assert run_script(folder)[0] == 2
        built = "node_modules" if runtime == "tfjs" else "target"
        (folder / runtime / built).symlink_to(shipped_program(runtime).home / built)
    status, output = run_script(folder)
    assert status == 0 and "Run 1" in output, output


def added_to_a_variable(x):
    storage = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[3], shared_name="v")
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=storage, value=seeded(3))]):
        handle = tf.identity(storage)
    with tf.control_dependencies([tf.raw_ops.AssignAddVariableOp(resource=handle, value=x)]):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)


def looked_up(x):
    table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
    keys, values = [b"a", b"b"], np.int64([30, 50])
    with tf.control_dependencies(
        [tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values)]
    ):
        return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=x, default_value=np.int64(-1))


@pytest.mark.parametrize(
    ("runtime", "build", "x"),
    [
        ("onnxruntime", looked_up, np.array([b"b", b"c", b"a"], object)),
        ("xla", added_to_a_variable, seeded(3)),
    ],
)
def test_script_has_the_workarounds_of_the_runtime(run_script, runtime, build, x):
    status, output = run_script(report(runtime, make_fixture(build, x=x), is_reduced=False))
    assert status == 0, output


@pytest.mark.parametrize("runtime", ["mine.py:run", f"cmd:{sys.executable} mine.py"])
def test_script_fails_until_the_importer_is_fixed(run_script, runtime):
    write("mine.py", IMPORTER)
    folder = report(runtime, make_fixture(tf.negative, x=seeded(3, 4)))
    assert run_script(folder)[0] == 1
    write("mine.py", IMPORTER.replace("-np.abs(x)", "-x"))
    assert run_script(folder)[0] == 0
    write("mine.py", IMPORTER.replace("json, sys", "json, sys, absent_library"))
    assert run_script(folder)[0] == 2
    assert str(Path.cwd()) not in text_in(folder) and sys.executable not in text_in(folder)


def test_a_large_output_does_not_hide_a_wrong_small_one(run_script):
    write("mine.py", IMPORTER.replace("else x for", "else x * np.float32(1e6) for"))
    fixture = make_fixture(lambda x: [x * 1e6, tf.negative(x)], x=seeded(3, 4))
    assert run_script(report("mine.py:run", fixture, is_reduced=False))[0] == 1


def test_secrets_stay_out_of_the_report(run_script, monkeypatch):
    monkeypatch.setenv("ACME_LICENCE", "licence-value")
    write("mine.py", IMPORTER)
    command = f"{sys.executable} mine.py --token token-value"
    write("importer.yaml", f"name: acme\ncommand: {command}\nenv: [ACME_LICENCE]\n")
    folder = report("importer.yaml", make_fixture(tf.negative, x=seeded(3, 4)))
    assert "-value" not in text_in(folder) and "ACME_LICENCE" in text_in(folder)
    status, output = run_script(folder)
    assert status == 2 and "pass the importer's command" in output
    assert run_script(folder, sys.executable, str(Path("mine.py").absolute()))[0] == 1


def test_text_of_the_graph_stays_text_and_a_loop_is_read_from_the_file(run_script):
    text = "\"\"\"'''\\\n{{ 1 }} ï"
    plain = make_fixture(lambda x: tf.strings.join([x, text], text), x=np.array([b"\xff'"], object))
    folder = report("xla", plain, is_reduced=False)
    script = {"__name__": "script", "__file__": "reproduce.py"}
    exec((folder / "reproduce.py").read_text(encoding="utf-8"), script)
    [[joined]] = script["on_tensorflow"](script["build_graph"]())
    assert joined.tolist() == [b"\xff'" + 2 * text.encode()]

    def loop(x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.cos(y)), [0, x])[1]

    shutil.rmtree(folder)
    folder = report("xla", make_fixture(loop, x=seeded(3)), is_reduced=False)
    status, output = run_script(folder)
    assert status == 0, output
    assert "= Cos(" in (folder / "graph.txt").read_text()


@pytest.mark.parametrize("number", range(12))
def test_statements_build_exactly_the_graph(number):
    graph = normalised(Graph(GraphDef.FromString(random_graph(0, number, dtypes=DTYPES).graph())))
    writer = PythonWriter()
    with tf.Graph().as_default() as rebuilt:
        exec("\n".join(writer.statements(graph)), {"tf": tf, "np": np, "VALUES": writer.large})
    assert normalised(Graph(rebuilt.as_graph_def())).nodes == graph.nodes
