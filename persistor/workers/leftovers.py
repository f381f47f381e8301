"""Stops one entry's code from affecting the later entries that run in the same worker.

Settings that model code commonly changes are reset, which is quick. After a change that cannot be
undone, such as a patched function or an environment variable, the worker is restarted.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType

from persistor.graphdef.tensorflow import eager_settings, tf
from persistor.models import keras_internals
from persistor.models.library_settings import KERAS_FINDER, reset_switches, watch_library_variables
from persistor.user_code import forget_user_code
from persistor.workers.tasks import RestartWorker

_WATCHED_MODULES = {
    "tensorflow": ("", "nn", "math", "linalg", "image", "random", "compat.v1", "compat.v1.nn"),
    "numpy": ("", "random"),
    "keras": ("", "activations", "backend", "initializers", "layers", "models", "ops"),
    "tf_keras": ("", "activations", "backend", "initializers", "layers", "models"),
}


class History:
    """Tracks the global state that models' code has changed, and restarts a worker if needed."""

    def __init__(self) -> None:
        self._is_worker = self._is_used = self._ran_code = self._ever_ran_code = False
        self._changed_variables: set[str] = set()
        self._settings: tuple[object, ...] = ()
        self._functions: list[tuple[Mapping[str, object], dict[str, object]]] = []
        self._registries: list[tuple[dict[object, object], dict[object, object]]] = []

    def start(self) -> None:
        """Marks this process as a worker, and records its clean state."""
        self._is_worker, self._settings = True, _lasting_settings()
        self._record_functions(vars(tf.Tensor))
        for name in filter(sys.modules.get, _WATCHED_MODULES):
            self._watch(sys.modules[name])
        KERAS_FINDER.listeners.append(self._watch)

    @contextlib.contextmanager
    def new_entry(self, runs_code: bool) -> Iterator[None]:
        """Cleans up after the previous manifest entry. Run the next entry's code in the block."""
        self._clean_up(runs_code)
        was_used, self._is_used, self._ran_code = self._is_used, True, runs_code
        try:
            with watch_library_variables() as self._changed_variables:
                yield
        except Exception:
            # A module that registers something globally fails if an earlier entry has imported it.
            if self._ever_ran_code and runs_code:
                self._request_restart()
            raise
        finally:
            self._ever_ran_code |= runs_code
            # Most variables are read only once, so they take effect only in an unused worker.
            if self._changed_variables and was_used and self._is_worker:
                raise RestartWorker

    def _clean_up(self, runs_code: bool) -> None:
        while isinstance(
            session := tf.compat.v1.get_default_session(), tf.compat.v1.InteractiveSession
        ):
            session.close()
        had_code = forget_user_code() or self._ran_code
        if had_code and self._is_worker:
            self._unregister_forgotten_objects()
            if self._has_lasting_changes():
                self._request_restart()
        try:
            tf.compat.v1.reset_default_graph()
        except AssertionError:  # The code entered a graph's `as_default()` and never left it.
            self._request_restart()
            raise
        if had_code or runs_code:
            _reset_libraries()
        tf.random.set_seed(None)  # type: ignore[arg-type]

    def _request_restart(self) -> None:
        if self._is_worker and self._is_used:
            raise RestartWorker

    def _has_lasting_changes(self) -> bool:
        return (
            bool(self._changed_variables)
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
            self._record_functions(vars(module))
        if package.__name__ in keras_internals.KERAS_PACKAGES:
            for layer in vars(package.layers).values():
                if isinstance(layer, type):
                    self._record_functions(vars(layer))
            for registry in keras_internals.custom_object_registries(package):
                self._registries.append((registry, dict(registry)))

    def _record_functions(self, namespace: Mapping[str, object]) -> None:
        functions = {name: namespace[name] for name in namespace if callable(namespace[name])}
        self._functions.append((namespace, functions))

    def _unregister_forgotten_objects(self) -> None:
        for now, then in self._registries:
            for key in now.keys() - then.keys():
                registered = now[key] if isinstance(key, str) else key
                if getattr(registered, "__module__", "builtins") not in sys.modules:
                    del now[key]


def _lasting_settings() -> tuple[object, ...]:
    """Returns settings that cannot be reset. Reading them does not start TensorFlow's runtime."""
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
    # Layer names and default weights depend on state that earlier entries have changed.
    if keras := sys.modules.get("keras"):
        keras.backend.clear_session(free_memory=False)
    if tf_keras := sys.modules.get("tf_keras"):
        tf_keras.backend.clear_session()
        tf_keras.mixed_precision.set_global_policy(None)
        keras_internals.clear_thread_state()


HISTORY = History()
