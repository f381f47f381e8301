"""Keeps a user's environment variables and keras.json from TensorFlow and Keras as they load."""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from persistor.models import keras_internals
from persistor.models.keras_internals import KERAS_PACKAGES
from persistor.models.library_settings.variables import changed_environment, library_variables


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
            keras_internals.set_home(home)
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
