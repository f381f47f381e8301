"""The known-failures file: reading it, and matching results against it.

Each line of the file holds one *rule*. A rule that names a single fixture is that fixture's *own
line*. A rule with a glob, or with no name, is a *pattern*. A line *applies* to a result if it is
about that fixture and runtime. It *excuses* a failure if the status and the ops at fault fit too.
"""

import contextlib
import difflib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from persistor.divergence.causes import (
    DiffersFromListed,
    ListedButPasses,
    ListedForOtherRuntime,
    RuntimeDoesNotStart,
    UnmatchedLine,
)
from persistor.errors import UsageError
from persistor.files import read_named_text, shown
from persistor.jobs.fixture_names import NamedFixtures, Selection, normalised
from persistor.results import Divergence, Result, Results, Status
from persistor.runtimes.redaction import runtime_name
from persistor.runtimes.spec import RuntimeSpec, meant_by
from persistor.tensors import DTYPES

MAX_BYTES = 16 * 2**20
MAX_PATTERNS = 2000
MAX_LINE_LENGTH = 10_000
FAILURES = (Status.FAILED, Status.ERROR, Status.UNSUPPORTED)
NO_OP = "none"
"""In a known-failures line, `op=none` matches a failure with no op at fault, such as a timeout."""

_MOST_HINTS = 10
_DTYPES = (*DTYPES, "qint8", "qint16", "qint32", "quint8", "quint16")
_GLOB = re.compile(r"[*?[]")
NEWLINE = re.compile(r"\r\n?|\n")
_STRING = r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_FIELD = r"(op|dtype|status)=([^\s,]++(?:,\s*+[^\s,=]++)*+)"
_GAP = r"(?:^|(?<!\s)\s++)"
_RULE = re.compile(
    rf"(?:(?P<quoted>{_STRING})|(?P<name>.*?))"
    rf"(?P<before>(?:{_GAP}{_FIELD})*+)"
    rf"(?:{_GAP}\[(?:(?P<strings>{_STRING}(?:,\s*{_STRING})*)|(?P<words>[^\[\]]++))\])?"
    rf"(?P<after>(?:{_GAP}{_FIELD})*+)"
    rf"(?:{_GAP}(?P<comment>#.*))?"
)
# Version 0.1 wrote `NAME [RUNTIME] status=STATUS  # OP, OP`, and did not quote a name with " #".
_OLD_LINE = re.compile(r"(.+?) \[([^\[\],\"]+)\] status=(failed|error|unsupported)(?:  (#.*))?")
_OLD_ENDING = re.compile(r"\] status=\w+  # (\w+(?:, \w+)*)$")


@dataclass(frozen=True)
class FailureRule:
    """One parsed line of a known-failures file. An empty field matches anything."""

    name: str = ""
    is_quoted: bool = False
    """Whether `name` was written in quotes, which makes it a literal name and not a glob."""
    runtimes: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    statuses: tuple[str, ...] = ()
    comment: str = ""

    @property
    def names_ops(self) -> bool:
        return bool(self.ops or self.dtypes)

    def allows_status(self, status: Status) -> bool:
        return status in (self.statuses or FAILURES)

    def allows_op(self, op: str, dtype: str) -> bool:
        return _matches(op, self.ops) and _matches(dtype, self.dtypes)


def parse_rule(text: str) -> FailureRule:
    """Parses one line of a known-failures file, such as `conv/* [tfjs] op=Conv2D status=failed`."""
    found = _RULE.fullmatch(text)
    assert found  # Any text can be a name.
    fields: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for key, words in re.findall(_FIELD, f"{found['before']} {found['after']}"):
        fields[key] += _split_at_commas(words)
    quoted_runtimes = json.loads(f"[{found['strings'] or ''}]", strict=False)
    return FailureRule(
        json.loads(found["quoted"], strict=False) if found["quoted"] else found["name"],
        is_quoted=bool(found["quoted"]),
        runtimes=_split_at_commas(found["words"]) if found["words"] else tuple(quoted_runtimes),
        ops=fields["op"],
        dtypes=fields["dtype"],
        statuses=fields["status"],
        comment=found["comment"] or "",
    )


