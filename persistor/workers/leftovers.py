"""Keeps what an entry's own code leaves in a warm worker from the entries after it.

The switches that model code commonly throws are put back, which is quick. For the rest, such as a
patched function or a library that registered its layers, the worker is given up for a new one.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType

from persistor.graphdef.tensorflow import eager_settings, tf
from persistor.models import keras_internals
from persistor.models.library_settings.loading import KERAS_FINDER
from persistor.models.library_settings.switches import reset_switches
from persistor.models.library_settings.variables import library_variables
from persistor.user_code import forget_user_code
from persistor.workers.tasks import RestartWorker

_WATCHED_MODULES = {
    "tensorflow": ("", "nn", "math", "linalg", "image", "random", "compat.v1", "compat.v1.nn"),
    "numpy": ("", "random"),
    "keras": ("", "activations", "backend", "initializers", "layers", "models", "ops"),
    "tf_keras": ("", "activations", "backend", "initializers", "layers", "models"),
}


class History:
    """What this process's entries have done to it. Only a worker, which calls `start`, retires."""

    def __init__(self) -> None:
        self._is_worker = self._is_used = self._ran_code = self._saw_variables_change = False
        self._settings: tuple[object, ...] = ()
        self._functions: list[tuple[Mapping[str, object], dict[str, object]]] = []
        self._registries: list[tuple[dict[object, object], dict[object, object]]] = []

    def start(self) -> None:
        self._is_worker, self._settings = True, _lasting_settings()
        self._note_functions(vars(tf.Tensor))
        for name in filter(sys.modules.get, _WATCHED_MODULES):
            self._watch(sys.modules[name])
        KERAS_FINDER.listeners.append(self._watch)

    @contextlib.contextmanager
    def new_entry(self, runs_code: bool) -> Iterator[None]:
        """Clears up, and then surrounds the loading of the entry's code."""
        self._clear_up(runs_code)
        was_used, variables = self._is_used, library_variables()
        self._is_used, self._ran_code = True, runs_code
        try:
            yield
        finally:
            self._saw_variables_change = library_variables() != variables
            # Most are read once, so they act only in a worker that has done nothing yet.
            if self._saw_variables_change and was_used and self._is_worker:
                raise RestartWorker

    def _clear_up(self, runs_code: bool) -> None:
        while isinstance(
            session := tf.compat.v1.get_default_session(), tf.compat.v1.InteractiveSession
        ):
            session.close()
        had_code = forget_user_code() or self._ran_code
        if had_code and self._is_worker:
            self._unregister_forgotten_objects()
            if self._is_spoilt():
                self._retire()
        try:
            tf.compat.v1.reset_default_graph()
        except AssertionError:  # A graph was made the default, and never left.
            self._retire()
            raise
        if had_code or runs_code:
            _reset_libraries()
        tf.random.set_seed(None)  # type: ignore[arg-type]

    def _retire(self) -> None:
        if self._is_worker and self._is_used:
            raise RestartWorker

    def _is_spoilt(self) -> bool:
        return (
            self._saw_variables_change
            or _lasting_settings() != self._settings
            or any(now != then for now, then in self._registries)
            or any(
                now.get(name) is not function
                for now, then in self._functions
                for name, function in then.items()
            )
        )

    def _watch(self, package: ModuleType) -> None:
        for path in _WATCHED_MODULES[package.__name__]:
            module = package
            for name in filter(None, path.split(".")):
                module = getattr(module, name)
            self._note_functions(vars(module))
        if package.__name__ in keras_internals.KERAS_PACKAGES:
            for layer in vars(package.layers).values():
                if isinstance(layer, type):
                    self._note_functions(vars(layer))
            for registry in keras_internals.custom_object_registries(package):
                self._registries.append((registry, dict(registry)))

    def _note_functions(self, namespace: Mapping[str, object]) -> None:
        functions = {name: namespace[name] for name in namespace if callable(namespace[name])}
        self._functions.append((namespace, functions))

    def _unregister_forgotten_objects(self) -> None:
        for now, then in self._registries:
            for key in now.keys() - then.keys():
                registered = now[key] if isinstance(key, str) else key
                if getattr(registered, "__module__", "builtins") not in sys.modules:
                    del now[key]


def _lasting_settings() -> tuple[object, ...]:
    """Read without starting TensorFlow's runtime, which a builder may still want to configure."""
    return (
        tf.config.optimizer.get_jit(),
        tf.config.optimizer.get_experimental_options(),
        tf.config.threading.get_intra_op_parallelism_threads(),
        tf.config.threading.get_inter_op_parallelism_threads(),
        *eager_settings(),
        tf.distribute.has_strategy(),
        hasattr(tf.Tensor, "astype"),  # NumPy's behaviour adds methods.
    )


def _reset_libraries() -> None:
    tf.compat.v1.enable_v2_behavior()
    reset_switches()
    # Layers are numbered, and default weights drawn, from state that earlier entries have moved.
    if keras := sys.modules.get("keras"):
        keras.backend.clear_session(free_memory=False)
    if tf_keras := sys.modules.get("tf_keras"):
        tf_keras.backend.clear_session()
        tf_keras.mixed_precision.set_global_policy(None)
        keras_internals.clear_thread_state()


HISTORY = History()
