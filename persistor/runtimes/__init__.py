"""Runs graphs and converted models on TensorFlow and on other runtimes.

`interface` defines what every runtime offers, and `registry` finds a runtime by name or by file.
Each runtime has one module.

This module has the errors that any runtime can raise, and the types for a user's own *importer*: a
program that reads a TensorFlow graph and runs it. It loads neither NumPy nor TensorFlow.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol

from persistor.errors import ModelError, PersistorError
from persistor.urls import public_text

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    from persistor.graphdef.tensorflow import GraphDef


__all__ = ["Folded", "Reply", "Runtime", "UnsupportedError"]


class Runtime(Protocol):
    """The type of an importer function. An object or class may offer it as its method `run`."""

    def __call__(
        self, graph: GraphDef, inputs: dict[str, np.ndarray], outputs: list[str], /
    ) -> Mapping[str, ArrayLike]:
        """Returns an array for each name in `outputs`. A name is `node` or `node:k`.

        `graph` has a Placeholder for each array in `inputs`, with the same name.
        All three arguments are copies, so the importer may change them.

        The function may also have a parameter `run`, which gets the number of earlier runs. From 1
        on, `graph` is the same object again, and the importer should reuse its loaded model.
        """
        ...


class Folded(dict[str, "ArrayLike"]):
    """Outputs that the runtime did not compute, because its converter made them constants."""


class Reply(dict[str, "ArrayLike"]):
    """An importer's outputs by name, with facts about how they were computed.

    `narrowed` maps each dtype that the runtime lacks to the dtype that it uses instead, such as
    `{"int64": "int32"}`. `notes` are sentences for the report. `folded` means the same as `Folded`.
    """

    def __init__(
        self,
        arrays: Mapping[str, ArrayLike],
        *,
        narrowed: Mapping[str, str] | None = None,
        notes: Iterable[str] = (),
        folded: bool = False,
    ) -> None:
        super().__init__(arrays)
        self.narrowed = dict(narrowed or {})
        self.notes = (notes,) if isinstance(notes, str) else tuple(notes)
        self.folded = folded or isinstance(arrays, Folded)


class UnsupportedError(PersistorError):
    """The runtime does not support the op types in `ops`. `reason` is an optional explanation."""

    def __init__(self, *ops: str, reason: str = "") -> None:
        super().__init__(*ops)
        self.ops = tuple(sorted(set(map(str, ops))))
        self.reason = public_text(str(reason))

    def __str__(self) -> str:
        lacking = ", ".join(self.ops) or "this graph"
        reason = f": {self.reason}" if self.reason else ""
        return f"no support for {lacking}{reason}".rstrip(".") + "."


class StartError(ModelError):
    """An importer cannot be loaded or started. No fixture or op is to blame for this error."""


class AnswerError(ModelError):
    """A Python importer returned something other than a dict of arrays."""


class CommandError(ModelError):
    """A command crashed, did not answer in time, or broke the protocol."""


class SignatureError(ModelError):
    """A model file does not have the requested signature."""
