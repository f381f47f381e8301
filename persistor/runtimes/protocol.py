"""The one protocol of the built-in runtimes and of a user's own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from persistor.errors import ModelError, PersistorError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    from persistor.graphdef.tensorflow import GraphDef


class Runtime(Protocol):
    """Computes a frozen graph. A class or an object may offer the same as a method `run`."""

    def __call__(
        self, graph: GraphDef, inputs: dict[str, np.ndarray], outputs: list[str], /
    ) -> Mapping[str, ArrayLike]:
        """An array for each name in `outputs`, which are spelt `node` or `node:k`.

        `graph` is a GraphDef with a Placeholder for each array in `inputs`, under its name.
        All three are copies, which the runtime may change.
        """
        ...


class UnsupportedError(PersistorError):
    """Raised by a runtime that lacks the op types in `ops`, or lacks them for this `reason`."""

    def __init__(self, *ops: str, reason: str = "") -> None:
        super().__init__(*ops)
        self.ops = tuple(sorted(set(map(str, ops))))
        self.reason = reason

    def __str__(self) -> str:
        lacking = ", ".join(self.ops) or "this graph"
        reason = f": {self.reason}" if self.reason else ""
        return f"no support for {lacking}{reason}".rstrip(".") + "."


class NodeError(ModelError):
    """An exception in a runtime, with the `node` or the `op` type that raised it, if it says."""

    def __init__(self, message: str, *, node: str = "", op: str = "") -> None:
        super().__init__(message)
        self.node, self.op = node, op


class Folded(dict[str, "ArrayLike"]):
    """Outputs that a runtime did not compute, since its converter had made them constants."""
