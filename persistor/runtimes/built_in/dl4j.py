"""Deeplearning4j's importer, which runs as a command.

Some of ND4J's kernels write outside their arrays, and the process may then die on a later graph. So
a graph is blamed for a crash only if it also crashes a new process.
"""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from persistor.execution.pieces import Piece
from persistor.runtimes.backend import Runner
from persistor.runtimes.command.backend import CommandBackend
from persistor.runtimes.command.process import CommandError
from persistor.runtimes.shipped.dl4j import PROGRAM
from persistor.tensors import Arrays

_RAN_AGAIN = "ND4J crashed, perhaps for an earlier graph's fault, and answered in a new process"


class _Dl4j(CommandBackend):
    def open(self, artefact: Piece) -> Runner:
        return _SecondChance(super().open(artefact))


class _SecondChance(Runner):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def run(self, inputs: Arrays) -> Mapping[str, ArrayLike]:
        try:
            return self._runner.run(inputs)
        except CommandError:
            self.notes = (_RAN_AGAIN,)
        return self._runner.run(inputs)


BACKEND = _Dl4j(PROGRAM.command())
