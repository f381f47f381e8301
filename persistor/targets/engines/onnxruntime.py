"""An .onnx or .ort file, on ONNX Runtime's CPU."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from persistor.errors import import_extra
from persistor.runtimes.libraries import import_onnx
from persistor.targets.engines.protocol import Engine, Order, native_faults
from persistor.targets.ports import Port, Quantisation
from persistor.tensors import DTYPES, STRING, Arrays, as_array

if TYPE_CHECKING:
    from onnxruntime import NodeArg

_DTYPE_NAMES = {"float": "float32", "double": "float64"}
_QUANTISED = (np.dtype(np.int8), np.dtype(np.uint8))


class OnnxRuntime(Engine):
    def __init__(self, path: Path, order: Order) -> None:
        ort = import_onnx("onnxruntime")
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        self._label = path.name
        with native_faults(f"ONNX Runtime cannot open {path.name}"):
            self._session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        inputs = [_port(argument) for argument in self._session.get_inputs()]
        outputs = [_port(a) for a in self._session.get_outputs() if a.type.startswith("tensor(")]
        has_bytes = any(port.dtype in _QUANTISED for port in (*inputs, *outputs))
        steps = _quantisations(path) if has_bytes and path.suffix.lower() != ".ort" else {}
        self.inputs = [replace(port, quantisation=steps.get(port.name)) for port in inputs]
        self.outputs = [replace(port, quantisation=steps.get(port.name)) for port in outputs]

    def run(self, feeds: Arrays) -> Arrays:
        names = [port.name for port in self.outputs]
        with native_faults(f"ONNX Runtime cannot run {self._label}"):
            given = self._session.run(names, {name: _fed(values) for name, values in feeds.items()})
        return {name: as_array(values, name) for name, values in zip(names, given, strict=True)}


def _port(argument: "NodeArg") -> Port:
    element = argument.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in argument.shape)
    # It shows an unknown rank as it does a scalar.
    return Port(argument.name, DTYPES.get(_DTYPE_NAMES.get(element, element)), shape or None)


def _fed(values: np.ndarray) -> np.ndarray:
    """It would take the repr of bytes for the text."""
    return np.vectorize(bytes.decode, [object])(values) if values.dtype == STRING else values


def _quantisations(path: Path) -> Mapping[str, Quantisation]:
    """A tensor has no scale of its own: that is in the node that makes it, or reads it."""
    onnx = import_extra("onnx", "onnx")
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    found = {}
    for node in graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        steps = [constants.get(name) for name in node.input[1:] if name]
        if all(step is not None and step.data_type and np.prod(step.dims) == 1 for step in steps):
            scale, *zero = (onnx.numpy_helper.to_array(s, str(path.parent)).item() for s in steps)
            integers = node.output[0] if node.op_type == "QuantizeLinear" else node.input[0]
            found[integers] = Quantisation(scale, sum(zero))
    moves = [node for node in graph.node if node.op_type in ("Identity", "Transpose", "Reshape")]
    for node in moves:
        if node.input[0] in found:
            found.setdefault(node.output[0], found[node.input[0]])
    for node in reversed(moves):
        if node.output[0] in found:
            found.setdefault(node.input[0], found[node.output[0]])
    return found
