"""Works out what kind of model a path or a live object is, and opens it."""

import os
from dataclasses import replace
from pathlib import Path

from persistor.errors import ModelError, listed
from persistor.files import check_exists, shown
from persistor.fixtures.stored import graph_file
from persistor.graphdef.graph import Graph
from persistor.graphdef.graph_files import read_graph, reject_other_framework
from persistor.graphdef.tensorflow import GraphDef, tf
from persistor.models.protocol import Model, OpenOptions
from persistor.models.restored import Checkpoint, open_graph
from persistor.models.saved_files import MODEL_FILE_ENDINGS, checkpoint_prefix, is_saved_model
from persistor.models.saved_model import SavedModel

_GRAPH_ENDINGS = (".pb", ".pbtxt")
_SAVED_MODEL_OPTIONS = ("signature", "tags")
_KERAS_OPTIONS = ("weights", "custom_objects")


def open_model(source: object, options: OpenOptions | None = None) -> Model:
    """Opens a model from a path, a graph, a concrete function, a tf.function or a Keras model."""
    options = options or OpenOptions()
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return _open_path(path, replace(options, folder=path if path.is_dir() else path.parent))
    return _open_live(source, options)


def _open_path(path: Path, options: OpenOptions) -> Model:
    if is_saved_model(path):
        _check_options(options, path.name, "a SavedModel", _SAVED_MODEL_OPTIONS)
        return SavedModel(path, options)
    if prefix := checkpoint_prefix(path):
        _check_options(options, path.name, "a checkpoint")
        return Checkpoint(path, prefix, options)
    check_exists(path, ModelError)
    if path.suffix not in _GRAPH_ENDINGS:
        from persistor.models import keras

        if keras.is_keras_file(path, options):
            if path.is_file():
                reject_other_framework(path)
            _check_options(options, path.name, "a Keras model", _KERAS_OPTIONS)
            return keras.open_keras_file(path, options)
    if path.suffix in (".yaml", ".yml"):
        raise ModelError(
            f"{path.name} is YAML, not a model. Convert a Keras architecture to JSON first."
        )
    if path.is_dir():
        raise ModelError(
            f"{shown(path)} holds no SavedModel and no checkpoint.{_advice_for_folder(path)}"
        )
    graph, data = read_graph(path)
    _check_options(options, path.name, "a frozen graph")
    return open_graph(graph, path.name, options, data)


def _open_live(model: object, options: OpenOptions) -> Model:
    if isinstance(model, tf.Graph):
        model = model.as_graph_def()
    if isinstance(model, GraphDef):
        model = Graph(model)
    if isinstance(model, Graph):
        _check_options(options, "the model", "a graph")
        return open_graph(model, "the graph", options)
    from persistor.models import keras

    if keras.is_keras_model(model):
        _check_options(options, "the model", "a Keras model", _KERAS_OPTIONS)
        return keras.open_keras_model(model, options)
    if isinstance(model, tf.types.experimental.Callable):
        from persistor.models.function import open_function

        _check_options(options, "the model", "a function")
        return open_function(model, options)
    if isinstance(model, tf.Module) or hasattr(model, "signatures"):
        raise ModelError(
            f"the {type(model).__name__} may have several functions. Use one function as the "
            "model, such as `module.__call__` or `loaded.signatures['serving_default']`, or a "
            "SavedModel's path."
        )
    raise ModelError(
        f"a {type(model).__name__} is not a model. Give a path, a Keras model, a tf.function, "
        "a concrete function, a tf.Graph or a GraphDef."
    )


def _check_options(
    options: OpenOptions, label: str, kind: str, allowed: tuple[str, ...] = ()
) -> None:
    """Raises a ModelError if an option was given that does not apply to this kind of model."""
    for name in (*_SAVED_MODEL_OPTIONS, *_KERAS_OPTIONS):
        if name not in allowed and getattr(options, name) not in (None, {}):
            owner = "a SavedModel" if name in _SAVED_MODEL_OPTIONS else "a Keras model"
            raise ModelError(
                f"{label} is {kind}, and `{name}` is only for {owner}. Remove that option."
            )


def _advice_for_folder(folder: Path) -> str:
    """Returns advice for a `folder` that is not a model, such as a list of the models inside it."""
    found = [
        child.name
        for child in sorted(folder.iterdir())
        if child.suffix in MODEL_FILE_ENDINGS or is_saved_model(child) or any(child.glob("*.index"))
    ]
    if not found and (graph := graph_file(folder)).is_file():
        return (
            " This folder is a fixture, not a model, so use the path of its graph file as the "
            f"model: {shown(graph)}."
        )
    if found:
        return f" Use the path of one of the models in that folder: {listed(found)}."
    return " The folder needs a saved_model.pb, or a checkpoint's .meta, .index and .data files."
