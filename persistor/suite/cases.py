"""Defines `OpCase`, one test of the op suite: an op in one dtype, under one condition.

A case has an `Accuracy`, from which its tolerances follow. It may also have a *reference*: a NumPy
or SciPy function that `scripts/check_suite.py` compares with TensorFlow's result.
"""

import functools
import math
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from persistor.compare import Tolerance
from persistor.suite.labels import HIGH_RANK, LONG_AXIS, Edge, edges_that_hold
from persistor.suite.values import Values
from persistor.suite.wiring import Node, Operand, Output, WiredNode, Wiring, signature

# One unit of relative error for each dtype. For the 16-bit floats it is two rounding steps, because
# libraries compute in float32 and round once. For wider floats it is more, because polynomial
# approximations differ by tens of rounding steps.
_UNITS = {
    "float16": 2e-3,
    "bfloat16": 1.6e-2,
    "float32": 5e-6,
    "complex64": 5e-6,
    "float64": 1e-12,
    "complex128": 1e-12,
}


@dataclass(frozen=True)
class Accuracy:
    """How close a correct implementation of an op must come to TensorFlow's float results."""

    units: float
    """The `rtol`, as a multiple of the dtype's unit in `_UNITS`."""
    scale: float = 0.0
    """The `atol`, as a multiple of the `rtol`."""
    computed_in_float32: bool = False
    shape_only: bool = False
    is_sum: bool = False

    def tolerance(self, dtype: str) -> Tolerance:
        if self.shape_only:
            return Tolerance(compare="shape")
        unit = _UNITS.get(dtype, 0.0)
        if unit and self.computed_in_float32:
            unit = max(unit, _UNITS["float32"])
        rtol = unit * self.units
        return Tolerance(rtol=float(f"{rtol:.2g}"), atol=float(f"{rtol * self.scale:.2g}"))

    def for_sums_longer_by(self, factor: float) -> "Accuracy":
        """Returns the accuracy for sums with `factor` times as many terms, in any order."""
        return replace(self, scale=self.scale * math.sqrt(max(factor, 1))) if self.is_sum else self


EXACT = Accuracy(0)
ROUNDED = Accuracy(1)
"""The accuracy of a single arithmetic operation."""
FUNCTION = Accuracy(2, scale=0.25)
"""The accuracy of a function such as sin, whose relative error may grow near its zeros."""
RELATIVE = Accuracy(4)
"""The accuracy of a function or product that must stay accurate when its result is tiny."""
SHAPE_ONLY = Accuracy(0, shape_only=True)


def summed(scale: float) -> Accuracy:
    """Returns the accuracy of a sum in any order, whose partial sums are about `scale` in size."""
    return Accuracy(2, scale, is_sum=True)


Reference = Callable[..., ArrayLike]
"""A function that computes an op's result from its operands, without TensorFlow.

A Python function also gets each attribute that it has a parameter for. It returns an array, or a
tuple with the op's first few outputs.
"""


ArrayFunction = Callable[..., np.ndarray]


class Axes(TypedDict, total=False):
    axis: int | tuple[int, ...]
    keepdims: bool


def scipy(name: str) -> ArrayFunction:
    """Returns a SciPy function that is imported on its first call, because SciPy loads slowly."""
    return lambda *args, **options: pkgutil.resolve_name(f"scipy.{name}")(*args, **options)


