"""Watches a model being called, to learn which tensors each of its layers gave."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType

from persistor.graphdef.naming import legal_name
from persistor.graphdef.tensorflow import tf, without_autograph
from persistor.models import keras_internals
from persistor.models.keras.libraries import structures
from persistor.models.keras.types import (
    Layer,
    LiveModel,
    Nested,
)
from persistor.models.keras_internals import KERAS_PACKAGES

_PATCHING = threading.RLock()


@dataclass
class Call:
    layer: Layer
    outputs: list[Nested] = field(default_factory=list)
    inner: list["Call"] = field(default_factory=list)
    finished: int = 0
    """How many calls had ended before this one did."""
    training_ops: list[tf.Operation] = field(default_factory=list)
    """The ops that it made, if it was called with training=True."""


@contextlib.contextmanager
def recorded_calls(library: ModuleType) -> Iterator[list[Call]]:
    """Collects the layer calls that build the current graph. The list holds the outermost.

    A layer keeps no record of its tensors that would serve subclassed and nested models too, so
    the base class's __call__ is wrapped for the moment. Calls for other graphs pass through.
    """
    graph, base = tf.compat.v1.get_default_graph(), library.layers.Layer
    stack: list[list[Call]] = [[]]
    finished = 0
    with _PATCHING:
        original = base.__call__

        @without_autograph
        @functools.wraps(original)
        def watched(layer: Layer, *args: Nested, **kwargs: Nested) -> Nested:
            nonlocal finished
            if tf.executing_eagerly() or tf.compat.v1.get_default_graph() is not graph:
                return original(layer, *args, **kwargs)
            before = len(graph.get_operations()) if kwargs.get("training") is True else None
            call = Call(layer)
            stack.append(call.inner)
            try:
                result = original(layer, *args, **kwargs)
            finally:
                stack.pop()
            call.outputs = structures(library).flatten(result)
            call.training_ops = [] if before is None else graph.get_operations()[before:]
            call.finished, finished = finished, finished + 1
            stack[-1].append(call)
            return result

        base.__call__ = watched
        try:
            yield stack[0]
        finally:
            base.__call__ = original


@contextlib.contextmanager
def legal_layer_names(model: LiveModel, library: ModuleType) -> Iterator[None]:
    """Keras takes any text for a name, and then fails to make a name scope of it in a graph."""
    layers = [
        layer for layer in keras_internals.all_layers(model) if layer.name != legal_name(layer.name)
    ]
    with contextlib.ExitStack() as undo:
        for layer in layers:
            undo.callback(keras_internals.rename, layer, layer.name, library)
            keras_internals.rename(layer, legal_name(layer.name), library)
        yield


def calls_by_layer(
    calls: list[Call], library: ModuleType, prefix: str = ""
) -> Iterator[tuple[str, list[Call]]]:
    """The path and the calls of each layer that `calls`, all of one model, made, at any depth."""
    groups: dict[int, list[Call]] = defaultdict(list)
    for call in calls:
        for inner in _in_order_of_definition(call):
            groups[id(inner.layer)].append(inner)
    for group in sorted(groups.values(), key=lambda group: min(c.finished for c in group)):
        layer = group[0].layer
        is_users = type(layer).__module__.partition(".")[0] not in KERAS_PACKAGES
        if isinstance(layer, library.Model) or is_users:
            yield from calls_by_layer(group, library, f"{prefix}{layer.name}/")
        yield prefix + layer.name, group


def _in_order_of_definition(call: Call) -> list[Call]:
    """A functional model runs a shared layer's calls by depth, not in the order written."""
    ranks = keras_internals.call_positions(call.layer)
    waiting = {layer: iter(positions) for layer, positions in ranks.items()}
    keys = [next(waiting.get(id(inner.layer), iter(())), 0) for inner in call.inner]
    return [inner for _, inner in sorted(zip(keys, call.inner, strict=True), key=lambda p: p[0])]
