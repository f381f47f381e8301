"""TensorFlow.js, OpenCV and XLA. Their adapters must neither cause a failure nor hide one."""

import json
import subprocess

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from persistor.divergence.verdict import replay_here
from persistor.execution import NodeError
from persistor.reports.wording import message
from persistor.runtimes.causes import Narrowing, NoteKind
from persistor.runtimes.cmd import stop_all
from persistor.runtimes.interface import Answer, run_once
from persistor.runtimes.narrowing import lossy_narrowing
from persistor.runtimes.registry import shipped_program
from persistor.tensors import as_array
from tests.planted import seeded, write_fixture
from tests.runtimes.graphs import backend, subgraph_of
from tests.shipped import installed
from tests.workspace import on_pinned_tensorflow

every_runtime = pytest.mark.parametrize("runtime", ["tfjs", "opencv", "xla"])


@pytest.fixture(scope="module", autouse=True)
def _no_command_stays():
    yield
    stop_all()


def replayed(tmp_path, runtime, build, **inputs):
    return replay_here("case", write_fixture(tmp_path / "case", build, **inputs), backend(runtime))


@every_runtime
def test_a_network_keeps_its_names_and_layout_where_all_sizes_are_equal(tmp_path, runtime):
    def build(image, unused, vector):
        biased = tf.nn.bias_add(tf.nn.conv2d(image, seeded(3, 3, 4, 4), 1, "SAME"), seeded(4))
        joined = tf.concat([biased, tf.nn.relu(biased)], axis=3)
        scores = tf.matmul(tf.reshape(joined, [1, -1]), seeded(128, 3))
        return [tf.identity(biased), joined, tf.argmax(vector), tf.nn.softmax(scores)]

    inputs = {"image": seeded(1, 4, 4, 4), "unused": seeded(2), "vector": seeded(7)}
    result = replayed(tmp_path, runtime, build, **inputs)
    assert (result.status, result.folded, len(result.tensors)) == ("passed", False, 4)


@every_runtime
@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 3), (2, 2, 2, 2), (2, 3, 2, 3, 2)])
def test_every_rank_comes_back(tmp_path, runtime, shape):
    assert replayed(tmp_path, runtime, tf.tanh, x=seeded(*shape)).status == "passed"


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.concat([x, tf.tanh(x)], axis=3),
        lambda x: tf.transpose(tf.nn.max_pool2d(x, 1, 1, "VALID"), [0, 3, 1, 2]),
        lambda x: tf.nn.conv2d(tf.transpose(x, [0, 2, 3, 1]), seeded(1, 1, 3, 3), 1, "SAME"),
    ],
)
def test_opencvs_layout_follows_the_graph(tmp_path, build):
    assert replayed(tmp_path, "opencv", build, x=seeded(1, 3, 3, 3)).status == "passed"


def test_opencv_gets_a_channels_first_volume_that_is_transposed_for_its_op(tmp_path):
    def build(x):
        pooled = tf.nn.max_pool3d(tf.transpose(x, [0, 2, 3, 4, 1]), 2, 1, "SAME")
        return tf.transpose(pooled, [0, 4, 1, 2, 3])

    assert replayed(tmp_path, "opencv", build, x=seeded(1, 3, 3, 3, 3)).status == "passed"


@pytest.mark.parametrize(
    ("runtime", "dtype", "notes"),
    [
        ("tfjs", "int64", [NoteKind.COMPUTED_IN.of("int64", "int32")]),
        (
            "opencv",
            "int64",
            [NoteKind.COMPUTED_IN.of("int64", "float32"), NoteKind.CHANNELS_MOVED.of()],
        ),
        ("xla", "int64", []),
    ],
)
def test_what_a_runtime_does_by_design_is_undone_and_noted(runtime, dtype, notes):
    values = np.arange(-12, 12, dtype=dtype).reshape(1, 2, 3, 4)
    subgraph = subgraph_of(lambda x: tf.abs(tf.pad(x, [[0, 0]] * 4)), values)
    answer = run_once(backend(runtime), subgraph)
    np.testing.assert_array_equal(answer.arrays["y"], np.abs(values), strict=True)
    assert list(answer.notes) == notes


def test_tfjs_gives_back_every_kind_of_input_and_constant():
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    kinds = [every_half, [b"", b"\xff\n"], np.zeros((0, 2), "f"), np.int8(-3), [True, False]]
    for values in map(as_array, [*kinds, np.complex64([1 - 2j]), np.full((2, 2), 7)]):
        for build in (tf.identity, lambda _, values=values: tf.identity(tf.constant(values))):
            [given] = run_once(backend("tfjs"), subgraph_of(build, values)).arrays.values()
            np.testing.assert_array_equal(given, values, strict=True)


def test_tfjs_rounds_to_float16_as_numpy_does():
    halfway = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 65519.9, 2047.5])
    values = np.concatenate([halfway, seeded(200) * 10.0 ** np.linspace(-9, 4, 200, dtype="f")])
    answer = run_once(backend("tfjs"), subgraph_of(lambda x: tf.cast(x, "half"), values))
    np.testing.assert_array_equal(answer.arrays["y"], values.astype(np.float16), strict=True)


@pytest.mark.parametrize(
    ("runtime", "build", "x"),
    [
        ("tfjs", lambda x: x + np.uint8(153), np.uint8([137])),
        ("tfjs", lambda x: x * x, np.int8([100])),
        ("tfjs", lambda x: tf.cast(x, "half"), np.float32([65520])),
        ("opencv", lambda x: x[0], seeded(2, 3, 4)),
    ],
)
def test_no_adapter_turns_a_wrong_answer_into_the_golden(tmp_path, runtime, build, x):
    assert replayed(tmp_path, runtime, build, x=x).status == "failed"


