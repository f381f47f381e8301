"""Keeps an entry's model open in a worker, from one of its cases to the next."""

import contextlib
from collections.abc import Callable, Iterator

from persistor.errors import PersistorError
from persistor.models.protocol import Model

Opener = Callable[[], contextlib.AbstractContextManager[Model]]


class KeptModel:
    """At most one model, so that a worker's memory is that of its largest."""

    def __init__(self) -> None:
        self._key: object = None
        self._opened: Model | PersistorError | None = None
        self._closing = contextlib.ExitStack()

    @contextlib.contextmanager
    def borrow(self, key: object, open_model: Opener) -> Iterator[Model]:
        """The model that was last opened for `key`, or the error that this gave."""
        if self._opened is None or key != self._key:
            self.release()
            try:
                self._key, self._opened = key, self._closing.enter_context(open_model())
            except PersistorError as error:
                self._key, self._opened = key, error
        if isinstance(model := self._opened, PersistorError):
            raise model.with_traceback(None)
        try:
            yield model
        finally:
            if model.has_moved_on:  # Or a case's values would depend on the cases before it.
                self.release()

    def release(self) -> None:
        self._opened = None
        self._closing.close()


KEPT_MODEL = KeptModel()
