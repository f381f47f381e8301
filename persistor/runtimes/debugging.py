"""The state of `replay --debug`, under which an importer's output and files are not hidden."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class _Debugging:
    folder: Path | None = None
    """Where the files of the current fixture's requests are kept. None without `--debug`."""

    @contextlib.contextmanager
    def into(self, folder: Path) -> Iterator[None]:
        """Keeps the requests of the `with` block in `folder`, and shows what the block raises."""
        self.folder = folder
        try:
            yield
        except Exception as error:
            self.show(error)
            raise
        finally:
            self.folder = None

    def show(self, error: BaseException) -> None:
        """Prints the traceback of `error` and of its causes, if `--debug` was given."""
        if self.folder:
            traceback.print_exception(error, file=sys.stderr)


DEBUGGING = _Debugging()
