"""A suite's replay as plain values: totals by runtime, ops by runtime, and grouped failures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from persistor.reports.conditions import Group, grouped
from persistor.results import Result, Status, TensorResult
from persistor.suite.labels import Label

OUTCOMES = {
    "failed": "wrong",
    "nan": "NaN only",
    "order": "order only",
    "rounding": "rounding",
    "error": "error",
    "unsupported": "unsupported",
    "skipped": "skipped",
    "passed": "passed",
    "folded": "folded",
}
"""What can come of a case, the worst first, each with the word that is shown for it."""
FAILURES = {
    "failed": "Wrong values",
    "nan": "Differences in NaN handling alone",
    "order": "Differences in an order that TensorFlow leaves open",
    "rounding": "Differences that rounding explains",
    "error": "Errors",
    "unsupported": "Unsupported",
}
"""The outcomes that are grouped by condition, each with its heading."""
VERDICTS = {
    "passed": "wholly right",
    "failed": "wrong value",
    "nan": "NaN only",
    "order": "order only",
    "rounding": "rounding",
    "error": "error",
    "partial": "partly unsupported",
    "unsupported": "unsupported",
    "skipped": "skipped",
    "folded": "folded",
}
"""What can be said of an op on a runtime, each with its words. The worst of its cases decides."""

# Cases that say nothing for or against a condition, by the outcome that it describes.
_UNTRIED = {"unsupported": {"skipped"}, "error": {"skipped", "unsupported"}}
_GAVE_NO_VALUES = {"skipped", "unsupported", "error"}

Row = tuple[Result | None, ...]
"""A case's result on each runtime."""


@dataclass(frozen=True)
class Finding:
    """The cases of one op that have one kind of failure on one runtime."""

    outcome: str
    op: str
    runtime: str
    count: int
    groups: tuple[Group, ...]

    @property
    def text(self) -> str:
        return "; ".join(group.text for group in self.groups)


@dataclass(frozen=True)
class Scoreboard:
    runtimes: tuple[str, ...]
    case_totals: Mapping[str, Mapping[str, int]]
    """For each runtime, the count of cases by outcome."""
    op_totals: Mapping[str, Mapping[str, int]]
    """For each runtime, the count of ops by verdict."""
    ops: Mapping[str, Mapping[str, Row]]
    """The worst op first, each with its cases by their fixtures' names."""
    findings: tuple[Finding, ...]
    """In the order of FAILURES, and then by op."""


def scoreboard(results: Iterable[Result], labels: Mapping[str, Label]) -> Scoreboard:
    """Of the results that `is_scored` takes."""
    cells = {(r.name, r.runtime or ""): r for r in results if is_scored(r, labels)}
    runtimes = tuple(dict.fromkeys(runtime for _, runtime in cells))
    ops: dict[str, dict[str, Row]] = defaultdict(dict)
    for name in dict.fromkeys(name for name, _ in cells):
        ops[labels[name].op][name] = tuple(cells.get((name, runtime)) for runtime in runtimes)
    case_totals: dict[str, Counter[str]] = {runtime: Counter() for runtime in runtimes}
    op_totals: dict[str, Counter[str]] = {runtime: Counter() for runtime in runtimes}
    findings: list[Finding] = []
    faults = {}
    for op in sorted(ops):
        counts = tallies(ops[op].values())
        faults[op] = [-sum(outcome in own for own in counts) for outcome in FAILURES]
        for column, (runtime, own) in enumerate(zip(runtimes, counts, strict=True)):
            if own:
                case_totals[runtime].update(own)
                op_totals[runtime][verdict(own)] += 1
                ran = [result for row in ops[op].values() if (result := row[column])]
                findings += _findings(op, runtime, ran, labels)
    return Scoreboard(
        runtimes,
        {runtime: _in_order(counts, OUTCOMES) for runtime, counts in case_totals.items()},
        {runtime: _in_order(counts, VERDICTS) for runtime, counts in op_totals.items()},
        {op: ops[op] for op in sorted(faults, key=faults.__getitem__)},
        tuple(sorted(findings, key=lambda finding: list(FAILURES).index(finding.outcome))),
    )


def is_scored(result: Result, labels: Mapping[str, Label]) -> bool:
    return result.runtime is not None and result.name in labels


def outcome_of(result: Result) -> str:
    """A key of OUTCOMES. It is what the runtime did, whatever `--expect` says of it."""
    if result.status is Status.PASSED or result.unexpected_pass:
        return "folded" if result.folded else "passed"
    return failure_kind(result) if result.status is Status.FAILED else result.status.value


def failure_kind(found: Result | TensorResult) -> str:
    """A key of OUTCOMES, for values that differ."""
    kinds = {"rounding": found.rounding, "order": found.open_order, "nan": found.nan_only}
    return next((kind for kind, holds in kinds.items() if holds), "failed")


def tallies(rows: Iterable[Row]) -> list[dict[str, int]]:
    """For each runtime, the count of these cases by outcome, the worst first."""
    columns = zip(*rows, strict=True)
    return [_in_order(Counter(map(outcome_of, filter(None, own))), OUTCOMES) for own in columns]


def verdict(counts: Mapping[str, int]) -> str:
    """A key of VERDICTS, for cases with these outcomes."""
    worst = next(outcome for outcome in OUTCOMES if outcome in counts)
    return "partial" if worst == "unsupported" and "passed" in counts else worst


def totals_table(
    totals: Mapping[str, Mapping[str, int]], words: Mapping[str, str]
) -> dict[str, list[int]]:
    """The columns that are worth showing, by their keys in `words`: a count for each runtime."""
    keys = dict.fromkeys(["passed", *words])
    columns = {key: [counts.get(key, 0) for counts in totals.values()] for key in keys}
    always = ("passed", "failed", "unsupported")
    return {key: column for key, column in columns.items() if any(column) or key in always}


def _findings(
    op: str, runtime: str, results: Sequence[Result], labels: Mapping[str, Label]
) -> Iterator[Finding]:
    by_outcome: dict[str, dict[str, Label]] = defaultdict(dict)
    for result in results:
        by_outcome[outcome_of(result)][result.name] = labels[result.name]

    def cases(outcomes: Iterable[str]) -> list[Label]:
        return [label for key in sorted(outcomes) for label in by_outcome.get(key, {}).values()]

    for outcome, failing in by_outcome.items():
        if outcome in FAILURES:
            untried = _UNTRIED.get(outcome, _GAVE_NO_VALUES)
            others = by_outcome.keys() - untried - {outcome}
            groups = grouped(failing, cases(others), cases(untried))
            yield Finding(outcome, op, runtime, len(failing), tuple(groups))


def _in_order(counts: Mapping[str, int], keys: Iterable[str]) -> dict[str, int]:
    return {key: counts[key] for key in keys if key in counts}
