"""The bugs of TensorFlow's own optimisers that the suite and the random graphs meet.

    python -m scripts.tensorflow_bugs

This shows each bug in plain TensorFlow against NumPy. It does not use persistor, and
exits 1 if a bug is gone.

Each bug is a wrong rewrite of neighbouring ops. A bug *explains* a failure if the graph has those
ops, and passes once a DeepCopy stands between them. No optimiser looks through a DeepCopy, but
every op of the graph still runs and is still compared.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
bias_add: Any = tf.nn.bias_add
Arrays = Mapping[str, np.ndarray]

X = np.sin(np.arange(16, dtype=np.float32) * 3).reshape(2, 2, 2, 2)
W, B = np.array([[1, 2], [-3, 0.5]], np.float32), np.array([1, -2], np.float32)
_IN_FRONT = [[0, 0], [1, 0], [0, 0], [0, 0], [0, 0]]
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_NORMS = ("FusedBatchNorm", "FusedBatchNormV3")
_SUMS, _SCALINGS = ("Add", "AddV2"), ("Mul", "RealDiv")


def _conv(x: Any, weights: np.ndarray = W) -> Any:
    return tf.nn.conv2d(x, weights[None, None], 1, "VALID")


def _norm(x: Any) -> Any:
    return v1.nn.fused_batch_norm(x, B, B, 0 * B, [0.5, 0.5], 0.5, is_training=False)[0]


def _layer_norm(x: Any, epsilon: float) -> Any:
    mean = tf.reduce_mean(x, [1], keepdims=True)
    variance = tf.reduce_mean(tf.math.squared_difference(x, mean), [1], keepdims=True)
    scale = tf.math.rsqrt(variance + epsilon) * B
    return x * scale + (B - mean * scale)


@dataclass(frozen=True)
class Place:
    """An operand of an op, in a graph that has run without optimisation."""

    op: tf.Operation
    tensor: tf.Tensor
    values: Mapping[str, np.ndarray]
    outputs: Collection[str]

    def origin(self, tensor: tf.Tensor) -> tf.Operation:
        """Returns the op that computes `tensor`, past ops that change nothing."""
        same = (t for t in tensor.op.inputs if np.array_equal(self[t], self[tensor]))
        return tensor.op if (earlier := next(same, None)) is None else self.origin(earlier)

    def __getitem__(self, tensor: tf.Tensor) -> np.ndarray:
        return self.values[tensor.name]

    @property
    def before(self) -> tf.Operation:
        return self.origin(self.tensor)

    def follows(self, *path: Collection[str]) -> bool:
        """Whether the op has a type in `path[0]`, the op before it one in `path[1]`, and so on."""
        ops = [self.before] * (self.op.type in path[0])
        for types in path[1:-1]:
            ops = [self.origin(t) for op in ops if op.type in types for t in op.inputs]
        return any(op.type in path[-1] for op in ops)


@dataclass(frozen=True)
class Bug:
    text: str
    example: Callable[[Any], Any]
    """Builds the graph's outputs from a placeholder for `x`."""
    expected: Callable[[], Any]
    is_at: Callable[[Place], bool]
    x: np.ndarray = field(default_factory=lambda: X)
    onednn: bool = True


def _is_fused_output(at: Place) -> bool:
    pairs = (
        (("Maximum",), _SCALINGS),
        (("Mul",), ("Sigmoid", "Tanh")),
        (("Tanh",), ("Softplus",)),
        (("LeakyRelu",), ("BiasAdd", *_SUMS, *_NORMS)),
        (("Relu", "Relu6", "Elu"), _SUMS, ("BiasAdd",), _CONVOLUTIONS),
        (("Conv3D",), ("Pad",)),
    )
    is_output = any(np.array_equal(at.values[name], at[at.tensor]) for name in at.outputs)
    return is_output and any(at.follows(*pair) for pair in pairs)


def _is_steep_slope(at: Place) -> bool:
    if not at.follows(("Maximum",), _SCALINGS):
        return False
    return all(np.abs(at[at.tensor]).max() >= np.abs(at[other]).max() for other in at.op.inputs)


def _pads_batch_or_channels(at: Place) -> bool:
    return at.follows(_CONVOLUTIONS, ("Pad",)) and bool(at[at.before.inputs[1]][[0, -1]].any())


