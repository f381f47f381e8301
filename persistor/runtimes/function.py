"""Lets a plain function `(graph, inputs, outputs)` serve as a Backend."""

import copy
import re
from collections.abc import Mapping

from numpy.typing import ArrayLike

from persistor.execution.pieces import Piece
from persistor.graphdef.nodes import op_types
from persistor.runtimes.backend import Backend, Runner
from persistor.runtimes.protocol import Runtime, UnsupportedError
from persistor.tensors import Arrays


def as_backend(runtime: Runtime | Backend) -> Backend:
    return runtime if isinstance(runtime, Backend) else _FunctionBackend(runtime)


class _FunctionBackend(Backend[Piece]):
    """The function converts as it runs, so the artefact is the graph itself."""

    def __init__(self, function: Runtime) -> None:
        self._function = function

    def convert(self, piece: Piece) -> Piece:
        return piece

    def open(self, artefact: Piece) -> Runner:
        return _FunctionRunner(self._function, artefact)


class _FunctionRunner(Runner):
    def __init__(self, function: Runtime, piece: Piece) -> None:
        self._function, self._graph, self._outputs = function, piece.graph, piece.outputs

    def run(self, inputs: Arrays) -> Mapping[str, ArrayLike]:
        graph, copies = self._graph, {name: values.copy() for name, values in inputs.items()}
        try:
            return self._function(copy.deepcopy(graph), copies, list(self._outputs))
        except NotImplementedError as error:
            named = {node.op for node in graph.node} | set(op_types(graph, self._outputs))
            named &= set(re.findall(r"\w+", str(error)))
            reason = "" if str(error) in named else str(error)
            raise UnsupportedError(*named, reason=reason) from error
