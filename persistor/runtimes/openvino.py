"""Runs models on OpenVINO, on the CPU. TensorFlow is loaded only to convert a graph."""

import functools
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from persistor.errors import ModelError, PersistorError, import_extra, listed
from persistor.runtimes import UnsupportedError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.file_graph import FileGraph, FileOp, FileWeights, Levels
from persistor.runtimes.interface import (
    Backend,
    ModelFile,
    Port,
    Session,
    depends_on_inputs,
    distinct_names,
    native_errors,
    one_line,
)
from persistor.tensors import DTYPES, STRING, Arrays, as_array, is_bfloat16, join_name

if TYPE_CHECKING:
    from openvino import CompiledModel, InferRequest, Model, Node, Output, Tensor

    from persistor.execution.subgraphs import Subgraph


Run = Callable[[Arrays], Sequence[np.ndarray]]

# The smallest number that float16 rounds to infinity.
_FLOAT16_OVERFLOW = 65520
_PLUMBING = ("Parameter", "Constant", "Result")

# By default OpenVINO computes in bfloat16 if the CPU can, and quantises activations and attention
# caches to 8 bits. A verdict would then depend on the CPU, and not only on the file.
SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "KV_CACHE_PRECISION": "f32",
    "INFERENCE_NUM_THREADS": 1,
}
# The CPU plugin has no 64-bit kernels, and silently computes in these dtypes instead.
_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "int32"}
_OWN_DTYPES = {"bf16": "bfloat16", "string": "string"}
_ONLY_MOVE_DATA = ("Input", "Output", "Const", "Reorder")
# A line with which OpenVINO rejects a model on purpose. A table of strings has an "Unknown type".
_REJECTION = re.compile(
    r"^.*(\b([Uu]n)?support|cannot be folded to Constant|Unknown type|`\S+` is not initialized).*",
    re.MULTILINE,
)


class OpenVinoGraph(FileGraph):
    """An OpenVINO model. `load` compiles a model, and returns a function that runs it."""

    def __init__(
        self,
        model: "Model",
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        load: Callable[["Model"], Run],
    ) -> None:
        self._model, self._load = model, load
        nodes = model.get_ordered_ops()
        names = distinct_names([node.get_friendly_name() for node in nodes])
        own = {node.get_name(): name for node, name in zip(nodes, names, strict=True)}

        def named(tensor: "Output") -> str:
            return join_name(own[tensor.get_node().get_name()], tensor.get_index())

        self._tensors = {named(tensor): tensor for node in nodes for tensor in node.outputs()}
        self.ops = [
            FileOp(n.get_type_name(), [*map(named, n.input_values())], [*map(named, n.outputs())])
            for n in nodes
            if n.get_type_name() not in _PLUMBING
        ]
        results = (result.input_value(0) for result in model.get_results())
        self.inputs = {port.name: named(t) for port, t in zip(inputs, model.inputs, strict=True)}
        self.outputs = {port.name: named(t) for port, t in zip(outputs, results, strict=True)}
        self._runs: dict[tuple[str, ...], Run] = {}

    def levels(self, tensor: str) -> Levels | None:
        if (op := self.producers.get(tensor)) is None or op.type != "FakeQuantize":
            return None
        low, high = map(self.weights, op.inputs[3:])
        count = self._tensors[tensor].get_node().get_attributes()["levels"]
        return Levels(low.values, high.values, count) if low and high else None

    def is_float16(self, tensor: str) -> bool:
        return _is_float16(self._tensors[tensor])

    def weights(self, tensor: str) -> FileWeights | None:
        if (op := self.producers.get(tensor)) is None:
            return _constant(self._tensors[tensor].get_node())
        if not op.inputs or tensor in self.computed or not (found := self.weights(op.inputs[0])):
            return None
        if op.type == "Convert":
            is_real = self._tensors[tensor].get_element_type().is_real()
            return replace(found, values=found.values.astype(np.float32)) if is_real else found
        if op.type in ("Reshape", "Transpose", "Squeeze", "Unsqueeze"):
            return found
        if levels := self.levels(tensor):
            return FileWeights(found.values, math.ceil(math.log2(levels.count)), levels.step)
        # Quantised weights are stored as Convert, then Subtract of the zero point, then Multiply.
        if op.type in ("Subtract", "Multiply") and (other := self.weights(op.inputs[1])):
            if op.type == "Subtract":
                return replace(found, values=found.values - other.values)
            scale = other.values if found.bits <= 8 else None
            return FileWeights(found.values * other.values, found.bits, scale)
        return None

    def run(self, feeds: Arrays, tensors: Sequence[str]) -> Arrays:
        names = tuple(name for name in tensors if _is_number(self._tensors[name]))
        if names not in self._runs:
            from openvino import Model, opset13

            results = [opset13.result(self._tensors[name]) for name in names]
            model = Model(results, self._model.get_sinks(), self._model.get_parameters())
            self._runs = {names: self._load(model)}
        return dict(zip(names, self._runs[names](feeds), strict=True))

    def state(self) -> Sequence[str]:
        return [variable.get_info().variable_id for variable in self._model.get_variables()]


