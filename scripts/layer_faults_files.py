"""Makes the files that layer_faults.py measures: right conversions, and some with one faulty layer.

A fault is planted in the source's graph before converting, or in a quantised file afterwards. A
*layer* is a convolution, matrix product or pooling, with the bias, batch norm and activation after.
"""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from ai_edge_litert import schema_py_generated as schema
from onnxruntime import quantization

from scripts.sign_off_files import MODELS, SAMPLES, GraphDef, imported, with_op

__all__ = ["MODELS", "TRUTH", "make"]

sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

TRUTH = "truth.json"
PRODUCTS = ("Conv2D", "DepthwiseConv2dNative", "MatMul")
POOLS = {"AvgPool": "MaxPool", "MaxPool": "AvgPool", "Mean": "Max"}
ACTIVATIONS = ("Relu", "Tanh")
USUAL_FORMATS = ("float.tflite", "int8.tflite", "float.onnx", "qdq.onnx")
# Each fault is also converted to two of these, in turn.
OTHER_FORMATS = (
    "float16.tflite",
    "dynamic.tflite",
    "qoperator.onnx",
    "dynamic.onnx",
    "float16.xml",
)
Random = np.random.Generator


def rounded(kernel: np.ndarray, bits: int) -> np.ndarray:
    step = np.abs(kernel).max() / (2 ** (bits - 1) - 1)
    return np.asarray(np.round(kernel / step) * step)


KERNEL_FAULTS: dict[str, Callable[[np.ndarray, Random], np.ndarray]] = {
    "other_weights": lambda kernel, random: random.permutation(kernel.ravel()).reshape(
        kernel.shape
    ),
    "drifted_weights": lambda kernel, random: kernel * random.normal(1, 0.2, kernel.shape),
    "wrong_scale": lambda kernel, _: kernel * 1.3,
    "3_bits": lambda kernel, _: rounded(kernel, 3),
    "4_bits": lambda kernel, _: rounded(kernel, 4),
}
# The factors for the scale of one quantised layer's result.
RANGE_FAULTS = {"clipped_range": 0.25, "4_bit_range": 16}


def layers_of(graph: GraphDef) -> dict[str, list[str]]:
    """Maps the first node of each layer to all the nodes of that layer."""
    nodes, layers = {node.name: node for node in graph.node}, {}
    for start in (node for node in graph.node if node.op in (*PRODUCTS, *POOLS)):
        members = [start.name]
        while start.op in PRODUCTS and nodes[members[-1]].op not in ACTIVATIONS:
            readers = [node for node in graph.node if members[-1] in node.input]
            if len(readers) != 1 or readers[0].op in (*PRODUCTS, *POOLS, "Softmax"):
                break
            others = [edge for edge in readers[0].input if edge != members[-1] and edge[0] != "^"]
            if any(depends_on_input(graph, edge) for edge in others):
                break
            members.append(readers[0].name)
        layers[start.name] = members
    return layers


def depends_on_input(graph: GraphDef, edge: str) -> bool:
    upstream = tf.compat.v1.graph_util.extract_sub_graph(graph, [edge.partition(":")[0]])
    return any(node.op == "Placeholder" for node in upstream.node)


def faulty_graphs(graph: GraphDef, random: Random) -> Iterator[tuple[str, GraphDef, list[str]]]:
    """Yields each fault's name, the graph with that fault, and the nodes of the faulty layer."""
    layers, ops = layers_of(graph), {node.name: node.op for node in graph.node}
    choices = {name: [n for n in layers if ops[n] in PRODUCTS] for name in KERNEL_FAULTS}
    activated = [name for name, members in layers.items() if ops[members[-1]] in ACTIVATIONS]
    choices |= {"other_activation": activated, "no_activation": activated}
    choices["other_pooling"] = [name for name in layers if ops[name] in POOLS]
    for fault, names in ((fault, names) for fault, names in choices.items() if names):
        members, edited = layers[random.choice(names)], with_op(graph, {})
        nodes = {node.name: node for node in edited.node}
        first, last = nodes[members[0]], nodes[members[-1]]
        if fault in KERNEL_FAULTS:
            constant = nodes[first.input[1]]
            while constant.op != "Const":
                constant = nodes[constant.input[0]]
            kernel = KERNEL_FAULTS[fault](tf.make_ndarray(constant.attr["value"].tensor), random)
            constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.float32(kernel)))
        elif fault == "other_pooling":
            first.op = POOLS[first.op]
            first.attr.pop("explicit_paddings", None)
        else:
            last.op = "LeakyRelu" if fault == "other_activation" else "Identity"
        yield fault, edited, members


