"""Runs models on ONNX Runtime, on the CPU. TensorFlow is loaded only to convert a graph."""

import contextlib
import ctypes
import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from persistor.errors import ModelError, PersistorError, import_extra, listed
from persistor.runtimes import UnsupportedError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.interface import (
    Backend,
    ModelFile,
    Port,
    Session,
    depends_on_inputs,
    native_errors,
)
from persistor.runtimes.model_files import is_ort_format
from persistor.tensors import DTYPES, STRING, Arrays, as_array, is_bfloat16, plain_name

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession, NodeArg, OrtValue, SessionOptions

    from persistor.execution.subgraphs import Subgraph
    from persistor.runtimes.onnx_graph import OnnxGraph

_TENSOR_TYPE = re.compile(r"(optional\()?tensor\((\w+)\)+")
_DTYPE_NAMES = {"float": "float32", "double": "float64"}
_QUANTISED = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))
_ONNX_BFLOAT16 = 16
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_INTEGER_PRODUCT = re.compile(r"^QLinear(Conv|MatMul)|^QGemm|Integer|^DynamicQuantize(?!Linear)")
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
        self._graph: OnnxGraph | None = None
        model = file.path or cast("ModelProto", file.content).SerializeToString()
        self._session = session = self._load(model)
        # An input with an initialiser has a default value, and `get_inputs` leaves it out.
        defaults = map(_port, session.get_overridable_initializers())
        self.inputs = [replace(_port(a), index=n) for n, a in enumerate(session.get_inputs())]
        self.inputs += [replace(port, is_optional=True) for port in defaults]
        self.outputs = _tensor_ports(session.get_outputs())
        self._check_outputs_are_tensors(self.outputs)
        if file.path and not is_ort_format(file.path):
            self._read_file(file.path)

    def run(self, feeds: Arrays) -> Arrays:
        return self._run(self._session, self.outputs, feeds)

    def file_graph(self) -> "OnnxGraph | None":
        return self._graph

    def is_folded(self) -> bool:
        from persistor.runtimes.onnx_graph import reads

        graph = cast("ModelProto", self._file.content).graph
        steps = ((node.op_type != "Identity", reads(node), node.output) for node in graph.node)
        return not depends_on_inputs(steps, (port.name for port in self.inputs or ()))

    def _read_file(self, path: Path) -> None:
        """Reads from the ONNX file what ONNX Runtime does not report."""
        import_onnx("onnx")
        from persistor.runtimes.onnx_graph import OnnxGraph

        self._graph = graph = OnnxGraph(path, self._runner)
        self.inputs, self.outputs = (
            [
                replace(port, quantisation=graph.quantisation(port.name))
                if port.dtype in _QUANTISED
                else port
                for port in ports
            ]
            for ports in (self.inputs or (), self.outputs)
        )
        if graph.computes_in_float16:
            self._session = self._load_edited(graph.with_real_float16())
            self.add_notes([NoteKind.REAL_FLOAT16.of()])

    def _load(
        self, model: Path | bytes, options: "SessionOptions | None" = None
    ) -> "InferenceSession":
        options = options or self._ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        return self._ort.InferenceSession(model, options, ["CPUExecutionProvider"])

    def _load_edited(self, model: "ModelProto") -> "InferenceSession":
        """Opens an edited copy of the file, so that it computes what the file says on any CPU."""
        options, levels = self._ort.SessionOptions(), self._ort.GraphOptimizationLevel
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(cast(Path, self._file.path).parent))
        is_half = self._graph and self._graph.computes_in_float16
        if not is_half and any(_INTEGER_PRODUCT.search(node.op_type) for node in model.graph.node):
            # By default, 8-bit products saturate on an x86 CPU that lacks the VNNI instructions.
            options.add_session_config_entry("session.x64quantprecision", "1")
            options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
            with contextlib.suppress(Exception):  # That setting fails if ops share their weights.
                return self._load(model.SerializeToString(), options)
        options.graph_optimization_level = levels.ORT_DISABLE_ALL
        return self._load(model.SerializeToString(), options)

    def _runner(self, model: "ModelProto") -> Callable[[Arrays], Arrays]:
        with _errors("open", self._file):
            session = self._load_edited(model)
        return functools.partial(self._run, session, _tensor_ports(session.get_outputs()))

    def _run(self, session: "InferenceSession", outputs: Sequence[Port], feeds: Arrays) -> Arrays:
        names = [port.name for port in outputs]
        with _errors("run", self._file):
            # ONNX Runtime cannot return bfloat16 as a NumPy array, only as its own OrtValue.
            if any(port.dtype is not None and is_bfloat16(port.dtype) for port in outputs):
                fed = {name: self._ort_value(values) for name, values in feeds.items()}
                results = [*map(_from_ort_value, session.run_with_ort_values(names, fed))]
            else:
                results = session.run(names, {n: self._feed(v) for n, v in feeds.items()})
        pairs = zip(names, results, strict=True)
        return {name: as_array(values, name) for name, values in pairs if values is not None}

    def _check_outputs_are_tensors(self, tensors: Sequence[Port]) -> None:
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


def _tensor_ports(outputs: Sequence["NodeArg"]) -> list[Port]:
    """Returns a port for each of `outputs` that is a tensor, and not a sequence or a map."""
    tensors = ((n, a) for n, a in enumerate(outputs) if _TENSOR_TYPE.fullmatch(a.type))
    return [replace(_port(argument), index=index) for index, argument in tensors]


def _explain(text: str, subgraph: "Subgraph") -> PersistorError | None:
    from persistor.runtimes.preparing import original_op, unsupported_dtype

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
