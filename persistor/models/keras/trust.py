"""Finds, in a configuration, whatever would run code when Keras loads it."""

import functools
import sys
from collections.abc import Container, Iterator

from persistor.errors import ModelError
from persistor.graphdef.tensorflow import is_dispatched, tf
from persistor.models.keras.bytecode import is_native
from persistor.models.keras.formats import mappings
from persistor.models.keras.types import (
    Config,
    Json,
)
from persistor.models.keras_internals import KERAS_PACKAGES

_TRUST = "put `trust: true` on its entry (trust=True in Python)"
_MODELLING_MODULES = {
    *("activations", "backend", "constraints", "initializers", "losses", "metrics", "ops"),
    *("regularizers", "applications"),
}
_LOADS_OTHER_FILES = ("TFSMLayer", "TorchModuleWrapper", "KerasLayer")
# The key that holds a layer's own function: a Lambda's, or that of the Merge layer of Keras 1.
_FUNCTION_KEYS = {"Lambda": "function", "Merge": "mode"}


def replace_lambdas(config: Config, functions: Container[str]) -> None:
    """Makes each Lambda that is named in `functions` call that custom object, in place."""
    for layer in mappings(config):
        key = _FUNCTION_KEYS.get(str(layer.get("class_name")))
        settings = layer.get("config")
        if key is None or not isinstance(settings, dict) or settings.get("name") not in functions:
            continue
        for stored in [stored for stored, _ in _bytecode(settings)]:
            if stored == "output_shape":
                _set_function(settings, stored, None)
        _set_function(settings, key, settings["name"])


def _set_function(settings: Config, key: str, name: str | None) -> None:
    if f"{key}_type" in settings:
        settings.update({key: name, f"{key}_type": "function" if name else "raw"})
    else:
        settings[key] = name and {"module": "builtins", "class_name": "function", "config": name}


def refuse_code(config: Config, label: str, known: Container[str], trust: bool) -> None:
    """Raises for code that may not, or cannot, run. `known` are the custom objects' names."""
    for settings in mappings(config):
        for _, code in _bytecode(settings):
            _refuse_bytecode(code, label, str(settings.get("name", "?")), trust)
        if not trust:
            _refuse_imports(settings, label, known)


def _bytecode(settings: Config) -> Iterator[tuple[str, str]]:
    """The keys under which a layer keeps marshalled functions, each with the code."""
    for key, value in settings.items():
        items = value if isinstance(value, list) else [value]
        marked = [i for i in items if isinstance(i, dict) and i.get("class_name") == "__lambda__"]
        for stored in [value] if settings.get(f"{key}_type") == "lambda" else marked:
            yield key, _first_text(stored)


def _first_text(value: Json) -> str:
    """The code in any of the wrappings that Keras has given to (code, defaults, closure)."""
    while isinstance(value, dict | list) and value:
        if isinstance(value, list):
            value = value[0]
        else:
            value = next((value[k] for k in ("code", "items", "value", "config") if k in value), "")
    return value if isinstance(value, str) else ""


def _refuse_bytecode(code: str, label: str, layer: str, trust: bool) -> None:
    own_function = f"name a function for it: `custom_objects: {{{layer}: file.py:function}}`"
    if not is_native(code):
        raise ModelError(
            f"{label}: the Lambda layer '{layer}' holds bytecode of another Python version, which "
            f"Python {sys.version_info.major}.{sys.version_info.minor} cannot run, even with "
            f"`trust: true`. Save the model again under this Python, or {own_function}."
        )
    if not trust:
        raise ModelError(
            f"{label}: the Lambda layer '{layer}' holds Python bytecode, which can do anything. "
            f"If you trust the file, {_TRUST}. Or {own_function}."
        )


def _refuse_imports(entry: Config, label: str, known: Container[str]) -> None:
    kind, module, settings = (entry.get(key) for key in ("class_name", "module", "config"))
    if not isinstance(kind, str):
        return
    is_function = kind == "function"
    name = str(settings) if is_function else kind
    # This is the name that Keras looks up among the custom objects before it imports anything.
    if (name if is_function else str(entry.get("registered_name") or name)) in known:
        return
    if kind in _LOADS_OTHER_FILES:
        raise ModelError(
            f"{label} has a {kind}, which loads code from elsewhere. If you trust it, {_TRUST}."
        )
    if kind in ("TFOpLambda", "SlicingOpLambda") and isinstance(settings, dict):
        if not _is_tensor_op(str(settings.get("function"))):
            raise ModelError(
                f"{label} calls tf.{settings.get('function')}, which is not an op on tensors. "
                f"If you trust the file, {_TRUST}."
            )
    elif module and not _is_keras_own(str(module), name):
        raise ModelError(
            f"{label} uses '{name}' from the module '{module}', which is not part of Keras. Name "
            f"its source: `custom_objects: {{{name}: file.py:{name.rpartition('>')[2]}}}`. "
            f"Or, to let Keras import that module, {_TRUST}."
        )


def _is_keras_own(module: str, name: str) -> bool:
    package, *parts = module.split(".")
    if module == "builtins":  # How Keras spells its own activations.
        return name not in vars(sys.modules["builtins"]) or name in ("abs", "max", "min", "sum")
    if package not in KERAS_PACKAGES:
        return False
    is_class = name.lstrip("_")[:1].isupper() and "." not in name
    return "utils" not in parts if is_class else bool(_MODELLING_MODULES.intersection(parts))


def _is_tensor_op(name: str) -> bool:
    """Keras only ever wraps functions that TensorFlow dispatches on their tensor arguments."""
    try:
        function = functools.reduce(getattr, name.split("."), tf)
    except AttributeError:
        return name.startswith("__operators__.")
    return is_dispatched(function)
