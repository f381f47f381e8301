"""`replay --write-expect`: brings a known-failures file up to date with a run's results."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from persistor.atomic import locked
from persistor.errors import UsageError
from persistor.files import encode_like, read_named_text, shown, write_atomically
from persistor.fixtures.ownership import check_output_file
from persistor.jobs.known_failures import (
    FAILURES,
    MAX_BYTES,
    NEWLINE,
    NO_OP,
    FailureLine,
    FailureRule,
    KnownFailures,
    Scope,
    did_not_start,
    format_rule,
    own_rule,
)
from persistor.results import Result, ResultKey, Status

_HEADER = "# Known failures, kept up to date by `persistor replay --write-expect`."


def check_updatable(path: Path, expect: Path | None, scope: Scope) -> None:
    """Raises unless `--write-expect` may write `path`: it is new, empty or a known-failures file.

    A file counts as one if it has the header. A file written by hand counts if `--expect` names it
    too and at least half of its lines match a fixture.
    """
    if path == Path("-") or (path.exists() and not path.is_file()):
        raise UsageError(f"--write-expect: {shown(path)} is not a file. Pass a file's path.")
    check_output_file(path, None, "--write-expect")
    text = read_named_text(path, MAX_BYTES) if path.exists() else ""
    if not text.strip():
        return
    has_header = _HEADER in map(str.strip, NEWLINE.split(text))
    if has_header or (expect is not None and path.samefile(expect)):
        lines = KnownFailures(text, shown(path), scope).lines
        matching = sum(bool(line.fixtures) or line.has_others for line in lines)
        if has_header or 2 * matching >= len(lines):
            return
    raise UsageError(
        f"--write-expect: {shown(path)} does not look like a known-failures file, so it was not "
        "changed. Pass another file. If this file does list known failures, add this line to "
        f"it:\n{_HEADER}"
    )


@dataclass(frozen=True)
class FileUpdate:
    """The numbers of lines that `--write-expect` changed."""

    added: int
    removed: int
    rewritten: int
    """The number of lines that were kept but edited, to narrow their ops or to remove secrets."""
    not_started: int
    """The number of failures that were not listed, because their runtime does not start."""


def update_known_failures(path: Path, results: Sequence[Result], scope: Scope) -> FileUpdate:
    """Removes the lines that this run shows to be wrong, and adds the failures that are missing."""
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    # Another run may be updating the file. A lock on the folder leaves no lock file behind.
    with locked(path.resolve().parent, exclusive=True):
        old = read_named_text(path, MAX_BYTES) if path.exists() else ""
        lines, update = _updated(old if old.strip() else _HEADER, shown(path), results, scope)
        newline = next(iter(NEWLINE.findall(old)), "\n")
        is_first_write = not old.strip() and not update.not_started
        if is_first_write or update.added or update.removed or update.rewritten:
            text = "".join(line + newline for line in lines)
            write_atomically(path, encode_like(text, path.read_bytes() if old else b""))
    return update


def _updated(
    text: str, file: str, results: Sequence[Result], scope: Scope
) -> tuple[list[str], FileUpdate]:
    """Returns the known-failures file's new lines after this run, and counts of the changes."""
    known = KnownFailures(text, file, scope)
    results = [result for result in results if not result.outside_claims]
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
        for number, old in enumerate(NEWLINE.split(text.rstrip("\r\n")), 1)
        for new in (map(format_rule, rewritten[number]) if number in rewritten else [old])
    ]
    left = KnownFailures("\n".join(kept), file, scope)
    missing = [result for result in failures if not left.excuse(result)]
    added = [format_rule(rule) for r in missing for rule in _rules_for(r, comments.get(r.key, ""))]
    counts = len(added), len(outdated), len(rewritten) - len(outdated)
    return [*kept, *added], FileUpdate(*counts, not_started=sum(map(did_not_start, results)))


def _ops_still_at_fault(line: FailureLine, result: Result) -> tuple[str, ...]:
    """Returns the line's ops that still fail. A fixed op left on the line could hide a new bug."""
    if not (result.status is Status.FAILED or result.searched_all_ops):
        return line.rule.ops  # The runtime stopped at one op, so nothing is known of the others.
    names = [op.op for op in result.faulty_ops if line.rule.allows_status(op.status)] or [NO_OP]
    return tuple(glob for glob in line.rule.ops if any(fnmatchcase(name, glob) for name in names))


def _rules_for(result: Result, comment: str) -> list[FailureRule]:
    """Returns rules that match exactly this failure: one for each status among its ops at fault."""
    ops: dict[Status, dict[str, None]] = defaultdict(dict)
    for fault in result.faulty_ops:
        # A runtime may give any text as an op's name. In a glob, `?` stands for one character.
        ops[fault.status][re.sub(r"[^\w.:>-]", "?", fault.op, flags=re.ASCII) or "*"] = None
    return [
        own_rule(result.name, result.runtime or "", status, tuple(names), comment)
        for status, names in (ops or {result.status: {NO_OP: None}}).items()
    ]
