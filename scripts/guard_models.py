"""Spoils trained models in small ways, and counts the changes that default goldens miss.

    PERSISTOR_TEST_DATA=DATA python -m scripts.guard_models FOLDER [MODEL...]

Each model gets `add` and `generate`, and then one `check` for each change. The script also counts
false alarms: the model saved again, other TensorFlow settings, and right float conversions.
It exits 1 if more than 1 change in 20 is missed, or if there is a false alarm.
"""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from persistor import cli, load_fixture
from persistor.fixtures.store import Store
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.jobs import JobOptions
from persistor.jobs.check import check
from persistor.jobs.listing import load_specs
from persistor.results import Status
from persistor.workers.tasks import Execution, Numerics

DIGITS = Path(__file__).parent / "models" / "digits.keras"
SETTINGS = {
    "oneDNN": Numerics(onednn=True),
    "an SSE4.1 CPU": Numerics(instruction_set="SSE41"),
    "oneDNN and Grappler on an AVX CPU": Numerics(2, True, True, "AVX"),
}


class Editable(Protocol):
    """A model whose parts are listed in the order of their use."""

    kernels: list[Any]
    biases: list[Any]
    norms: list[Any]
    relus: list[Any]

    def edit(self, weight: Any, change: Callable[[np.ndarray], np.ndarray]) -> None: ...
    def halve_epsilon(self, norm: Any) -> None: ...
    def toggle_ceiling(self, relu: Any) -> None: ...
    def leak(self, relu: Any) -> None: ...
    def save(self, path: Path) -> None: ...


class KerasFile:
    def __init__(self, path: Path) -> None:
        import keras
        import tf_keras

        self._library: Any = keras if path.suffix == ".keras" else tf_keras
        self._model = self._library.models.load_model(path, compile=False)
        layers = self._model.layers
        self.kernels = [w for layer in layers for w in layer.weights if len(w.shape) > 1]
        self.biases = [w for w in self._model.weights if "bias" in w.name or "beta" in w.name]
        self.norms = [layer for layer in layers if hasattr(layer, "epsilon")]
        self.relus = [
            layer
            for layer in layers
            if type(layer).__name__ == "ReLU" or layer.get_config().get("activation") == "relu"
        ]
        self._replaced: dict[str, Any] = {}

    def edit(self, weight: Any, change: Callable[[np.ndarray], np.ndarray]) -> None:
        weight.assign(change(weight.numpy()))

    def halve_epsilon(self, norm: Any) -> None:
        norm.epsilon /= 2

    def toggle_ceiling(self, relu: Any) -> None:
        self._replaced[relu.name] = self._library.layers.ReLU(max_value=6, name=relu.name)

    def leak(self, relu: Any) -> None:
        self._replaced[relu.name] = self._library.layers.ReLU(negative_slope=0.01, name=relu.name)

    def save(self, path: Path) -> None:
        self._library.models.clone_model(
            self._model, clone_function=lambda layer: self._replaced.get(layer.name, layer)
        ).save(path)


