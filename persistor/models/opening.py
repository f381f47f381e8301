"""Picks the loader for a path or a live object."""

import os
from pathlib import Path

from persistor.errors import ModelError, listed
from persistor.files import refuse_missing, shown
from persistor.fixtures.shared_graphs import graph_file
from persistor.graphdef.other_formats import refuse_other_framework
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.models.checkpoint import open_checkpoint
from persistor.models.checkpoint_files import MODEL_FILE_ENDINGS, checkpoint_prefix
from persistor.models.frozen import open_frozen_graph, open_graph
from persistor.models.meta_files import is_saved_model
from persistor.models.protocol import Model, OpenOptions
from persistor.models.saved_model import SavedModel

_GRAPH_ENDINGS = (".pb", ".pbtxt")
_SAVED_MODEL_OPTIONS = ("signature", "tags")
_KERAS_OPTIONS = ("weights", "custom_objects")


def open_model(source: object, options: OpenOptions | None = None) -> Model:
    """A model from a path, a graph, a concrete function, a tf.function or a Keras model."""
    options = options or OpenOptions()
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), options)
    return _open_live(source, options)


def _open_path(path: Path, options: OpenOptions) -> Model:
    if is_saved_model(path):
        _refuse_options(options, path.name, "a SavedModel", _SAVED_MODEL_OPTIONS)
        return SavedModel(path, options)
    if prefix := checkpoint_prefix(path):
        _refuse_options(options, path.name, "a checkpoint")
        return open_checkpoint(path, prefix, options)
    refuse_missing(path, ModelError)
    if path.suffix not in _GRAPH_ENDINGS:
        from persistor.models import keras

        if keras.is_keras_file(path, options):
            if path.is_file():
                refuse_other_framework(path)
            _refuse_options(options, path.name, "a Keras model", _KERAS_OPTIONS)
            return keras.open_keras_file(path, options)
    if path.suffix in (".yaml", ".yml"):
        raise ModelError(
            f"{path.name} is YAML, not a model. Convert a Keras architecture to JSON first."
        )
    if path.is_dir():
        raise ModelError(f"{shown(path)} holds no SavedModel and no checkpoint.{_inside(path)}")
    model = open_frozen_graph(path, options)
    _refuse_options(options, path.name, "a frozen graph")
    return model


def _open_live(model: object, options: OpenOptions) -> Model:
    if isinstance(model, tf.Graph):
        model = model.as_graph_def()
    if isinstance(model, GraphDef):
        _refuse_options(options, "the model", "a graph")
        return open_graph(model, "the graph", options)
    from persistor.models import keras

    if keras.is_keras_model(model):
        _refuse_options(options, "the model", "a Keras model", _KERAS_OPTIONS)
        return keras.open_keras_model(model, options)
    if isinstance(model, tf.types.experimental.Callable):
        from persistor.models.function import open_function

        _refuse_options(options, "the model", "a function")
        return open_function(model, options)
    if isinstance(model, tf.Module) or hasattr(model, "signatures"):
        raise ModelError(
            f"the {type(model).__name__} may have several functions. Give one of them, as in "
            "`module.__call__` or `loaded.signatures['serving_default']`, or a SavedModel's path."
        )
    raise ModelError(
        f"a {type(model).__name__} is not a model. Give a path, a Keras model, a tf.function, "
        "a concrete function, a tf.Graph or a GraphDef."
    )


def _refuse_options(
    options: OpenOptions, label: str, kind: str, allowed: tuple[str, ...] = ()
) -> None:
    for name in (*_SAVED_MODEL_OPTIONS, *_KERAS_OPTIONS):
        if name not in allowed and getattr(options, name) not in (None, {}):
            owner = "a SavedModel" if name in _SAVED_MODEL_OPTIONS else "a Keras model"
            raise ModelError(f"{label} is {kind}, and `{name}` is only for {owner}. Leave it out.")


def _inside(folder: Path) -> str:
    """Advice for the commonest mistake: naming the folder above the model."""
    found = [
        child.name
        for child in sorted(folder.iterdir())
        if child.suffix in MODEL_FILE_ENDINGS or is_saved_model(child) or any(child.glob("*.index"))
    ]
    if not found and (graph := graph_file(folder)).is_file():
        return f" It is a case, so name its graph: {shown(graph)}."
    if found:
        return f" Name one of the models in it: {listed(found)}."
    return " It needs a saved_model.pb, or a checkpoint's .meta, .index and .data files."
