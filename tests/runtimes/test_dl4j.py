"""The real ND4J: behind `--runtime dl4j`, and reading the fixture format in its own Java test."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from persistor import load_fixture
from persistor.execution import NodeError
from persistor.fixtures.encodings import BASE64
from persistor.graphdef.graph import Graph
from persistor.processes import Command
from persistor.runtimes import CommandError, UnsupportedError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.cmd import CommandSession, stop_all
from persistor.runtimes.dl4j import BACKEND, PROGRAM
from persistor.runtimes.interface import ModelFile, run_once
from persistor.runtimes.preparing import prepare
from persistor.tensors import STRING, is_bfloat16
from tests.planted import write_fixture
from tests.runtimes.graphs import subgraph_of
from tests.shipped import installed

GOLDEN = Path(__file__).parents[2] / "golden"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture(scope="module")
def dl4j():
    yield installed("dl4j")
    stop_all()


def answer(build, **inputs):
    with tf.Graph().as_default() as graph:
        fed = [
            tf.compat.v1.placeholder(tf.string if v.dtype == STRING else v.dtype, v.shape, name)
            for name, v in inputs.items()
        ]
        output = build(*fed).name.removesuffix(":0")
    given = run_once(BACKEND, prepare(Graph(graph.as_graph_def()), inputs, [output]))
    return given.arrays[output], given.notes


def extremes(dtype):
    limits = ml_dtypes.finfo(dtype)
    values = [limits.min, limits.max, limits.tiny, limits.smallest_subnormal, 1 + limits.eps]
    return np.array([*values, -0.0, np.inf, -np.inf, np.nan], dtype)


def same_bits(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype == STRING:
        return actual.tolist() == expected.tolist()
    return actual.tobytes() == expected.tobytes()


def test_every_kind_of_tensor_goes_there_and_back(dl4j):
    kinds = [
        *(np.array([[np.iinfo(d).min, 1, np.iinfo(d).max]], d) for d in INTEGERS),
        *map(extremes, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)),
        *(np.array(np.iinfo(d).max, d) for d in INTEGERS),
        *(np.array(1.1, d) for d in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64, bool)),
        *(np.zeros((2, 0, 3), d) for d in (np.float32, ml_dtypes.bfloat16, np.int64, bool)),
        np.array([[True], [False]]),
        np.array([["é".encode(), b""], [b"a\nb\0", b"\xff"]], object),
        np.array(b"scalar", object),
        np.empty((0, 2), object),
    ]
    assert [x for x in kinds if not same_bits(answer(tf.identity, x=x)[0], x)] == []


def test_a_view_and_a_later_output_come_back_in_c_order(dl4j):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert same_bits(answer(tf.transpose, x=x)[0], x.T)
    assert same_bits(answer(lambda x: tf.unstack(x, axis=1)[2], x=x)[0], x[:, 2])


def test_every_unsupported_op_and_dtype_is_named(dl4j):
    with pytest.raises(UnsupportedError, match="no support for Xdivy, Xlogy."):
        answer(lambda x: tf.math.xlogy(tf.math.xdivy(x, x), x), x=np.float32([1]))
    with pytest.raises(UnsupportedError, match="Neg: ND4J has no complex64"):
        answer(tf.negative, x=np.complex64([1j]))


def test_an_exception_names_its_node_and_quotes_the_native_code(dl4j):
    with pytest.raises(NodeError, match="standard error") as raised:
        answer(lambda x: tf.cumsum(-x, name="sums") + x, x=np.int32([1, 2]))
    assert raised.value.node == "sums"


def test_a_native_crash_is_quoted_and_leaves_no_file(dl4j, tmp_path, monkeypatch):
    stop_all()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CommandError, match="(?s)crashed.*libnd4j"):
        answer(tf.nn.bias_add, x=np.zeros((0, 3), np.float32), bias=np.float32([1, 2, 3]))
    assert list(tmp_path.iterdir()) == []


def test_a_crash_that_does_not_repeat_is_noted_and_costs_nothing(dl4j, tmp_path, monkeypatch):
    once = '[ -e crashed ] && exec "$@"; touch crashed; read request; kill -KILL $$'
    words = ("sh", "-c", once, "sh", *BACKEND.command.words)
    monkeypatch.setattr(BACKEND, "command", Command(words, tmp_path))
    values, [note] = answer(tf.negative, x=np.float32([1]))
    assert values.tolist() == [-1]
    assert note == NoteKind.RAN_AGAIN_AFTER_CRASH.of()


def test_replay_passes_a_network_and_blames_a_real_bug(dl4j, persistor):
    for name in ("digits", "conformance/FloorDiv/int32_all_signs"):
        shutil.copytree(GOLDEN / name, Path("golden", Path(name).name))
    outcome = persistor("replay", "golden", "--runtime", dl4j, "-j", 1)
    assert outcome.statuses == {"digits": "passed", "int32_all_signs": "failed"}
    assert outcome["int32_all_signs"]["first_divergence"]["op"] == "FloorDiv"


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ((), "needs `java`, which is not on the PATH. Install a JDK"),
        (("java",), "needs `javac`, which is not on the PATH. Install a JDK"),
        (("java", "javac"), "needs `mvn`, which is not on the PATH. Install Maven"),
        (("java", "javac", "mvn"), "is not in the cache. Pass --fetch once"),
    ],
)
def test_what_is_missing_gets_its_remedy(persistor, tmp_path, monkeypatch, tools, words):
    for tool in tools:
        (tmp_path / tool).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PERSISTOR_CACHE", str(tmp_path / "cache"))
    outcome = persistor("replay", GOLDEN, "--runtime", "dl4j")
    assert outcome.status == 2
    assert words in outcome.err


def plant(golden):
    """Adds the number formats that golden/ lacks, and two fixtures that Java must not pass."""
    for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64):
        write_fixture(golden / f"extreme_{np.dtype(dtype).name}", tf.identity, x=extremes(dtype))
    bits = np.random.default_rng(0).integers(2**32, size=20_000, dtype=np.uint32).view(np.float32)
    write_fixture(golden / "any_float32", tf.identity, x=bits[~np.isnan(bits)])
    write_fixture(golden / "scalar", tf.identity, x=np.array(2**63 - 1))
    write_fixture(golden / "empty", tf.identity, x=np.zeros((0, 3), np.float32))
    write_fixture(golden / "two_outputs", tf.unstack, x=np.float32([[1, 2], [3, 4]]))
    for name, dtype in (("wrong_float", np.float32), ("wrong_integer", np.int64)):
        write_fixture(golden / name, tf.identity, x=np.array([1, 2, 3], dtype))
        (golden / name / "Identity.prediction.csv").write_text("1\n2\n4\n")


def maven_test(project, golden):
    """Each of the Java test's cases that did not pass, with `failure`, `error` or `skipped`."""
    native = f"-Dorg.bytedeco.javacpp.cachedir={PROGRAM.home / 'native'}"
    settings = [word for word in PROGRAM.install if word.startswith("-")]
    run = subprocess.run(
        ["mvn", *settings, native, f"-Dgolden={golden}", "test"],
        cwd=project,
        env=os.environ | {"MAVEN_OPTS": "-XX:TieredStopAtLevel=1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    report = project / "target/surefire-reports/TEST-GoldenTest.xml"
    assert report.is_file(), run.stdout[-3000:]
    cases = ElementTree.parse(report).findall("testcase")
    assert len(cases) == 2 * len(compared_by_values(golden))
    kinds = ("failure", "error", "skipped")
    return {case.get("name"): part.tag for case in cases for part in case if part.tag in kinds}


def test_java_reads_the_same_bits_from_golden_and_computes_them(dl4j, tmp_path):
    if not (shutil.which("mvn") and shutil.which("javac")):
        pytest.skip("the Java test needs Maven and a JDK")
    golden = shutil.copytree(GOLDEN, tmp_path / "golden")
    plant(golden)
    project = shutil.copytree(PROGRAM.folder, tmp_path / "project")

    others = maven_test(project, golden)

    backwards = golden.glob("conformance/StridedSlice/*negative_stride*")
    assert others == {
        "computes[wrong_float]": "failure",
        "computes[wrong_integer]": "failure",
        # ND4J's own bugs and gaps.
        "computes[conformance/FloorDiv/int32_all_signs]": "failure",
        "computes[conformance/Round/float32_halves]": "failure",
        "computes[lstm_gru_seeded]": "skipped",
        **{f"computes[{folder.relative_to(golden)}]": "skipped" for folder in backwards},
    }
    loaded = project / "target/loaded"
    misread = [
        folder / file
        for folder in compared_by_values(golden)
        if not folder.name.startswith("wrong_")
        for file, values in stored(folder)
        if not was_read(loaded / folder.relative_to(golden) / file, values)
    ]
    assert misread == []


def compared_by_values(golden):
    def is_by_values(record):
        tensors = json.loads(record.read_text())["tensors"]
        return {(t.get("tolerance") or {}).get("compare", "values") for t in tensors} == {"values"}

    return [record.parent for record in golden.rglob("fixture.json") if is_by_values(record)]


def stored(folder):
    fixture = load_fixture(folder)
    parts = {
        "input": fixture.inputs,
        "prediction": fixture.predictions,
        "intermediate": fixture.intermediates,
    }
    tensors = json.loads((folder / "fixture.json").read_text())["tensors"]
    return [(tensor["file"], parts[tensor["role"]][tensor["name"]]) for tensor in tensors]


def was_read(file, values):
    if values.dtype == STRING:
        return same_bits(BASE64.decode(file.with_suffix(".json"), STRING), values)
    read = np.load(file.with_suffix(".npy"))
    if is_bfloat16(values.dtype):
        read, values = read.view(values.dtype).astype(np.float32), values.astype(np.float32)
    if read.dtype.kind == "f":
        read[np.isnan(read)] = np.nan  # The format keeps no NaN's payload, and ND4J has its own.
    return same_bits(read, values)


def test_an_empty_array_without_a_shape_is_not_given_one(dl4j):
    with pytest.raises(NodeError, match="an empty array without a shape"):
        answer(lambda x: x[1:1], x=np.float32([1, 2]))


def test_float32_is_not_rounded_into_a_bfloat16_output(dl4j):
    file = ModelFile.from_graph(subgraph_of(tf.identity, np.float32([1.5])))
    session = CommandSession(BACKEND, replace(file, outputs={"y": "bfloat16"}))
    with pytest.raises(NodeError, match="float32 instead of bfloat16 for y"):
        session.run(file.subgraph.inputs)
