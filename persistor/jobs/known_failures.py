"""The known-failures file: reading it, matching results against it, and updating it.

Each line of the file holds one *rule*. A rule that names a single fixture is that fixture's *own
line*. A rule with a glob, or with no name, is a *pattern*. A line *applies* to a result if it is
about that fixture and runtime. It *excuses* a failure if the status and the ops at fault fit too.
"""

import contextlib
import difflib
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from persistor.atomic import locked
from persistor.divergence.causes import (
    DiffersFromListed,
    ListedButPasses,
    RuntimeDoesNotStart,
    UnmatchedLine,
)
from persistor.errors import UsageError, describe
from persistor.files import check_exists, decode_text, encode_like, shown, write_atomically
from persistor.fixtures.ownership import check_output_file
from persistor.results import Divergence, Result, ResultKey, Results, Status
from persistor.runtimes.redaction import runtime_name
from persistor.tensors import DTYPES

MAX_BYTES = 16 * 2**20
MAX_PATTERNS = 2000
MAX_LINE_LENGTH = 10_000
FAILURES = (Status.FAILED, Status.ERROR, Status.UNSUPPORTED)
NO_OP = "none"
"""`op=none` fits a failure for which no op is at fault, such as a timeout or rounding."""

_HEADER = "# Known failures, kept up to date by `persistor replay --write-expect`."
_MOST_HINTS = 10
_DTYPES = (*DTYPES, "qint8", "qint16", "qint32", "quint8", "quint16")
_GLOB = re.compile(r"[*?[]")
_NEWLINE = re.compile(r"\r\n?|\n")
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
    """The text of one line, split into its parts. An empty part sets no condition."""

    name: str = ""
    is_quoted: bool = False
    """A quoted name is never a glob."""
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
    """Splits a line. The name is the shortest start of it that the other parts can follow."""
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
    """The line for a rule. Runtimes are quoted if they would otherwise be read differently."""
    name = json.dumps(rule.name) if rule.is_quoted else rule.name
    parts = {"op": rule.ops, "dtype": rule.dtypes, "status": rule.statuses}
    fields = [f"{key}={','.join(words)}" for key, words in parts.items() if words]
    runtimes = f"[{', '.join(rule.runtimes)}]" if rule.runtimes else ""
    if not runtimes.isprintable() or parse_rule(runtimes) != FailureRule(runtimes=rule.runtimes):
        runtimes = json.dumps(rule.runtimes)
    return f"{' '.join(filter(None, [name, runtimes, *fields]))}  {rule.comment}".rstrip()


@dataclass(frozen=True, eq=False)
class FailureLine:
    """A rule, with its place in the file and the fixtures that its name matches."""

    place: str
    number: int
    rule: FailureRule
    fixtures: frozenset[str]
    is_pattern: bool
    runtimes: tuple[str, ...]
    """The rule's runtimes as results name them: a command has no secrets or absolute paths."""
    commented_ops: tuple[str, ...]
    """The words of a comment like `# Sin, Cos`, which is how version 0.1 noted the ops."""

    @property
    def has_written_form(self) -> bool:
        """Whether it is for one fixture, runtime and status, as `--write-expect` writes a line."""
        is_single = len(self.runtimes) == len(self.rule.statuses) == 1
        return is_single and not (self.is_pattern or self.rule.dtypes)

    def is_for(self, runtime: str | None) -> bool:
        return not self.runtimes or runtime in self.runtimes

    def applies_to(self, result: Result) -> bool:
        if not (result.name in self.fixtures and self.is_for(result.runtime)):
            return False
        return not (self.is_pattern and self.rule.names_ops) or self.finds_its_op_in(result)

    def finds_its_op_in(self, result: Result) -> bool:
        """Whether an op that fits `op=` and `dtype=` is in the graph, or is at fault."""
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
        """The ops that version 0.1 noted. Words that are not ops of the graph are a remark."""
        present = {op for op, _ in result.typed_ops} | {fault.op for fault in result.faulty_ops}
        is_noted = self.has_written_form and not present.isdisjoint(self.commented_ops)
        return self.commented_ops if is_noted else ()


