"""Chooses between the two Keras libraries, and imports the one that a model needs.

A library is the module `keras` (Keras 3) or `tf_keras` (Keras 2, which also runs Keras 1 models).
"""

import contextlib
import importlib
import re
import sys
from types import ModuleType

from persistor.errors import ModelError
from persistor.graphdef.tensorflow import silenced_stderr, tf
from persistor.models.keras_internals import KERAS_PACKAGES, add_api_name, is_keras3
from persistor.models.library_settings import (
    changed_environment,
    has_own_defaults,
    reset_switches,
    tf_keras_folder,
)

_MAX_ERROR_LENGTH = 400


def library_for(generation: int) -> ModuleType:
    """Imports and returns `keras` if `generation`, Keras's major version, is 3; else `tf_keras`."""
    package = "keras" if generation >= 3 else "tf_keras"
    if generation < 3:
        tf_keras_folder(f"a file of Keras {generation}")
    with silenced_stderr():
        try:
            library = importlib.import_module(package)
        except ImportError:
            # The user's settings may name a backend that is not installed.
            for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
                del sys.modules[name]
            with changed_environment({"KERAS_BACKEND": "tensorflow"}):
                library = importlib.import_module(package)
    check_usable(library)
    if generation >= 3:
        # Keras 3.3 saves a recurrent layer's initialiser under a name that 3.16 does not know.
        add_api_name("keras.initializers.OrthogonalInitializer", library.initializers.Orthogonal)
    return library


def file_settings(library: ModuleType) -> contextlib.ExitStack:
    """Switches Keras to its default settings, until the returned ExitStack is closed."""
    return contextlib.ExitStack() if has_own_defaults(library.__name__) else reset_switches()


def library_of(candidate: object) -> ModuleType | None:
    """Returns the module, `keras` or `tf_keras`, that a layer or layer class is from; or None."""
    kind = candidate if isinstance(candidate, type) else type(candidate)
    loaded = (sys.modules.get(name) for name in KERAS_PACKAGES)
    return next((lib for lib in loaded if lib and issubclass(kind, lib.layers.Layer)), None)


def check_usable(library: ModuleType) -> None:
    """Raises ModelError unless the library can make TensorFlow graphs in this process."""
    if (backend := library.backend.backend()) != "tensorflow":
        raise ModelError(
            f"Keras is set to its {backend} backend, which makes no TensorFlow graph. "
            "Set KERAS_BACKEND=tensorflow."
        )
    if not tf.executing_eagerly():
        raise ModelError(
            "Keras models need eager execution, which is off here. Open the model outside any "
            "tf.Graph or Session, and without `disable_eager_execution()`."
        )


def structures(library: ModuleType) -> ModuleType:
    """Returns the module that flattens nested inputs for `library`: `keras.tree` or `tf.nest`."""
    module: ModuleType = library.tree if is_keras3(library) else tf.nest
    return module


def describe_keras_error(error: BaseException) -> str:
    """Returns Keras's error message, without its long dumps of configurations and arguments."""
    text = re.sub(r"\x1b\[\d+m", "", str(getattr(error, "message", error)))
    text = text.rpartition("Exception encountered: ")[2]
    text = re.split(r"(?:LayerCall a|A)rguments received by|Full object config", text)[0]
    text = " ".join(re.sub(r"in user code:|File \".*\n.*\n", "", text).split()).rstrip(".")
    shortened = text if len(text) <= _MAX_ERROR_LENGTH else f"{text[:_MAX_ERROR_LENGTH]}.."
    return f"{type(error).__name__}: {shortened}."
