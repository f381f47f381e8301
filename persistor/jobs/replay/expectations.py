"""Holds results against the known failures."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.divergence.blame import faults_of
from persistor.files import shown
from persistor.jobs.replay.expect_file import FAILURES, Line, LineReader, read_text
from persistor.results import Divergence, Result, Results, Status
from persistor.runtimes.loading import TENSORFLOW


class Expectations:
    def __init__(self, lines: Iterable[Line] = (), strays: Iterable[str] = ()) -> None:
        self.lines = tuple(lines)
        self.strays = tuple(strays)
        """A warning for each line that can cover nothing."""
        self.patterns = [line for line in self.lines if line.is_pattern]
        self.asks_for_ops = any(line.asks_for_ops for line in self.lines)
        self._own: dict[str, list[Line]] = defaultdict(list)
        for line in self.lines:
            for name in () if line.is_pattern else line.fixtures:
                self._own[name].append(line)

    def own_lines(self, result: Result) -> list[Line]:
        return [line for line in self._own.get(result.name, ()) if _covers(line, result)]

    def patterns_over(self, result: Result) -> list[Line]:
        return [line for line in self.patterns if _covers(line, result)]

    def lines_for(self, result: Result) -> list[Line]:
        """A fixture's own lines overrule globs and rules."""
        return self.own_lines(result) or self.patterns_over(result)

    def place(self, result: Result) -> str | None:
        """The line by which a failure is known, if it is."""
        lines, faults = self.lines_for(result), _faults(result)
        for line in lines:
            if result.status in line.statuses and not (line.asks_for_ops and faults):
                return line.place
        # Every op at fault needs a rule, or a known one would hide a new one.
        rules = [line for line in lines if line.asks_for_ops]
        found = [next((r for r in rules if _excuses(r, fault, result)), None) for fault in faults]
        return found[0].place if found and all(found) and found[0] else None

    def unmet_pin(self, result: Result) -> str:
        """For a failure that is not known: a sentence on the line that pins another status."""
        for line in self.lines_for(result):
            if result.status not in line.statuses:
                return f"{line.place} expects {' or '.join(line.statuses)}, not {result.status}."
        return ""

    def outdated(self, results: Sequence[Result], selected: Collection[str]) -> list[Line]:
        """The globs and rules under which all passed, as far as a run of `selected` can tell."""
        passes: dict[Line, list[bool]] = defaultdict(list)
        for result in results:
            for line in self.patterns_over(result):
                passes[line].append(result.status is Status.PASSED)
        names = set(selected)
        return [line for line, passed in passes.items() if all(passed) and line.fixtures <= names]

    def idle(self, results: Sequence[Result]) -> list[str]:
        """A warning for each rule that met no such op, although all its fixtures were run."""
        warnings = []
        for line in (line for line in self.lines if line.asks_for_ops):
            met = [r for r in results if r.name in line.fixtures and line.is_for(_runtime(r))]
            is_whole = line.fixtures == {result.name for result in met}
            if is_whole and not any(_covers(line, result) for result in met):
                warnings.append(f"{line.place}: no fixture has such an op. Check its spelling.")
        return warnings


def read_expectations(path: Path, fixtures: Collection[str]) -> Expectations:
    return Expectations(*LineReader(fixtures).read(read_text(path), shown(path)))


def held_against(
    job: Results,
    known: Expectations,
    selected: Collection[str],
    warn: Callable[[Sequence[str]], None],
) -> Results:
    """A pass under a glob or rule waits, until something else under it fails or the run ends."""
    seen: list[Result] = []
    waiting: list[Result] = []
    needed: set[Line] = set()
    with contextlib.closing(job):
        for result in job:
            patterns = known.patterns_over(result)
            if known.patterns or known.asks_for_ops:
                seen.append(replace(result, tensors=()))
            if result.status is not Status.PASSED:
                needed.update(patterns)
                yield _judged(result, known)
            elif own := known.own_lines(result):
                yield _cured(result, f"{own[0].place} lists it as a known failure")
            elif needed.issuperset(patterns):
                yield result
            else:
                waiting.append(result)
    warn(known.idle(seen))
    outdated = known.outdated(seen, selected)
    for result in waiting:
        line = next((line for line in outdated if _covers(line, result)), None)
        yield _cured(result, f"{line.place} covers it, and nothing that fails") if line else result


def _judged(result: Result, known: Expectations) -> Result:
    if result.status not in FAILURES:
        return result
    if known.place(result):
        return replace(result, expected_failure=True)
    lines = filter(None, [result.message, known.unmet_pin(result)])
    return replace(result, message="\n".join(lines))


def _cured(result: Result, listing: str) -> Result:
    message = f"it passes now, but {listing}. Take it out."
    return replace(result, message=message, unexpected_pass=True)


def _runtime(result: Result) -> str:
    return result.runtime or TENSORFLOW


def _faults(result: Result) -> list[Divergence]:
    """Neither a suspicion nor a refused input is ground to refuse a rule about another op."""
    faults = faults_of(result)
    is_firm = any(f.confirmed is not False and f.op != "Placeholder" for f in faults)
    return faults if is_firm else []


def _covers(line: Line, result: Result) -> bool:
    """Whether the line speaks of this fixture and runtime, whatever came of them."""
    if not (result.name in line.fixtures and line.is_for(_runtime(result))):
        return False
    # Constants and the like count only where they are blamed, or are all that there is.
    held = [pair for pair in result.typed_ops if pair[0] in result.ops] or result.typed_ops
    return (
        not line.asks_for_ops
        or any(line.takes(*pair) for pair in held)
        or any(_is_about(line, fault, result) for fault in faults_of(result))
    )


def _is_about(line: Line, fault: Divergence, result: Result) -> bool:
    possible = [dtype for op, dtype in result.typed_ops if op == fault.op and not fault.node]
    return any(line.takes(fault.op, dtype) for dtype in possible or [fault.dtype])


def _excuses(line: Line, fault: Divergence, result: Result) -> bool:
    return fault.status in line.statuses and _is_about(line, fault, result)