class KnownFailures:
    """The lines of one file, read for one tree of fixtures."""

    def __init__(self, text: str = "", file: str = "", fixtures: Collection[str] = ()) -> None:
        self._all = frozenset(fixtures)
        self._by_normal_name = {_normalised(name): name for name in fixtures}
        self._own: dict[str, list[FailureLine]] = defaultdict(list)
        self.lines: list[FailureLine] = []
        self.patterns: list[FailureLine] = []
        self.warnings: list[UnmatchedLine] = []
        """One for each line that names a fixture or a dtype that does not exist."""
        for number, written in enumerate(_NEWLINE.split(text), 1):
            # Files that were joined with `cat` keep their byte order marks.
            if (line := written.lstrip("\ufeff").strip()) and not line.startswith("#"):
                self._add(self._read_line(line, f"{file}:{number}", number))
        self.names_ops = any(line.rule.names_ops for line in self.lines)

    def own_lines(self, result: Result) -> list[FailureLine]:
        return [line for line in self._own.get(result.name, ()) if line.applies_to(result)]

    def patterns_for(self, result: Result) -> list[FailureLine]:
        return [line for line in self.patterns if line.applies_to(result)]

    def excuse(self, result: Result, *, was_searched: bool = True) -> FailureLine | None:
        """The line that makes a failure a known one. A fixture's own lines overrule patterns.

        `was_searched` is false for a test that runs the importer itself, since nothing then looks
        for the op at fault.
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
        """For a failure that is not excused: what the line that applies to it expects."""
        lines = self.own_lines(result) or self.patterns_for(result)
        if not lines or did_not_start(result):
            return None
        line = next((line for line in lines if line.rule.allows_status(result.status)), lines[0])
        rule, ops = line.rule, line.rule.ops or line.old_ops(result)
        statuses = () if rule.allows_status(result.status) else rule.statuses
        return DiffersFromListed(line.place, result.status, statuses, ops, rule.dtypes)

    def outdated(self, results: Sequence[Result]) -> list[FailureLine]:
        """The patterns whose fixtures were all run, and all passed."""
        passes: dict[FailureLine, list[bool]] = defaultdict(list)
        for result in results:
            for line in self.patterns_for(result):
                passes[line].append(result.status is Status.PASSED)
        names = {result.name for result in results}
        return [line for line, passed in passes.items() if all(passed) and line.fixtures <= names]

    def unknown_op_warnings(self, results: Sequence[Result]) -> list[UnmatchedLine]:
        """One for each line whose fixtures were all run, and hold no op that fits the line."""
        by_name = defaultdict(list)
        for result in results:
            by_name[result.name].append(result)
        warnings = []
        for line in self.lines:
            if not line.rule.names_ops or NO_OP in line.rule.ops:
                continue
            met = [r for name in line.fixtures for r in by_name[name] if line.is_for(r.runtime)]
            were_read = line.fixtures == {r.name for r in met} and any(r.typed_ops for r in met)
            if were_read and not any(map(line.finds_its_op_in, met)):
                warnings.append(UnmatchedLine(line.place, "op", ",".join(line.rule.ops)))
        return warnings

    def _read_line(self, text: str, place: str, number: int) -> FailureLine:
        if len(text) > MAX_LINE_LENGTH:
            raise UsageError(f"{place}: a line may have up to {MAX_LINE_LENGTH:,} characters.")
        if (old := _OLD_LINE.fullmatch(text)) and (name := self._find(old[1])):
            rule = _own_rule(name, old[2], old[3], comment=old[4] or "")
        else:
            rule = parse_rule(text)
        for word in rule.statuses:
            if word not in FAILURES:
                raise UsageError(
                    f"{place}: a known failure has no status '{word[:200]}'. "
                    "Write failed, error or unsupported."
                )
        fixtures, is_pattern = self._select(rule)
        noted = None if rule.names_ops else _OLD_ENDING.search(text)
        commented_ops = _split_at_commas(noted[1]) if noted else ()
        runtimes = tuple(map(runtime_name, rule.runtimes))
        return FailureLine(place, number, rule, fixtures, is_pattern, runtimes, commented_ops)

    def _find(self, name: str) -> str | None:
        return name if name in self._all else self._by_normal_name.get(_normalised(name))

    def _select(self, rule: FailureRule) -> tuple[frozenset[str], bool]:
        """The fixtures that a rule's name matches, and whether the rule is a pattern."""
        if not (rule.name or rule.is_quoted):
            return self._all, True
        if name := self._find(rule.name):
            return frozenset([name]), False
        if rule.is_quoted or not _GLOB.search(rule.name):
            return frozenset(), False
        glob, names = _normalised(rule.name), self._by_normal_name
        return frozenset(names[normal] for normal in names if fnmatchcase(normal, glob)), True

    def _add(self, line: FailureLine) -> None:
        self.lines.append(line)
        if line.is_pattern:
            self.patterns.append(line)
        else:
            for name in line.fixtures:
                self._own[name].append(line)
        if len(self.patterns) > MAX_PATTERNS:
            raise UsageError(
                f"{line.place}: the limit is {MAX_PATTERNS:,} globs and rules. Merge some."
            )
        if not line.fixtures:
            name = _normalised(line.rule.name)
            nearest = self._nearest_name(name) if len(self.warnings) < _MOST_HINTS else ""
            self.warnings.append(UnmatchedLine(line.place, "fixture", name, nearest))
        for glob in line.rule.dtypes:
            if not any(fnmatchcase(dtype, glob) for dtype in _DTYPES):
                self.warnings.append(
                    UnmatchedLine(line.place, "dtype", glob, _nearest(glob, _DTYPES))
                )

    def _nearest_name(self, name: str) -> str:
        for other in self._by_normal_name:
            if other.startswith(f"{name}/"):
                return f"{name}/*"
            if other.startswith((f"{name} #", f"{name} [")):
                return json.dumps(other)
        return _nearest(name, self._by_normal_name)


