"""What every runtime must do. Where one cannot, it must say so with a typed error."""

import numpy as np
import pytest
import tensorflow as tf

from persistor.runtimes import SignatureError, UnsupportedError
from persistor.runtimes.cmd import stop_all
from persistor.runtimes.interface import ModelFile, run_once
from persistor.runtimes.model_files import check_model_file
from persistor.tensors import DTYPES, as_array
from tests.runtimes.graphs import backend, opened, subgraph_of, write_ir, write_tflite

COMPLEX = {"complex64", "complex128"}
UNSUPPORTED_DTYPES = {
    "tensorflow": set(),
    "xla": {"string"},
    "onnxruntime": {"bfloat16", *COMPLEX},
    "openvino": COMPLEX,
    "litert": {"bfloat16"},
    "opencv": {"string", *COMPLEX},
    "tfjs": {"int16", "uint16", "uint32", "uint64", "bfloat16"},
    "dl4j": COMPLEX,
    "command": set(),
    "function": set(),
}
X = np.float32([[0.5, 1.5, 3, 4]])

every_runtime = pytest.mark.parametrize("runtime", UNSUPPORTED_DTYPES)


@pytest.fixture(scope="module", autouse=True)
def _no_command_stays():
    yield
    stop_all()


def run(session, file, x):
    arrays = session.run(file.feeds({"x": x}))
    return arrays[file.output_names["y"] if file.output_names else "y"]


@every_runtime
def test_every_dtype_comes_back_unchanged_or_is_unsupported(runtime):
    unsupported = set()
    for name, dtype in DTYPES.items():
        x = np.array([[0, 1, 100], [3, 0, 7]]).astype(dtype)
        x = as_array([["é", "", "a b "]]) if name == "string" else x
        x = x * dtype.type(1 - 0.5j) if name in COMPLEX else x
        try:
            answer = run_once(backend(runtime), subgraph_of(tf.identity, x))
        except UnsupportedError:
            unsupported.add(name)
        else:
            np.testing.assert_array_equal(answer.arrays["y"], x, strict=True)
    assert unsupported == UNSUPPORTED_DTYPES[runtime]


@every_runtime
def test_an_empty_tensor_keeps_its_shape(runtime):
    subgraph = subgraph_of(tf.abs, np.zeros((0, 3), np.float32))
    if runtime == "opencv":
        with pytest.raises(UnsupportedError, match="empty"):
            run_once(backend(runtime), subgraph)
    else:
        y = run_once(backend(runtime), subgraph).arrays["y"]
        np.testing.assert_array_equal(y, subgraph.inputs["x"], strict=True)


@every_runtime
def test_an_input_of_unknown_rank_takes_other_sizes_and_no_run_overwrites_another(runtime):
    file = backend(runtime).convert(subgraph_of(tf.abs, X, shape=None))
    inputs = [-X, -2 * X, -np.tile(X, (3, 2))]
    with backend(runtime).open(file) as session:
        outputs = [run(session, file, x) for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        np.testing.assert_array_equal(y, -x, strict=True)


class Accumulator(tf.Module):
    """Its second signature has state: it returns the sum of all its inputs so far."""

    def __init__(self):
        self.total = tf.Variable(tf.zeros([1, 4]))

    @tf.function(input_signature=[tf.TensorSpec([1, 4], name="x")])
    def negate(self, x):
        return {"y": -x}

    @tf.function(input_signature=[tf.TensorSpec([1, 4], name="x")])
    def total_so_far(self, x):
        return {"y": self.total.assign_add(x)}


@pytest.fixture(scope="module")
def two_signatures(tmp_path_factory):
    module = Accumulator()
    signatures = {"negate": module.negate, "sum": module.total_so_far}
    path = write_tflite(tmp_path_factory.mktemp("two") / "two.tflite", module, signatures)
    return {"litert": path, "tensorflow": path.with_suffix("")}


@every_runtime
def test_a_signature_is_chosen_by_name(runtime, two_signatures):
    if (path := two_signatures.get(runtime)) is None:
        with pytest.raises(SignatureError, match="has no signatures"):
            check_model_file(two_signatures["litert"], runtime, "sum")
        return
    for signature, expected in (("negate", -X), ("sum", X)):
        with opened(path, signature=signature, inputs=["x"], outputs={"y": "float32"}) as session:
            [x], [y] = session.inputs, session.outputs
            assert (x.dtype, x.shape) == (np.float32, (1, 4))
            np.testing.assert_array_equal(session.run({x.name: X})[y.name], expected)


def accumulate(x):
    """TensorFlow creates a missing resource variable when it is first assigned."""
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[1, 4], shared_name="total")
    is_set = tf.raw_ops.VarIsInitializedOp(resource=handle)
    read = lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)  # noqa: E731
    total = tf.cond(is_set, read, lambda: tf.zeros([1, 4])) + x
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=total)]):
        return tf.identity(total)


def accumulating_ir(path):
    from openvino import opset13 as op

    x = op.parameter([1, 4], np.float32)
    total = op.add(op.read_value(op.constant(np.zeros((1, 4), "f")), "total"), x)
    return write_ir(path, x, total, [op.assign(total, "total")])


@every_runtime
def test_state_is_carried_until_a_reset(runtime, two_signatures, tmp_path):
    if runtime == "litert":
        file = ModelFile(two_signatures[runtime], signature="sum")
    elif runtime == "openvino":
        file = ModelFile(accumulating_ir(tmp_path / "sum.xml"))
    elif runtime in ("tensorflow", "command", "function"):
        file = backend(runtime).convert(subgraph_of(accumulate, X))
    else:
        with pytest.raises(UnsupportedError):
            run_once(backend(runtime), subgraph_of(accumulate, X))
        return
    with backend(runtime).open(file) as session:
        for _ in range(2):
            session.reset()
            np.testing.assert_array_equal([run(session, file, X) for _ in "ab"], [X, 2 * X])


def test_a_saved_model_carries_its_variables_until_reset(two_signatures):
    path = two_signatures["tensorflow"]
    with opened(path, signature="sum", inputs=["x"], outputs={"y": "float32"}) as session:
        [x], [y] = session.inputs, session.outputs
        for _ in range(2):
            sums = [session.run({x.name: X})[y.name] for _ in "ab"]
            np.testing.assert_array_equal(sums, [X, 2 * X])
            session.reset()
