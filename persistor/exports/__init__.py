"""Fixtures in the formats of other test suites.

A `Destination` writes an export whole or not at all, and by default never over a user's files.
"""

import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from persistor.atomic import replacing
from persistor.compare import Tolerance
from persistor.errors import FixtureError
from persistor.files import shown, write_atomically, write_new
from persistor.fixtures.ownership import Files, check_export, has_intact_seal, sealed
from persistor.results import Status


@dataclass(frozen=True)
class Destination:
    root: Path
    path: Path
    overwrite: bool

    def put_file(self, content: bytes) -> Status:
        if self.path.is_dir():
            raise FixtureError(
                f"{shown(self.path)} is a folder, but the export needs to write a file there. Move "
                "the folder, or export elsewhere."
            )
        new = sealed({"": content})
        status = self._status({"": self.path.read_bytes()} if self.path.exists() else {}, new)
        if status is not Status.UNCHANGED:
            write_atomically(self.path, new[""])
        return status

    def put_folder(self, files: Files, paths: re.Pattern[str], volatile: str = "") -> Status:
        """Writes `files` into the folder, and keeps existing files that `paths` does not match.

        `volatile` names a file whose bytes differ on every run. A change in that file alone does
        not cause a rewrite.
        """
        if self.path.is_symlink() or self.path.is_file():
            raise FixtureError(
                f"{shown(self.path)} is a file or a link, but the export needs a folder there. "
                "Move the file or link, or export elsewhere."
            )
        present = {path.relative_to(self.path).as_posix(): path for path in self.path.rglob("*")}
        old = {file: path.read_bytes() for file, path in present.items() if paths.fullmatch(file)}
        new = sealed(files)
        if {**old, volatile: b""} == {**new, volatile: b""} and has_intact_seal(old):
            return Status.UNCHANGED
        status = self._status(old, new)
        with replacing(self.path, self.root) as staged:
            if present:
                shutil.copytree(self.path, staged, symlinks=True, dirs_exist_ok=True)
            for file in old:
                _inside(staged, file).unlink()
            for file, content in new.items():
                write_new(_inside(staged, file), [content])
        return status

    def _status(self, old: Files, new: Files) -> Status:
        if not old:
            return Status.CREATED
        if old == new:
            return Status.UNCHANGED
        if not self.overwrite:
            check_export(self.path, old)
        return Status.UPDATED


def portable_tolerance(tolerance: Tolerance, goldens: Iterable[np.ndarray]) -> Tolerance:
    """Returns `tolerance` with an rtol and an atol that suit each of `goldens`.

    Other test suites need the two numbers, where persistor's default follows the values' size.
    """
    bounds = [tolerance.fixed_bounds(values) for values in goldens]
    rtol, atol = map(max, zip(*bounds, strict=True))
    return replace(tolerance, rtol=rtol, atol=atol)


def _inside(folder: Path, file: str) -> Path:
    path = folder / file
    for parent in Path(file).parents[:-1]:
        if (folder / parent).is_symlink():
            raise FixtureError(
                f"the export's subfolder {parent} is a link, and persistor does not write through "
                "links. Remove that link."
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