def read_known_failures(path: Path, fixtures: Collection[str]) -> KnownFailures:
    return KnownFailures(_read(path), shown(path), fixtures)


def did_not_start(result: Result) -> bool:
    """Such a result says nothing about its fixture, so it is never excused or written down."""
    return isinstance(result.root_cause, RuntimeDoesNotStart)


def with_known_failures(job: Results, known: KnownFailures) -> Results:
    """The job's results, each marked if it is an expected failure or an unexpected pass.

    A pattern is out of date only if everything under it passes. So a pass under a pattern is held
    back until another fixture under that pattern fails, or the run ends.
    """
    seen: list[Result] = []
    held_back: list[Result] = []
    needed: set[FailureLine] = set()
    with contextlib.closing(job):
        for result in job:
            seen.append(replace(result, tensors=(), causes=()))
            patterns = known.patterns_for(result)
            if result.status is not Status.PASSED:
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


def check_updatable(path: Path, expect: Path | None, fixtures: Collection[str]) -> None:
    """Raises unless `--write-expect` may write `path`: it is new, empty or a known-failures file.

    A file counts as one if it has the header. A file written by hand counts if `--expect` names it
    too and at least half of its lines match a fixture.
    """
    if path == Path("-") or (path.exists() and not path.is_file()):
        raise UsageError(f"--write-expect: {shown(path)} is not a file. Name one.")
    check_output_file(path, None, "--write-expect")
    text = _read(path) if path.exists() else ""
    if not text.strip():
        return
    has_header = _HEADER in map(str.strip, _NEWLINE.split(text))
    if has_header or (expect is not None and path.samefile(expect)):
        lines = KnownFailures(text, shown(path), fixtures).lines
        if has_header or 2 * sum(bool(line.fixtures) for line in lines) >= len(lines):
            return
    raise UsageError(
        f"--write-expect: {shown(path)} does not look like a known-failures file, so it was not "
        f"changed. Name another file. If it is one, add this line to it:\n{_HEADER}"
    )


@dataclass(frozen=True)
class FileUpdate:
    """The numbers of lines that `--write-expect` changed."""

    added: int
    removed: int
    rewritten: int
    """These lines stay, with more exact ops or without a command's secrets."""
    not_started: int
    """The failures that were left out, because their runtime does not start."""


def update_known_failures(
    path: Path, results: Sequence[Result], fixtures: Collection[str]
) -> FileUpdate:
    """Removes the lines that this run shows to be wrong, and adds the failures that are missing."""
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    # Another run may be updating the file. A lock on the folder leaves no lock file behind.
    with locked(path.resolve().parent, exclusive=True):
        old = _read(path) if path.exists() else ""
        lines, update = _updated(old if old.strip() else _HEADER, shown(path), results, fixtures)
        newline = next(iter(_NEWLINE.findall(old)), "\n")
        is_first_write = not old.strip() and not update.not_started
        if is_first_write or update.added or update.removed or update.rewritten:
            text = "".join(line + newline for line in lines)
            write_atomically(path, encode_like(text, path.read_bytes() if old else b""))
    return update