def to_tflite(graph: GraphDef, typical: np.ndarray, kind: str, file: Path) -> None:
    with tf.Graph().as_default() as wrapped:
        x = tf.compat.v1.placeholder(tf.float32, (1, *typical.shape[1:]), "x")
        y = tf.identity(imported(graph)(x), "y")
    converter = tf.compat.v1.lite.TFLiteConverter(wrapped.as_graph_def(), [x], [y])
    if kind != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if kind == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if kind == "int8":
        converter.representative_dataset = lambda: ([sample[None]] for sample in typical)
        converter.inference_input_type = converter.inference_output_type = tf.int8
    file.write_bytes(converter.convert())


class Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: np.ndarray) -> None:
        self._batches = iter([{"x:0": samples}])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def convert(graph: GraphDef, typical: np.ndarray, file: Path) -> None:
    """Writes NAME.KIND.ENDING. Other ONNX files and IR are made from NAME.float.onnx."""
    name, kind, ending = file.name.split(".")
    plain = file.with_name(f"{name}.float.onnx")
    if ending == "tflite":
        to_tflite(graph, typical, kind, file)
    elif ending == "xml":
        import openvino

        openvino.save_model(openvino.convert_model(plain), file, compress_to_fp16=True)
    elif kind == "float":
        ends = {"input_names": ["x:0"], "output_names": ["y:0"]}
        tf2onnx.convert.from_graph_def(graph, **ends, opset=17, output_path=str(file))
    elif kind == "dynamic":
        quantization.quantize_dynamic(plain, file, weight_type=quantization.QuantType.QUInt8)
    else:
        formats = {
            "qdq": quantization.QuantFormat.QDQ,
            "qoperator": quantization.QuantFormat.QOperator,
        }
        quantization.quantize_static(
            plain,
            file,
            Batches(typical),
            formats[kind],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )


def with_tflite_range(file: Path, members: list[str], factor: float) -> bytes | None:
    """Scales the range of a layer's result, which the converter names after the layer's nodes."""
    data = bytearray(file.read_bytes())
    graph = schema.Model.GetRootAs(data).Subgraphs(0)
    results = [graph.Tensors(graph.Operators(n).Outputs(0)) for n in range(graph.OperatorsLength())]
    for tensor in results:
        if tensor.Name().decode().split(";")[0].removeprefix("net/") in members:
            tensor.Quantization().ScaleAsNumpy()[...] *= factor  # A view of `data`.
            return bytes(data)
    return None


def with_onnx_range(file: Path, members: list[str], factor: float) -> bytes | None:
    model = onnx.load(file)
    scales = {tensor.name: tensor for tensor in model.graph.initializer}
    for member in reversed(members):
        if (scale := scales.get(f"{member}:0_scale")) is not None:
            edited = onnx.numpy_helper.to_array(scale) * np.float32(factor)
            scale.CopyFrom(onnx.numpy_helper.from_array(np.asarray(edited), scale.name))
            return bytes(model.SerializeToString())
    return None


def make(model: str, data: Path, folder: Path) -> None:
    """Writes the files for `model`, and last of all the nodes of each file's faulty layer."""
    logging.disable(logging.WARNING)
    folder.mkdir(parents=True, exist_ok=True)
    source, random = MODELS[model](data, np.random.default_rng(0)), np.random.default_rng(1)
    (folder / "source.pb").write_bytes(source.graph.SerializeToString())
    np.save(folder / "samples.npy", np.float32(source.samples[:SAMPLES]))
    truth: dict[str, list[str]] = {}

    def add(
        name: str, graph: GraphDef, formats: list[str], members: list[str], data: int = 0
    ) -> None:
        for file in (f"{name}.{kind}" for kind in formats):
            # ONNX Runtime's quantiser drops these models' Relu ops, so no such file is right.
            if model in ("upscaler", "landmarks") and "qoperator" in file:
                continue
            convert(graph, source.typical(data).astype(np.float32), folder / file)
            truth[file] = members

    add("right", source.graph, [*USUAL_FORMATS, *OTHER_FORMATS], [])
    add("recalibrated", source.graph, list(USUAL_FORMATS[1:]), [], data=1)
    del truth["recalibrated.float.onnx"]
    for number, (fault, graph, members) in enumerate(faulty_graphs(source.graph, random)):
        others = np.roll(OTHER_FORMATS, 2 * number + len(model))[:2].tolist()
        add(fault, graph, [*USUAL_FORMATS, *others], members)
    ops = {node.name: node.op for node in source.graph.node}
    layers = [found for name, found in layers_of(source.graph).items() if ops[name] in PRODUCTS]
    for fault, factor in RANGE_FAULTS.items():
        for kind, edit in (("int8.tflite", with_tflite_range), ("qdq.onnx", with_onnx_range)):
            for members in (layers[number] for number in random.permutation(len(layers) - 1)):
                if edited := edit(folder / f"right.{kind}", members, factor):
                    (folder / f"{fault}.{kind}").write_bytes(edited)
                    truth[f"{fault}.{kind}"] = members
                    break
    (folder / TRUTH).write_text(json.dumps(truth, indent=1))
