"""Gives the fixtures under a folder names that do not depend on which folder was replayed.

`generate` and `suite` record a fixture's name, such as `Abs/float32_values`. Any other fixture is
named by its path from the replayed folder. So that a stored list of names works for every folder,
a name in such a list may also be any other ending of a fixture's path.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

import msgspec

from persistor.errors import UsageError, did_you_mean
from persistor.fixtures.layout import RECORD_FILE, fixtures_under, has_marker
from persistor.manifest.loading import covers

_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_FOLDERS_BEFORE_A_GLOB = re.compile(r"(?:[^*?[/]+/)*")


class Selection(NamedTuple):
    names: frozenset[str]
    has_others: bool = False
    """Whether the name or glob may also match fixtures outside the replayed folder."""


class NamedFixtures(Mapping[str, Path]):
    """Maps the names of the fixtures under the folder `root` to their folders."""

    def __init__(self, folders: Mapping[str, Path], root: Path | None = None) -> None:
        self._folders, self._root = folders, root

    @classmethod
    def under(cls, folder: Path) -> Self:
        root = Path(os.path.normpath(folder.absolute()))
        found = fixtures_under(folder)
        plain = {root.name if name == "." else name: path for name, path in found.items()}
        named = {_recorded_name(path) or name: path for name, path in plain.items()}
        # Two copies of a suite under one folder can be told apart only by their paths.
        return cls(named if len(named) == len(plain) else plain, root)

    def __getitem__(self, name: str) -> Path:
        return self._folders[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._folders)

    def __len__(self) -> int:
        return len(self._folders)

    def path_from_root(self, name: str) -> str:
        return self._from_root[name]

    def called(self, written: str) -> Selection:
        """Finds the fixture that a file calls `written`, even if the file is for another folder."""
        normal = normalised(written)
        if name := written if written in self._folders else self._by_normal_name.get(normal):
            return Selection(frozenset([name]))
        if self._root is None:
            return Selection(frozenset())
        for base in [self._root] if normal == "." else [*self._root.parents, self._root]:
            if name := self._by_path.get(path := normalised(str(base / normal))):
                return Selection(frozenset([name]))
            if os.path.isdir(path) and has_marker(Path(path)):  # noqa: PTH112 (it never raises)
                return Selection(frozenset(), has_others=True)
        alike = self._by_last_part.get(normal.rpartition("/")[2], ())
        paths = [path for path in alike if path.endswith(f"/{normal}")]
        return Selection(frozenset([self._by_path[paths[0]]] if len(paths) == 1 else ()))

    def matching(self, written: str) -> Selection:
        """Finds the fixtures whose name, or path from the replayed folder, matches a glob."""
        glob = normalised(written)
        names = {name for text, name in self._by_normal_name.items() if fnmatchcase(text, glob)}
        if self._root is None:
            return Selection(frozenset(names))
        start = _FOLDERS_BEFORE_A_GLOB.match(glob)
        folder = start[0] if start else ""
        bases = (self._root, *self._root.parents)
        base = next((b for b in bases if os.path.isdir(b / folder)), self._root)  # noqa: PTH112
        lead = f"{normalised(str(base))}/"
        paths = self._by_path.items()
        names |= {name for path, name in paths if fnmatchcase(path.removeprefix(lead), glob)}
        if folder:
            return Selection(frozenset(names), not (base / folder).is_relative_to(self._root))
        return Selection(frozenset(names), self._is_part_of_a_suite)

    def select(self, patterns: Sequence[str]) -> dict[str, Path]:
        """Returns the fixtures that `--only` chooses. Raises if a pattern matches none."""
        chosen = set() if patterns else set(self)
        for pattern in (pattern.removeprefix("./") for pattern in patterns):
            paths = self._from_root.items()
            found = [name for name, path in paths if pattern in (name, path)] or [
                name for name, path in paths if covers(pattern, name) or covers(pattern, path)
            ]
            if not found:
                hint = did_you_mean(pattern, self) or " Names are relative to the folder given."
                raise UsageError(f"--only: '{pattern}' matches no fixture.{hint}")
            chosen.update(found)
        return {name: folder for name, folder in self.items() if name in chosen}

    @cached_property
    def _from_root(self) -> dict[str, str]:
        paths = self._folders.items()
        return {n: os.path.relpath(path, self._root).replace(os.sep, "/") for n, path in paths}

    @cached_property
    def _is_part_of_a_suite(self) -> bool:
        """Whether the names show that the replayed folder is inside a larger one with fixtures."""
        paths = self._from_root.items()
        return any(path == "." or name.endswith(f"/{path}") for name, path in paths)

    @cached_property
    def _by_normal_name(self) -> dict[str, str]:
        return {normalised(name): name for name in self}

    @cached_property
    def _by_path(self) -> dict[str, str]:
        return {normalised(os.path.normpath(path)): name for name, path in self.items()}

    @cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._by_path:
            paths[path.rpartition("/")[2]].append(path)
        return paths


def normalised(name: str) -> str:
    """Normalises a fixture's name or path, so that `./a/b/` and `a/b` are equal on any system."""
    # Under an ASCII locale, a folder's name arrives as escaped UTF-8 bytes.
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", name).replace("\\", "/").rstrip("/").removeprefix("./")


def name_of_one(folder: Path) -> str:
    """Returns the name of the fixture in `folder`, for a command that was given only that one."""
    path = Path(os.path.normpath(folder.absolute()))
    return _recorded_name(path) or path.name


class _ModelJson(msgspec.Struct):
    suite: str = ""


class _RecipeJson(msgspec.Struct):
    name: str = ""
    model: _ModelJson | None = None


class _NamingJson(msgspec.Struct):
    """The keys of fixture.json that name a fixture. They are much quicker to read than the rest."""

    recipe: _RecipeJson | None = None


_DECODER = msgspec.json.Decoder(_NamingJson)


def _recorded_name(folder: Path) -> str:
    """Returns the name that a fixture was made under, or "" if its folder was renamed since."""
    path = os.path.normpath(folder)  # pathlib would take most of the time here.
    try:
        # Without O_NONBLOCK, opening a pipe would wait for ever.
        with os.fdopen(os.open(f"{path}/{RECORD_FILE}", _READ_FLAGS), "rb", buffering=0) as file:
            recipe = _DECODER.decode(file.read() or b"").recipe
    except (OSError, msgspec.DecodeError, RecursionError):
        return ""
    recorded = (recipe and (recipe.name or (recipe.model and recipe.model.suite))) or ""
    name = "/".join(path.replace(os.sep, "/").split("/")[-1 - recorded.count("/") :])
    return name if name == recorded or normalised(unquote(name)) == normalised(recorded) else ""
