"""Helpers that build small graphs and model files for the tests of the runtimes."""

import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf

from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.graph import Graph
from persistor.runtimes.interface import ModelFile
from persistor.runtimes.registry import find_runtime, load_runtime, target_spec
from tests.shipped import installed

sys.modules.setdefault("openvino_telemetry", None)  # OpenVINO then uses a stub, and sends nothing.
_IMPORTER = Path(__file__).with_name("tensorflow_command.py")
_OWN = {
    "command": "cmd:" + shlex.join([sys.executable, str(_IMPORTER)]),
    "function": f"{_IMPORTER}:Importer",
}


def backend(runtime):
    name = installed(runtime) if runtime in ("tfjs", "dl4j") else _OWN.get(runtime, runtime)
    return load_runtime(find_runtime(name))


def subgraph_of(build, values, shape="fixed"):
    """A graph from the placeholder `x` to the output `y`."""
    with tf.Graph().as_default() as graph:
        dtype = tf.string if values.dtype == object else values.dtype
        x = tf.compat.v1.placeholder(dtype, values.shape if shape == "fixed" else shape, "x")
        tf.identity(build(x), name="y")
    return Subgraph(Graph(graph.as_graph_def()), {"x": values}, ["y"])


def opened(path, **options):
    """Opens a file as a target does, with the runtime that its format calls for."""
    return load_runtime(target_spec(None, path)).open(ModelFile(path, **options))


def write_tflite(path, module, signatures, **settings):
    """Also leaves the SavedModel, in a folder with the same name but no ending."""
    tf.saved_model.save(module, str(path.with_suffix("")), signatures=signatures)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(path.with_suffix("")), [*signatures])
    for key, value in settings.items():
        setattr(converter, key, value)
    path.write_bytes(converter.convert())
    return path


def write_onnx(path, nodes, inputs, outputs, **constants):
    """Each node is `(op, inputs, output, attributes)`."""
    helper = onnx.helper
    made = [helper.make_node(op, fed, [name], **keys) for op, fed, name, keys in nodes]
    tensors = [onnx.numpy_helper.from_array(np.array(v), name) for name, v in constants.items()]
    graph = helper.make_graph(made, "graph", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def write_ir(path, x, y, sinks=()):
    import openvino

    x.output(0).get_tensor().set_names({"x"})
    y.output(0).get_tensor().set_names({"y"})
    model = openvino.Model([openvino.opset13.result(y)], list(sinks), [x])
    openvino.save_model(model, path, compress_to_fp16=False)
    return path