def test_tfjs_may_return_an_int64_that_no_attribute_declares_as_int32(tmp_path):
    assert replayed(tmp_path, "tfjs", tf.where, x=np.array([True, False])).status == "passed"


@pytest.mark.parametrize("runtime", ["tfjs", "xla"])
def test_functions_with_constants_of_one_name_are_kept_apart(runtime):
    def branches(x):
        tf.compat.v1.enable_control_flow_v2()
        return tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2.0, lambda: x * 3.0)

    for values, expected in (([1.0], [2.0]), ([-1.0], [-3.0])):
        answer = run_once(backend(runtime), subgraph_of(branches, np.float32(values)))
        assert [given.tolist() for given in answer.arrays.values()] == [expected]


@pytest.mark.parametrize(
    ("runtime", "build", "values", "op", "words"),
    [
        ("tfjs", tf.math.digamma, seeded(2), "Digamma", ""),
        ("tfjs", tf.abs, np.int64([2**40]), "Abs", "does not fit"),
        ("tfjs", tf.abs, seeded(2).astype(ml_dtypes.bfloat16), "Abs", "has no bfloat16"),
        ("opencv", tf.math.digamma, seeded(2), "Digamma", "no such layer"),
        ("opencv", tf.abs, np.int32([2**24 + 1]), "Abs", "does not fit"),
        ("xla", lambda x: tf.raw_ops.NthElement(input=x, n=1), seeded(3), "NthElement", "kernel"),
    ],
)
def test_what_a_runtime_lacks_is_unsupported(tmp_path, runtime, build, values, op, words):
    result = replayed(tmp_path, runtime, build, x=values)
    assert (result.status, result.unsupported_op_types) == ("unsupported", [op])
    assert words in message(result)


def test_tfjs_names_the_node_that_throws():
    def build(x):
        return tf.abs(tf.complex(tf.tanh(x), tf.ones([3, 1]), name="pair"))

    with pytest.raises(NodeError) as raised:
        run_once(backend("tfjs"), subgraph_of(build, seeded(2)))
    assert (raised.value.node, raised.value.op) == ("pair", "Complex")


@pytest.mark.parametrize(
    ("runtime", "op", "build"),
    [
        ("tfjs", "FloorDiv", lambda x: tf.math.floordiv(x, 0.3)),
        ("opencv", "Sub", lambda x: 2.0 - x),
        pytest.param(
            "xla",
            "EuclideanNorm",
            lambda x: tf.math.reduce_euclidean_norm(x, []),
            marks=on_pinned_tensorflow,
        ),
    ],
)
def test_a_real_bug_is_found_at_its_op(tmp_path, runtime, op, build):
    result = replayed(tmp_path, runtime, lambda x: tf.identity(build(tf.tanh(x))), x=seeded(2, 4))
    assert (result.status, result.first_faulty_op.op) == ("failed", op)


@pytest.mark.parametrize(
    ("factor", "cause"), [(1, Narrowing({"float64": "float32"})), (1.01, None)]
)
def test_narrowing_excuses_only_what_it_explains(factor, cause):
    values = np.float64([0.1, 0.7])
    subgraph = subgraph_of(lambda x: tf.exp(x), values)
    given = {"y": np.exp(values.astype(np.float32)).astype(np.float64) * factor}
    answer = Answer(given, False, (), narrowed={"float64": "float32"})
    assert lossy_narrowing(subgraph, answer, ["y"]) == cause


def test_a_result_says_what_was_narrowed_and_whether_that_was_too_much(tmp_path):
    exact = replayed(tmp_path / "exact", "tfjs", tf.square, x=np.int64([3]))
    overflowing = replayed(tmp_path / "overflowing", "tfjs", tf.square, x=np.int64([70_000]))
    assert (exact.status, overflowing.status) == ("passed", "unsupported")
    assert (
        exact.adaptations == overflowing.adaptations == (NoteKind.COMPUTED_IN.of("int64", "int32"),)
    )


def test_tfjs_without_node_or_its_packages_gets_the_remedy(persistor, tmp_path, monkeypatch):
    monkeypatch.setenv("PERSISTOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))

    def refusal(*more):
        outcome = persistor("replay", ".", "--runtime", "tfjs", *more)
        return outcome.status, outcome.err

    for tool in ("node", "npm"):
        status, text = refusal("--fetch")
        assert (status, f"needs `{tool}`" in text, "Install Node.js" in text) == (2, True, True)
        (tmp_path / tool).write_text("#!/bin/sh\necho 'npm error: offline' >&2; exit 7")
        (tmp_path / tool).chmod(0o755)
    status, text = refusal("--fetch")
    assert (status, "(exit status 7)" in text, "npm error: offline" in text) == (1, True, True)
    status, text = refusal()
    assert (status, "Pass --fetch once" in text) == (2, True)


@pytest.mark.parametrize(
    ("dtype", "values", "written"),
    [
        ("int32", [1, -2], "int32"),
        ("int32", [1, 2.5], "float64"),
        ("int32", [1, 2**31], "float64"),
        ("bool", [0, 1], "bool"),
        ("bool", [0, 2], "float64"),
    ],
)
def test_tfjs_does_not_truncate_what_a_kernel_left_in_a_tensor(tmp_path, dtype, values, written):
    module = shipped_program(installed("tfjs")).home / "tensors.js"
    tensor = json.dumps({"dtype": dtype, "shape": [2], "values": values})
    code = f"require(process.argv[1]).write('y.npy', {tensor})"
    subprocess.run(["node", "-e", code, module], cwd=tmp_path, check=True, timeout=60)
    saved = np.load(tmp_path / "y.npy")
    assert (saved.dtype, saved.tolist()) == (written, values)
