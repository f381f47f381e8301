"""What the jobs ask of a model, whatever its kind."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from persistor.tensors import Arrays, TensorSpec

if TYPE_CHECKING:
    from persistor.graphdef.graph import Graph


class OptionalInput(TensorSpec):
    """An input that a model can do without, yet drawn at random where an entry lists none."""


@dataclass(frozen=True)
class OpenOptions:
    signature: str | None = None
    tags: tuple[str, ...] | None = None
    weights: Path | None = None
    custom_objects: Mapping[str, object] = field(default_factory=dict)
    trust: bool = False
    batch: object = None
    """Arrays that will be fed, by name or just one, for a model that declares no inputs."""
    outline: bool = False
    """Whether `freeze` gives an outline, which leaves the weights out and cannot be stored."""


def open_options(
    *,
    signature: str | None = None,
    tags: str | Iterable[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    custom_objects: Mapping[str, object] | None = None,
    trust: bool = False,
    outline: bool = False,
) -> OpenOptions:
    """Converts model options as a user gives them: in Python, a manifest or a command line.

    `tags=None` chooses a SavedModel's default graph, and `tags=[]` chooses its untagged graph.
    """
    if isinstance(tags, str):
        tags = [tags] if tags else []
    return OpenOptions(
        signature=signature,
        tags=None if tags is None else tuple(tags),
        weights=Path(weights) if weights else None,
        custom_objects=custom_objects or {},
        trust=trust,
        outline=outline,
    )


@dataclass(frozen=True)
class Computed:
    """What a model computed. The texts go into fixture.json, so they hold no path."""

    predictions: Arrays
    intermediates: Arrays = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The intermediates that could not be recorded, each with the reason."""
    repairs: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What a reader of the fixture should know, such as that dropout was switched off."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class FrozenGraph:
    graph: "Graph"
    """A self-contained GraphDef in which the fixture's tensor names are found."""
    data: bytes
    """The content of frozen_model.pb."""

    def __post_init__(self) -> None:
        from persistor.graphdef.graph import as_graph

        object.__setattr__(self, "graph", as_graph(self.graph))


class Model(Protocol):
    """Names are plain (`x`, `x:1`) but for the arguments of `find_input` and `find_output`."""

    label: str
    """The file's name, or the kind of a live object. Never a path."""
    runs_frozen_graph: bool
    """False where `run` computes by other means, so that the frozen graph must be verified."""
    has_moved_on: bool
    """Whether a run has left state, such as a random op's, that would change the next."""

    def own_outputs(self) -> list[str]:
        """The outputs to take where the user names none."""

    def find_input(self, name: str) -> TensorSpec:
        """The tensor that a user's spelling feeds. Raises ModelError with the nearest name."""

    def find_output(self, name: str) -> str:
        """The plain name for a user's spelling. Raises ModelError with the nearest name."""

    def open_inputs(self, outputs: Sequence[str], fed: Collection[str] = ()) -> list[TensorSpec]:
        """The inputs that `outputs` need besides those `fed`, those with a default included."""

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        """Runs in inference mode on inputs that fit their specs. Cheap to call again.

        `intermediates` are globs; one that matches nothing raises ModelError.
        """

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        """A graph that computes `outputs` from `fed`, with the same bytes in every process."""

    def close(self) -> None: ...
