"""The file of known failures that `replay --expect` holds a run against."""

import contextlib
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from persistor.errors import UsageError, describe, did_you_mean
from persistor.files import decode_text, refuse_missing, shown
from persistor.results import Result, Results, Status
from persistor.runtimes.loading import TENSORFLOW

MAX_BYTES = 16 * 2**20
_HINTS = 10
_EVERY = "*"
_COMMENT = re.compile(r"\s#")
_RUNTIMES = re.compile(r"(.*\S)\s+\[([^\[\]]+)\]")


@dataclass(frozen=True)
class Expectations:
    places: Mapping[tuple[str, str], str]
    """The file and line of each fixture and runtime."""
    strays: tuple[str, ...] = ()
    """A warning for each line that names no fixture."""

    def place(self, result: Result) -> str | None:
        keys = ((result.name, result.runtime or TENSORFLOW), (result.name, _EVERY))
        return next((self.places[key] for key in keys if key in self.places), None)


def read_expectations(path: Path, fixtures: Collection[str]) -> Expectations:
    """A line is a fixture's name, then perhaps `[runtime, ...]`, then perhaps `# a comment`."""
    known = {_normal(name): name for name in fixtures}
    places: dict[tuple[str, str], str] = {}
    strays: list[str] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", _read(path)), 1):
        # Files that were joined with `cat` keep their byte order marks.
        place, line = f"{shown(path)}:{number}", line.strip().lstrip("\ufeff")
        if not line or line.startswith("#"):
            continue
        readings = list(_readings(line))
        name, runtimes = next((r for r in readings if r[0] in known), readings[-1])
        if name not in known:
            hint = did_you_mean(name, known) if len(strays) < _HINTS else ""
            strays.append(f"{place}: there is no fixture '{name[:200]}'.{hint}")
            continue
        for runtime in runtimes or [_EVERY]:
            places.setdefault((known[name], runtime), place)
    return Expectations(places, tuple(strays))


def held_against(job: Results, expectations: Expectations) -> Results:
    with contextlib.closing(job):
        for result in job:
            place = expectations.place(result)
            if place and result.status is Status.PASSED:
                message = f"it passes now, but {place} lists it as a known failure. Take it out."
                yield replace(result, message=message, unexpected_pass=True)
            else:
                yield replace(result, expected_failure=place is not None and result.is_bad())


def _read(path: Path) -> str:
    refuse_missing(path, UsageError)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--expect: {describe(error)}") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{shown(path)} is over {MAX_BYTES >> 20} MiB, the limit for --expect.")
    with contextlib.suppress(UnicodeError):
        if "\0" not in (text := decode_text(data)):
            return text.removesuffix("\x1a")
    raise UsageError(f"{shown(path)} is not UTF-8 or UTF-16 text. Save it as UTF-8.")


def _readings(line: str) -> Iterator[tuple[str, list[str]]]:
    """Each name and runtimes that a line may mean. A name may hold `#`, so the longest is first."""
    ends = [len(line), *reversed([mark.start() for mark in _COMMENT.finditer(line)][:20])]
    for text in (line[:end].rstrip() for end in ends):
        yield _normal(text), []
        if found := _RUNTIMES.fullmatch(text):
            yield _normal(found[1]), [found[2].strip(), *map(str.strip, found[2].split(","))]


def _normal(name: str) -> str:
    """A fixture's name, from the way that a shell completes its folder on any system."""
    # Under an ASCII locale, a folder's name comes as escaped UTF-8 bytes.
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    name = unicodedata.normalize("NFC", name).replace("\\", "/").rstrip("/")
    return name.removeprefix("./")