def _updated(
    text: str, file: str, results: Sequence[Result], fixtures: Collection[str]
) -> tuple[list[str], FileUpdate]:
    """The lines of the file after this run."""
    known = KnownFailures(text, file, fixtures)
    outdated: dict[FailureLine, set[str | None]] = defaultdict(set)  # With the runtimes to drop.
    for line in known.outdated(results):
        outdated[line] = {result.runtime for result in results if line.applies_to(result)}
    comments: dict[ResultKey, str] = {}
    rewritten: dict[int, list[FailureRule]] = {}
    failures = [r for r in results if r.status in FAILURES and not did_not_start(r)]
    for result in [*failures, *(r for r in results if r.status is Status.PASSED)]:
        excuse = known.excuse(result)
        for line in known.own_lines(result):
            comment = "" if line.old_ops(result) else line.rule.comment
            if not excuse:
                outdated[line].add(result.runtime)
                comments[result.key] = comment
            elif line.has_written_form and line is excuse and not line.rule.ops:
                rewritten[line.number] = _rules_for(result, comment)
            elif (
                line.has_written_form
                and (ops := _ops_still_at_fault(line, result)) != line.rule.ops
            ):
                rule = replace(line.rule, ops=ops, runtimes=line.runtimes)
                rewritten[line.number] = [rule] if ops else []
    for line in known.lines:
        if line in outdated or line.runtimes != line.rule.runtimes:
            runtimes = tuple(name for name in line.runtimes if name not in outdated.get(line, ()))
            rules = [replace(line.rule, runtimes=runtimes)] if runtimes else []
            rewritten.setdefault(line.number, rules)
    kept = [
        new
        for number, old in enumerate(_NEWLINE.split(text.rstrip("\r\n")), 1)
        for new in (map(format_rule, rewritten[number]) if number in rewritten else [old])
    ]
    left = KnownFailures("\n".join(kept), file, fixtures)
    missing = [result for result in failures if not left.excuse(result)]
    added = [format_rule(rule) for r in missing for rule in _rules_for(r, comments.get(r.key, ""))]
    counts = len(added), len(outdated), len(rewritten) - len(outdated)
    return [*kept, *added], FileUpdate(*counts, not_started=sum(map(did_not_start, results)))


def _ops_still_at_fault(line: FailureLine, result: Result) -> tuple[str, ...]:
    """Leaves out the ops that have been fixed, so that the line cannot hide their next bug."""
    if not (result.status is Status.FAILED or result.searched_all_ops):
        return line.rule.ops  # The runtime stopped at one op, so nothing is known of the others.
    names = [op.op for op in result.faulty_ops if line.rule.allows_status(op.status)] or [NO_OP]
    return tuple(glob for glob in line.rule.ops if any(fnmatchcase(name, glob) for name in names))


def _rules_for(result: Result, comment: str) -> list[FailureRule]:
    """The lines that excuse exactly this failure: one for each status among its ops at fault."""
    ops: dict[Status, dict[str, None]] = defaultdict(dict)
    for fault in result.faulty_ops:
        # A runtime may give any text as an op's name. In a glob, `?` stands for one character.
        ops[fault.status][re.sub(r"[^\w.:>-]", "?", fault.op, flags=re.ASCII) or "*"] = None
    return [
        _own_rule(result.name, result.runtime or "", status, tuple(names), comment)
        for status, names in (ops or {result.status: {NO_OP: None}}).items()
    ]


def _own_rule(
    name: str, runtime: str, status: str, ops: tuple[str, ...] = (), comment: str = ""
) -> FailureRule:
    """A rule for one fixture. Its name is quoted if it could be read as anything else."""
    rule = FailureRule(name, False, (runtime,), ops, (), (str(status),), comment)
    is_plain = name.isprintable() and name[0] not in "# " and not _GLOB.search(name)
    is_plain = is_plain and parse_rule(format_rule(rule)) == rule
    return replace(rule, is_quoted=not is_plain)


def _is_certain(faults: Iterable[Divergence]) -> bool:
    """Whether some op is known to be at fault. Suspects and rejected inputs do not count."""
    return any(fault.confirmed and fault.op != "Placeholder" for fault in faults)


def _fits_old_comment(ops: Collection[str], result: Result, was_searched: bool) -> bool:
    """Version 0.1 noted only the first op at fault, or the unsupported ops. No others can count."""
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


def _read(path: Path) -> str:
    check_exists(path, UsageError)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the known failures: {describe(error)}") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{shown(path)}: the limit for known failures is {MAX_BYTES >> 20} MiB.")
    if "\0" in (text := decode_text(data)):
        raise UsageError(
            f"{shown(path)} is binary, or UTF-16 without a byte order mark. Save it as UTF-8."
        )
    return text


def _nearest(word: str, known: Iterable[str]) -> str:
    return next(iter(difflib.get_close_matches(word, known, n=1)), "")


def _matches(word: str, globs: Sequence[str]) -> bool:
    return not globs or any(fnmatchcase(word, glob) for glob in globs)


def _split_at_commas(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(","))


def _normalised(name: str) -> str:
    """A fixture's name, from its folder's path as a shell on any system completes it."""
    # Under an ASCII locale, a folder's name arrives as escaped UTF-8 bytes.
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", name).replace("\\", "/").rstrip("/").removeprefix("./")
