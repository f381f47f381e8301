"""Wraps a path, a tf.Graph or a protocol buffer in one class for `persistor.graphs`."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypedDict, cast, runtime_checkable

from persistor.errors import ModelError
from persistor.graphdef.graph import Graph
from persistor.graphdef.tensorflow import (
    CollectionDef,
    GraphDef,
    MetaGraphDef,
    collection_serialiser,
    tf,
)
from persistor.models.graph import GraphModel
from persistor.models.opening import open_model
from persistor.models.protocol import Model, OpenOptions, open_options
from persistor.models.saved_files import checkpoint_prefix, is_saved_model, read_meta_graph
from persistor.tensors import split_name


class ModelKind(StrEnum):
    """The kind of an inspected model. The values appear in messages and in `inspect --json`."""

    LIVE_GRAPH = "live graph"
    META_GRAPH = "MetaGraphDef"
    FROZEN_GRAPH = "frozen graph"
    SAVED_MODEL = "SavedModel"
    CHECKPOINT = "checkpoint"
    KERAS = "Keras model"


class ModelKeywords(TypedDict, total=False):
    """The keyword arguments of the functions in `persistor.graphs`, named as in a manifest."""

    signature: str | None
    tags: Sequence[str] | None
    weights: str | os.PathLike[str] | None
    custom_objects: Mapping[str, object] | None
    trust: bool


@runtime_checkable
class ListsVariables(Protocol):
    """A model that can list its variables without a graph, as a Keras model can."""

    def variables(self) -> list[tuple[str, tuple[int, ...], bool]]:
        """Returns each variable's name, its shape, and whether it is trainable."""


class InspectedModel:
    """A model given as a path, a tf.Graph or a protocol buffer. Its contents are read lazily."""

    def __init__(self, model: "ModelLike", options: OpenOptions) -> None:
        self.options = options
        self._given = model
        self.path = Path(model) if isinstance(model, str | os.PathLike) else None
        self.live = model if isinstance(model, tf.Graph) else None
        self.kind = kind = self._kind()
        has_signatures = kind in (ModelKind.SAVED_MODEL, ModelKind.META_GRAPH)
        if options.signature is not None and not has_signatures:
            raise ModelError(f"a {kind} has no signatures. Remove the option `signature`.")
        if options.tags is not None and kind is not ModelKind.SAVED_MODEL:
            raise ModelError(
                f"the option `tags` is for a SavedModel's path, not a {kind}. Remove that option."
            )
        if options.weights is not None and kind is not ModelKind.KERAS:
            raise ModelError(
                f"the option `weights` is for a Keras model, not a {kind}. Remove that option."
            )

    @cached_property
    def model(self) -> Model:
        """The model at the path, opened with its weights as `generate` opens it."""
        return open_model(self.path, self.options)

    @cached_property
    def meta(self) -> MetaGraphDef:
        """The model's collections and signatures; empty for a frozen graph or a Keras model."""
        if isinstance(self._given, MetaGraphDef):
            return self._given
        if self.path is not None and self.kind in (ModelKind.SAVED_MODEL, ModelKind.CHECKPOINT):
            return read_meta_graph(self.path, self.options.tags)
        if self.live is not None:
            return MetaGraphDef(collection_def=_exported_collections(self.live))
        return MetaGraphDef()

    @cached_property
    def graph(self) -> Graph:
        if isinstance(self._given, GraphDef):
            return Graph(self._given)
        if self.live is not None:
            return Graph(self.live.as_graph_def(add_shapes=True))
        if self.kind is ModelKind.KERAS:
            return self.frozen(self.model.own_outputs())
        if self.kind is ModelKind.FROZEN_GRAPH:
            return cast(GraphModel, self.model).graph
        return Graph(self.meta.graph_def)

    def frozen(self, outputs: Sequence[str], fed: Sequence[str] = ()) -> Graph:
        """Returns the frozen graph for `outputs`. Inputs that are not in `fed` keep any default."""
        needed = [
            spec.name for spec in self.model.open_inputs(outputs, fed) if not spec.has_default
        ]
        return self.model.freeze([*fed, *needed], outputs).graph

    def close(self) -> None:
        if "model" in vars(self):
            self.model.close()

    def _kind(self) -> ModelKind:
        if self.path is not None:
            if is_saved_model(self.path):
                return ModelKind.SAVED_MODEL
            if checkpoint_prefix(self.path):
                return ModelKind.CHECKPOINT
            is_keras = isinstance(self.model, ListsVariables)
            return ModelKind.KERAS if is_keras else ModelKind.FROZEN_GRAPH
        if self.live is not None:
            return ModelKind.LIVE_GRAPH
        if isinstance(self._given, MetaGraphDef):
            return ModelKind.META_GRAPH
        if isinstance(self._given, GraphDef):
            return ModelKind.FROZEN_GRAPH
        raise ModelError(
            f"a {type(self._given).__name__} cannot be inspected. "
            "Give a tf.Graph, a MetaGraphDef, a GraphDef or a model's path."
        )


