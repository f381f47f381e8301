"""Describes the ops on which a runtime failed, so that they can be recognised in other graphs.

A *fact* is one statement about a node or about a node shortly before it, such as "its first operand
comes from a Transpose" or "its padding is SAME". A *suspect* is a set of facts that goes with a
failure. It starts with every fact of a reduced graph, and loses those that later examples lack.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from persistor.fixtures.fixture import FixtureData

if TYPE_CHECKING:
    from persistor.graphdef.tensorflow import NodeDef

_DEPTH = 3
_SOURCES = ("Const", "Placeholder")
# A reduction puts this op where any op would do, so only the facts that any op has are kept.
STAND_IN, _ANY = "Abs", ("is computed", "is shared")
# Importers treat these ops like their older versions, so a bug in one is a bug in the other.
_ALIASES = {"AddV2": "Add", "BatchMatMulV2": "BatchMatMul", "FusedBatchNormV3": "FusedBatchNorm"}
# Converters rewrite the ops of each group with one rule, but each op has a kernel of its own.
_REWRITTEN_ALIKE = (
    *("Conv2D DepthwiseConv2dNative", "MaxPool AvgPool", "Relu Relu6", "Maximum Minimum"),
    *("Max Min", "ArgMax ArgMin", "Split SplitV", "Greater GreaterEqual", "Less LessEqual"),
)
_GROUP_OF = {op: group for group in _REWRITTEN_ALIKE for op in group.split()}


class Fact(NamedTuple):
    path: tuple[int, ...]
    """The positions of the operands that lead from the described node to the fact's node."""
    subject: str
    value: str | bytes = ""


Facts = frozenset[Fact]
Outline = tuple[tuple[str, ...], ...]
"""Each op type of a graph, after the op types that it reads."""


def are_alike(one: Outline, other: Outline) -> bool:
    """Whether failures with these outlines count as one cause."""

    def grouped(outline: Outline) -> set[tuple[frozenset[str], str]]:
        rows = ([_GROUP_OF.get(op, op) for op in row] for row in outline)
        return {(frozenset(before), op) for *before, op in rows}

    has_several_ops = len(one) > 1 and len(other) > 1
    return grouped(one) == grouped(other) if has_several_ops else one == other


def structure_of(facts: Facts) -> Facts:
    """Returns the facts that say which ops there are, and how they are connected."""
    return frozenset(fact for fact in facts if fact.subject in ("op", "also read by", *_ANY))


@dataclass
class Suspect:
    facts: Facts
    is_refusal: bool
    """True if the runtime calls these ops unsupported, and false if it gets them wrong."""
    failures: int = 0
    passes: int = 0
    """How many graphs with these ops the runtime got right."""

    @property
    def op(self) -> str:
        return next(
            str(value) for path, subject, value in self.facts if (path, subject) == ((), "op")
        )

    @property
    def is_avoided(self) -> bool:
        """Whether these ops fail so regularly that graphs are run without them."""
        return self.failures > 2 * self.passes + (0 if self.is_refusal else 2)


class GraphTraits:
    """The facts of each op in a fixture's graph."""

    def __init__(self, fixture: FixtureData) -> None:
        # These load TensorFlow, which the process that keeps the suspects does not need.
        from persistor.graphdef.graph import Graph
        from persistor.graphdef.tensorflow import GraphDef

        self.fixture, self.graph = fixture, Graph(GraphDef.FromString(fixture.graph or b""))
        self.ops = [node for node in self.graph if node.op not in _SOURCES]
        self._known: dict[str, dict[Fact, str]] = {}

    def of_last_op(self) -> Facts:
        """Returns the facts of the op in a reduced graph that has the most ops around it."""
        real = [node for node in self.ops if node.op != STAND_IN] or self.ops
        names = {node.name for node in real}
        found = (
            frozenset(f for f, name in self._of(node).items() if name in names or f.subject in _ANY)
            for node in real
        )
        return max(found, key=lambda facts: len(structure_of(facts)))

    def shared_by(self, op: str) -> Facts:
        """Returns the facts that all ops of this type share, without regard to their neighbours."""
        found = [frozenset(dict(self._facts(node, (), 0))) for node in self.ops if node.op == op]
        return frozenset.intersection(*found) if found else frozenset()

    def matches(self, facts: Facts) -> list[str]:
        """Returns the names of the nodes that have all `facts`."""
        candidates = (node for node in self.ops if Fact((), "op", node.op) in facts)
        return [node.name for node in candidates if facts <= self._of(node).keys()]

    def nodes_of(self, facts: Facts) -> set[str]:
        """Returns the names of `matches`, and of the other nodes that `facts` are about."""
        return {self._known[name][fact] for name in self.matches(facts) for fact in facts}

    def outline(self) -> Outline:
        def name(node: "NodeDef") -> str:
            return _ALIASES.get(node.op, node.op)

        def row(node: "NodeDef") -> tuple[str, ...]:
            before = {name(self.graph.producer(edge)) for edge in node.input}
            return *sorted(before.difference(_SOURCES)), name(node)

        return tuple(sorted(set(map(row, self.ops)), key=lambda ops: (len(ops), ops)))

    def _of(self, node: "NodeDef") -> dict[Fact, str]:
        """Maps each fact of `node` to the name of the node that the fact is about."""
        if node.name not in self._known:
            self._known[node.name] = dict(self._facts(node, (), _DEPTH))
        return self._known[node.name]

    def _facts(
        self, node: "NodeDef", path: tuple[int, ...], depth: int
    ) -> Iterator[tuple[Fact, str]]:
        own = [Fact(path, "op", node.op)]
        own += (Fact(path, name, node.attr[name].SerializeToString()) for name in node.attr)
        if self.fixture.later_runs:
            own.append(Fact((), "runs again"))
        if len(set(node.input)) < len(node.input):
            own.append(Fact(path, "reads one tensor twice"))
        for position, edge in enumerate(node.input):
            source, further = self.graph.producer(edge), (*path, position)
            own.append(Fact(further, "is constant" if source.op == "Const" else "is not constant"))
            for other in self.graph.data_consumers(source.name) if depth else ():
                if other.name != node.name:
                    yield Fact(further, "also read by", other.op), other.name
                    yield Fact(further, "is shared"), other.name
            if depth and source.op not in _SOURCES:
                own += [Fact(further, "is an output")] * (edge in self.fixture.predictions)
                yield Fact(further, "is computed"), source.name
                yield from self._facts(source, further, depth - 1)
        yield from ((fact, node.name) for fact in own)
