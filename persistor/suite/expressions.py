"""A case's graph as nested values. Dtypes and names are settled later, in `wiring`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from persistor.suite.values import Values, Written


class Node:
    """An op with its operands in the registry's order. As an operand, it is its first output.

    Type attributes follow from the operands and the case.
    """

    def __init__(self, op: str, /, *operands: Operand, **attributes: Attribute) -> None:
        self.op = op
        self.operands = operands
        self.after: tuple[Node, ...] = ()
        self.attributes = attributes

    def waiting_for(self, *earlier: Node) -> Node:
        """The same op with these control dependencies."""
        node = Node(self.op, *self.operands, **self.attributes)
        node.after = earlier
        return node

    def output(self, index: int) -> Output:
        return Output(self, index)


@dataclass(frozen=True)
class Output:
    node: Node
    index: int


@dataclass(eq=False)
class BackEdge:
    """The cycle in a TensorFlow 1 loop: a Merge's operand, whose source is made after the Merge."""

    source: Node | None = None


@dataclass(frozen=True, eq=False)
class Argument:
    """An input of a Function. Without a dtype, it has the case's."""

    name: str
    dtype: str | None = None


@dataclass(frozen=True, eq=False)
class Function:
    """A branch or a loop's body, as the value of an attribute."""

    name: str
    arguments: tuple[Argument, ...]
    results: tuple[Operand, ...]


Operand = Values | Node | Output | Argument | BackEdge | Written | tuple["Operand", ...]
"""A literal becomes a constant. A tuple is for an input that takes several tensors."""
Attribute = bool | int | float | str | Function | Sequence["Attribute"] | None
"""A dtype is its name, and a shape is a list of sizes, or None where the rank is unknown."""
Attributes = dict[str, Attribute]
