"""The scoreboard of an op suite's replay: totals for each runtime, ops by runtime, and failures.

A case has an *outcome* on each runtime. An op has a *verdict* on each runtime, which is the worst
outcome of its cases. A *finding* is the cases of one op that failed in one way on one runtime.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from persistor.reports.conditions import FailureGroup, grouped
from persistor.reports.matrix import Row, count_cell, matrix, runtime_table
from persistor.reports.tables import Cell, Table, as_text, code
from persistor.reports.wording import Outcome, outcome_of
from persistor.results import Result
from persistor.suite.labels import Label

OUTCOMES: Mapping[str, str] = {
    Outcome.FAILED: "wrong",
    Outcome.NAN_ONLY: "NaN only",
    Outcome.ORDER_ONLY: "order only",
    Outcome.ROUNDING: "rounding",
    Outcome.ERROR: "error",
    Outcome.UNSUPPORTED: "unsupported",
    Outcome.SKIPPED: "skipped",
    Outcome.PASSED: "passed",
    Outcome.FOLDED: "folded",
}
"""The outcomes of a case, from worst to best, with the words that are shown for them."""
FAILURES: Mapping[str, str] = {
    Outcome.FAILED: "Wrong values",
    Outcome.NAN_ONLY: "Differences in NaN handling alone",
    Outcome.ORDER_ONLY: "Differences in an order that TensorFlow leaves open",
    Outcome.ROUNDING: "Differences that rounding explains",
    Outcome.ERROR: "Errors",
    Outcome.UNSUPPORTED: "Unsupported",
}
"""The outcomes that count as failures, each with its heading in a report."""
_PARTLY_UNSUPPORTED = "partial"
VERDICTS: Mapping[str, str] = {
    Outcome.PASSED: "wholly right",
    Outcome.FAILED: "wrong value",
    Outcome.NAN_ONLY: "NaN only",
    Outcome.ORDER_ONLY: "order only",
    Outcome.ROUNDING: "rounding",
    Outcome.ERROR: "error",
    _PARTLY_UNSUPPORTED: "partly unsupported",
    Outcome.UNSUPPORTED: "unsupported",
    Outcome.SKIPPED: "skipped",
    Outcome.FOLDED: "folded",
}
"""Maps an op's overall result on a runtime to the words that a report shows."""

# A run goes through these stages in order, so a case that stopped at one never reached the next.
_STOPPED_EARLY = (Outcome.SKIPPED, Outcome.UNSUPPORTED, Outcome.ERROR)
_FINDINGS_SHOWN = 100

CaseResults = tuple[Result | None, ...]
"""One test case's result on each runtime, or None where the case did not run."""


@dataclass(frozen=True)
class ScoreboardFinding:
    outcome: str
    op: str
    runtime: str
    count: int
    groups: tuple[FailureGroup, ...]

    @property
    def text(self) -> str:
        return "; ".join(group.text for group in self.groups)


@dataclass(frozen=True)
class Scoreboard:
    runtimes: tuple[str, ...]
    case_totals: Mapping[str, Counter[str]]
    """For each runtime, the number of cases with each outcome."""
    op_totals: Mapping[str, Counter[str]]
    """For each runtime, the number of ops with each overall result, such as `passed`."""
    ops: Mapping[str, Mapping[str, CaseResults]]
    """Maps an op type to the results of its test cases by fixture name. The worst op is first."""
    findings: tuple[ScoreboardFinding, ...]
    """The failures, grouped by outcome, op and runtime. Wrong values come first."""

    def totals_tables(self) -> list[Table]:
        return [
            totals_table("cases", self.case_totals, OUTCOMES),
            totals_table("ops, by their worst case", self.op_totals, VERDICTS),
        ]


def scoreboard(results: Iterable[Result], labels: Mapping[str, Label]) -> Scoreboard:
    """Counts passed and failed tests by op and runtime, for the fixtures named in `labels`."""
    cells = {(r.name, r.runtime or ""): r for r in results if is_scored(r, labels)}
    runtimes = tuple(dict.fromkeys(runtime for _, runtime in cells))
    ops: dict[str, dict[str, CaseResults]] = defaultdict(dict)
    for name in dict.fromkeys(name for name, _ in cells):
        ops[labels[name].op][name] = tuple(cells.get((name, runtime)) for runtime in runtimes)
    case_totals: dict[str, Counter[str]] = {runtime: Counter() for runtime in runtimes}
    op_totals: dict[str, Counter[str]] = {runtime: Counter() for runtime in runtimes}
    findings: list[ScoreboardFinding] = []
    rank = {}
    for op in sorted(ops):
        counts = outcome_counts(ops[op].values())
        rank[op] = [-sum(outcome in own for own in counts) for outcome in FAILURES]
        for column, (runtime, own) in enumerate(zip(runtimes, counts, strict=True)):
            if own:
                case_totals[runtime].update(own)
                op_totals[runtime][verdict(own)] += 1
                ran = [result for row in ops[op].values() if (result := row[column])]
                findings += _findings(op, runtime, ran, labels)
    findings.sort(key=lambda finding: list(FAILURES).index(finding.outcome))
    worst_first = {op: ops[op] for op in sorted(rank, key=rank.__getitem__)}
    return Scoreboard(runtimes, case_totals, op_totals, worst_first, tuple(findings))