def truncated_mean(x: np.ndarray, **options: Unpack[Axes]) -> np.ndarray:
    """Like `np.mean`, but the mean of integers is exact and is rounded towards zero."""
    if x.dtype.kind == "f":
        return np.asarray(np.mean(x, **options))
    total = np.sum(x, **options)
    return np.asarray(np.sign(total) * (np.abs(total) // np.sum(np.ones_like(x), **options)))


_INDEX_TYPES = ("int32", "int64")
_INDEX_ATTRIBUTES = ("axis", "squeeze_dims", "seq_dim", "batch_dim", "batch_dims")


@dataclass(frozen=True)
class Unordered:
    """Says that `output` may be in any order along `axis`, with `with_outputs` ordered alike."""

    output: str
    axis: int
    with_outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class OpCase:
    """One test of one op in one dtype. Its graph and inputs are built only when they are needed."""

    op: str
    name: str
    dtype: str
    results: tuple[Operand, ...] = field(repr=False, compare=False)
    """The graph's outputs. A Node here means all outputs of that node."""
    accuracy: Accuracy = field(repr=False)
    declared_edges: tuple[Edge, ...] = field(default=(), repr=False)
    reference: Reference | None = field(default=None, repr=False, compare=False)
    unordered: Unordered | None = field(default=None, repr=False)
    declared_uniform: bool = field(default=False, repr=False)
    needs_repair: bool = field(default=False, repr=False)
    """Whether the graph needs a rewrite before a CPU can run it, as channels-first pooling does."""
    later_runs: tuple[Callable[[Values], Values], ...] = field(default=(), repr=False)
    """For each run after the first, a function that gives a placeholder's values in that run."""

    @property
    def path(self) -> str:
        return f"{self.op}/{self.name}"

    @functools.cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.results, self.dtype)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.tolerances)

    @functools.cached_property
    def tolerances(self) -> dict[str, Tolerance]:
        wires = [
            wire
            for result, first in zip(self.results, self.wiring.results, strict=True)
            for wire in (self.wiring.node(result).outputs if isinstance(result, Node) else [first])
        ]
        return {wire.name: self.accuracy.tolerance(wire.dtype) for wire in wires}

    @functools.cached_property
    def edges(self) -> frozenset[Edge]:
        return frozenset([*self.declared_edges, *self._detected_edges()])

    @property
    def is_weak_on_purpose(self) -> bool:
        """Whether an output is meant to be empty or constant, and so needs no warning."""
        return self.declared_uniform or Edge.EMPTY in self.edges

    def inputs(self, op: str = "Placeholder") -> dict[str, np.ndarray]:
        """Returns the values of the placeholders, or with `op="Const"` those of the constants."""
        return {node.name: self._array(node) for node in self.wiring.nodes if node.op == op}

    def later_inputs(self) -> list[dict[str, np.ndarray]]:
        fed = [node for node in self.wiring.nodes if node.op == "Placeholder"]
        return [
            {node.name: self._array(node, run) for node in fed}
            for run in range(1, len(self.later_runs) + 1)
        ]

    def graph(self) -> bytes:
        """Returns the serialised GraphDef. This loads TensorFlow."""
        from persistor.suite.graph_def import graph_def

        graph = graph_def(self.wiring, self._array, Edge.DEFAULTS_LEFT_OUT in self.declared_edges)
        return graph.SerializeToString(deterministic=True)

    def arrays(self) -> list[np.ndarray]:
        """Returns the values of all constants, also inside graph functions, and of all inputs."""
        first = [self._array(node) for node in self.wiring.all_nodes() if node.values]
        return [*first, *(array for run in self.later_inputs() for array in run.values())]

    def _array(self, node: WiredNode, run: int = 0) -> np.ndarray:
        assert node.values is not None
        values, key = node.values, f"{self.path}/{node.name}"
        if run:
            values, key = self.later_runs[run - 1](values), f"{key}/{run}"
        return values.array(key, node.outputs[0].dtype)

    def _detected_edges(self) -> Iterator[Edge]:
        nodes = self.wiring.nodes
        ops = [node for node in nodes if node.values is None]
        if len(ops) > 1:
            yield Edge.CHAIN
        for node in ops:
            if node.op == self.op:
                yield from self._edges_of_op(node)
        for node in nodes:
            yield from self._edges_of_operand(node)

    def _edges_of_op(self, node: WiredNode) -> Iterator[Edge]:
        defaults = signature(node.op).defaults
        data_attribute = signature(node.op).data_attribute
        if any(node.attributes[n] != defaults[n] for n in defaults if n != data_attribute):
            yield Edge.ATTRIBUTE
        if any(np.any(np.array(node.attributes.get(name, 0)) < 0) for name in _INDEX_ATTRIBUTES):
            yield Edge.NEGATIVE_INDEX
        if len(node.outputs) > 1 and any(isinstance(result, Output) for result in self.results):
            read = {wire.name for other in self.wiring.nodes for wire in other.inputs}
            if any(wire.name not in {*read, *self.outputs} for wire in node.outputs):
                yield Edge.UNUSED_OUTPUT

    def _edges_of_operand(self, node: WiredNode) -> Iterator[Edge]:
        if node.values is None:
            return
        values, dtype = node.values, node.outputs[0].dtype
        has_sign = dtype.startswith(("float", "bfloat", "int", "complex"))
        yield from (edge for edge in values.edges if has_sign or edge is not Edge.MIXED_SIGNS)
        is_index = dtype in _INDEX_TYPES and dtype != self.dtype
        found = {
            Edge.EMPTY: values.is_fed and 0 in values.shape,
            Edge.SCALAR: values.is_fed and not values.shape,
            Edge.LONG: max(values.shape, default=0) >= LONG_AXIS,
            Edge.HIGH_RANK: len(values.shape) >= HIGH_RANK,
            Edge.UNKNOWN_SIZE: bool(values.unknown_axes),
            Edge.NEGATIVE_INDEX: is_index and bool((self._array(node) < 0).any()),
        }
        yield from edges_that_hold(found)