def _with_float16_overflow(model: "Model") -> "Model":
    """Returns `model`, or a copy in which each float16 result that is too large becomes infinite.

    OpenVINO's CPU computes float16 ops in float32, which hides an overflow.
    """
    from openvino import opset13 as ops

    if not _float16_results(model):
        return model
    edited = model.clone()
    for tensor in _float16_results(edited):
        readers, wide = tensor.get_target_inputs(), ops.convert(tensor, "f32")
        overflows = ops.greater_equal(ops.abs(wide), np.float32(_FLOAT16_OVERFLOW))
        infinite = ops.multiply(wide, np.float32(np.inf))
        stored = ops.convert(ops.select(overflows, infinite, wide), "f16")
        for reader in readers:
            reader.replace_source_output(stored.output(0))
    return edited


def _float16_results(model: "Model") -> list["Output"]:
    nodes = (node for node in model.get_ordered_ops() if node.get_type_name() not in _PLUMBING)
    computing = (node for node in nodes if node.get_type_name() not in ("ReadValue", "Assign"))
    return [tensor for node in computing for tensor in node.outputs() if _is_float16(tensor)]


def _is_float16(tensor: "Output") -> bool:
    return bool(tensor.get_element_type().get_type_name() == "f16")


def _is_number(tensor: "Output") -> bool:
    return tensor.get_element_type().get_type_name() not in ("string", "dynamic", "bf16")


def _constant(node: "Node") -> FileWeights | None:
    if node.get_type_name() != "Constant" or not _is_number(node.output(0)):
        return None
    bits = node.get_element_type().bitwidth
    if bits < 8:  # The array that OpenVINO shares holds several values in each byte.
        return FileWeights(np.reshape(node.get_vector(), list(node.shape)), bits)
    return FileWeights(np.asarray(node.get_data()), bits)