class FrozenFile:
    """A frozen graph. `features` cuts off an audio front end, which no converter supports."""

    def __init__(self, path: Path, output: str, features: Sequence[int] = ()) -> None:
        graph = GraphDef.FromString(path.read_bytes())
        for node in (node for node in graph.node if features and node.op == "Mfcc"):
            with tf.Graph().as_default():
                node.CopyFrom(tf.compat.v1.placeholder("float32", features, node.name).op.node_def)
        self._graph = tf.compat.v1.graph_util.extract_sub_graph(graph, [output])
        nodes = self._nodes = {node.name: node for node in self._graph.node}
        self.kernels = self._constants(("Conv2D", "DepthwiseConv2dNative", "MatMul"), 2)
        self.biases = self._constants(("BiasAdd", "Add", "FusedBatchNormV3"), 1)
        self.norms = [node for node in nodes.values() if node.op.startswith("FusedBatchNorm")]
        self.relus = [node for node in nodes.values() if node.op in ("Relu", "Relu6")]

    def _constants(self, ops: Sequence[str], least_rank: int) -> list[NodeDef]:
        found = []
        for user in (node for node in self._nodes.values() if node.op in ops):
            node = self._nodes[user.input[2 if "Norm" in user.op else 1].partition(":")[0]]
            while node.op in ("Identity", "Enter"):
                node = self._nodes[node.input[0]]
            if node.op == "Const" and len(node.attr["value"].tensor.tensor_shape.dim) >= least_rank:
                found.append(node)
        return found

    def edit(self, weight: NodeDef, change: Callable[[np.ndarray], np.ndarray]) -> None:
        tensor = weight.attr["value"].tensor
        tensor.CopyFrom(tf.make_tensor_proto(change(tf.make_ndarray(tensor)).astype(np.float32)))

    def halve_epsilon(self, norm: NodeDef) -> None:
        norm.attr["epsilon"].f /= 2

    def toggle_ceiling(self, relu: NodeDef) -> None:
        relu.op = "Relu" if relu.op == "Relu6" else "Relu6"

    def leak(self, relu: NodeDef) -> None:
        relu.op, relu.attr["alpha"].f = "LeakyRelu", 0.01

    def save(self, path: Path) -> None:
        path.write_bytes(self._graph.SerializeToString())


@dataclass(frozen=True)
class Subject:
    file: str
    open: Callable[[], Editable]
    runs_on_onednn: bool = True
    """False if that takes too long: one run of DeepLab on oneDNN can take a minute."""


def subjects(data: Path) -> dict[str, Subject]:
    trained, shipped = data / "trained-models", data / "shipped-models"

    def spotter(name: str) -> Subject:
        return Subject("m.pb", lambda: FrozenFile(shipped / name, "labels_softmax", [1, 49, 10]))

    return {
        "digits": Subject("m.keras", lambda: KerasFile(DIGITS)),
        "resnet": Subject("m.h5", lambda: KerasFile(shipped / "pretrainedResnet.h5")),
        "xception": Subject("m.h5", lambda: KerasFile(trained / "mini_xception.hdf5")),
        "ds_cnn": spotter("DS_CNN_S.pb"),
        "crnn": spotter("CRNN_S.pb"),
        "fsrcnn": Subject("m.pb", lambda: FrozenFile(trained / "FSRCNN_x2.pb", "NHWC_output")),
        "deeplab": Subject(
            "m.pb",
            lambda: FrozenFile(trained / "deeplab_dm05_513.pb", "SemanticPredictions"),
            False,
        ),
    }


def _middle(parts: Sequence[Any]) -> Any:
    return parts[len(parts) // 2]


def _first_raised(values: np.ndarray) -> np.ndarray:
    return np.where(np.arange(values.size) == 0, values + 0.01, values)


def _first_two_swapped(values: np.ndarray) -> np.ndarray:
    return values[..., [1, 0, *range(2, values.shape[-1])]]


def _largest_zeroed(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) == np.abs(values).max(), 0, values)


CHANGES: dict[str, Callable[[Editable], None]] = {
    "first kernel times 1.01": lambda m: m.edit(m.kernels[0], lambda k: k * 1.01),
    "middle kernel times 1.01": lambda m: m.edit(_middle(m.kernels), lambda k: k * 1.01),
    "last kernel times 1.01": lambda m: m.edit(m.kernels[-1], lambda k: k * 1.01),
    "first bias plus 0.01": lambda m: m.edit(m.biases[0], lambda b: b + 0.01),
    "one value of the last bias plus 0.01": lambda m: m.edit(m.biases[-1], _first_raised),
    "two outputs swapped": lambda m: m.edit(m.kernels[-1], _first_two_swapped),
    "one middle weight zeroed": lambda m: m.edit(_middle(m.kernels), _largest_zeroed),
    "middle epsilon halved": lambda m: m.halve_epsilon(_middle(m.norms)),
    "first ReLU and ReLU6 exchanged": lambda m: m.toggle_ceiling(m.relus[0]),
    "last ReLU leaks 0.01": lambda m: m.leak(m.relus[-1]),
}