def _is_grouped(image: np.ndarray, weights: np.ndarray) -> bool:
    return bool(image.shape[3] != weights.shape[2])


def _is_after_transpose_and_nothing(at: Place) -> bool:
    return at.follows(("Transpose",), ("Transpose",)) and at.tensor.op is not at.before


def _has_constant(op: tf.Operation) -> bool:
    return any(map(_is_constant, op.inputs))


def _is_constant(tensor: tf.Tensor) -> bool:
    return tensor.op.type != "Placeholder" and all(map(_is_constant, tensor.op.inputs))


def _has_row(at: Place) -> bool:
    return any(at[t].shape == (1, at[at.tensor].shape[1]) for t in at.op.inputs)


def _is_slope_after_padded_volume(at: Place) -> bool:
    biases: tuple[list[Collection[str]], ...] = ([], [("BiasAdd", *_SUMS)])
    return any(at.follows(("LeakyRelu",), *bias, ("Conv3D",), ("Pad",)) for bias in biases)


def _reads_later_output(at: Place) -> bool:
    is_scaled = at.follows(("Maximum",), _SCALINGS)
    return is_scaled and any(tensor.value_index for tensor in at.op.inputs)


BUGS = {
    "fused_output": Bug(
        "Grappler fuses an op that is also an output, and then cannot find that output.",
        lambda x: ((scaled := x * 0.5), tf.maximum(scaled, x)),
        lambda: (X * 0.5, np.maximum(X * 0.5, X)),
        _is_fused_output,
    ),
    "steep_leaky_relu": Bug(
        "Grappler turns max(2 * x, x) into a leaky ReLU, which is right only for factors below 1.",
        lambda x: tf.maximum(x * 2.0, x),
        lambda: np.maximum(X * 2, X),
        _is_steep_slope,
    ),
    "leaky_relu_of_part": Bug(
        "Grappler turns max(0.5 * x, x) into a leaky ReLU of the first output of the op before it.",
        lambda x: tf.maximum((part := tf.split(x, 2)[1]) * 0.5, part),
        lambda: np.maximum(X[1:] * 0.5, X[1:]),
        _reads_later_output,
    ),
    "pool_of_part": Bug(
        "Grappler swaps a Relu with a MaxPool, and pools the first output of the op before them.",
        lambda x: -tf.nn.max_pool2d(tf.nn.relu(tf.split(x, 2)[1]), 2, 1, "VALID"),
        lambda: -np.maximum(X[1:], 0).max((1, 2), keepdims=True),
        lambda at: at.op.type == "MaxPool" and any(t.value_index for t in at.tensor.op.inputs),
    ),
    "slope_after_sum": Bug(
        "Grappler fuses a convolution, a bias, a sum and a LeakyRelu, and loses the slope.",
        lambda x: tf.nn.leaky_relu(bias_add(_conv(y := tf.reshape(-x, X.shape)), B) + y, 0.5),
        lambda: np.maximum(y := -X @ W + B - X, 0.5 * y),
        lambda at: at.follows(("LeakyRelu",), _SUMS, ("BiasAdd", *_SUMS), _CONVOLUTIONS),
    ),
    "slope_after_pad": Bug(
        "Grappler fuses a Pad, a Conv3D and a LeakyRelu, and loses the slope.",
        lambda x: tf.nn.leaky_relu(
            tf.nn.conv3d(tf.pad(x, _IN_FRONT), W[None, None, None], [1] * 5, "VALID"), 0.5
        ),
        lambda: np.maximum(y := np.pad(X[None], _IN_FRONT) @ W, 0.5 * y),
        _is_slope_after_padded_volume,
        x=X[None],
    ),
    "squeezed_channels": Bug(
        "Grappler moves a bias into a convolution, although a Squeeze has removed the channels.",
        lambda x: bias_add(tf.squeeze(_conv(x, W[:, :1]), [-1]), B),
        lambda: X @ W[:, 0] + B,
        lambda at: (
            at.follows(("BiasAdd",), ("Squeeze",), _CONVOLUTIONS)
            and at[at.before.inputs[0]].shape[-1] == 1
        ),
    ),
    "channels_first": Bug(
        "Grappler fuses a channels-first bias or batch norm into a channels-last convolution.",
        lambda x: bias_add(_conv(x), B, "NCHW"),
        lambda: X @ W + B[:, None, None],
        lambda at: (
            at.follows(("BiasAdd", *_NORMS), _CONVOLUTIONS)
            and at.op.get_attr("data_format") == b"NCHW"
        ),
    ),
    "norm_then_tanh": Bug(
        "Grappler fuses a convolution, a batch norm and Tanh or Mish into an op that cannot run.",
        lambda x: tf.tanh(_norm(_conv(x))),
        lambda: np.tanh(X @ W * B + B),
        lambda at: at.follows(("Tanh", "Softplus"), _NORMS, _CONVOLUTIONS),
    ),
    "padded_batch": Bug(
        "oneDNN folds a Pad into a convolution, and loses the padding of the batch or channels.",
        lambda x: _conv(tf.pad(x, [[1, 0], [0, 0], [0, 0], [0, 0]])),
        lambda: np.concatenate([0 * X[:1], X]) @ W,
        _pads_batch_or_channels,
    ),
    "padded_volume": Bug(
        "oneDNN folds a Pad into a Conv3D, and loses that op's own SAME padding.",
        lambda x: tf.nn.conv3d(tf.pad(x, _IN_FRONT), np.ones((1, 1, 2, 2, 1)), [1] * 5, "SAME"),
        lambda: (np.pad(X[None], _IN_FRONT).sum(4) @ np.tri(2))[..., None],
        lambda at: at.follows(("Conv3D",), ("Pad",)) and at.op.get_attr("padding") == b"SAME",
        x=X[None],
    ),
    "transposes": Bug(
        "Grappler removes only one of two transposes, if an op between them changes nothing.",
        lambda x: tf.transpose(tf.transpose(x, [0, 3, 1, 2]) * 1.0, [0, 2, 3, 1]),
        lambda: X,
        _is_after_transpose_and_nothing,
    ),
    "layer_norm": Bug(
        "Grappler fuses a layer norm, and replaces its epsilon.",
        lambda x: _layer_norm(x, 0.5),
        lambda: (W - W.mean(1)[:, None]) / np.sqrt(W.var(1)[:, None] + 0.5) * B + B,
        lambda at: at.follows(("Rsqrt",), _SUMS, ("Mean",), ("SquaredDifference",)),
        x=W,
    ),
    "sum_after_bias": Bug(
        "Grappler swaps BiasAdd's input with a constant that is added later, but has other sizes.",
        lambda x: tf.add(bias_add(_conv(x), B), [[[[3.0]]]]),
        lambda: X @ W + B + 3,
        lambda at: at.follows(_SUMS, ("BiasAdd",)) and _has_constant(at.op),
    ),
    "row_as_bias": Bug(
        "Grappler fuses a row of shape [1, n] into a MatMul, whose kernel then rejects it.",
        lambda x: tf.matmul(x, W, transpose_a=True) + B[None],
        lambda: W.T @ W + B,
        lambda at: at.follows(_SUMS, ("MatMul",)) and _has_row(at),
        x=W,
    ),
    "grouped": Bug(
        "Without oneDNN, Grappler fuses a grouped convolution into an op that cannot run.",
        lambda x: bias_add(_conv(x, W[:1]), B),
        lambda: X * W[0] + B,
        lambda at: at.before.type == "Conv2D" and _is_grouped(*(at[t] for t in at.before.inputs)),
        onednn=False,
    ),
    "two_factors": Bug(
        "Grappler aborts the process while it moves two factors into a convolution's filter.",
        lambda x: (-x * 2, tf.multiply([[[[3.0]]]], tf.multiply(B, _conv(-x / [[[[1.0]]]])))),
        lambda: (-X * 2, 3 * B * (-X @ W)),
        lambda at: at.follows(_SCALINGS, _SCALINGS, _CONVOLUTIONS) and _has_constant(at.op),
    ),
}