ModelLike: TypeAlias = str | os.PathLike[str] | tf.Graph | MetaGraphDef | GraphDef | InspectedModel


@contextlib.contextmanager
def inspecting(model: ModelLike, options: ModelKeywords) -> Iterator[InspectedModel]:
    """Yields `model` as an InspectedModel. An InspectedModel that is passed in stays open."""
    if isinstance(model, InspectedModel):
        yield model
        return
    with contextlib.closing(InspectedModel(model, open_options(**options))) as inspected:
        yield inspected


def _exported_collections(graph: tf.Graph) -> dict[str, CollectionDef]:
    """Serialises a live graph's collections, including some that TensorFlow's export drops.

    Collections of Python objects or of mixed items have no serialised form, and are left out.
    """
    found = {key: _exported(graph, key) for key in sorted(graph.get_all_collection_keys())}
    return {key: collection for key, collection in found.items() if collection is not None}


def items_of(graph: tf.Graph, key: str) -> Iterator[Any]:
    """Yields the items of a collection, unpacking lists, dicts, and sparse or ragged tensors."""
    pending = list(reversed(graph.get_collection(key)))
    opened = {}  # Holding each container keeps its id from being reused.
    while pending:
        item = pending.pop()
        if isinstance(item, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices):
            item = tf.nest.flatten(item, expand_composites=True)
        if not isinstance(item, Mapping | list | tuple | set | frozenset):
            yield item
        elif id(item) not in opened:
            opened[id(item)] = item
            parts = item.values() if isinstance(item, Mapping) else item
            pending += reversed(sorted(parts, key=str) if isinstance(item, set) else list(parts))


def name_in(graph: tf.Graph, item: object) -> str | None:
    """Returns the name of an op, a tensor or a variable of the graph; None for anything else."""
    name = getattr(item, "name", None)
    if not isinstance(name, str):
        return None
    try:
        graph.get_operation_by_name(split_name(name)[0])
    except (KeyError, ValueError):
        return None
    return name


def _exported(graph: tf.Graph, key: str) -> CollectionDef | None:
    items = list(items_of(graph, key))
    if not items:
        return None
    collection = CollectionDef()
    names = [name_in(graph, item) for item in items]
    if to_proto := collection_serialiser(key):  # Variables, savers, control-flow contexts.
        try:
            with graph.as_default():
                collection.bytes_list.value.extend(to_proto(x).SerializeToString() for x in items)
        except (AttributeError, RuntimeError, TypeError):
            return None  # The graph of a function lists variables that belong to no graph.
    elif all(names):
        collection.node_list.value.extend(filter(None, names))
    elif all(isinstance(item, str | bytes) for item in items):
        collection.bytes_list.value.extend(map(tf.compat.as_bytes, items))
    elif all(isinstance(item, Integral) and abs(int(item)) < 2**63 for item in items):
        collection.int64_list.value.extend(map(int, items))
    elif all(isinstance(item, Real) for item in items):
        collection.float_list.value.extend(map(float, items))
    elif all(hasattr(item, "type_url") for item in items):
        collection.any_list.value.extend(items)
    else:
        return None
    return collection
