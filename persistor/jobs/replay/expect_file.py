"""Reads the file of known failures that `replay --expect` and the pytest plugin take."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from persistor.errors import UsageError, describe, did_you_mean
from persistor.files import decode_text, refuse_missing, shown
from persistor.results import Status
from persistor.tensors import DTYPES

MAX_BYTES = 16 * 2**20
MAX_PATTERNS = 2000
FAILURES = (Status.FAILED, Status.ERROR, Status.UNSUPPORTED)

_HINTS = 10
_LONGEST_RULE = 10_000
_DTYPES = (*DTYPES, "qint8", "qint16", "qint32", "quint8", "quint16")
_COMMENT = re.compile(r"\s#")
_RUNTIMES = re.compile(r"(.*\S)\s+\[([^\[\]]+)\]")
_TRAILING_RUNTIMES = re.compile(r"(?:^|\s)\[([^\[\]]+)\]$")
_TRAILING_FIELD = re.compile(r"(?:^|\s)(op|dtype|status)=([^\s,]+(?:,\s*[^\s,=]+)*)$")
_STRING = r'"(?:[^"\\]|\\.)*"'
_QUOTED = re.compile(rf"({_STRING})(?:\s*(\[{_STRING}(?:,\s*{_STRING})*\]))?(\s.*)?")


@dataclass(frozen=True)
class Reading:
    """What a line may mean. An empty part puts no condition."""

    name: str
    runtimes: tuple[str, ...] = ()
    fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    comment: str = ""
    in_brackets: str = ""
    """The runtimes as they are written, which may be the name of one that holds a comma."""

    def for_runtimes(self, text: str) -> "Reading":
        runtimes = tuple(map(str.strip, text.split(",")))
        return replace(self, runtimes=runtimes, in_brackets=text.strip())


@dataclass(frozen=True, eq=False)
class Line:
    place: str
    number: int
    reading: Reading
    fixtures: frozenset[str]
    is_pattern: bool
    """Whether it is a glob or a rule, as opposed to one fixture's own line."""

    @property
    def statuses(self) -> tuple[str, ...]:
        return self.reading.fields.get("status", FAILURES)

    @property
    def asks_for_ops(self) -> bool:
        return not self.reading.fields.keys().isdisjoint({"op", "dtype"})

    def is_for(self, runtime: str) -> bool:
        reading = self.reading
        return not reading.runtimes or runtime in (*reading.runtimes, reading.in_brackets)

    def takes(self, op: str, dtype: str) -> bool:
        return all(
            any(fnmatchcase(word, glob) for glob in self.reading.fields.get(key, ["*"]))
            for key, word in (("op", op), ("dtype", dtype))
        )


def read_text(path: Path) -> str:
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


def split_lines(text: str) -> list[str]:
    return re.split(r"\r\n?|\n", text)


class LineReader:
    """Reads lines about one tree of fixtures."""

    def __init__(self, fixtures: Collection[str]) -> None:
        self._all = frozenset(fixtures)
        self._known = {_normal(name): name for name in fixtures}

    def read(self, text: str, file: str) -> tuple[list[Line], list[str]]:
        """The lines, and a warning for each that can cover nothing."""
        lines: list[Line] = []
        strays: list[str] = []
        patterns = 0
        for number, written in enumerate(split_lines(text), 1):
            if (line := self.line(written, f"{file}:{number}", number)) is None:
                continue
            if (patterns := patterns + line.is_pattern) > MAX_PATTERNS:
                raise UsageError(
                    f"{line.place}: the limit is {MAX_PATTERNS:,} globs and rules. Merge some."
                )
            if fault := self._fault(line, with_hint=len(strays) < _HINTS):
                strays.append(f"{line.place}: {fault}")
            if line.fixtures:
                lines.append(line)
        return lines, strays

    def line(self, written: str, place: str = "", number: int = 0) -> Line | None:
        """A fixture's own name wins over any other way to read a line."""
        # Files that were joined with `cat` keep their byte order marks.
        written = written.strip().lstrip("\ufeff")
        if not written or written.startswith("#"):
            return None
        parts = _uncommented(written)
        kinds = (_plain_readings, _readings_with_fields)
        for reading in (reading for kind in kinds for part in parts for reading in kind(part)):
            if name := self._known.get(_normal(reading.name)):
                return Line(place, number, _checked(reading, place), frozenset([name]), False)
        if quoted := _quoted_reading(written):
            named = self._all & {quoted.name}
            return Line(place, number, _checked(quoted, place), named, False)
        reading = _checked(_shortest_reading(written), place)
        if not reading.name:
            return Line(place, number, reading, self._all, True)
        if len(written) > _LONGEST_RULE or not re.search(r"[*?[]", reading.name):
            return Line(place, number, reading, frozenset(), False)
        glob = _normal(reading.name)
        matched = (name for normal, name in self._known.items() if fnmatchcase(normal, glob))
        return Line(place, number, reading, frozenset(matched), True)

    def _fault(self, line: Line, *, with_hint: bool) -> str:
        name = _normal(line.reading.name)
        if not line.fixtures:
            hint = did_you_mean(name, self._known) if with_hint else ""
            if with_hint and any(other.startswith(f"{name}/") for other in self._known):
                hint = f" For all in that folder, write '{name}/*'."
            return f"there is no fixture '{name[:200]}'.{hint}"
        for glob in line.reading.fields.get("dtype", ()):
            if not any(fnmatchcase(dtype, glob) for dtype in _DTYPES):
                return f"there is no dtype '{glob[:200]}'.{did_you_mean(glob, _DTYPES)}"
        return ""


