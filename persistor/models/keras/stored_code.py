"""Handles the Python code that a Keras file can contain or refer to.

Before Keras loads a file, its configuration is checked for anything that would run code: a Lambda
layer's bytecode, or an import from outside Keras. Trusted bytecode is then given the usual imports,
because Keras stores a Lambda without them.
"""

import base64
import contextlib
import dis
import functools
import math
import opcode
import re
import struct
import sys
from collections.abc import Callable, Container, Iterator
from types import FunctionType, ModuleType
from typing import NamedTuple

import numpy as np

from persistor.errors import ModelError
from persistor.graphdef.tensorflow import is_dispatched, tf
from persistor.models import keras_internals
from persistor.models.keras.files import mappings
from persistor.models.keras_internals import KERAS_PACKAGES, Config, CustomObjects, Json, is_keras3

_TRUST = "set `trust: true` in its manifest entry (trust=True in Python)"
_MODELLING_MODULES = {
    *("activations", "backend", "constraints", "initializers", "losses", "metrics", "ops"),
    *("regularizers", "applications"),
}
_LOADS_OTHER_FILES = ("TFSMLayer", "TorchModuleWrapper", "KerasLayer")
# The key that holds a layer's own function: a Lambda's, or that of the Merge layer of Keras 1.
_FUNCTION_KEYS = {"Lambda": "function", "Merge": "mode"}

_SUBMODULES = ("activations", "backend", "layers", "ops")

_CODE_OBJECT = (b"c", b"\xe3")
_BYTES_OBJECT = (b"s", b"\xf3")
# Since Python 3.11 five counts come between a code object's tag and its instructions.
_HEADER = struct.Struct("<c5icI")
_PROLOGUE = ("COPY_FREE_VARS", "MAKE_CELL")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACK")


def replace_lambdas(config: Config, functions: Container[str]) -> None:
    """Edits `config` so that a Lambda layer named in `functions` calls that custom object."""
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


def check_stored_code(config: Config, label: str, known: Container[str], trust: bool) -> None:
    """Raises ModelError for code that is not trusted, or that this Python cannot run.

    `known` holds the names of the user's custom objects, which need no trust.
    """
    for settings in mappings(config):
        for _, code in _bytecode(settings):
            _check_bytecode(code, label, str(settings.get("name", "?")), trust)
        if not trust:
            _check_imports(settings, label, known)


def _bytecode(settings: Config) -> Iterator[tuple[str, str]]:
    """Yields each key of a layer's settings that holds bytecode, together with that code."""
    for key, value in settings.items():
        items = value if isinstance(value, list) else [value]
        marked = [i for i in items if isinstance(i, dict) and i.get("class_name") == "__lambda__"]
        for stored in [value] if settings.get(f"{key}_type") == "lambda" else marked:
            yield key, _first_text(stored)


def _first_text(value: Json) -> str:
    """Returns a Lambda's bytecode from its stored (code, defaults, closure) tuple."""
    while isinstance(value, dict | list) and value:
        if isinstance(value, list):
            value = value[0]
        else:
            value = next((value[k] for k in ("code", "items", "value", "config") if k in value), "")
    return value if isinstance(value, str) else ""


def _check_bytecode(code: str, label: str, layer: str, trust: bool) -> None:
    own_function = (
        "replace the layer's code with your own function: "
        f"`custom_objects: {{{layer}: file.py:function}}`"
    )
    if not is_this_pythons_bytecode(code):
        raise ModelError(
            f"{label}: the Lambda layer '{layer}' holds bytecode of another Python version, which "
            f"Python {sys.version_info.major}.{sys.version_info.minor} cannot run, even with "
            f"`trust: true`. Save the model again under this Python, or {own_function}."
        )
    if not trust:
        raise ModelError(
            f"{label}: the Lambda layer '{layer}' holds Python bytecode, which could run any code. "
            f"If you trust the file, {_TRUST}. Or {own_function}."
        )


def _check_imports(entry: Config, label: str, known: Container[str]) -> None:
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
            f"{label} has a {kind}, which loads code from elsewhere. If you trust the file, "
            f"{_TRUST}."
        )
    if kind in ("TFOpLambda", "SlicingOpLambda") and isinstance(settings, dict):
        if not _is_tensor_op(str(settings.get("function"))):
            raise ModelError(
                f"{label} calls tf.{settings.get('function')}, which is not an op on tensors. "
                f"If you trust the file, {_TRUST}."
            )
    elif module and not _is_keras_own(str(module), name):
        raise ModelError(
            f"{label} uses '{name}' from the module '{module}', which is not part of Keras. Say "
            f"where '{name}' is defined, in the manifest entry: `custom_objects: "
            f"{{{name}: file.py:{name.rpartition('>')[2]}}}`. Or, to let Keras import that module, "
            f"{_TRUST}."
        )


def _is_keras_own(module: str, name: str) -> bool:
    package, *parts = module.split(".")
    if module == "builtins":  # Keras serialises its own activations under this module.
        return name not in vars(sys.modules["builtins"]) or name in ("abs", "max", "min", "sum")
    if package not in KERAS_PACKAGES:
        return False
    is_class = name.lstrip("_")[:1].isupper() and "." not in name
    return "utils" not in parts if is_class else bool(_MODELLING_MODULES.intersection(parts))


