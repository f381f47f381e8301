"""The `Model` protocol, the options for opening a model, and what a model returns.

This module does not load TensorFlow.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from persistor.results import Cause
from persistor.tensors import Arrays, TensorSpec

if TYPE_CHECKING:
    from persistor.graphdef.graph import Graph


class OptionalInput(TensorSpec):
    """An input that the model does not require, but that gets random values by default."""


@dataclass(frozen=True)
class OpenOptions:
    """How to open a model. Use `open_options` to make them from what a user gave."""

    signature: str | None = None
    tags: tuple[str, ...] | None = None
    weights: Path | None = None
    custom_objects: Mapping[str, object] = field(default_factory=dict)
    trust: bool = False
    batch: object = None
    """The arrays that will be fed (a dict, or one array), for a model that declares no inputs."""
    outline: bool = False
    """If set, `freeze` returns an outline: a graph without its weights, which cannot be stored."""
    depends: tuple[Path, ...] = ()
    """Files and folders that the user listed, which the graph may read without `trust`."""
    folder: Path | None = None
    """The folder that holds the model. `open_model` sets it, except for a live object."""
    project_folders: tuple[Path, ...] = (Path(),)
    """The folders besides the model's own whose visible files the graph may read."""


def open_options(
    *,
    signature: str | None = None,
    tags: str | Iterable[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    custom_objects: Mapping[str, object] | None = None,
    trust: bool = False,
    outline: bool = False,
    depends: Iterable[Path] = (),
    manifest_folder: Path = Path(),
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
        depends=tuple(depends),
        project_folders=(Path(), manifest_folder),
    )


@dataclass(frozen=True)
class Computed:
    """The result of running a model.

    Notes and warnings are stored in fixture.json, so they must hold no path of this machine.
    """

    predictions: Arrays
    intermediates: Arrays = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The intermediates that could not be recorded, each with the reason."""
    repairs: tuple[Cause, ...] = ()
    notes: tuple[Cause, ...] = ()
    """What a reader of the fixture should know, such as that dropout was switched off."""
    warnings: tuple[Cause, ...] = ()
    files: tuple[Path, ...] = ()
    """The files outside the model that its graph read, such as a vocabulary."""


@dataclass(frozen=True, eq=False)
class FrozenGraph:
    graph: "Graph"
    """A self-contained GraphDef in which the fixture's tensor names are found."""
    data: bytes
    """The content of frozen_model.pb."""


class Model(Protocol):
    """What a job can ask of a model, whatever its kind.

    Only `find_input` and `find_output` accept a user's names. Other names are plain: `x`, `x:1`.
    """

    label: str
    """The name of the file, or the kind of a live object. It is never a path."""
    runs_frozen_graph: bool
    """False if `run` does not use the frozen graph, so the caller must verify that graph."""
    has_changed_state: bool
    """True once a run may have changed state that affects the next, such as a random op's."""

    def own_outputs(self) -> list[str]:
        """Returns the outputs to use when the user names none."""

    def find_input(self, name: str) -> TensorSpec:
        """Returns the input that a user's name means. An unknown name raises a ModelError."""

    def find_output(self, name: str) -> str:
        """Returns the plain name for a user's name. An unknown name raises a ModelError."""

    def open_inputs(self, outputs: Sequence[str], fed: Collection[str] = ()) -> list[TensorSpec]:
        """Returns the inputs that `outputs` need besides `fed`, even those with a default."""

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        """Runs the model in inference mode. The inputs must fit their specs.

        Repeated calls are fast. `intermediates` are globs, and one that matches no tensor raises a
        ModelError.
        """

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        """Returns a graph from `fed` to `outputs`, with the same bytes in every process."""

    def close(self) -> None: ...
