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
    from persistor.graphdef.saturation import End


class OptionalInput(TensorSpec):
    """An optional input of a model. Unlike an input with a default, it still gets random values."""


@dataclass(frozen=True)
class OpenOptions:
    """The options for opening a model. `open_options` builds them from a user's arguments."""

    signature: str | None = None
    tags: tuple[str, ...] | None = None
    weights: Path | None = None
    custom_objects: Mapping[str, object] = field(default_factory=dict)
    trust: bool = False
    batch: object = None
    """The arrays that will be fed (a dict, or one array), for a model that declares no inputs."""
    outline: bool = False
    """If True, `freeze` puts hashes in place of large weights. Such a graph cannot be stored."""
    depends: tuple[Path, ...] = ()
    """Files and folders that the user listed, which the graph may read without `trust`."""
    folder: Path | None = None
    """The folder that holds the model's file; None for a model in memory. `open_model` sets it."""
    project_folders: tuple[Path, ...] = (Path(),)
    """Folders besides the model's own in which the graph may read files that are not hidden."""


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
    """Builds OpenOptions from the values that a user gave in Python, a manifest or a command.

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
    """The serialised graph, as it is written to frozen_model.pb."""
    state: Mapping[str, str] = field(default_factory=dict)
    """Maps each Const that holds an initial state to the output that feeds it in the next run."""


class Model(Protocol):
    """The methods that every kind of model has.

    `find_input` and `find_output` accept names as a user writes them. The other methods need the
    names that these two return, such as `x` or `x:1`.
    """

    label: str
    """The model's name in messages: its file name without a folder, or text like "the graph"."""
    runs_frozen_graph: bool
    """Whether `run` executes the frozen graph. If not, the caller must verify that graph."""

    def own_outputs(self) -> list[str]:
        """Returns the names of the outputs to use when the user names none."""

    def find_input(self, name: str) -> TensorSpec:
        """Returns the input that the user's `name` refers to, or raises a ModelError."""

    def find_output(self, name: str) -> str:
        """Returns the tensor (`x` or `x:1`) that a user's `name` means, or raises a ModelError."""

    def open_inputs(self, outputs: Sequence[str], fed: Collection[str] = ()) -> list[TensorSpec]:
        """Returns the inputs that `outputs` need and `fed` lacks, even those with a default."""

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        """Runs the model in inference mode. The inputs must fit their specs.

        Each call starts from the state that the last one left, and repeated calls are fast.
        `intermediates` are globs, and one that matches no tensor raises a ModelError.
        """

    def ends(self, fed: Collection[str], outputs: Sequence[str]) -> "list[End] | None":
        """Returns the saturating ops near `outputs`, or None if a function call hides them.

        `run` and `freeze` accept each `End.tensor` as another output, beside `outputs`.
        """

    def has_state(self, fed: Collection[str], outputs: Sequence[str]) -> bool:
        """Returns whether `outputs` depend on a variable that earlier runs have changed."""

    def reset(self) -> bool:
        """Puts the model back into the state that it was opened in.

        Returns False if a run may have changed something that is out of reach, such as a Python
        object. The caller must then open the model again.
        """

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        """Returns a graph from `fed` to `outputs`, with the same bytes in every process.

        The graph starts from the state that the model was opened in.
        """

    def close(self) -> None: ...
