"""Lets a command serve as a Backend."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from persistor.execution.pieces import Piece
from persistor.graphdef.serialising import graph_bytes
from persistor.runtimes.backend import Backend, Runner
from persistor.runtimes.command.exchange import exchange
from persistor.runtimes.command.words import Command
from persistor.runtimes.output_dtypes import output_dtypes
from persistor.runtimes.protocol import Folded
from persistor.tensors import Arrays


class CommandBackend(Backend[Piece]):
    """`timeout` is for each request. In a worker there is none, since its task has one."""

    def __init__(self, command: Command, timeout: float | None = None) -> None:
        self.command, self.timeout = command, timeout

    def convert(self, piece: Piece) -> Piece:
        return piece

    def open(self, artefact: Piece) -> Runner:
        return _CommandRunner(self, artefact)


class _CommandRunner(Runner):
    def __init__(self, backend: CommandBackend, piece: Piece) -> None:
        self._backend = backend
        self._graph, self._outputs = graph_bytes(piece.graph), _dtype_names(piece)

    def run(self, inputs: Arrays) -> Mapping[str, ArrayLike]:
        command, timeout = self._backend.command, self._backend.timeout
        reply = exchange(command, self._graph, inputs, self._outputs, timeout=timeout)
        self.notes, self.narrowed = reply.notes, reply.narrowed
        return Folded(reply.arrays) if reply.is_folded else reply.arrays


def _dtype_names(piece: Piece) -> dict[str, str]:
    # A quantised type is stored as the integer that it wraps.
    known = {name: dtype.name.removeprefix("q") for name, dtype in output_dtypes(piece).items()}
    return {name: known.get(name, "unknown") for name in piece.outputs}
