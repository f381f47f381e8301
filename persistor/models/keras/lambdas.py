"""Gives the bodies of Lambda layers, which are stored without their imports, the usual ones."""

import contextlib
import math
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType

import numpy as np

from persistor.graphdef.tensorflow import tf
from persistor.models import keras_internals
from persistor.models.keras.types import (
    CustomObjects,
    Json,
)
from persistor.models.keras_internals import is_keras3

_SUBMODULES = ("activations", "backend", "layers", "ops")


class _TensorFlowWith(ModuleType):
    """TensorFlow, whose `tf.keras` is the file's Keras whatever TF_USE_LEGACY_KERAS says."""

    def __init__(self, keras: ModuleType) -> None:
        super().__init__(tf.__name__)
        self.keras = keras

    def __getattr__(self, name: str) -> object:
        return getattr(tf, name)


def imports_of(library: ModuleType) -> dict[str, ModuleType]:
    keras = keras_internals.as_tf_keras(library)
    return {"tf": _TensorFlowWith(keras), "np": np, "K": keras.backend, "keras": keras}


@contextlib.contextmanager
def lambda_names(library: ModuleType, custom_objects: CustomObjects) -> Iterator[None]:
    """Functions that Keras unmarshals meanwhile, at any depth, find the usual names.

    Keras 3 gives them the globals of one of its own modules, and has no option for others.
    """
    names = imports_of(library)
    keras = names["keras"]
    names |= {name: getattr(keras, name) for name in _SUBMODULES if hasattr(keras, name)}
    names |= {"tensorflow": names["tf"], "numpy": np, "math": math, library.__name__: keras}
    utilities = vars(keras_internals.unmarshalling_module(library))
    original = utilities["func_load"]

    def func_load(
        code: Json, defaults: Json = None, closure: Json = None, globs: CustomObjects | None = None
    ) -> FunctionType:
        if is_keras3(library):  # Its Lambda hands these on as they were stored.
            defaults, closure = (_stored_tuple(items, library) for items in (defaults, closure))
        return original(code, defaults, closure, {**names, **(globs or {}), **custom_objects})

    utilities["func_load"] = func_load
    try:
        yield
    finally:
        utilities["func_load"] = original


def _stored_tuple(stored: Json, library: ModuleType) -> tuple[object, ...] | None:
    if isinstance(stored, dict):
        stored = library.saving.deserialize_keras_object(stored)
    return None if stored is None else tuple(stored)


def undefined_name(error: BaseException | None) -> str | None:
    """Advice, if a name that nothing defines is behind the error, which Keras may have reworded."""
    while error is not None:
        if found := re.search(r"name '(\w+)' is not defined", str(error)):
            name = found[1]
            return (
                f"a Lambda layer uses '{name}', which the file does not define. Name its source, "
                f"`custom_objects: {{{name}: file.py:{name}}}`, or a function for that layer, "
                "`custom_objects: {LAYER: file.py:function}`."
            )
        error = error.__context__
    return None
