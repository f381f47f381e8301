"""One case of the suite: an op in one dtype, under one condition."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from persistor.compare import Tolerance
from persistor.suite.accuracy import Accuracy
from persistor.suite.edges import Edge
from persistor.suite.expressions import Node, Operand, Output
from persistor.suite.references import Reference, call_reference
from persistor.suite.registry import signature
from persistor.suite.wiring import WiredNode, Wiring

_LONG, _HIGH_RANK = 1000, 5
_INDEX_TYPES = ("int32", "int64")
_INDEX_ATTRIBUTES = ("axis", "squeeze_dims", "seq_dim", "batch_dim", "batch_dims")


@dataclass(frozen=True)
class Unordered:
    """TensorFlow leaves the order of `output` along `axis` open; `with_outputs` follow it."""

    output: str
    axis: int
    with_outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class OpCase:
    """Everything but `op`, `name` and `dtype` is worked out on demand."""

    op: str
    name: str
    dtype: str
    results: tuple[Operand, ...] = field(repr=False, compare=False)
    """The graph's outputs. A Node stands for all of its own."""
    accuracy: Accuracy = field(repr=False)
    declared_edges: tuple[Edge, ...] = field(repr=False)
    reference: Reference | None = field(repr=False, compare=False)
    unordered: Unordered | None = field(repr=False)
    declared_uniform: bool = field(repr=False)
    needs_repair: bool = field(repr=False)
    """Whether the CPU runs it only after a repair, as with a channels-first pool."""

    @property
    def path(self) -> str:
        return f"{self.op}/{self.name}"

    @functools.cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.results, self.dtype)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.tolerances)

    @property
    def tolerances(self) -> dict[str, Tolerance]:
        wires = [
            wire
            for result, first in zip(self.results, self.wiring.results, strict=True)
            for wire in (self.wiring.node(result).outputs if isinstance(result, Node) else [first])
        ]
        return {wire.name: self.accuracy.tolerance(wire.dtype) for wire in wires}

    @property
    def edges(self) -> frozenset[Edge]:
        return frozenset([*self.declared_edges, *self._evident_edges()])

    @property
    def is_weak_on_purpose(self) -> bool:
        """Whether an output is meant to be empty or constant, so that no warning is due."""
        return self.declared_uniform or Edge.EMPTY in self.edges

    def inputs(self) -> dict[str, np.ndarray]:
        nodes = self.wiring.nodes
        return {node.name: self._array(node) for node in nodes if node.op == "Placeholder"}

    def graph(self) -> bytes:
        """The serialised GraphDef. This loads TensorFlow."""
        from persistor.suite.graph_def import graph_def

        graph = graph_def(self.wiring, self._array, Edge.DEFAULTS_LEFT_OUT in self.declared_edges)
        return graph.SerializeToString(deterministic=True)

    def arrays(self) -> list[np.ndarray]:
        """Those of every placeholder and constant, inside functions too."""
        return [self._array(node) for node in self.wiring.all_nodes() if node.values]

    def constants(self) -> dict[str, np.ndarray]:
        return {node.name: self._array(node) for node in self.wiring.nodes if node.op == "Const"}

    def reference_outputs(self) -> dict[str, np.ndarray]:
        """What NumPy or SciPy gives, in float64 rounded once. Empty where neither has the op."""
        if self.reference is None:
            return {}
        node = self.wiring.nodes[-1]
        found = call_reference(self.reference, node, self.inputs() | self.constants())
        return {name: array for name, array in found.items() if name in self.tolerances}

    def _array(self, node: WiredNode) -> np.ndarray:
        assert node.values is not None
        return node.values.array(f"{self.path}/{node.name}", node.outputs[0].dtype)

    def _evident_edges(self) -> Iterator[Edge]:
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
            Edge.LONG: max(values.shape, default=0) >= _LONG,
            Edge.HIGH_RANK: len(values.shape) >= _HIGH_RANK,
            Edge.UNKNOWN_SIZE: bool(values.unknown_axes),
            Edge.NEGATIVE_INDEX: is_index and bool((self._array(node) < 0).any()),
        }
        yield from (edge for edge, holds in found.items() if holds)