def format_rule(rule: FailureRule) -> str:
    """Formats a rule as a line of a known-failures file. This is the inverse of `parse_rule`."""
    name = json.dumps(rule.name) if rule.is_quoted else rule.name
    parts = {"op": rule.ops, "dtype": rule.dtypes, "status": rule.statuses}
    fields = [f"{key}={','.join(words)}" for key, words in parts.items() if words]
    runtimes = f"[{', '.join(rule.runtimes)}]" if rule.runtimes else ""
    if not runtimes.isprintable() or parse_rule(runtimes) != FailureRule(runtimes=rule.runtimes):
        runtimes = json.dumps(rule.runtimes)
    return f"{' '.join(filter(None, [name, runtimes, *fields]))}  {rule.comment}".rstrip()


@dataclass(frozen=True, eq=False)
class FailureLine:
    """A line of a known-failures file, with its position and the fixtures that its name matches."""

    place: str
    number: int
    rule: FailureRule
    fixtures: frozenset[str]
    has_others: bool
    """Whether the name may also match fixtures outside the folder that is replayed."""
    is_pattern: bool
    runtimes: tuple[str, ...]
    """The line's runtime names with secrets and absolute paths removed, as results show them."""
    commented_ops: tuple[str, ...]
    """The words of a comment like `# Sin, Cos`, which is how version 0.1 noted the ops."""

    @property
    def has_written_form(self) -> bool:
        """Whether the line names one fixture, runtime and status, as `--write-expect` writes it."""
        is_single = len(self.runtimes) == len(self.rule.statuses) == 1
        return is_single and not (self.is_pattern or self.rule.dtypes)

    def is_for(self, runtime: str | None) -> bool:
        return not self.runtimes or runtime in self.runtimes

    def applies_to(self, result: Result) -> bool:
        if not (result.name in self.fixtures and self.is_for(result.runtime)):
            return False
        return not (self.is_pattern and self.rule.names_ops) or self.finds_its_op_in(result)

    def finds_its_op_in(self, result: Result) -> bool:
        """Whether the result's graph or faulty ops have an op that matches `op=` and `dtype=`."""
        # A pattern such as dtype=int32 must not match every graph that has an int32 constant.
        computing = [pair for pair in result.typed_ops if self.is_pattern and pair[0] in result.ops]
        return (
            (NO_OP in self.rule.ops and not result.faulty_ops)
            or any(self.rule.allows_op(op, dtype) for op, dtype in computing or result.typed_ops)
            or any(self.describes(fault, result) for fault in result.faulty_ops)
        )

    def describes(self, fault: Divergence, result: Result) -> bool:
        # Where the runtime named only the op type, any node of that type may be meant.
        dtypes = [dtype for op, dtype in result.typed_ops if op == fault.op and not fault.node]
        return any(self.rule.allows_op(fault.op, dtype) for dtype in dtypes or [fault.dtype])

    def old_ops(self, result: Result) -> tuple[str, ...]:
        """Returns the ops in a version 0.1 comment like `# Sin, Cos`, unless the graph has none."""
        present = {op for op, _ in result.typed_ops} | {fault.op for fault in result.faulty_ops}
        is_noted = self.has_written_form and not present.isdisjoint(self.commented_ops)
        return self.commented_ops if is_noted else ()


@dataclass(frozen=True)
class Scope:
    """The fixtures and runtimes of a run, to which the names in a file may refer."""

    fixtures: NamedFixtures
    runtimes: Sequence[RuntimeSpec] = ()