def run(
    graph: bytes, runs: Sequence[Arrays], outputs: Iterable[str], *, grappler: bool = True
) -> list[dict[str, np.ndarray]]:
    """Returns the outputs of each run, from a plain Session. The environment decides on oneDNN."""
    config = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = not grappler
    fetches = {name: _tensor_name(name) for name in outputs}
    with _imported(graph).as_default(), v1.Session(config=config) as session:
        feeds = ({_tensor_name(name): array for name, array in run.items()} for run in runs)
        return [session.run(fetches, inputs) for inputs in feeds]


def bugs_in(graph: bytes, inputs: Arrays, outputs: Iterable[str]) -> list[str]:
    """Returns the names of the bugs whose ops the graph has."""
    places = list(_places(graph, inputs, outputs))
    return [name for name, bug in BUGS.items() if any(map(bug.is_at, places))]


def separated(graph: bytes, inputs: Arrays, outputs: Iterable[str], bugs: Collection[str]) -> bytes:
    """Returns `graph` with a DeepCopy at each place of the `bugs`."""
    proto = v1.GraphDef.FromString(graph)
    nodes = {node.name: node for node in proto.node}
    for at in _places(graph, inputs, outputs):
        if any(BUGS[name].is_at(at) for name in bugs):
            copy = proto.node.add(name=f"apart_{len(proto.node)}", op="DeepCopy")
            copy.input.append(at.tensor.name)
            copy.attr["T"].type = at.tensor.dtype.as_datatype_enum
            edges = nodes[at.op.name].input
            edges[:] = [copy.name if _tensor_name(e) == at.tensor.name else e for e in edges]
    content: bytes = proto.SerializeToString()
    return content