def _import_openvino() -> ModuleType:
    """Imports OpenVINO with its telemetry turned off. By default, importing it sends data."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    if "openvino" in sys.modules or "openvino_telemetry" in sys.modules:
        return import_extra("openvino", "openvino")
    # Older releases ignore the variable, but they use a stub if this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_extra("openvino", "openvino")
    finally:
        del sys.modules["openvino_telemetry"]


class _OpenVino(Backend):
    def convert(self, subgraph: "Subgraph") -> ModelFile:
        from persistor.runtimes.preparing import (
            add_output_nodes,
            unsupported_dtype,
            with_input_ranks,
        )

        for values in subgraph.inputs.values():
            if values.dtype.kind == "c":  # The converter would drop the imaginary parts.
                raise unsupported_dtype(subgraph.graph, values.dtype.name, "OpenVINO")
        ov, proto = _import_openvino(), with_input_ranks(subgraph)
        ends = [f"{name}:0" for name in add_output_nodes(proto, subgraph.outputs)]
        with (
            _errors("convert", ModelFile(source=subgraph)),
            tempfile.TemporaryDirectory() as folder,
        ):
            path = Path(folder) / "graph.pb"
            path.write_bytes(proto.SerializeToString())
            model = ov.convert_model(path, output=ends, share_weights=False)
        inputs = {
            name: port.name
            for port, own in zip(_ports(model.inputs, "input"), model.inputs, strict=True)
            for name in subgraph.inputs
            if f"{name}:0" in own.get_names() or name == own.get_node().get_friendly_name()
        }
        # The outputs may be reordered, and an output that only copies an input loses its name.
        results = zip(model.get_results(), _ports(model.outputs, "output"), strict=True)
        names = {node.get_friendly_name(): port.name for node, port in results}
        wanted = dict(zip(subgraph.outputs, ends, strict=True))
        if lost := [name for name, end in wanted.items() if end not in names]:
            raise ModelError(
                f"OpenVINO's converter leaves out {listed(lost, 3)}, so the graph cannot be "
                "tested. The converter drops every output that is a constant."
            )
        return ModelFile.from_graph(subgraph, model, inputs, {n: names[wanted[n]] for n in wanted})

    def open(self, file: ModelFile) -> Session:
        with _errors("open", file):
            return _OpenVinoSession(file)


class _OpenVinoSession(Session):
    def __init__(self, file: ModelFile) -> None:
        self._file, self._ov = file, _import_openvino()
        self._core = self._ov.Core()
        model = self._core.read_model(file.path) if file.path else cast("Model", file.content)
        self.inputs, self.outputs = _ports(model.inputs, "input"), _ports(model.outputs, "output")
        self._positions = {port.name: position for position, port in enumerate(self.inputs)}
        self._model, self._compiled = model, self._compile(model)
        self._request = self._compiled.create_infer_request()
        self._has_state = bool(self._request.query_state())

    def run(self, feeds: Arrays) -> Arrays:
        results = self._infer(self._request, feeds)
        arrays = {port.name: _output(results[n], port) for n, port in enumerate(self.outputs)}
        dtypes = {values.dtype.name for values in (*feeds.values(), *arrays.values())}
        self.narrowed = {wide: used for wide, used in _NARROWED.items() if wide in dtypes}
        return arrays

    def reset(self) -> None:
        if self._has_state:
            with _errors("reset", self._file):
                self._request.reset_state()

    def file_graph(self) -> OpenVinoGraph:
        return self._graph

    def is_folded(self) -> bool:
        nodes = self._compiled.get_runtime_model().get_ordered_ops()
        kinds = {node.get_name(): node.get_rt_info()["layerType"].astype(str) for node in nodes}
        steps = (
            (
                kinds[node.get_name()] not in _ONLY_MOVE_DATA,
                [value.get_node().get_name() for value in node.input_values()],
                [node.get_name()],
            )
            for node in nodes
        )
        return not depends_on_inputs(steps, (name for name in kinds if kinds[name] == "Input"))

    @functools.cached_property
    def _graph(self) -> OpenVinoGraph:
        return OpenVinoGraph(self._model, self.inputs or (), self.outputs, self._runner)

    def _compile(self, model: "Model") -> "CompiledModel":
        if self._file.path and (edited := _with_float16_overflow(model)) is not model:
            model = edited
            self.add_notes([NoteKind.REAL_FLOAT16.of()])
        return self._core.compile_model(model, "CPU", SETTINGS)

    def _runner(self, model: "Model") -> Run:
        with _errors("open", self._file):
            request = self._compile(model).create_infer_request()

        def run(feeds: Arrays) -> Sequence[np.ndarray]:
            request.reset_state()
            return self._infer(request, feeds)

        return run

    def _infer(self, request: "InferRequest", feeds: Arrays) -> Sequence[np.ndarray]:
        with _errors("run", self._file):
            fed = {self._positions[name]: self._feed(values) for name, values in feeds.items()}
            results = request.infer(fed, share_inputs=False)
        return [results[position] for position in range(len(results))]

    def _feed(self, values: np.ndarray) -> "np.ndarray | Tensor":
        if is_bfloat16(values.dtype):  # OpenVINO would cast an array to float16 and use those bits.
            tensor = self._ov.Tensor(self._ov.Type.bf16, self._ov.Shape(values.shape))
            tensor.data[...] = values.view(np.float16)
            return tensor
        return values.astype(bytes) if values.dtype == STRING else values


def _output(values: np.ndarray, port: Port) -> np.ndarray:
    # OpenVINO returns the bits of bfloat16 values in an array of float16.
    is_disguised = port.dtype is not None and is_bfloat16(port.dtype)
    return as_array(values.view(DTYPES["bfloat16"]) if is_disguised else values, port.name)


def _ports(tensors: Sequence["Output"], role: str) -> list[Port]:
    all_names = [sorted(tensor.get_names(), key=lambda n: (len(n), n)) for tensor in tensors]
    shortest = distinct_names([names[0] if names else "" for names in all_names])
    ports: list[Port] = []
    for tensor, name, names in zip(tensors, shortest, all_names, strict=True):
        sizes, element, shape = tensor.get_partial_shape(), tensor.get_element_type(), None
        if sizes.rank.is_static:
            shape = tuple(size.get_length() if size.is_static else None for size in sizes)
        dtype = None
        if element.is_static():
            own = _OWN_DTYPES.get(element.get_type_name())
            dtype = DTYPES[own] if own else element.to_dtype()
        aliases = tuple(alias for alias in names if alias != name)
        ports.append(Port(name if names else role + name, dtype, shape, aliases, index=len(ports)))
    return ports


def _explain(text: str, subgraph: "Subgraph") -> PersistorError | None:
    from persistor.runtimes.preparing import original_op

    lacking = r"(?:No conversion rule found for operations|no translator found for operation\(s\))"
    if found := re.search(rf"{lacking}: (.*)", text):
        return UnsupportedError(*found[1].split(", "), reason="OpenVINO has no conversion rule")
    rejection = _REJECTION.search(text)
    failed = re.search(r"Conversion is failed for: (.*)", text)
    failed = failed or re.search(r"conversion is failed for (\w+) operation", text)  # In 2026.0.
    if rejection and failed:
        return UnsupportedError(*failed[1].split(", "), reason=one_line(rejection[0]))
    if found := re.search(r"name '(.*?)'.*doesn't support (\w+) precision", text, re.DOTALL):
        ops = filter(None, [original_op(found[1], subgraph.graph)])
        return UnsupportedError(*ops, reason=f"OpenVINO has no {found[2]} kernel for this op")
    if rejection and (node := re.search(r"\bname:? '?([^\s']+)", text)):
        ops = filter(None, [original_op(node[1], subgraph.graph)])
        return UnsupportedError(*ops, reason=f"OpenVINO says: {one_line(rejection[0])}")
    return None


_errors = functools.partial(native_errors, "OpenVINO", _explain)
BACKEND = _OpenVino()
