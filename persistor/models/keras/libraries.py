"""The two libraries that run Keras models: Keras 3, and tf-keras for the files of Keras 1 and 2."""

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

_LONGEST_FAULT = 400


def library_for(generation: int) -> ModuleType:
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
    refuse_unfit(library)
    if generation >= 3:
        # Keras 3.3 saves a recurrent layer's initialiser under a name that 3.16 refuses.
        add_api_name("keras.initializers.OrthogonalInitializer", library.initializers.Orthogonal)
    return library


def file_settings(library: ModuleType) -> contextlib.ExitStack:
    """The defaults that a file is loaded and traced under, until the result is closed."""
    return contextlib.ExitStack() if has_own_defaults(library.__name__) else reset_switches()


def library_of(candidate: object) -> ModuleType | None:
    """The library of a layer or a layer class. One that is not imported cannot have made it."""
    kind = candidate if isinstance(candidate, type) else type(candidate)
    loaded = (sys.modules.get(name) for name in KERAS_PACKAGES)
    return next((lib for lib in loaded if lib and issubclass(kind, lib.layers.Layer)), None)


def refuse_unfit(library: ModuleType) -> None:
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
    """The library's own `flatten` and `map_structure`, which fix the order of inputs."""
    return library.tree if is_keras3(library) else tf.nest


def keras_fault(error: BaseException) -> str:
    """Keras's words for what went wrong, without its dumps of configurations and arguments."""
    text = re.sub(r"\x1b\[\d+m", "", str(getattr(error, "message", error)))
    text = text.rpartition("Exception encountered: ")[2]
    text = re.split(r"(?:Call a|A)rguments received by|Full object config", text)[0]
    text = " ".join(re.sub(r"in user code:|File \".*\n.*\n", "", text).split()).rstrip(".")
    shortened = text if len(text) <= _LONGEST_FAULT else f"{text[:_LONGEST_FAULT]}.."
    return f"{type(error).__name__}: {shortened}."