def _places(graph: bytes, inputs: Arrays, outputs: Iterable[str]) -> Iterator[Place]:
    ops = _imported(graph).get_operations()
    wanted = [*map(_tensor_name, outputs)]
    tensors = {*wanted, *(tensor.name for op in ops for tensor in op.inputs)}
    [values] = run(graph, [inputs], tensors, grappler=False)
    return (Place(op, tensor, values, wanted) for op in ops for tensor in op.inputs)


def _imported(graph: bytes) -> tf.Graph:
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(v1.GraphDef.FromString(graph), name="")
    return imported


def _tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def example_of(name: str) -> tuple[bytes, Arrays, Arrays]:
    """Returns the graph of a bug's example, its inputs, and NumPy's outputs."""
    bug = BUGS[name]
    with tf.Graph().as_default() as graph:
        outputs = tf.nest.flatten(bug.example(v1.placeholder(tf.float32, bug.x.shape, "x")))
    expected = zip(outputs, tf.nest.flatten(bug.expected()), strict=True)
    content = graph.as_graph_def().SerializeToString()
    return content, {"x": bug.x}, {tensor.name: values for tensor, values in expected}


def fault_of(graph: bytes, inputs: Arrays, expected: Arrays) -> str:
    """Returns how TensorFlow differs from NumPy, or "" if it does not."""
    try:
        [actual] = run(graph, [inputs], expected)
    except tf.errors.OpError as error:
        return f"it raises: ...{' '.join(error.message.split())[-120:]}"
    for name, right in expected.items():
        found = actual[name]
        if found.shape != right.shape:
            return f"the shape is {found.shape}, and NumPy's is {right.shape}"
        if (wrong := ~np.isclose(found, right, 1e-4, 1e-4)).any():
            return f"it gives {found[wrong][0]:.4g}, and NumPy gives {right[wrong][0]:.4g}"
    return ""


def _show(name: str) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # An abort would print a long stack trace.
    fault = fault_of(*example_of(name))
    print(f"  {fault or 'NO LONGER DIFFERS'}", flush=True)
    sys.exit(not fault)


def main() -> int:
    gone = 0
    for name, bug in BUGS.items():
        print(f"{name}: {bug.text}", flush=True)
        # TensorFlow reads these variables as it loads, and one example aborts its process.
        os.environ.update(TF_ENABLE_ONEDNN_OPTS=str(int(bug.onednn)), TF_CPP_MIN_LOG_LEVEL="3")
        process = multiprocessing.get_context("spawn").Process(target=_show, args=[name])
        process.start()
        process.join()
        if (status := process.exitcode or 0) < 0:
            print(f"  the process dies of signal {-status}")
        gone += status > 0
    return int(gone > 0)


if __name__ == "__main__":
    sys.exit(main())