class KnownFailures:
    """A parsed known-failures file, whose names are matched against a folder of fixtures."""

    def __init__(self, text: str, file: str, scope: Scope) -> None:
        if text.startswith("{") and '"results":' in text:
            raise UsageError(
                f"{file} is a JSON report, not a list of known failures. Pass it to --baseline."
            )
        self._fixtures = scope.fixtures
        self._own: dict[str, list[FailureLine]] = defaultdict(list)
        self.lines: list[FailureLine] = []
        self.patterns: list[FailureLine] = []
        self.warnings: list[UnmatchedLine] = []
        """A warning for each line that names a fixture or a dtype that does not exist."""
        lines = [
            self._read_line(line, f"{file}:{number}", number)
            for number, written in enumerate(NEWLINE.split(text), 1)
            # Files that were joined with `cat` keep their byte order marks.
            if (line := written.lstrip("\ufeff").strip()) and not line.startswith("#")
        ]
        meant = meant_by({name for line in lines for name in line.runtimes}, scope.runtimes)
        for one in lines:
            self._add(replace(one, runtimes=tuple(meant.get(name, name) for name in one.runtimes)))
        self.names_ops = any(line.rule.names_ops for line in self.lines)

    def own_lines(self, result: Result) -> list[FailureLine]:
        return [line for line in self._own.get(result.name, ()) if line.applies_to(result)]

    def patterns_for(self, result: Result) -> list[FailureLine]:
        return [line for line in self.patterns if line.applies_to(result)]

    def excuse(self, result: Result, *, was_searched: bool = True) -> FailureLine | None:
        """Returns the line that lists this failure as known, or None if the failure is new.

        Lines that name the fixture override globs. Pass `was_searched=False` if nothing looked for
        the op at fault, as when a test runs the importer itself.
        """
        if result.status not in FAILURES or did_not_start(result):
            return None
        own = self.own_lines(result)
        lines, is_exact = own or self.patterns_for(result), bool(own) and was_searched
        faults = result.faulty_ops if is_exact or _is_certain(result.faulty_ops) else ()
        for line in (line for line in lines if line.rule.allows_status(result.status)):
            if not line.rule.names_ops:
                fits = _fits_old_comment(line.old_ops(result), result, was_searched)
            elif is_exact:
                fits = not faults and NO_OP in line.rule.ops
            else:
                fits = not faults and line.finds_its_op_in(result)
            if fits:
                return line
        # Each op at fault needs a line. Otherwise a known bug would hide a new one.
        found = [_line_for_op(lines, fault, result) for fault in faults]
        return found[0] if found and all(found) else None

    def difference(self, result: Result) -> DiffersFromListed | None:
        """Returns how a new failure differs from the line that lists its fixture, or None."""
        lines = self.own_lines(result) or self.patterns_for(result)
        if not lines or did_not_start(result):
            return None
        line = next((line for line in lines if line.rule.allows_status(result.status)), lines[0])
        rule, ops = line.rule, line.rule.ops or line.old_ops(result)
        statuses = () if rule.allows_status(result.status) else rule.statuses
        return DiffersFromListed(line.place, result.status, statuses, ops, rule.dtypes)

    def outdated(self, results: Sequence[Result]) -> list[FailureLine]:
        """Returns the glob lines that are no longer needed, because all their fixtures passed."""
        passes: dict[FailureLine, list[bool]] = defaultdict(list)
        for result in results:
            for line in self.patterns_for(result):
                passes[line].append(result.status is Status.PASSED)
        names = {result.name for result in results}
        all_ran = [line for line in passes if line.fixtures <= names and not line.has_others]
        return [line for line in all_ran if all(passes[line])]

    def unknown_op_warnings(self, results: Sequence[Result]) -> list[UnmatchedLine]:
        """Returns a warning for each line whose `op=` and `dtype=` match no op in its fixtures."""
        by_name = defaultdict(list)
        for result in results:
            by_name[result.name].append(result)
        warnings = []
        for line in self.lines:
            if not line.rule.names_ops or NO_OP in line.rule.ops or line.has_others:
                continue
            met = [r for name in line.fixtures for r in by_name[name] if line.is_for(r.runtime)]
            were_read = line.fixtures == {r.name for r in met} and any(r.typed_ops for r in met)
            if were_read and not any(map(line.finds_its_op_in, met)):
                warnings.append(UnmatchedLine(line.place, "op", ",".join(line.rule.ops)))
        return warnings

    def other_runtime_warnings(self, results: Sequence[Result]) -> list[ListedForOtherRuntime]:
        """Warns of each runtime that has no line, but fails where the file lists another one."""
        ran = {result.runtime for result in results}
        listed = {name for line in self.lines for name in line.runtimes}
        others = [line for line in self.lines if line.runtimes and ran.isdisjoint(line.runtimes)]
        warnings = []
        for runtime in sorted(filter(None, ran - listed)):
            failed = {r.name for r in results if r.runtime == runtime and r.is_bad()}
            if line := next((one for one in others if not failed.isdisjoint(one.fixtures)), None):
                warnings.append(ListedForOtherRuntime(line.place, runtime, line.runtimes[0]))
        return warnings

    def _read_line(self, text: str, place: str, number: int) -> FailureLine:
        if len(text) > MAX_LINE_LENGTH:
            raise UsageError(
                f"{place}: this line is too long. A line may have up to {MAX_LINE_LENGTH:,} "
                "characters."
            )
        if (old := _OLD_LINE.fullmatch(text)) and self._fixtures.called(old[1]).names:
            rule = own_rule(old[1], old[2], old[3], comment=old[4] or "")
        else:
            rule = parse_rule(text)
        for word in rule.statuses:
            if word not in FAILURES:
                raise UsageError(
                    f"{place}: '{word[:200]}' is not a valid status. After `status=`, write "
                    "failed, error or unsupported."
                )
        selection, is_pattern = self._select(rule)
        noted = None if rule.names_ops else _OLD_ENDING.search(text)
        commented_ops = _split_at_commas(noted[1]) if noted else ()
        runtimes = tuple(map(runtime_name, rule.runtimes))
        return FailureLine(place, number, rule, *selection, is_pattern, runtimes, commented_ops)

    def _select(self, rule: FailureRule) -> tuple[Selection, bool]:
        """Returns the fixtures that a rule matches, and whether its name is a glob or empty."""
        if not (rule.name or rule.is_quoted):
            return self._fixtures.matching("*"), True
        selection = self._fixtures.called(rule.name)
        if selection.names or rule.is_quoted or not _GLOB.search(rule.name):
            return selection, False
        return self._fixtures.matching(rule.name), True

    def _add(self, line: FailureLine) -> None:
        self.lines.append(line)
        if line.is_pattern:
            self.patterns.append(line)
        else:
            for name in line.fixtures:
                self._own[name].append(line)
        if len(self.patterns) > MAX_PATTERNS:
            raise UsageError(
                f"{line.place}: the limit is {MAX_PATTERNS:,} globs and rules in a "
                "known-failures file. Merge some of these lines."
            )
        if not (line.fixtures or line.has_others):
            name = normalised(line.rule.name)
            nearest = self._nearest_name(name) if len(self.warnings) < _MOST_HINTS else ""
            self.warnings.append(UnmatchedLine(line.place, "fixture", name, nearest))
        for glob in line.rule.dtypes:
            if not any(fnmatchcase(dtype, glob) for dtype in _DTYPES):
                self.warnings.append(
                    UnmatchedLine(line.place, "dtype", glob, _nearest(glob, _DTYPES))
                )

    def _nearest_name(self, name: str) -> str:
        for other in map(normalised, self._fixtures):
            if other.startswith(f"{name}/"):
                return f"{name}/*"
            if other.startswith((f"{name} #", f"{name} [")):
                return json.dumps(other)
        return _nearest(name, self._fixtures)


