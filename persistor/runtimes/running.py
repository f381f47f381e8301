"""Runs a fixture's graph on a runtime: once, or several times through one opened model."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from persistor.results import Cause
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.interface import Backend, ModelFile
from persistor.tensors import Arrays

if TYPE_CHECKING:
    from persistor.execution.subgraphs import Subgraph


@dataclass(frozen=True)
class Answer:
    """What a runtime computed in one run of a graph."""

    arrays: Arrays
    """The outputs that the runtime returned. The keys are their names in the TensorFlow graph."""
    is_folded: bool
    repairs: tuple[Cause, ...]
    notes: tuple[Cause, ...] = ()
    narrowed: Mapping[str, str] = field(default_factory=dict)


def run_once(backend: Backend, subgraph: "Subgraph") -> Answer:
    """Converts `subgraph` for `backend`, and runs it on `subgraph.inputs`."""
    return run_converted(backend, backend.convert(subgraph))


def run_converted(backend: Backend, file: ModelFile) -> Answer:
    """Runs `file`, a result of `backend.convert`, on the input arrays of its source graph."""
    [answer] = run_in_order(backend, file, [file.subgraph.inputs], {})
    return answer


def run_in_order(
    backend: Backend, file: ModelFile, runs: Iterable[Arrays], state: Mapping[str, str]
) -> Generator[Answer, None, None]:
    """Opens `file` once, and yields the answer for each of `runs`, which are the graph's inputs.

    `state` maps an input to the output that feeds it in the next run. The runtime gets back its
    own values for that output, as it would in an application.
    """
    carried: Arrays = {}
    is_folded = None
    with backend.open(file) as session:
        for inputs in runs:
            arrays = session.run(file.feeds({**inputs, **carried}))
            if file.output_names is not None:
                arrays = {name: arrays[own] for name, own in file.output_names.items()}
            if is_folded is None:  # Some runtimes walk their whole model to answer this.
                is_folded = session.is_folded()
            narrowed = (NoteKind.COMPUTED_IN.of(*pair) for pair in session.narrowed.items())
            notes = (*narrowed, *session.notes)
            yield Answer(arrays, is_folded, session.repairs, notes, session.narrowed)
            carried = {name: arrays[output] for name, output in state.items()}
