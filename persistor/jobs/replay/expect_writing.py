"""Writes the file of known failures, or brings one up to date."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.divergence.blame import faults_of
from persistor.errors import UsageError
from persistor.files import encode_like, shown, write_atomically
from persistor.jobs.replay.expect_file import (
    FAILURES,
    Line,
    LineReader,
    Reading,
    read_text,
    split_lines,
)
from persistor.jobs.replay.expectations import Expectations
from persistor.results import Result, Status
from persistor.runtimes.loading import TENSORFLOW

_HEADER = "# Known failures, kept up to date by `persistor replay --write-expect`."


def refuse_foreign(path: Path, expect: Path | None, fixtures: Collection[str]) -> None:
    """Refuses to change a file that neither --write-expect made nor --expect names."""
    if path == Path("-") or (path.exists() and not path.is_file()):
        raise UsageError(f"--write-expect: {shown(path)} is not a file. Name one.")
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise UsageError(
            f"--write-expect: cannot write {shown(path)}: {error.strerror}."
        ) from error
    if not path.exists():
        return
    text, is_named = read_text(path), expect is not None and path.samefile(expect)
    if text.strip() and _HEADER not in text and not is_named:
        raise UsageError(
            f"--write-expect did not make {shown(path)}. If it lists known failures, add "
            f"`--expect {shown(path)}` to bring it up to date. Otherwise name another file."
        )
    LineReader(fixtures).read(text, shown(path))


def write_expectations(path: Path, results: Sequence[Result], fixtures: Collection[str]) -> str:
    """Changes only the lines that this run has shown wrong. Gives a sentence on what it did."""
    old, reader = read_text(path) if path.exists() else "", LineReader(fixtures)
    known = Expectations(*reader.read(old, shown(path)))
    written = split_lines(old.rstrip("\r\n")) if old.strip() else [_HEADER]
    refuted = _refuted(known, results)
    own = [line for line in refuted if not line.is_pattern]
    comments = {name: line.reading.comment for line in own for name in line.fixtures}
    remains = {line.number: _remains(line, runtimes, reader) for line, runtimes in refuted.items()}
    kept = [new for number, text in enumerate(written, 1) for new in remains.get(number, [text])]
    left = Expectations(*reader.read("\n".join(kept), shown(path)))
    unknown = [r for r in results if r.status in FAILURES and not left.place(r)]
    added = [_spelt(_reading_of(r, comments.get(r.name, "")), reader) for r in unknown]
    ending = next(iter(re.findall(r"\r\n?|\n", old)), "\n")
    if refuted or added or not old.strip():
        text = "".join(line + ending for line in [*kept, *added])
        write_atomically(path, encode_like(text, path.read_bytes() if path.exists() else b""))
    return f"{shown(path)}: {len(added):,} added, {len(refuted):,} taken out."


def _refuted(known: Expectations, results: Sequence[Result]) -> dict[Line, set[str]]:
    """Each line that is no longer true, with the runtimes for which it is not."""
    refuted = defaultdict(set)
    outdated = set(known.outdated(results, {result.name for result in results}))
    for result in results:
        has_changed = result.status in FAILURES and not known.place(result)
        own = known.own_lines(result) if has_changed or result.status is Status.PASSED else []
        for line in [*own, *outdated.intersection(known.patterns_over(result))]:
            refuted[line].add(result.runtime or TENSORFLOW)
    return refuted


def _remains(line: Line, refuted: set[str], reader: LineReader) -> list[str]:
    """The line for those of its runtimes that it still holds for."""
    others = tuple(runtime for runtime in line.reading.runtimes if runtime not in refuted)
    if not others or line.reading.in_brackets in refuted:
        return []
    if line.is_pattern:
        return [_plain(replace(line.reading, runtimes=others))]
    [name] = line.fixtures
    return [_spelt(replace(line.reading, name=name, runtimes=(one,)), reader) for one in others]


def _reading_of(result: Result, own_comment: str) -> Reading:
    ops = ", ".join(dict.fromkeys(f.op for f in faults_of(result) if f.op.isprintable()))
    comment = own_comment or (f"# {ops}" if ops else "")
    fields = {"status": (result.status.value,)}
    return Reading(result.name, (result.runtime or TENSORFLOW,), fields, comment)


def _spelt(reading: Reading, reader: LineReader) -> str:
    """Plainly where that reads back the same, and else with the quotes of JSON."""
    plain = _plain(reading)
    back = reader.line(plain) if (reading.name + "".join(reading.runtimes)).isprintable() else None
    meant = (frozenset([reading.name]), False, reading.runtimes, reading.fields)
    if (
        back
        and (back.fixtures, back.is_pattern, back.reading.runtimes, back.reading.fields) == meant
    ):
        return plain
    head = f"{json.dumps(reading.name)} {json.dumps(reading.runtimes)}"
    return _plain(replace(reading, name=head, runtimes=()))


def _plain(reading: Reading) -> str:
    runtimes = f"[{', '.join(reading.runtimes)}]" if reading.runtimes else ""
    fields = (f"{key}={','.join(words)}" for key, words in reading.fields.items())
    text = " ".join(filter(None, [reading.name, runtimes, *fields]))
    return f"{text}  {reading.comment}".rstrip()
