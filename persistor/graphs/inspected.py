"""Whatever the inspecting functions are given, read once and only as far as they need."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from persistor.errors import ModelError
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.graphs.collection_export import exported_collections
from persistor.models.meta_files import (
    MetaGraphDef,
    checkpoint_prefix,
    is_saved_model,
    read_meta_graph,
)

ModelLike: TypeAlias = str | os.PathLike[str] | tf.Graph | MetaGraphDef | GraphDef

LIVE_GRAPH, META_GRAPH, FROZEN_GRAPH = "live graph", "MetaGraphDef", "frozen graph"
SAVED_MODEL, CHECKPOINT, KERAS = "SavedModel", "checkpoint", "Keras model"


class Options(TypedDict, total=False):
    """How to open a model's path. They mean what they do on an entry of the manifest."""

    signature: str | None
    tags: Sequence[str] | None
    weights: str | os.PathLike[str] | None
    custom_objects: Mapping[str, Any] | None
    trust: bool


class Source:
    def __init__(self, model: ModelLike, options: Options) -> None:
        if unknown := sorted(set(options) - set(Options.__annotations__)):
            raise TypeError(f"unexpected keyword argument '{unknown[0]}'")
        tags, weights = options.get("tags"), options.get("weights")
        self.signature = options.get("signature")
        self._tags = None if tags is None else (tags,) if isinstance(tags, str) else tuple(tags)
        self._weights = None if weights is None else Path(weights)
        self._custom_objects = options.get("custom_objects") or {}
        self._trust = options.get("trust", False)
        self._given = model
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        self.live = model if isinstance(model, tf.Graph) else None
        self.kind = self._kind()
        if self.signature is not None and self.kind not in (SAVED_MODEL, META_GRAPH):
            raise ModelError(f"a {self.kind} has no signatures. Leave `signature` out.")
        if tags is not None and self.kind != SAVED_MODEL:
            raise ModelError(f"`tags` is for a SavedModel's path, not a {self.kind}. Leave it out.")
        if weights is not None and self.kind != KERAS:
            raise ModelError(f"`weights` is for a Keras model, not a {self.kind}. Leave it out.")

    @cached_property
    def model(self) -> Any:
        """The path opened as `generate` opens it, weights and all."""
        # The one import that points up the layers: a Keras file holds no graph until it is traced.
        from persistor.models.opening import OpenOptions, open_model

        options = OpenOptions(
            self.signature, self._tags, self._weights, self._custom_objects, self._trust
        )
        return open_model(self.path, options)

    @cached_property
    def meta(self) -> MetaGraphDef:
        """Empty for a frozen graph and a Keras model, which have no collections."""
        if self.kind == META_GRAPH:
            return self._given
        if self.path is not None and self.kind in (SAVED_MODEL, CHECKPOINT):
            return read_meta_graph(self.path, self._tags)
        if self.live is not None:
            return tf.compat.v1.MetaGraphDef(collection_def=exported_collections(self.live))
        return tf.compat.v1.MetaGraphDef()

    @cached_property
    def graph(self) -> GraphDef:
        if self.live is not None:
            return self.live.as_graph_def(add_shapes=True)
        if self.kind == KERAS:
            return self.frozen(self.model.own_outputs())
        if self.kind == FROZEN_GRAPH:
            return self._given if self.path is None else self.model.graph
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

    def _kind(self) -> str:
        if self.path is not None:
            if is_saved_model(self.path):
                return SAVED_MODEL
            if checkpoint_prefix(self.path):
                return CHECKPOINT
            return KERAS if hasattr(self.model, "variables") else FROZEN_GRAPH
        kinds = {
            tf.Graph: LIVE_GRAPH,
            tf.compat.v1.MetaGraphDef: META_GRAPH,
            tf.compat.v1.GraphDef: FROZEN_GRAPH,
        }
        for known, kind in kinds.items():
            if isinstance(self._given, known):
                return kind
        raise ModelError(
            f"a {type(self._given).__name__} cannot be inspected. "
            "Give a tf.Graph, a MetaGraphDef, a GraphDef or a model's path."
        )


@contextlib.contextmanager
def reading(model: ModelLike, options: Options) -> Iterator[Source]:
    """A Source passes through, so that one who asks several questions reads the model once."""
    if isinstance(model, Source):
        yield model
        return
    with contextlib.closing(Source(model, options)) as source:
        yield source
