"""Keeps a user's settings of TensorFlow and Keras from changing what a model computes.

There are three kinds of setting: environment variables, Keras's keras.json, and switches, which are
process-wide values such as the default float type. Importing this module loads no TensorFlow.
"""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from persistor.errors import ModelError
from persistor.models import keras_internals
from persistor.models.keras_internals import KERAS_PACKAGES

# These are prefixes after `TF_`. Other TF_* variables, such as TF_MODEL_DIR, may be the user's own.
_TENSORFLOW_FAMILIES = (
    *("AUTO", "COND", "CONFIG$", "CONV2D", "DATA_EXPERIMENT", "DETERMINISTIC", "DISABLE", "EAGER"),
    *("ENABLE", "FLAG", "FORWARD", "FP16", "FUNCTION", "GRAPH_CACHING", "JIT", "MATMUL", "MKL"),
    *("MLIR", "ONEDNN", "OPTIONALS", "OVERRIDE", "PLUGGABLE", "RUN_", "SET_ONEDNN", "USE_", "XLA"),
)
_LIBRARY_VARIABLE = re.compile(
    rf"TF_({'|'.join(_TENSORFLOW_FAMILIES)})|(KERAS|XLA|ONEDNN|DNNL|ZENDNN|AUTOGRAPH)_"
)
# These stay set. A golden records the CPU limits, and Keras keeps its downloads in KERAS_HOME.
_HONOURED = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "KERAS_HOME")


def library_variables() -> dict[str, str]:
    """Returns the environment variables that can change what TensorFlow or Keras computes."""
    return {name: value for name, value in os.environ.items() if _is_library_variable(name)}


def _is_library_variable(name: str) -> bool:
    return bool(_LIBRARY_VARIABLE.match(name)) and name not in _HONOURED


@contextlib.contextmanager
def changed_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables inside the `with` block. A value of None unsets one."""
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
    """An import hook that makes Keras and tf-keras ignore keras.json, whoever imports them."""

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
    """Inside the `with` block, TensorFlow and Keras are imported without the user's settings."""
    sys.meta_path.insert(0, KERAS_FINDER)
    try:
        hidden = dict.fromkeys(library_variables())
        with changed_environment({**hidden, "KERAS_BACKEND": "tensorflow"}):
            yield
    finally:
        sys.meta_path.remove(KERAS_FINDER)


@contextlib.contextmanager
def watch_library_variables() -> Iterator[set[str]]:
    """Yields a set that collects the TensorFlow and Keras environment variables that get changed.

    If code inside the `with` block sets TF_USE_LEGACY_KERAS, `tensorflow.keras` becomes tf-keras,
    although TensorFlow has already been imported.
    """
    changed: set[str] = set()
    before, putenv = library_variables(), os.putenv

    def watched_putenv(raw_name: str | bytes, raw_value: str | bytes) -> None:
        name, value = os.fsdecode(raw_name), os.fsdecode(raw_value)
        if _is_library_variable(name) and value != before.get(name):
            changed.add(name)
        if name == "TF_USE_LEGACY_KERAS" and value in ("1", "true", "True"):
            keras_internals.import_tf_keras_from(tf_keras_folder("TF_USE_LEGACY_KERAS"))
        putenv(raw_name, raw_value)

    os.putenv = watched_putenv  # type: ignore[assignment]  # os.environ calls it for each change.
    try:
        yield changed
    finally:
        os.putenv = putenv
        changed.update(before.keys() - os.environ.keys())


def tf_keras_folder(needed_for: str) -> Path:
    """Returns the folder of the tf-keras package, or raises an error with the pip command."""
    spec = importlib.util.find_spec("tf_keras")
    if spec is None or spec.origin is None:
        from persistor.graphdef.tensorflow import tf

        release = ".".join(tf.__version__.split(".")[:2])
        raise ModelError(
            f"{needed_for} needs tf-keras, which is not installed. Install the version that "
            f'matches your TensorFlow: `pip install --no-deps "tf-keras=={release}.*"`.'
        )
    return Path(spec.origin).parent


def has_own_defaults(package: str) -> bool:
    """Returns whether the Keras package `package` was imported without the user's settings."""
    return KERAS_FINDER in sys.meta_path and package in KERAS_FINDER.loaded


def reset_switches() -> contextlib.ExitStack:
    """Resets the global settings of TensorFlow and Keras, until the returned stack is closed."""
    from persistor.graphdef.tensorflow import DEFAULT_SWITCHES, tf

    undo = contextlib.ExitStack()
    for module, defaults in (keras_internals.SWITCHES | DEFAULT_SWITCHES).items():
        values = vars(sys.modules[module]) if module in sys.modules else {}
        known = defaults.keys() & values.keys()  # Older versions lack some.
        undo.callback(values.update, {name: values[name] for name in known})
        values.update({name: defaults[name] for name in known})
    undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
    tf.config.run_functions_eagerly(False)
    undo.enter_context(keras_internals.default_dtype_policy())
    return undo