def _is_tensor_op(name: str) -> bool:
    """Returns whether `tf.<name>` is an op on tensors, which Keras may save as a layer."""
    try:
        function = functools.reduce(getattr, name.split("."), tf)
    except AttributeError:
        return name.startswith("__operators__.")
    return is_dispatched(function)


class _TensorFlowWith(ModuleType):
    """A stand-in for `tf` whose `keras` attribute is the library that loads the file."""

    def __init__(self, keras: ModuleType) -> None:
        super().__init__(tf.__name__)
        self.keras = keras

    def __getattr__(self, name: str) -> object:
        return getattr(tf, name)


def default_imports(library: ModuleType) -> dict[str, ModuleType]:
    keras = keras_internals.as_tf_keras(library)
    return {"tf": _TensorFlowWith(keras), "np": np, "K": keras.backend, "keras": keras}


@contextlib.contextmanager
def lambda_imports(library: ModuleType, custom_objects: CustomObjects) -> Iterator[None]:
    """Inside the `with` block, each Lambda that Keras loads can use `tf`, `np`, `K` and so on.

    Keras 3 gives a Lambda the globals of one of its own modules, and has no option for others.
    """
    names = default_imports(library)
    keras = names["keras"]
    names |= {name: getattr(keras, name) for name in _SUBMODULES if hasattr(keras, name)}
    names |= {"tensorflow": names["tf"], "numpy": np, "math": math, library.__name__: keras}
    utilities = vars(keras_internals.unmarshalling_module(library))
    original: Callable[..., FunctionType] = utilities["func_load"]

    def func_load(
        code: Json, defaults: Json = None, closure: Json = None, globs: CustomObjects | None = None
    ) -> FunctionType:
        if is_keras3(library):  # Its Lambda passes these without deserialising them.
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


def undefined_name_advice(error: BaseException | None) -> str | None:
    """Returns a remedy if `error` was caused by a NameError in a Lambda layer; otherwise None."""
    while error is not None:
        if found := re.search(r"name '(\w+)' is not defined", str(error)):
            name = found[1]
            return (
                f"a Lambda layer uses '{name}', which the file does not define. In the manifest "
                f"entry, say where '{name}' is defined, with `custom_objects: "
                f"{{{name}: file.py:{name}}}`, or give a function for that layer, with "
                f"`custom_objects: {{LAYER: file.py:function}}`."
            )
        error = error.__context__
    return None


class _Instruction(NamedTuple):
    name: str
    argument: int
    end: int


def is_this_pythons_bytecode(stored: str) -> bool:
    """Whether marshalled code is a valid function for this Python version.

    Keras stores no Python version with a Lambda, and another version's code can crash the
    interpreter, so the instructions are checked without being unmarshalled.
    """
    try:
        data = base64.b64decode(stored.encode("ascii"))
        tag, *_, instructions_tag, size = _HEADER.unpack_from(data)
        code = data[_HEADER.size : _HEADER.size + size]
        if tag not in _CODE_OBJECT or instructions_tag not in _BYTES_OBJECT or len(code) != size:
            return False
        instructions = _decode(code)
        first = next(step.name for step in instructions.values() if step.name not in _PROLOGUE)
        return first == "RESUME" and _has_balanced_stack(instructions)
    except (ValueError, LookupError, StopIteration, struct.error):
        return False


def _decode(code: bytes) -> dict[int, _Instruction]:
    """Returns the instructions by offset. Raises ValueError if this Python cannot decode `code`."""
    caches = vars(opcode)["_inline_cache_entries"]
    instructions = {}
    position = extension = 0
    while position < len(code):
        name, argument = dis.opname[code[position]], extension | code[position + 1]
        count = caches.get(name, 0) if isinstance(caches, dict) else caches[code[position]]
        end = position + 2 + 2 * count
        if name not in dis.opmap or name == "CACHE" or code[position + 2 : end] != bytes(2 * count):
            raise ValueError(f"no instruction at {position}")
        instructions[position] = _Instruction(name, argument, end)
        position, extension = end, argument << 8 if name == "EXTENDED_ARG" else 0
    return instructions


def _has_balanced_stack(instructions: dict[int, _Instruction]) -> bool:
    """Returns whether every path to an instruction gives the same, valid stack depth."""
    depths: dict[int, int] = {}
    pending = [(0, 0)]
    while pending:
        position, depth = pending.pop()
        name, argument, end = instructions[position]
        if position in depths:
            if depths[position] != depth:
                return False
            continue
        depths[position] = depth
        if depth < 0 or (name == "RETURN_VALUE" and depth != 1):
            return False
        operation = dis.opmap[name]
        given = argument if operation >= dis.HAVE_ARGUMENT else None
        if operation in dis.hasjrel:
            target = end + 2 * (-argument if "BACKWARD" in name else argument)
            pending.append((target, depth + dis.stack_effect(operation, given, jump=True)))
        if not name.startswith(_ENDS):
            pending.append((end, depth + dis.stack_effect(operation, given, jump=False)))
    return True
