"""Whatever the inspecting functions are given, read once and only as far as they need."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Protocol, TypeAlias, TypedDict, cast, runtime_checkable

from persistor.errors import ModelError
from persistor.graphdef.tensorflow import GraphDef, MetaGraphDef, tf
from persistor.graphs.collection_export import exported_collections
from persistor.models.graph import GraphModel
from persistor.models.meta_files import checkpoint_prefix, is_saved_model, read_meta_graph
from persistor.models.opening import open_model
from persistor.models.protocol import Model, OpenOptions, open_options


class Kind(StrEnum):
    """What is being inspected, in the words of messages and of `inspect --json`."""

    LIVE_GRAPH = "live graph"
    META_GRAPH = "MetaGraphDef"
    FROZEN_GRAPH = "frozen graph"
    SAVED_MODEL = "SavedModel"
    CHECKPOINT = "checkpoint"
    KERAS = "Keras model"


class Options(TypedDict, total=False):
    """`OpenOptions`, spelt as the keyword arguments of the inspecting functions."""

    signature: str | None
    tags: Sequence[str] | None
    weights: str | os.PathLike[str] | None
    custom_objects: Mapping[str, object] | None
    trust: bool


@runtime_checkable
class ListsVariables(Protocol):
    """A Keras model, which knows its variables without a graph."""

    def variables(self) -> list[tuple[str, tuple[int, ...], bool]]:
        """Each one's name, its shape, and whether it is trainable."""


class Source:
    """A model under inspection. Each view of it is read when it is first asked for."""

    def __init__(self, model: "ModelLike", options: OpenOptions) -> None:
        self.options = options
        self._given = model
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        self.live = model if isinstance(model, tf.Graph) else None
        self.kind = kind = self._kind()
        if options.signature is not None and kind not in (Kind.SAVED_MODEL, Kind.META_GRAPH):
            raise ModelError(f"a {kind} has no signatures. Leave `signature` out.")
        if options.tags is not None and kind is not Kind.SAVED_MODEL:
            raise ModelError(f"`tags` is for a SavedModel's path, not a {kind}. Leave it out.")
        if options.weights is not None and kind is not Kind.KERAS:
            raise ModelError(f"`weights` is for a Keras model, not a {kind}. Leave it out.")

    @cached_property
    def model(self) -> Model:
        """The path opened as `generate` opens it, weights and all."""
        return open_model(self.path, self.options)

    @cached_property
    def meta(self) -> MetaGraphDef:
        """The collections and signatures. A frozen graph and a Keras model have none."""
        if isinstance(self._given, MetaGraphDef):
            return self._given
        if self.path is not None and self.kind in (Kind.SAVED_MODEL, Kind.CHECKPOINT):
            return read_meta_graph(self.path, self.options.tags)
        if self.live is not None:
            return MetaGraphDef(collection_def=exported_collections(self.live))
        return MetaGraphDef()

    @cached_property
    def graph(self) -> GraphDef:
        if isinstance(self._given, GraphDef):
            return self._given
        if self.live is not None:
            return self.live.as_graph_def(add_shapes=True)
        if self.kind is Kind.KERAS:
            return self.frozen(self.model.own_outputs())
        if self.kind is Kind.FROZEN_GRAPH:
            return cast(GraphModel, self.model).graph
        return self.meta.graph_def

    def frozen(self, outputs: Sequence[str], fed: Sequence[str] = ()) -> GraphDef:
        """The graph that `generate` would store for a path, where defaults are left unfed."""
        needed = [
            spec.name for spec in self.model.open_inputs(outputs, fed) if not spec.has_default
        ]
        return self.model.freeze([*fed, *needed], outputs).graph

    def close(self) -> None:
        if "model" in vars(self):
            self.model.close()

    def _kind(self) -> Kind:
        if self.path is not None:
            if is_saved_model(self.path):
                return Kind.SAVED_MODEL
            if checkpoint_prefix(self.path):
                return Kind.CHECKPOINT
            return Kind.KERAS if isinstance(self.model, ListsVariables) else Kind.FROZEN_GRAPH
        if self.live is not None:
            return Kind.LIVE_GRAPH
        if isinstance(self._given, MetaGraphDef):
            return Kind.META_GRAPH
        if isinstance(self._given, GraphDef):
            return Kind.FROZEN_GRAPH
        raise ModelError(
            f"a {type(self._given).__name__} cannot be inspected. "
            "Give a tf.Graph, a MetaGraphDef, a GraphDef or a model's path."
        )


ModelLike: TypeAlias = str | os.PathLike[str] | tf.Graph | MetaGraphDef | GraphDef | Source


@contextlib.contextmanager
def reading(model: ModelLike, options: Options) -> Iterator[Source]:
    """The model as a Source. One that already is stays open, to answer further questions."""
    if isinstance(model, Source):
        yield model
        return
    with contextlib.closing(Source(model, open_options(**options))) as source:
        yield source