def _uncommented(line: str) -> list[Reading]:
    """Each way to part a line from a comment. A name may hold `#`, so the longest is first."""
    ends = [len(line), *reversed([mark.start() for mark in _COMMENT.finditer(line)][:20])]
    return [Reading(line[:end].rstrip(), comment=line[end:].strip()) for end in ends]


def _shortest_reading(line: str) -> Reading:
    part = _uncommented(line)[-1]
    return [*_plain_readings(part), *_readings_with_fields(part)][-1]


def _plain_readings(part: Reading) -> Iterator[Reading]:
    yield part
    if found := _RUNTIMES.fullmatch(part.name):
        yield replace(part, name=found[1]).for_runtimes(found[2])


def _readings_with_fields(part: Reading) -> Iterator[Reading]:
    """The fields stand after the runtimes, or before them."""
    if len(part.name) > _LONGEST_RULE:
        return
    reading = _taking_fields(part)
    if reading.fields:
        yield reading  # Any brackets may be part of the name.
    if found := _TRAILING_RUNTIMES.search(reading.name):
        shorter = replace(reading, name=reading.name[: found.start()].rstrip())
        if (reading := _taking_fields(shorter.for_runtimes(found[1]))).fields:
            yield reading


def _taking_fields(reading: Reading) -> Reading:
    name, fields = reading.name, dict(reading.fields)
    while found := _TRAILING_FIELD.search(name):
        fields[found[1]] = (*map(str.strip, found[2].split(",")), *fields.get(found[1], ()))
        name = name[: found.start()].rstrip()
    return replace(reading, name=name, fields=fields)


def _quoted_reading(line: str) -> Reading | None:
    """A name and runtimes spelt as in JSON, which can hold anything."""
    if len(line) > _LONGEST_RULE or not (found := _QUOTED.fullmatch(line)):
        return None
    try:
        name, runtimes = json.loads(found[1]), tuple(json.loads(found[2] or "[]"))
    except ValueError:
        return None
    # With a stand-in for the name, the rest is an ordinary line.
    rest = _shortest_reading(f"_{found[3] or ''}")
    is_whole = rest.name == "_"
    return replace(rest, name=name, runtimes=runtimes or rest.runtimes) if is_whole else None


def _checked(reading: Reading, place: str) -> Reading:
    for word in reading.fields.get("status", ()):
        if word not in FAILURES:
            raise UsageError(
                f"{place}: a known failure has no status '{word[:200]}'. "
                "Write failed, error or unsupported."
            )
    return reading


def _normal(name: str) -> str:
    """A fixture's name, from the way that a shell completes its folder on any system."""
    # Under an ASCII locale, a folder's name comes as escaped UTF-8 bytes.
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    name = unicodedata.normalize("NFC", name).replace("\\", "/").rstrip("/")
    return name.removeprefix("./")
