"""Where a reduced fixture may be written."""

from pathlib import Path

from persistor.errors import FixtureError, UsageError
from persistor.files import shown
from persistor.fixtures.layout import MARKER_FILES
from persistor.fixtures.record import read_record

MARK = "Made by `persistor reduce`"
"""How the first note of a reduced fixture starts. Format 1 has no other way to tell one."""


def refuse_taken(out: Path) -> None:
    """Only an empty folder, or an earlier reduction, may be replaced."""
    for parent in out.resolve().parents:
        if parent.is_file() or any((parent / marker).is_file() for marker in MARKER_FILES):
            what = "file" if parent.is_file() else "fixture"
            raise UsageError(f"-o {shown(out)} is inside the {what} {shown(parent)}. Name another.")
    if out.exists() and not (out.is_dir() and (_is_reduction(out) or not any(out.iterdir()))):
        raise UsageError(
            f"-o {shown(out)} exists, and `persistor reduce` did not write it. Name a new folder."
        )


def _is_reduction(folder: Path) -> bool:
    try:
        record = read_record(folder)
    except FixtureError:
        return False
    return record is not None and any(note.startswith(MARK) for note in record.provenance.notes)
