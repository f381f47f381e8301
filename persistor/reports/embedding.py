"""Prints the result and the warnings of `persistor embed`."""

import contextlib
import shlex
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Embedded:
    """An embedding that was written."""

    name: str
    points: int
    width: int
    logdir: Path


def embedded_text(embedded: Embedded) -> str:
    return (
        f"Wrote '{embedded.name}': {embedded.points:,} points of {embedded.width:,} values.\n"
        "To see them at http://localhost:6006/#projector, run:\n"
        f"tensorboard --logdir {shlex.quote(str(embedded.logdir))}"
    )


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints persistor's own warnings at once, one on each line, and hides all others."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", category=UserWarning, module="persistor")
        warnings.showwarning = _print_warning
        yield


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
