"""Reads fixtures while the workers load TensorFlow, which takes seconds and leaves a core idle."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path

from persistor.errors import PersistorError
from persistor.fixtures.early import EarlyRead, read_early

_MOST_BYTES = 2**27
# Until the fork server is on its way, reading would take the interpreter from its start.
_HEAD_START_SECONDS = 0.1


class ReadingAhead:
    def __init__(self) -> None:
        self._read: dict[Path, EarlyRead] = {}
        self._is_over = threading.Event()

    def start(self, folders: Sequence[Path]) -> None:
        threading.Thread(target=self._work, args=(folders,), daemon=True).start()

    def close(self) -> None:
        """Stops reading. What was read can still be taken."""
        self._is_over.set()

    def take(self, folder: Path) -> EarlyRead | None:
        return self._read.pop(folder, None)

    def _work(self, folders: Sequence[Path]) -> None:
        held = 0
        self._is_over.wait(_HEAD_START_SECONDS)
        for folder in folders:
            if self._is_over.is_set() or held > _MOST_BYTES:
                return
            with contextlib.suppress(PersistorError, OSError, MemoryError):  # Its worker will tell.
                self._read[folder] = early = read_early(folder)
                held += early.size
