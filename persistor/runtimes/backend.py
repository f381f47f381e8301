"""A runtime in its stages: a graph is converted once, and the result opened, run and closed."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Generic, TypeVar

from numpy.typing import ArrayLike

from persistor.errors import ModelError, listed
from persistor.execution.pieces import Piece
from persistor.fixtures.fixture import Fixture
from persistor.graphdef.tensorflow import GraphDef
from persistor.runtimes.preparing import lifted, prepare
from persistor.runtimes.protocol import Folded
from persistor.tensors import Arrays, as_array, find_name

Artefact = TypeVar("Artefact")


class AnswerError(ModelError):
    """What a runtime gave back is no answer at all, which is the fault of no op."""


class Runner(ABC):
    """An opened artefact."""

    repairs: tuple[str, ...] = ()
    """What it had to change in order to run."""
    notes: tuple[str, ...] = ()
    """What the runtime does by design that bears on the verdict, such as moving axes."""
    narrowed: Mapping[str, str] = MappingProxyType({})
    """The graph's dtypes that it lacks, each with the one that it computed in."""

    @abstractmethod
    def run(self, inputs: Arrays) -> Mapping[str, ArrayLike]:
        """The outputs by the graph's names: a Folded, if they do not depend on the inputs."""

    def close(self) -> None:  # noqa: B027 (most runners hold nothing but memory)
        """Frees what it holds."""


class Backend(ABC, Generic[Artefact]):
    """Each stage raises UnsupportedError for what the runtime lacks."""

    is_reference = False
    """Whether this is what made the goldens, so that a mismatch cannot be searched against it."""

    def piece_for(self, graph: GraphDef, fixture: Fixture, *, lift: bool) -> Piece:
        """The form in which it gets a stored graph."""
        piece = prepare(graph, fixture.inputs, list(fixture.predictions))
        return lifted(piece) if lift else piece

    @abstractmethod
    def convert(self, piece: Piece) -> Artefact:
        """What the runtime loads, such as a model in its own format. `piece` must not change."""

    @abstractmethod
    def open(self, artefact: Artefact) -> Runner: ...


@dataclass(frozen=True)
class Answer:
    arrays: Arrays
    """Those of the tensors asked for that the runtime gave."""
    is_folded: bool
    repairs: tuple[str, ...]
    notes: tuple[str, ...] = ()
    narrowed: Mapping[str, str] = field(default_factory=dict)


def run_once(backend: Backend, piece: Piece) -> Answer:
    with contextlib.closing(backend.open(backend.convert(piece))) as runner:
        given = runner.run(piece.inputs)
        if not isinstance(given, Mapping):
            raise AnswerError(
                f"the runtime gave a {type(given).__name__}. "
                f"It must give a dict of arrays by name, for {listed(piece.outputs)}."
            )
        wanted = {*piece.outputs, *piece.intermediates}
        arrays = {
            name: as_array(values, name).copy()  # It may use the same buffer on its next run.
            for spelling, values in given.items()
            if (name := find_name(str(spelling), wanted))
        }
        narrowed = runner.narrowed
        notes = [f"the runtime computes {wide} in {held}" for wide, held in narrowed.items()]
        is_folded = isinstance(given, Folded)
        return Answer(arrays, is_folded, runner.repairs, (*notes, *runner.notes), narrowed)