def read_known_failures(path: Path | None, scope: Scope) -> KnownFailures:
    """Reads the file at `path`. Without a path, no failure is known."""
    if path is None:
        return KnownFailures("", "", scope)
    return KnownFailures(read_named_text(path, MAX_BYTES), shown(path), scope)


def did_not_start(result: Result) -> bool:
    """Whether the result failed because its runtime could not start."""
    return isinstance(result.root_cause, RuntimeDoesNotStart)


def with_known_failures(job: Results, known: KnownFailures) -> Results:
    """Yields the job's results, with expected failures and unexpected passes marked.

    A glob line is out of date only if all its fixtures pass. So a pass that matches a glob is
    delayed until another fixture of that glob fails, or the run ends.
    """
    seen: list[Result] = []
    held_back: list[Result] = []
    needed: set[FailureLine] = set()
    with contextlib.closing(job):
        for result in job:
            seen.append(replace(result, tensors=(), causes=()))
            patterns = known.patterns_for(result)
            if result.outside_claims:
                yield result
            elif result.status is not Status.PASSED:
                needed.update(patterns)
                yield _marked_failure(result, known)
            elif own := known.own_lines(result):
                yield _unexpected_pass(result, own[0])
            elif needed.issuperset(patterns):
                yield result
            else:
                held_back.append(result)
    outdated = known.outdated(seen)
    for result in held_back:
        line = next((line for line in outdated if line.applies_to(result)), None)
        yield _unexpected_pass(result, line) if line else result


