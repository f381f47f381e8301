"""Picks the loader for a path or a live object."""

import os
from pathlib import Path
from typing import Any

from persistor.errors import ModelError
from persistor.files import refuse_missing
from persistor.graphs.tensorflow import tf
from persistor.models.graph import GraphModel, open_frozen_graph
from persistor.models.protocol import Model, OpenOptions


def open_model(source: Any, options: OpenOptions | None = None) -> Model:
    options = options or OpenOptions()
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), options)
    return _open_live(source, options)


def _open_path(path: Path, options: OpenOptions) -> Model:
    refuse_missing(path, ModelError)
    return open_frozen_graph(path, options)


def _open_live(model: Any, options: OpenOptions) -> Model:
    if isinstance(model, tf.Graph):
        model = model.as_graph_def()
    if isinstance(model, tf.compat.v1.GraphDef):
        return GraphModel(model, "the graph", options)
    raise ModelError(f"a {type(model).__name__} is not a model.")
