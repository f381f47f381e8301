"""Measures the default tolerance's margins on trained models.

    PERSISTOR_TEST_DATA=/path/to/data python -m scripts.false_alarms [MODEL...]

Each figure is an error divided by what the default allows, for the worst value of a golden of four
runs. A right runtime must stay below 1 on every golden. A kernel times 1.01 must go above 1.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from persistor.compare import Tolerance, fit_to_runs
from persistor.compare.differences import absolute_error, allowed_errors

Runs = list[Sequence[np.ndarray]]
_RANGES = 4
_SETTINGS = {
    "plain": {"TF_ENABLE_ONEDNN_OPTS": "0"},
    "oneDNN": {"TF_ENABLE_ONEDNN_OPTS": "1"},
    "oneDNN on SSE4.1": {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": "SSE41"},
}
_SPOILT = "times 1.01"


@dataclass(frozen=True)
class Subject:
    file: str
    input: str
    shape: tuple[int, ...]
    outputs: tuple[str, ...]
    """The output, and after a softmax its logits."""
    goldens: int

    def inputs(self) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        drawn = []
        for _ in range(self.goldens):
            for top, deviation in ((1, 1), (255, 32)):
                drawn += [
                    random.uniform(0, top, self.shape),
                    random.normal(0, deviation, self.shape),
                ]
        return [values.astype(np.float32) for values in drawn]


_SUBJECTS = {
    "resnet": Subject(
        "shipped-models/pretrainedResnet.h5",
        "x",
        (1, 32, 32, 3),
        ("model/dense/Softmax", "model/dense/BiasAdd"),
        25,
    ),
    "xception": Subject(
        "trained-models/mini_xception.hdf5",
        "x",
        (1, 64, 64, 1),
        ("model_1/predictions/Softmax", "model_1/global_average_pooling2d_1/Mean"),
        25,
    ),
    "ds_cnn": Subject(
        "shipped-models/DS_CNN_S.pb",
        "Mfcc",
        (1, 49, 10),
        ("labels_softmax", "MobileNet/fc1/BiasAdd"),
        25,
    ),
    "fsrcnn": Subject(
        "trained-models/FSRCNN_x2.pb", "IteratorGetNext", (1, 32, 32, 1), ("NCHW_output",), 5
    ),
    "deeplab": Subject(
        "trained-models/deeplab_dm05_513.pb",
        "MobilenetV2/MobilenetV2/input",
        (1, 513, 513, 3),
        ("ResizeBilinear_2",),
        1,
    ),
}


def _graph(subject: Subject) -> Any:
    """Returns the GraphDef from the subject's input to its outputs."""
    import tensorflow as tf
    import tf_keras

    freezing = import_module("tensorflow.python.framework.convert_to_constants")
    strip_unused = import_module("tensorflow.python.tools.strip_unused_lib").strip_unused
    path = Path(os.environ["PERSISTOR_TEST_DATA"], subject.file)
    if path.suffix == ".pb":
        graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    else:
        model = tf_keras.models.load_model(path, compile=False)
        traced = tf.function(lambda x: model(x, training=False), autograph=False)
        function = traced.get_concrete_function(tf.TensorSpec(subject.shape, name="x"))
        graph = freezing.convert_variables_to_constants_v2(function).graph.as_graph_def()
    graph = strip_unused(graph, [subject.input], list(subject.outputs), tf.float32.as_datatype_enum)
    fed = next(node for node in graph.node if node.name == subject.input)
    fed.attr["shape"].shape.CopyFrom(tf.TensorShape(subject.shape).as_proto())
    return graph


def _run(graph: Any, subject: Subject) -> Runs:
    import tensorflow as tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph, name="")
        outputs = [f"{name}:0" for name in subject.outputs]
        return [session.run(outputs, {f"{subject.input}:0": x}) for x in subject.inputs()]