def persistor(*words: str) -> int:
    with contextlib.redirect_stdout(io.StringIO()):
        return cli.main([*words, *([] if words[0] == "add" else ["-j", "1"])])


def status_under(numerics: Numerics) -> Status:
    """Checks the model here. The command has no options for these settings."""
    specs = load_specs(Path("models.yaml")).specs
    [result] = check(
        specs, Store(Path("golden").absolute()), JobOptions(Execution(numerics=numerics))
    )
    return result.status


def conversions() -> Iterator[tuple[str, bytes]]:
    """Yields float conversions of the golden's graph, by the stock converters."""
    import tf2onnx

    fixture = load_fixture("golden/m")
    inputs, outputs = list(fixture.inputs), list(fixture.predictions)
    shapes = {name: list(values.shape) for name, values in fixture.inputs.items()}
    graph = GraphDef.FromString(Path("golden/m/frozen_model.pb").read_bytes())
    for node in (node for node in graph.node if node.name in shapes):
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(shapes[node.name]).as_proto())
        node.attr.pop("_output_shapes", None)
    Path(graph_file := "sized.pb").write_bytes(graph.SerializeToString())
    tensors = ([f"{name}:0" for name in names] for names in (inputs, outputs))
    onnx_model, _ = tf2onnx.convert.from_graph_def(graph, None, *tensors, opset=17)
    yield "m.onnx", onnx_model.SerializeToString()
    if not any(node.op == "Enter" for node in graph.node):  # LiteRT has no TensorFlow 1 loops.
        lite = tf.compat.v1.lite.TFLiteConverter
        yield "m.tflite", lite.from_frozen_graph(graph_file, inputs, outputs, shapes).convert()


def try_model(subject: Subject) -> tuple[dict[str, bool], dict[str, bool]]:
    """Returns whether each change was noticed, and whether each right variant passed."""
    path = Path(subject.file)
    subject.open().save(path)
    assert persistor("add", subject.file, "--name", "m") == persistor("generate") == 0
    right = {
        name: status_under(numerics) is Status.PASSED
        for name, numerics in SETTINGS.items()
        if subject.runs_on_onednn or not numerics.onednn
    }
    for name, content in conversions():
        Path(name).write_bytes(content)
        right[name] = persistor("check", "m", "--model", name) == 0
    subject.open().save(path)
    right["saved again"] = persistor("check", "--strict") == 0
    noticed = {}
    for name, change in CHANGES.items():
        model = subject.open()
        if model.norms or "epsilon" not in name:
            change(model)
            model.save(path)
            status = status_under(Numerics())
            assert status in (Status.PASSED, Status.FAILED), name
            noticed[name] = status is Status.FAILED
    return noticed, right


def main(folder: Path, names: Sequence[str]) -> int:
    known = subjects(Path(os.environ["PERSISTOR_TEST_DATA"]).absolute())
    changes: list[bool] = []
    variants: list[bool] = []
    for name in names or known:
        (folder / name).mkdir(parents=True)
        with contextlib.chdir(folder / name):
            noticed, right = try_model(known[name])
        print(
            f"{name}: {len(noticed)} changes, missed: {[c for c in noticed if not noticed[c]]}; "
            f"{len(right)} right variants, failed: {[v for v in right if not right[v]]}",
            flush=True,
        )
        changes += noticed.values()
        variants += right.values()
    missed, alarms = changes.count(False), variants.count(False)
    print(f"missed {missed} of {len(changes)} changes; {alarms} false alarms in {len(variants)}")
    return 0 if 20 * missed <= len(changes) and not alarms else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else __doc__)
