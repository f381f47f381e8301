"""Serialises a live graph's collections, also those that TensorFlow's own export drops."""

from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from persistor.graphdef.tensorflow import (
    CollectionDef,
    collection_serialiser,
    tf,
)
from persistor.tensors import split_name


def exported_collections(graph: tf.Graph) -> dict[str, CollectionDef]:
    """Each collection but those of Python objects or of mixed items, which have no such form."""
    found = {key: _exported(graph, key) for key in sorted(graph.get_all_collection_keys())}
    return {key: collection for key, collection in found.items() if collection is not None}


def items_of(graph: tf.Graph, key: str) -> Iterator[Any]:
    """What a collection holds, with lists, dicts and sparse or ragged tensors opened up."""
    pending = list(reversed(graph.get_collection(key)))
    opened = {}  # It keeps each container alive, so that its id stays its own.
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
    """The name of an op, a tensor or a variable of the graph; None for anything else."""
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
            return None  # A function's graph lists variables that live outside it.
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
