"""Uses a user's Python function `(model, inputs, outputs)` as a runtime.

For `replay`, `model` is a GraphDef. For a target, it is the path of the model file, a list of paths
if there are several files, or None. A function that has a parameter `run` gets the number of
earlier runs of that model, so that it can keep the model loaded.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from persistor.errors import ModelError, PersistorError, UsageError, describe, listed
from persistor.runtimes import AnswerError, Folded, Reply, StartError, UnsupportedError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.cmd import narrowed_here
from persistor.runtimes.interface import Backend, ModelFile, Session
from persistor.tensors import Arrays, as_array, find_name
from persistor.urls import public_text
from persistor.user_code import forget_user_code, user_fault

_MOST_CAUSES = 3


def as_backend(
    importer: object,
    name: str = "the importer",
    file: Path | None = None,
    narrowed: Mapping[str, str] | None = None,
) -> Backend:
    """Returns a Backend for `importer`: a function, or an object or class with a method `run`.

    The importer's exceptions become ModelErrors, with a line number in its source `file` if given.
    """
    if isinstance(importer, Backend):
        return importer
    try:
        instance = importer() if isinstance(importer, type) else importer
    except (Exception, SystemExit) as error:
        raise StartError(f"runtime '{name}' does not load: {_located(error, file)}") from error
    function = getattr(instance, "run", instance)
    if not callable(function):
        raise UsageError(
            f"runtime '{name}' is a {type(instance).__name__}. It must be a function "
            "`f(model, inputs, outputs)`, or a class or object whose method `run` takes the same."
        )
    return FunctionBackend(function, getattr(instance, "reset", None), file, narrowed or {})


def _located(error: BaseException, file: Path | None) -> str:
    text = user_fault(file, error) if file else describe(error)
    return public_text(with_causes(text, error))


def with_causes(text: str, error: BaseException) -> str:
    """Adds the exceptions that led to `error` to its message, `text`, unless it quotes them."""
    for _ in range(_MOST_CAUSES):
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause is None:
            break
        if describe(error := cause) not in text:
            text = f"{text.rstrip('.')}. Caused by {describe(cause)}".lstrip(". ")
    return text


@dataclass(frozen=True)
class FunctionBackend(Backend):
    run: Callable[..., object]
    reset: Callable[[], object] | None
    file: Path | None
    narrowed: Mapping[str, str]

    def open(self, file: ModelFile) -> Session:
        return _FunctionSession(self, file)


def _has_parameter(function: Callable[..., object], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):  # A compiled function may have no signature.
        return False


class _FunctionSession(Session):
    def __init__(self, importer: FunctionBackend, file: ModelFile) -> None:
        self._importer, self._file = importer, file
        self._runs, self._is_folded = 0, False
        self._counts_runs = _has_parameter(importer.run, "run")
        self._model: object = list(file.files.values()) if len(file.files) > 1 else file.path

    def run(self, feeds: Arrays) -> Arrays:
        file, importer = self._file, self._importer
        # A function that does not count runs reads the graph each time, and may have changed it.
        if file.source and not (self._runs and self._counts_runs):
            self._model = file.source.graph.copy()
        run = partial(importer.run, run=self._runs) if self._counts_runs else importer.run
        self._runs += 1
        copies = {name: np.array(values) for name, values in feeds.items()}
        returned = self._call(run, self._model, copies, list(file.outputs))
        if not isinstance(returned, Mapping):
            raise AnswerError(
                f"the runtime returned a {type(returned).__name__}. "
                f"It must return a dict of arrays by name, for {listed(file.outputs)}."
            )
        self._is_folded = isinstance(returned, Folded)
        self.narrowed = narrowed_here(importer.narrowed, feeds, file.outputs)
        if isinstance(returned, Reply):
            self._is_folded, self.narrowed = returned.folded, {**self.narrowed, **returned.narrowed}
            self.add_notes(NoteKind.FROM_IMPORTER.of(public_text(n)) for n in returned.notes)
        # A target's other outputs are kept, because they may be paired with the golden by shape.
        arrays = {
            name: as_array(values, name).copy()  # The function may reuse its buffers.
            for key, values in returned.items()
            if (name := find_name(str(key), file.outputs) if file.source else str(key))
        }
        return self.restore_dtypes(arrays, file.outputs, self.narrowed)

    def reset(self) -> None:
        if self._runs and self._importer.reset:
            self._call(self._importer.reset)
        self._runs = 0

    def is_folded(self) -> bool:
        return self._is_folded

    def close(self) -> None:
        if self._file.source is None:
            forget_user_code()  # A target's file may have cached its model.

    def _call(self, function: Callable[..., object], *arguments: object) -> object:
        __tracebackhide__ = True
        file = self._importer.file
        try:
            return function(*arguments)
        except NotImplementedError as error:
            graph = self._file.source.graph if self._file.source else None
            ops = {node.op for node in graph.all_nodes} if graph else set()
            ops &= set(re.findall(r"\w+", str(error)))
            reason = with_causes("" if str(error) in ops else str(error), error)
            raise UnsupportedError(*ops, reason=reason) from error
        except UnsupportedError as error:
            error.reason = public_text(with_causes(error.reason, error))
            raise
        except ImportError as error:
            raise StartError(_located(error, file)) from error
        except (PersistorError, MemoryError) as error:
            error.args = tuple(public_text(a) if isinstance(a, str) else a for a in error.args)
            raise
        except (Exception, SystemExit) as error:
            raise ModelError(_located(error, file)) from error
