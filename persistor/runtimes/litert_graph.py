"""Reads the ops, quantisation, weights and state of a .tflite file."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from persistor.errors import import_extra
from persistor.runtimes.file_graph import FileGraph, FileOp, FileWeights, Levels, along
from persistor.runtimes.interface import distinct_names
from persistor.tensors import Arrays

if TYPE_CHECKING:
    from ai_edge_litert.schema_py_generated import OperatorT, TensorT

Fetch = Callable[[Arrays, Mapping[str, int]], Arrays]
"""Runs the model on some feeds, and returns the tensors with the given indices by name."""

_NUMBERS = ("float32", "float16", "float64", "int8", "uint8", "int16", "uint16", "int32", "int64")
_COPIES_WEIGHTS = ("DEQUANTIZE", "DENSIFY", "CAST", "RESHAPE", "TRANSPOSE")
_RANDOM_OPS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


class LiteRtGraph(FileGraph):
    """The subgraph of one signature. `inputs` and `outputs` map port names to tensor indices."""

    def __init__(
        self,
        content: bytes | np.ndarray,
        subgraph: int,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        fetch: Fetch,
    ) -> None:
        schema = import_extra("ai_edge_litert.schema_py_generated", "litert")
        self._content, self._fetch = content, fetch
        self._model = schema.ModelT.InitFromPackedBuf(content, 0)
        self._builtins, self._types = map(_enum, (schema.BuiltinOperator, schema.TensorType))
        main = self._model.subgraphs[subgraph]
        names = distinct_names([_text(tensor.name) for tensor in main.tensors])
        self._indices = {name: index for index, name in enumerate(names)}
        self._tensors = dict(zip(names, main.tensors, strict=True))

        def named(indices: Sequence[int] | None) -> list[str]:
            return [names[index] for index in _items(indices) if index >= 0]

        operators = main.operators or ()
        self.ops = [FileOp(self._type(op), named(op.inputs), named(op.outputs)) for op in operators]
        self.inputs = {port: names[index] for port, index in inputs.items()}
        self.outputs = {port: names[index] for port, index in outputs.items()}

    def levels(self, tensor: str) -> Levels | None:
        dtype, steps = self._dtype(tensor), self._quantisation(tensor)
        is_quantised = steps and dtype in ("int8", "uint8", "int16", "uint16")
        return Levels.of(np.dtype(dtype), *steps) if steps and is_quantised else None

    def is_float16(self, tensor: str) -> bool:
        return self._dtype(tensor) == "float16"

    def weights(self, tensor: str) -> FileWeights | None:
        if (op := self.producers.get(tensor)) and op.type in _COPIES_WEIGHTS:
            return self.weights(op.inputs[0])
        details, dtype = self._tensors[tensor], self._dtype(tensor)
        buffer = self._model.buffers[details.buffer]
        data = buffer.data
        if getattr(buffer, "size", 0):  # A large file keeps its weights behind the flatbuffer.
            data = np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)
        if data is None or not len(data) or dtype not in (*_NUMBERS, "int4"):
            return None
        shape = _items(details.shape)
        if dtype == "int4":
            pairs = np.stack([data << 4, data], axis=-1).view(np.int8) >> 4
            stored = FileWeights(pairs.ravel()[: int(np.prod(shape))].reshape(shape), 4)
        elif details.sparsity:
            return FileWeights.of(data.view(dtype).astype(np.float16 if dtype == "int8" else dtype))
        else:
            stored = FileWeights.of(data.view(dtype).reshape(shape))
        return stored.scaled(*steps) if (steps := self._quantisation(tensor)) else stored

    def run(self, feeds: Arrays, tensors: Sequence[str]) -> Arrays:
        numeric = (name for name in tensors if self._dtype(name) in _NUMBERS)
        return self._fetch(feeds, {name: self._indices[name] for name in numeric})

    def state(self) -> Sequence[str]:
        tensors = (tensor for part in self._model.subgraphs for tensor in part.tensors or ())
        return [*(_text(t.name) for t in tensors if t.isVariable), *self._assigned_variables]

    @functools.cached_property
    def has_state(self) -> bool:
        return bool(self.state()) or self.must_reload_to_reset

    @functools.cached_property
    def must_reload_to_reset(self) -> bool:
        """Whether the file has state that the interpreter's `reset_all_variables` skips."""
        others = (tensor for part in self._model.subgraphs[1:] for tensor in part.tensors or ())
        ops = (op for part in self._model.subgraphs for op in part.operators or ())
        is_random = any(self._type(op) in _RANDOM_OPS for op in ops)
        return bool(self._assigned_variables) or is_random or any(t.isVariable for t in others)

    @functools.cached_property
    def _assigned_variables(self) -> list[str]:
        """The names of the resource variables, if an op assigns to any after it is initialised."""
        parts = self._model.subgraphs
        ops = [(n, op) for n, part in enumerate(parts) for op in part.operators or ()]
        once = {
            op.builtinOptions.initSubgraphIndex for _, op in ops if self._type(op) == "CALL_ONCE"
        }
        if not any(self._type(op) == "ASSIGN_VARIABLE" for n, op in ops if n not in once):
            return []
        handles = (op.builtinOptions for _, op in ops if self._type(op) == "VAR_HANDLE")
        return list(dict.fromkeys(_text(handle.sharedName) for handle in handles))

    def _type(self, op: "OperatorT") -> str:
        code = self._model.operatorCodes[op.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        return _text(code.customCode) or self._builtins.get(number, str(number))

    def _dtype(self, tensor: str) -> str:
        return self._types.get(self._tensors[tensor].type, "").lower()

    def _quantisation(self, tensor: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns a quantised tensor's scale and zero point, shaped to broadcast against it."""
        details: TensorT = self._tensors[tensor]
        steps, rank = details.quantization, len(_items(details.shape))
        if steps is None or not np.any(_items(steps.scale)) or "int" not in self._dtype(tensor):
            return None
        zero_point = np.asarray(_items(steps.zeroPoint) or [0])
        axis = steps.quantizedDimension
        return along(axis, rank, np.asarray(steps.scale)), along(axis, rank, zero_point)


def _items(vector: Sequence[int] | None) -> list[int]:
    """Returns a flatbuffer's vector as a list. The reader gives None for an absent vector."""
    return [] if vector is None else list(vector)


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _enum(members: type) -> dict[int, str]:
    return {number: name for name, number in vars(members).items() if name.isupper()}
