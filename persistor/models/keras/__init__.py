"""Keras models of every generation, as files and as live objects."""

from pathlib import Path
from typing import TypeGuard

from persistor.models.keras.formats import is_keras_file
from persistor.models.keras.libraries import library_of
from persistor.models.keras.loading import load
from persistor.models.keras.model import KerasModel
from persistor.models.keras.types import LiveModel
from persistor.models.keras.weights import load_weights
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
    """Wraps a live model, and leaves it as it is but for loading any `options.weights`."""
    if options.weights is not None:
        load_weights(model, options.weights, "the Keras model")
    return KerasModel(model, "the Keras model", options)