def is_scored(result: Result, labels: Mapping[str, Label]) -> bool:
    return result.runtime is not None and result.name in labels


def outcome_counts(cases: Iterable[CaseResults]) -> list[dict[str, int]]:
    """Returns one dict per runtime, which maps each outcome to a number of cases, worst first."""
    columns = (Counter[str](map(outcome_of, filter(None, own))) for own in zip(*cases, strict=True))
    return [{key: counts[key] for key in OUTCOMES if key in counts} for counts in columns]


def verdict(counts: Mapping[str, int]) -> str:
    """Returns an op's overall result: the worst outcome in `counts`, or `partial`.

    `partial` means that some of the op's cases pass and the others are unsupported.
    """
    worst = next(outcome for outcome in OUTCOMES if outcome in counts)
    is_partial = worst == Outcome.UNSUPPORTED and Outcome.PASSED in counts
    return _PARTLY_UNSUPPORTED if is_partial else worst


def _findings(
    op: str, runtime: str, results: Sequence[Result], labels: Mapping[str, Label]
) -> Iterator[ScoreboardFinding]:
    by_outcome: dict[Outcome, dict[str, Label]] = defaultdict(dict)
    for result in results:
        by_outcome[outcome_of(result)][result.name] = labels[result.name]

    def cases(outcomes: Iterable[Outcome]) -> list[Label]:
        return [label for key in sorted(outcomes) for label in by_outcome.get(key, {}).values()]

    for outcome, failing in by_outcome.items():
        if outcome in FAILURES:
            # A case that stopped at an earlier stage is no evidence for or against a condition.
            stage = _STOPPED_EARLY.index(outcome) if outcome in _STOPPED_EARLY else None
            untried = _STOPPED_EARLY[:stage]
            others = by_outcome.keys() - {*untried, outcome}
            groups = grouped(failing, cases(others), cases(untried))
            yield ScoreboardFinding(outcome, op, runtime, len(failing), tuple(groups))


def totals_table(title: str, totals: Mapping[str, Counter[str]], words: Mapping[str, str]) -> Table:
    """Returns a table of counts with a row per runtime. A rare outcome with no count is omitted."""
    always = (Outcome.PASSED, Outcome.FAILED, Outcome.UNSUPPORTED)
    keys = [
        key
        for key in dict.fromkeys([Outcome.PASSED, *words])
        if key in always or any(counts[key] for counts in totals.values())
    ]
    rows: list[list[Cell]] = [
        [code(runtime), f"{counts.total():,}", *(count_cell(counts[key], key) for key in keys)]
        for runtime, counts in totals.items()
    ]
    return Table((title, "all", *(words[key] for key in keys)), rows, style="matrix totals")


def runtimes_text(
    results: Sequence[Result], labels: Mapping[str, Label], *, most: int | None = None
) -> str:
    """Returns terminal tables that compare the runtimes. Fixtures in `labels` are grouped by op.

    A table with more than `most` rows is shortened.
    """
    tables = []
    if (others := matrix(r for r in results if not is_scored(r, labels))).runtimes:
        tables += [others.fixture_table(most, {}), others.op_table(most), others.totals_table()]
    if (board := scoreboard(results, labels)).ops:
        findings = _finding_tables(board, None if most is None else _FINDINGS_SHOWN)
        tables += [_op_table(board, most), *findings, *board.totals_tables()]
    return as_text(tables)


def _op_table(board: Scoreboard, most: int | None) -> Table:
    rows = []
    for op, cases in board.ops.items():
        counts = outcome_counts(cases.values())
        all_passed = all(own and verdict(own) == Outcome.PASSED for own in counts)
        rows.append(Row([code(op), *map(_worst_outcome_text, counts)], all_passed))
    return runtime_table("op", board.runtimes, rows, most)


def _worst_outcome_text(counts: Mapping[str, int]) -> str:
    """Returns how many cases have the worst outcome in `counts`, such as `3/37 wrong`."""
    if not counts:
        return "-"
    worst = next(iter(counts))
    return f"{counts[worst]:,}/{sum(counts.values()):,} {OUTCOMES[worst]}"


def _finding_tables(board: Scoreboard, most: int | None) -> Iterator[Table]:
    for outcome, heading in FAILURES.items():
        rows: list[list[Cell]] = [
            [code(finding.op), code(finding.runtime), f"{finding.count:,}", code(finding.text)]
            for finding in board.findings
            if finding.outcome == outcome
        ]
        if rows:
            hidden = len(rows) - len(rows[:most])
            note = f"{hidden:,} more; -v lists them" if hidden else ""
            yield Table((), rows[:most], f"{heading}:", note)
