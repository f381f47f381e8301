"""Opens models of Keras 1, 2 and 3, from files or as live objects in memory."""

from pathlib import Path
from typing import TypeGuard

from persistor.models.keras.files import is_keras_file, load_weights
from persistor.models.keras.libraries import library_of
from persistor.models.keras.loading import load
from persistor.models.keras.model import KerasModel
from persistor.models.keras_internals import LiveModel
from persistor.models.protocol import OpenOptions

__all__ = [
    "KerasModel",
    "is_keras_file",
    "is_keras_model",
    "open_keras_file",
    "open_keras_model",
]


def is_keras_model(candidate: object) -> TypeGuard[LiveModel]:
    library = library_of(candidate)
    return library is not None and isinstance(candidate, library.Model)


def open_keras_file(path: Path, options: OpenOptions) -> KerasModel:
    loaded = load(path, options)
    return KerasModel(loaded.model, path.name, options, loaded.notes, loaded.warnings, is_file=True)


def open_keras_model(model: LiveModel, options: OpenOptions) -> KerasModel:
    """Wraps a live model. The model is not changed, except that `options.weights` are loaded."""
    if options.weights is not None:
        load_weights(model, options.weights, "the Keras model")
    return KerasModel(model, "the Keras model", options)
