"""Runs models on ONNX Runtime, on the CPU. TensorFlow is loaded only to convert a graph."""

import ctypes
import functools
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from persistor.errors import ModelError, PersistorError, import_extra, listed
from persistor.runtimes.interface import (
    Backend,
    ModelFile,
    Port,
    Quantisation,
    Session,
    depends_on_inputs,
    native_errors,
)
from persistor.runtimes.protocol import UnsupportedError
from persistor.tensors import DTYPES, STRING, Arrays, as_array, is_bfloat16, plain_name

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto
    from onnxruntime import NodeArg, OrtValue

    from persistor.execution.subgraphs import Subgraph

_TENSOR_TYPE = re.compile(r"(optional\()?tensor\((\w+)\)+")
_DTYPE_NAMES = {"float": "float32", "double": "float64"}
_QUANTISED = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))
_ONNX_BFLOAT16 = 16
_NO_KERNEL = re.compile(r"Could not find an implementation for (\w+)\(\d+\) node with name '(.*?)'")
_WRONG_TYPE = re.compile(r"Type .tensor\((\w+)\). of .*?operator \((\w+)\) in node \((.*?)\)")


def import_onnx(module: str) -> ModuleType:
    """Imports a module of the `onnx` extra, with ONNX Runtime's telemetry turned off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_extra(module, "onnx")


class _OnnxRuntime(Backend):
    def convert(self, subgraph: "Subgraph") -> ModelFile:
        """Converts `subgraph` with tf2onnx. The result's `content` is an `onnx.ModelProto`."""
        from persistor.runtimes.onnx_converter import to_onnx

        return to_onnx(subgraph, import_onnx("tf2onnx"))

    def open(self, file: ModelFile) -> Session:
        with _errors("open", file):
            return _OnnxSession(file)


class _OnnxSession(Session):
    def __init__(self, file: ModelFile) -> None:
        self._file, self._ort = file, import_onnx("onnxruntime")
        self._ort.disable_telemetry_events()
        options = self._ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        model = file.path or cast("ModelProto", file.content).SerializeToString()
        self._session = session = self._ort.InferenceSession(
            model, options, ["CPUExecutionProvider"]
        )
        # An input with an initialiser has a default value, and `get_inputs` leaves it out.
        defaults = map(_port, session.get_overridable_initializers())
        inputs = [*map(_port, session.get_inputs())]
        inputs += [replace(port, is_optional=True) for port in defaults]
        outputs = [_port(a) for a in session.get_outputs() if _TENSOR_TYPE.fullmatch(a.type)]
        self._check_outputs_are_tensors(outputs)
        steps: Mapping[str, Quantisation] = {}
        may_be_quantised = any(port.dtype in _QUANTISED for port in (*inputs, *outputs))
        if may_be_quantised and file.path and file.path.suffix.lower() != ".ort":
            steps = _quantisations(file.path)
        self.inputs = [replace(port, quantisation=steps.get(port.name)) for port in inputs]
        self.outputs = [replace(port, quantisation=steps.get(port.name)) for port in outputs]

    def run(self, feeds: Arrays) -> Arrays:
        names = [port.name for port in self.outputs]
        with _errors("run", self._file):
            # ONNX Runtime cannot return bfloat16 as a NumPy array, only as its own OrtValue.
            if any(port.dtype is not None and is_bfloat16(port.dtype) for port in self.outputs):
                fed = {name: self._ort_value(values) for name, values in feeds.items()}
                results = [*map(_from_ort_value, self._session.run_with_ort_values(names, fed))]
            else:
                results = self._session.run(names, {n: self._feed(v) for n, v in feeds.items()})
        pairs = zip(names, results, strict=True)
        return {name: as_array(values, name) for name, values in pairs if values is not None}

    def is_folded(self) -> bool:
        graph = cast("ModelProto", self._file.content).graph
        steps = ((node.op_type != "Identity", _reads(node), node.output) for node in graph.node)
        return not depends_on_inputs(steps, (port.name for port in self.inputs or ()))

    def _check_outputs_are_tensors(self, tensors: list[Port]) -> None:
        # If a requested output is a sequence or a ZipMap, another could be paired with it by shape.
        outputs = self._session.get_outputs()
        others = [f"'{a.name}' ({a.type})" for a in outputs if not _TENSOR_TYPE.fullmatch(a.type)]
        named = {plain_name(port.name) for port in tensors}
        if others and (unmatched := [n for n in self._file.outputs if plain_name(n) not in named]):
            raise ModelError(
                f"the target has no tensor named {listed(unmatched)}, and persistor cannot compare "
                f"its output {listed(others)}, which is not a tensor. Export the model with tensor "
                "outputs (without ZipMap), or choose another output with the target's key `names`."
            )

    def _feed(self, values: np.ndarray) -> "np.ndarray | OrtValue":
        if values.dtype == STRING:  # ONNX Runtime would read b"a" as the text "b'a'".
            texts = [item.decode() for item in values.ravel()]
            return np.array(texts, STRING).reshape(values.shape)
        return self._ort_value(values) if is_bfloat16(values.dtype) else values

    def _ort_value(self, values: np.ndarray) -> "OrtValue":
        if values.dtype == STRING:
            raise UnsupportedError(reason="ONNX Runtime cannot return bfloat16 for string inputs")
        dense, kind = np.asarray(values, order="C"), self._ort.OrtValue
        if is_bfloat16(values.dtype):
            return kind.ortvalue_from_numpy_with_onnx_type(dense.view(np.uint16), _ONNX_BFLOAT16)
        return kind.ortvalue_from_numpy(dense)


