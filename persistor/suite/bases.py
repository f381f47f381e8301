"""Defines `Base`, a written case from which the rules derive more cases, and ways to change one."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from persistor.suite.cases import OpCase
from persistor.suite.labels import Edge
from persistor.suite.values import Bits, Values, const
from persistor.suite.wiring import (
    Argument,
    Attribute,
    BackEdge,
    Node,
    Operand,
    Output,
    flat,
    signature,
)

Changes = Mapping[Node, Operand] | Mapping[Values, Operand]
"""Maps parts of a graph to their replacements."""


def rebuilt(results: tuple[Operand, ...], changes: Changes) -> tuple[Operand, ...]:
    """Returns the graph of `results` with `changes`, and with its literals turned into `Values`.

    The new graph shares every node that does not depend on a change with the old one.
    """
    made: dict[object, Operand] = dict(changes.items())

    def visit(operand: Operand) -> Operand:
        if isinstance(operand, tuple):
            return tuple(map(visit, operand))
        if isinstance(operand, Output):
            node = visit(operand.node)
            assert isinstance(node, Node), "only a node can replace a node with several outputs"
            return node.output(operand.index)
        if isinstance(operand, Node) and operand not in made:
            operands = tuple(map(visit, operand.operands))
            made[operand] = operand
            if any(map(_differ, flat(operands), flat(operand.operands))):
                made[operand] = changed(operand, *operands)
        if isinstance(operand, Node | Values | Argument | BackEdge):
            return made.get(operand, operand)
        return const(operand)

    return tuple(map(visit, results))


def _differ(new: Operand, old: Operand) -> bool:
    return new != old if isinstance(new, Output) else new is not old


def changed(node: Node, /, *operands: Operand, **attributes: Attribute) -> Node:
    """Returns a copy of `node` with some other attributes, or with other operands."""
    other = copy.copy(node)
    other.operands, other.attributes = operands or node.operands, node.attributes | attributes
    return other


def rewritten(values: Values, literal: np.ndarray) -> Values:
    """Returns `values` with another literal, of any shape."""
    written = literal.tolist()
    return replace(values, shape=literal.shape, draw=lambda *_: written, literal=written)


def rearranged(values: Values, arrange: Callable[[np.ndarray], np.ndarray]) -> Values:
    """Returns `values` after `arrange`. An op that undoes `arrange` gets the values as before."""

    def draw(bits: Bits, _: tuple[int, ...], dtype: str) -> np.ndarray:
        return arrange(np.reshape(np.asarray(values.draw(bits, values.shape, dtype)), values.shape))

    return replace(values, shape=arrange(np.empty(values.shape)).shape, draw=draw)


def integers(values: Values) -> np.ndarray | None:
    """Returns the literal of `values` if it has one, of integers. Otherwise returns None."""
    literal = np.array(values.literal)
    return literal if literal.dtype.kind == "i" and literal.size else None


class Base:
    """A case without a TensorFlow 1 loop, with the parts that a rule may want to change."""

    def __init__(self, case: OpCase) -> None:
        self.case = replace(case, results=rebuilt(case.results, {}))
        wiring = self.case.wiring
        self.nodes = list(wiring.wired)
        self.dtypes = {v: wire.dtype for v, wire in wiring.wires.items() if isinstance(v, Values)}
        """The dtype of each placeholder and constant."""
        self.drawn = [v for v in self.dtypes if v.literal is None and v.shape]
        """The placeholders and constants that have random values, other than scalars."""
        self.data = [v for v in self.drawn if self.dtypes[v] == case.dtype]
        self.main = next((values for values in self.data if values.is_fed), None)
        """The placeholder that would be the output of the previous layer in a model."""

    @property
    def node(self) -> Node:
        """The graph's last op, which in most cases is its only one."""
        return self.nodes[-1]

    @functools.cached_property
    def ports(self) -> dict[str, Values]:
        """The operands of `node` by their names in TensorFlow, except lists and computed ones."""
        pairs = zip(signature(self.node.op).inputs, self.node.operands, strict=True)
        return {port.name.lower(): given for port, given in pairs if isinstance(given, Values)}

    def derive(self, changes: Changes, *edges: Edge) -> OpCase:
        """Returns this case with `changes`. It keeps its reference if it is still a single op."""
        has_new_ops = any(
            isinstance(new, Node) and new.op != self.case.op for new in changes.values()
        )
        case = self.with_results(rebuilt(self.case.results, changes), *edges)
        return case if has_new_ops else replace(case, reference=self.case.reference)

    def with_results(self, results: tuple[Operand, ...], *edges: Edge) -> OpCase:
        declared = (*self.case.declared_edges, *edges)
        return replace(self.case, results=results, declared_edges=declared, reference=None)

    def with_shapes(self, shapes: Mapping[Values, tuple[int, ...]], *edges: Edge) -> OpCase:
        """Returns this case with other shapes, and with the tolerance that its longer sums need."""
        case = self.derive({old: replace(old, shape=new) for old, new in shapes.items()}, *edges)
        growth = max(math.prod(new) / math.prod(old.shape) for old, new in shapes.items())
        return replace(case, accuracy=case.accuracy.for_sums_longer_by(growth))


Rule = Callable[[Base], Iterator[OpCase]]
"""Yields the cases that could be derived from a base, best first. Some may be invalid."""


def then(first: Rule, second: Rule) -> Rule:
    """Returns the rule that applies `second` to each case of `first`."""
    return lambda base: (case for step in first(base) for case in second(Base(step)))
