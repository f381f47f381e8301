"""Keeps a user's environment variables and keras.json from TensorFlow and Keras as they load."""

import contextlib
import importlib.abc
import importlib.machinery
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

KERAS_PACKAGES = ("keras", "tf_keras")

# Families, not all of TF_*: a builder or a runtime may have a TF_MODEL_DIR of its own.
_TENSORFLOW_FAMILIES = (
    *("AUTO", "COND", "CONFIG$", "CONV2D", "DATA_EXPERIMENT", "DETERMINISTIC", "DISABLE", "EAGER"),
    *("ENABLE", "FLAG", "FORWARD", "FP16", "FUNCTION", "GRAPH_CACHING", "JIT", "MATMUL", "MKL"),
    *("MLIR", "ONEDNN", "OPTIONALS", "OVERRIDE", "PLUGGABLE", "RUN_", "SET_ONEDNN", "USE_", "XLA"),
)
_LIBRARY_VARIABLE = re.compile(
    rf"TF_({'|'.join(_TENSORFLOW_FAMILIES)})|(KERAS|XLA|ONEDNN|DNNL|ZENDNN|AUTOGRAPH)_"
)
# The limits are recorded with a golden. Keras keeps its downloads in its home.
_HONOURED = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "KERAS_HOME")


def library_variables() -> dict[str, str]:
    """The variables now set that can change what TensorFlow or Keras builds or computes."""
    return {
        name: value
        for name, value in os.environ.items()
        if _LIBRARY_VARIABLE.match(name) and name not in _HONOURED
    }


@contextlib.contextmanager
def changed_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables for the moment. None unsets one."""
    before = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class _DefaultKerasFinder(importlib.abc.MetaPathFinder):
    """Lets either Keras load without its keras.json, whenever and by whom it is first imported."""

    def __init__(self) -> None:
        self.loaded: set[str] = set()
        self.listeners: list[Callable[[ModuleType], None]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in KERAS_PACKAGES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None and spec.origin is not None:
            spec.loader = _DefaultKerasLoader(name, spec.origin)
        return spec


class _DefaultKerasLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with changed_environment({"KERAS_HOME": os.devnull}):
            super().exec_module(module)
        if self.name == "keras":
            # Keras 3 remembers its home, and looks there for the weights that it has downloaded.
            home = os.environ.get("KERAS_HOME", str(Path("~/.keras").expanduser()))
            vars(sys.modules["keras.src.backend.config"])["_KERAS_DIR"] = home
        KERAS_FINDER.loaded.add(self.name)
        for listener in KERAS_FINDER.listeners:
            listener(module)


KERAS_FINDER = _DefaultKerasFinder()


@contextlib.contextmanager
def default_libraries() -> Iterator[None]:
    """A TensorFlow or Keras that loads meanwhile has its own defaults, not the user's settings."""
    sys.meta_path.insert(0, KERAS_FINDER)
    try:
        hidden = dict.fromkeys(library_variables())
        with changed_environment({**hidden, "KERAS_BACKEND": "tensorflow"}):
            yield
    finally:
        sys.meta_path.remove(KERAS_FINDER)


def has_own_defaults(package: str) -> bool:
    """Whether this Keras was loaded for a command, so that only an entry's code has set it."""
    return KERAS_FINDER in sys.meta_path and package in KERAS_FINDER.loaded