def own_rule(
    name: str, runtime: str, status: str, ops: tuple[str, ...] = (), comment: str = ""
) -> FailureRule:
    """Returns a rule for one fixture, and quotes a name that could be misread, such as `a*`."""
    rule = FailureRule(name, False, (runtime,), ops, (), (str(status),), comment)
    is_plain = name.isprintable() and name[0] not in "# " and not _GLOB.search(name)
    is_plain = is_plain and parse_rule(format_rule(rule)) == rule
    return replace(rule, is_quoted=not is_plain)


def _is_certain(faults: Iterable[Divergence]) -> bool:
    """Whether some op is known to be at fault. Suspects and rejected inputs do not count."""
    return any(fault.confirmed and fault.op != "Placeholder" for fault in faults)


def _fits_old_comment(ops: Collection[str], result: Result, was_searched: bool) -> bool:
    """Whether a failure matches `ops`, the ops in the comment of a line that version 0.1 wrote.

    That version noted only the first op at fault, or the unsupported ops.
    """
    first = result.first_faulty_op
    if not (ops and (was_searched or result.faulty_ops)):
        return True
    if result.status is not Status.UNSUPPORTED:
        return first is not None and first.op in ops
    is_noted = [op in ops for op in result.unsupported_op_types]
    return any(is_noted) and (all(is_noted) or result.searched_all_ops)


def _line_for_op(
    lines: Iterable[FailureLine], fault: Divergence, result: Result
) -> FailureLine | None:
    fitting = (line for line in lines if line.rule.allows_status(fault.status))
    return next(
        (one for one in fitting if one.rule.names_ops and one.describes(fault, result)), None
    )


def _marked_failure(result: Result, known: KnownFailures) -> Result:
    if known.excuse(result):
        return replace(result, expected_failure=True)
    difference = known.difference(result) if result.status in FAILURES else None
    return replace(result, causes=(*result.causes, difference)) if difference else result


def _unexpected_pass(result: Result, line: FailureLine) -> Result:
    cause = ListedButPasses(line.place, line.is_pattern)
    return replace(result, causes=(*result.causes, cause), unexpected_pass=True)


def _nearest(word: str, known: Iterable[str]) -> str:
    return next(iter(difflib.get_close_matches(word, known, n=1)), "")


def _matches(word: str, globs: Sequence[str]) -> bool:
    return not globs or any(fnmatchcase(word, glob) for glob in globs)


def _split_at_commas(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(","))