def _from_ort_value(value: "OrtValue") -> np.ndarray | None:
    if not value.has_value():
        return None
    if "bfloat16" not in value.data_type():
        return np.array(value.numpy())
    data = ctypes.string_at(
        value.data_ptr(), math.prod(value.shape()) * DTYPES["bfloat16"].itemsize
    )
    return np.frombuffer(data, DTYPES["bfloat16"]).reshape(value.shape())


def _port(argument: "NodeArg") -> Port:
    found = _TENSOR_TYPE.fullmatch(argument.type)
    dtype = DTYPES.get(_DTYPE_NAMES.get(found[2], found[2])) if found else None
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in argument.shape)
    # ONNX Runtime reports the same empty shape for a scalar and for an unknown rank.
    return Port(argument.name, dtype, shape or None, is_optional=argument.type[:8] == "optional")


def _reads(node: "NodeProto") -> Iterator[str]:
    """Yields the tensors that a node reads, including those read by its branches or loop body."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _quantisations(path: Path) -> Mapping[str, Quantisation]:
    """Returns the scale and zero point of each quantised tensor in an ONNX file, by tensor name."""
    onnx = import_onnx("onnx")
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


def _explain(text: str, subgraph: "Subgraph") -> PersistorError | None:
    from persistor.runtimes.converting import original_op, unsupported_dtype

    graph = subgraph.graph
    if found := _WRONG_TYPE.search(text):
        op = original_op(found[3], graph) or found[2]
        return UnsupportedError(op, reason=f"ONNX's {found[2]} takes no {found[1]}")
    if found := _NO_KERNEL.search(text):
        dtypes = ", ".join(sorted({values.dtype.name for values in subgraph.inputs.values()}))
        fed = f" (the graph's inputs are {dtypes})" if dtypes else ""
        reason = f"ONNX Runtime has no {found[1]} kernel for this dtype{fed}"
        return UnsupportedError(original_op(found[2], graph) or found[1], reason=reason)
    if "Actual: (tensor(bfloat16)) , expected: (tensor(float16))" in text:
        return UnsupportedError("Placeholder", reason="tf2onnx turns bfloat16 into float16")
    if found := re.search(r"MLDataType for: tensor\((complex\d+)\) is not", text):
        return unsupported_dtype(graph, found[1], "ONNX Runtime")
    return None


_errors = functools.partial(native_errors, "ONNX Runtime", _explain)
BACKEND = _OnnxRuntime()
