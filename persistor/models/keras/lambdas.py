"""Gives the bodies of Lambda layers, which are stored without their imports, the usual ones."""

import contextlib
import importlib
import math
import re
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from persistor.graphdef.tensorflow import tf
from persistor.models.keras.libraries import is_keras3

_SUBMODULES = ("activations", "backend", "layers", "ops")


class _TensorFlowWith(ModuleType):
    """TensorFlow, whose `tf.keras` is the file's Keras whatever TF_USE_LEGACY_KERAS says."""

    def __init__(self, keras: ModuleType) -> None:
        super().__init__(tf.__name__)
        self.keras = keras

    def __getattr__(self, name: str) -> Any:
        return getattr(tf, name)


def imports_of(library: ModuleType) -> dict[str, Any]:
    # Keras 3 as `tf.keras` has it: with the backend's functions, such as K.sum.
    keras = importlib.import_module("keras._tf_keras.keras") if is_keras3(library) else library
    return {"tf": _TensorFlowWith(keras), "np": np, "K": keras.backend, "keras": keras}


@contextlib.contextmanager
def lambda_names(library: ModuleType, custom_objects: Mapping[str, Any]) -> Iterator[None]:
    """Functions that Keras unmarshals meanwhile, at any depth, find the usual names.

    Keras 3 gives them the globals of one of its own modules, and has no option for others.
    """
    names = imports_of(library)
    keras = names["keras"]
    names |= {name: getattr(keras, name) for name in _SUBMODULES if hasattr(keras, name)}
    names |= {"tensorflow": names["tf"], "numpy": np, "math": math, library.__name__: keras}
    module = "python_utils" if is_keras3(library) else "generic_utils"
    utilities = vars(importlib.import_module(f"{library.__name__}.src.utils.{module}"))
    original = utilities["func_load"]

    def func_load(
        code: Any, defaults: Any = None, closure: Any = None, globs: Mapping[str, Any] | None = None
    ) -> FunctionType:
        if is_keras3(library):  # Its Lambda hands these on as they were stored.
            defaults, closure = (_stored_tuple(items, library) for items in (defaults, closure))
        return original(code, defaults, closure, {**names, **(globs or {}), **custom_objects})

    utilities["func_load"] = func_load
    try:
        yield
    finally:
        utilities["func_load"] = original


def _stored_tuple(stored: Any, library: ModuleType) -> tuple[Any, ...] | None:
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
