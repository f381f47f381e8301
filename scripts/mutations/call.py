"""One node with its operands' values, as a kernel sees it."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from persistor.graphdef.tensorflow import tf
from persistor.suite.cases import EXACT, OpCase
from persistor.suite.values import Values
from persistor.suite.wiring import Attribute, Node, signature
from scripts.check_suite import run

_MOST_ITERATIONS = 2000
_RENAMED = {"squeeze_dims": "axis"}

Outputs = np.ndarray | list[np.ndarray]


@dataclass(frozen=True)
class Use:
    """How the graph makes and uses one operand of a node."""

    name: str
    op: str
    readers: int
    is_output: bool


@dataclass(frozen=True)
class Call:
    """`call[0]` is an operand and `call["axis"]` an attribute."""

    op: str
    operands: Sequence[np.ndarray]
    """NumPy arrays, except that a tensor list stays a TensorFlow tensor."""
    attributes: Mapping[str, Attribute]
    sources: Sequence["Call | None"] = ()
    """The node that gave each operand; None for a placeholder or a constant."""
    functions: Mapping[str, Callable[..., list[np.ndarray]]] = field(default_factory=dict)
    needs_repair: bool = False
    uses: Sequence[Use] = ()
    before: Sequence["Call"] = ()
    """The nodes that this run computed earlier."""
    previous: "Call | None" = None
    """The same node in the previous run."""

    @overload
    def __getitem__(self, key: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, key: str) -> Any: ...  # The op and the name decide its type.
    def __getitem__(self, key: int | str) -> np.ndarray | Attribute:
        return self.operands[key] if isinstance(key, int) else self.attributes[key]

    def having(self, index: int, operand: ArrayLike) -> "Call":
        operands = list(self.operands)
        operands[index] = np.asarray(operand).astype(operands[index].dtype)
        return replace(self, operands=operands)

    def run(self, op: str = "", /, **attributes: Attribute) -> Outputs:
        """Runs this op, or another, on TensorFlow. Returns an array, or a list of several."""
        changed = replace(self, op=op or self.op, attributes={**self.attributes, **attributes})
        outputs = changed.outputs()
        return outputs[0] if len(outputs) == 1 else outputs

    def array(self, op: str = "", /, **attributes: Attribute) -> np.ndarray:
        """Like `run`, for an op that has one output."""
        output = self.run(op, **attributes)
        assert not isinstance(output, list), f"{op or self.op} has several outputs"
        return output

    def outputs(self) -> list[np.ndarray]:
        if "then_branch" in self.attributes:
            taken = "then_branch" if run_op("ToBool", self[0]) else "else_branch"
            return self.functions[self[taken]](*self.operands[1:])
        if "body" in self.attributes:
            return self.loop(self.operands)
        if "f" in self.attributes:
            return self.functions[self["f"]](*self.operands)
        if self.needs_repair or signature(self.op).removed_in:
            return self._outputs_of_session()
        results = tf.nest.flatten(getattr(tf.raw_ops, self.op)(**self._arguments()))
        return [_unwrapped(result) for result in results if result is not None]

    def loop(self, state: Sequence[np.ndarray]) -> list[np.ndarray]:
        for _ in range(_MOST_ITERATIONS):
            if not run_op("ToBool", self.functions[self["cond"]](*state)[0]):
                return list(state)
            state = self.functions[self["body"]](*state)
        raise ValueError("the loop does not end")

    def ports(self) -> list[str]:
        """The registry's name for each operand."""
        inputs = signature(self.op).inputs
        return [port.name for port in inputs for _ in range(self._length(port.count, port.type))]

    def _outputs_of_session(self) -> list[np.ndarray]:
        """Runs this node in a graph, which is needed for a repair or for a removed op."""
        node = Node(self.op, *map(_as_constant, self.operands), **self.attributes)
        alone = OpCase(self.op, "", self["T"], (node,), EXACT, needs_repair=True)
        return list(run(alone).values())

    def _length(self, count: str, dtype: str) -> int:
        dtypes = self.attributes.get(dtype)
        return self[count] if count else len(dtypes) if isinstance(dtypes, list) else 1

    def _arguments(self) -> dict[str, object]:
        op, names = signature(self.op), _parameters(self.op)
        tensors = map(tf.convert_to_tensor, self.operands)
        arguments: dict[str, object] = {}
        for name, port in zip(names, op.inputs, strict=False):
            group = [next(tensors) for _ in range(self._length(port.count, port.type))]
            is_list = port.count or op.attributes.get(port.type) == "list(type)"
            arguments[name] = group if is_list else group[0]
        for name in self.attributes.keys() & op.attributes.keys():
            value, kind = self[name], op.attributes[name]
            if (parameter := _RENAMED.get(name, name)) not in names:
                continue  # It follows from the operands.
            if kind == "shape":
                value = tf.TensorShape(value and [None if size < 0 else size for size in value])
            arguments[parameter] = tf.as_dtype(value) if kind == "type" else value
        return arguments


def run_op(op: str, *operands: np.ndarray, **attributes: Attribute) -> np.ndarray:
    """The op's first output."""
    return Call(op, operands, attributes).outputs()[0]


@functools.cache
def _parameters(op: str) -> list[str]:
    return list(inspect.signature(getattr(tf.raw_ops, op)).parameters)


def _as_constant(array: np.ndarray) -> Values:
    return Values(array.shape, lambda *_: array, dtype=array.dtype.name, is_fed=False)


def _unwrapped(tensor: tf.Tensor) -> np.ndarray:
    if tensor.dtype == tf.variant:
        return cast(np.ndarray, tensor)  # It is only ever handed back to TensorFlow.
    return np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)