def _converted(graph: Any, subject: Subject) -> Iterator[tuple[str, Callable[[np.ndarray], Any]]]:
    """Yields each runtime's name, and a function that runs the converted graph on it."""
    import onnxruntime
    import openvino
    import tensorflow as tf
    import tf2onnx
    from ai_edge_litert.interpreter import Interpreter

    with tempfile.TemporaryDirectory() as folder:
        frozen, onnx = Path(folder, "graph.pb"), f"{folder}/graph.onnx"
        frozen.write_bytes(graph.SerializeToString())
        converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(
            str(frozen), [subject.input], list(subject.outputs)
        )
        lite = Interpreter(model_content=converter.convert())
        lite.allocate_tensors()

        def run_lite(x: np.ndarray) -> list[np.ndarray]:
            lite.set_tensor(lite.get_input_details()[0]["index"], x)
            lite.invoke()
            return [lite.get_tensor(port["index"]) for port in lite.get_output_details()]

        yield "LiteRT", run_lite
        fed, outputs = f"{subject.input}:0", [f"{name}:0" for name in subject.outputs]
        tf2onnx.convert.from_graph_def(graph, None, [fed], outputs, output_path=onnx)
        session = onnxruntime.InferenceSession(onnx)
        yield "ONNX Runtime", lambda x: session.run(None, {fed: x})
        compiled = openvino.Core().compile_model(onnx, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        yield "OpenVINO", lambda x: compiled(x).to_tuple()


def _measure(setting: str, names: Sequence[str]) -> dict[tuple[str, str], Runs]:
    """Runs in a new process, because TensorFlow reads its settings once."""
    os.environ.update(_SETTINGS[setting], TF_CPP_MIN_LOG_LEVEL="3")
    found = {}
    for name in names:
        graph = _graph(subject := _SUBJECTS[name])
        found[name, setting] = _run(graph, subject)
        if setting != "plain":
            continue
        for runtime, run in _converted(graph, subject):
            found[name, runtime] = [run(x) for x in subject.inputs()]
        constants = (node.attr["value"].tensor for node in graph.node if node.op == "Const")
        kernels = [t for t in constants if len(t.tensor_shape.dim) in (2, 4) and t.ByteSize() > 250]
        for place, number in (("first", 0), ("middle", len(kernels) // 2), ("last", -1)):
            right = kernels[number].tensor_content
            kernels[number].tensor_content = (np.frombuffer(right, "f4") * 1.01).tobytes()
            found[name, f"{place} kernel {_SPOILT}"] = _run(graph, subject)
            kernels[number].tensor_content = right
    return found


def _ratios(golden: Runs, actual: Runs) -> Iterator[float]:
    """Yields the largest error over its allowance, for each golden of four runs."""
    for start in range(0, len(golden), _RANGES):
        runs = [dict(zip("yz", run, strict=False)) for run in golden[start : start + _RANGES]]
        tolerances = fit_to_runs(lambda _: Tolerance(), runs, behind={"y": "z"})
        yield max(
            (absolute_error(run[name], got) / allowed_errors(run[name], tolerance(name))).max()
            for run, tolerance, outputs in zip(runs, tolerances, actual[start:], strict=False)
            for name, got in zip(run, outputs, strict=True)
        )


def main(names: Sequence[str]) -> int:
    if "PERSISTOR_TEST_DATA" not in os.environ or not set(names) <= _SUBJECTS.keys():
        print(f"{__doc__}\nThe models are {', '.join(_SUBJECTS)}.", file=sys.stderr)
        return 2
    found: dict[tuple[str, str], Runs] = {}
    for setting in _SETTINGS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found |= pool.submit(_measure, setting, names or list(_SUBJECTS)).result()
    faults = 0
    for (name, variant), runs in sorted(found.items()):
        if variant != "plain":
            ratios = list(_ratios(found[name, "plain"], runs))
            worst = min(ratios) if _SPOILT in variant else max(ratios)
            faults += (worst > 1) != (_SPOILT in variant)
            print(f"{name:9} {variant:25} {worst:8.3g}")
    print(f"{faults} false alarms or misses")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
