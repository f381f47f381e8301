"""A case's graph as nested values. Dtypes and names are settled later, in `wiring`."""

from dataclasses import dataclass
from typing import Any

Operand = Any
"""Values, a Node, an Output, an Argument or a BackEdge; a literal, which becomes a constant; or a
tuple of those, for an input that takes several tensors."""
Attributes = dict[str, Any]


class Node:
    """An op with its operands in the registry's order. As an operand, it is its first output.

    `after` gives control dependencies. Type attributes follow from the operands and the case.
    """

    def __init__(
        self,
        op: str,
        /,
        *operands: Operand,
        after: tuple["Node", ...] = (),
        **attributes: Any,
    ) -> None:
        self.op = op
        self.operands = operands
        self.after = after
        self.attributes = attributes

    def output(self, index: int) -> "Output":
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
