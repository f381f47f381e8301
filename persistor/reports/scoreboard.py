"""The scoreboard of an op suite's replay: totals for each runtime, ops by runtime, and failures.

A case has an *outcome* on each runtime. An op has a *verdict* on each runtime, which is the worst
outcome of its cases. A *finding* is the cases of one op that failed in one way on one runtime.
"""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from persistor.errors import listed
from persistor.reports.conditions import FailureGroup, grouped, untried
from persistor.reports.matrix import Row, count_cell, runtime_table
from persistor.reports.shared_failures import SharedFailure, other_ops_at_fault, shared_failures
from persistor.reports.tables import SEE_VERBOSE, Cell, Span, Table, code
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
    Outcome.KERNEL: "kernel behaviour",
    Outcome.SKIPPED: "skipped",
    Outcome.PASSED: "passed",
    Outcome.FOLDED: "folded",
    Outcome.UNCLAIMED: "outside claims",
}
"""The outcomes of a case, from worst to best, with the words that are shown for them."""
FAILURES: Mapping[Outcome, str] = {
    Outcome.FAILED: "Wrong values",
    Outcome.NAN_ONLY: "Differences in NaN handling alone",
    Outcome.ORDER_ONLY: "Differences in an order that TensorFlow leaves open",
    Outcome.ROUNDING: "Differences that rounding explains",
    Outcome.ERROR: "Errors",
    Outcome.UNSUPPORTED: "Unsupported",
    Outcome.KERNEL: "Differences where only TensorFlow's kernel decides",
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
    Outcome.KERNEL: "kernel behaviour",
    Outcome.UNCLAIMED: "outside claims",
}
"""Maps an op's overall result on a runtime to the words that a report shows."""

# How much one case counts towards its op's rank. Unsupported cases only break a tie.
_WEIGHTS: Mapping[str, float] = {
    Outcome.FAILED: 1.0,
    Outcome.ERROR: 0.5,
    Outcome.NAN_ONLY: 0.1,
    Outcome.ORDER_ONLY: 0.05,
    Outcome.ROUNDING: 0.05,
}
# A share counts this many more cases, so that 12 failures of 12 rank above 1 of 1.
_EXTRA_CASES = 2
_APART = (Outcome.KERNEL, Outcome.UNCLAIMED)
# These outcomes get a third of the rows, so that wrong values and errors stand out.
_LESSER = (Outcome.NAN_ONLY, Outcome.ORDER_ONLY, Outcome.ROUNDING, Outcome.UNSUPPORTED, *_APART)
_OPS_IN_A_ROW, _WIDEST_TEXT = 3, 80

CaseResults = tuple[Result | None, ...]
"""One test case's result on each runtime, or None where the case did not run."""


@dataclass(frozen=True)
class ScoreboardFinding:
    outcome: Outcome
    op: str
    runtime: str
    count: int
    total: int
    """The number of the op's cases within the runtime's claims."""
    groups: tuple[FailureGroup, ...]
    caused_by: tuple[str, ...] = ()
    """The ops at fault, if each of these cases fails at another op than the one that it tests."""

    @property
    def text(self) -> str:
        cause = f"caused by {listed(self.caused_by, _OPS_IN_A_ROW)}: " if self.caused_by else ""
        return cause + "; ".join(group.text for group in self.groups)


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
    """The failures by outcome, op and runtime. Wrong values and the worst ops come first."""
    shared: tuple[SharedFailure, ...]

    def totals_tables(self) -> list[Table]:
        return [
            totals_table("cases", self.case_totals, OUTCOMES),
            totals_table("ops, by their worst case", self.op_totals, VERDICTS),
        ]

    def op_table(self, most: int | None) -> Table:
        rows = []
        for op, cases in self.ops.items():
            counts = outcome_counts(cases.values())
            all_passed = all(own and verdict(own) == Outcome.PASSED for own in counts)
            rows.append(Row([code(op), *map(_worst_outcome_text, counts)], all_passed))
        return runtime_table("op", self.runtimes, rows, most).shortened(most)

    def failure_tables(self, most: int | None, remedy: str = SEE_VERBOSE) -> Iterator[Table]:
        """Yields a table of ops for each outcome, and what they share, with up to `most` rows."""

        def row(found: ScoreboardFinding) -> list[Cell]:
            text = (
                textwrap.shorten(found.text, _WIDEST_TEXT, placeholder=" ...")
                if most
                else found.text
            )
            return [
                code(found.op),
                *self._on(found.runtime),
                f"{found.count:,} of {found.total:,}",
                code(text),
            ]

        for outcome, title in FAILURES.items():
            rows = [row(found) for found in self.findings if found.outcome == outcome]
            by_op = Table(("Op", *self._on(), "Cases", "Which cases"), rows, f"{title}:")
            shared = replace(self.shared_table([outcome]), title=f"{title}, by what ops share:")
            limit = most // 3 if most and outcome in _LESSER else most
            yield from (table.shortened(limit, remedy) for table in (by_op, shared) if table.rows)

    def shared_table(self, outcomes: Collection[Outcome] = tuple(FAILURES)) -> Table:
        rows: list[list[Cell]] = [
            [
                Span(f"{one.count:,} {OUTCOMES[one.outcome]}", style=one.outcome),
                *self._on(one.runtime),
                Span(listed(one.ops, _OPS_IN_A_ROW), is_code=True, tooltip=", ".join(one.ops)),
                code(": ".join(filter(None, [one.condition, one.symptom]))),
            ]
            for one in self.shared
            if one.outcome in outcomes
        ]
        return Table(("Cases", *self._on(), "Ops", "What they share"), rows)

    def _on(self, runtime: str = "") -> list[str | Span]:
        """Returns the cell or heading of the runtime's column. A single runtime needs none."""
        return [code(runtime) if runtime else "Runtime"] if len(self.runtimes) > 1 else []


def scoreboard(results: Iterable[Result], labels: Mapping[str, Label]) -> Scoreboard:
    """Counts passed and failed tests by op and runtime, for the fixtures named in `labels`."""
    cells = {(r.name, r.runtime or ""): r for r in results if is_scored(r, labels)}
    runtimes = tuple(dict.fromkeys(runtime for _, runtime in cells))
    ops: dict[str, dict[str, CaseResults]] = defaultdict(dict)
    for name in dict.fromkeys(name for name, _ in cells):
        ops[labels[name].op][name] = tuple(cells.get((name, runtime)) for runtime in runtimes)
    counts = {op: outcome_counts(cases.values()) for op, cases in ops.items()}
    case_totals, op_totals, findings, shared = {}, {}, list[ScoreboardFinding](), []
    for column, runtime in enumerate(runtimes):
        own = [(result, labels[name]) for (name, on), result in cells.items() if on == runtime]
        case_totals[runtime] = Counter[str](counted_as(result) for result, _ in own)
        op_totals[runtime] = Counter(verdict(row[column]) for row in counts.values() if row[column])
        by_outcome = defaultdict(list)
        for result, label in own:
            by_outcome[outcome_of(result)].append((result, label))
        findings += _findings(runtime, own)
        shared += [one for key in FAILURES for one in shared_failures(runtime, by_outcome, key)]
    order = list(FAILURES)
    findings.sort(key=lambda f: (order.index(f.outcome), -f.count / (f.total + _EXTRA_CASES), f.op))
    shared.sort(key=lambda one: (order.index(one.outcome), -one.count))
    ranked = {op: ops[op] for op in sorted(ops, key=lambda op: (severity(counts[op]), op))}
    return Scoreboard(runtimes, case_totals, op_totals, ranked, tuple(findings), tuple(shared))


def severity(counts: Iterable[Mapping[str, int]]) -> tuple[float, float]:
    """Returns a key that sorts the worst op first, from the op's outcomes on each runtime."""
    broken = lacking = 0.0
    for own in counts:
        total = claimed(own) + _EXTRA_CASES
        broken += sum(weight * own.get(key, 0) for key, weight in _WEIGHTS.items()) / total
        lacking += own.get(Outcome.UNSUPPORTED, 0) / total
    return -broken, -lacking


def claimed(counts: Mapping[str, int]) -> int:
    return sum(counts.values()) - counts.get(Outcome.UNCLAIMED, 0)


def counted_as(result: Result) -> Outcome:
    """Returns the column of the totals. A case about a kernel is apart, even if it passes."""
    is_apart = result.is_kernel_behaviour and not result.outside_claims
    return Outcome.KERNEL if is_apart else outcome_of(result)


def is_scored(result: Result, labels: Mapping[str, Label]) -> bool:
    return result.runtime is not None and result.name in labels


def outcome_counts(cases: Iterable[CaseResults]) -> list[dict[str, int]]:
    """Returns one dict per runtime, which maps each outcome to a number of cases, worst first."""
    columns = (Counter[str](map(outcome_of, filter(None, own))) for own in zip(*cases, strict=True))
    return [{key: counts[key] for key in OUTCOMES if key in counts} for counts in columns]


def worst_outcome(counts: Mapping[str, int]) -> str:
    """Returns the worst outcome. Cases that are counted apart matter only if there is no other."""
    present = [outcome for outcome in OUTCOMES if outcome in counts]
    return next((outcome for outcome in present if outcome not in _APART), present[0])


def verdict(counts: Mapping[str, int]) -> str:
    """Returns an op's overall result: the worst outcome in `counts`, or `partial`.

    `partial` means that some of the op's cases pass and the others are unsupported.
    """
    worst = worst_outcome(counts)
    is_partial = worst == Outcome.UNSUPPORTED and Outcome.PASSED in counts
    return _PARTLY_UNSUPPORTED if is_partial else worst


def _findings(runtime: str, results: Iterable[tuple[Result, Label]]) -> Iterator[ScoreboardFinding]:
    ops: dict[str, dict[Outcome, dict[str, Label]]] = defaultdict(lambda: defaultdict(dict))
    at_fault = {}
    for result, label in results:
        if not result.outside_claims:
            at_fault[result.name] = other_ops_at_fault(result, label)
            ops[label.op][outcome_of(result)][result.name] = label
    for op, by_outcome in ops.items():
        cases = [(key, label) for key, own in by_outcome.items() for label in own.values()]
        for outcome in by_outcome.keys() & FAILURES.keys():
            # A case that stopped at an earlier stage is no evidence for or against a condition.
            early = untried(outcome)
            others = [label for key, label in cases if key != outcome and key not in early]
            unknown = [label for key, label in cases if key in early]
            groups = tuple(grouped(failing := by_outcome[outcome], others, unknown))
            blamed = [at_fault[name] for name in failing]
            caused_by = tuple(sorted(set[str]().union(*blamed))) if all(blamed) else ()
            yield ScoreboardFinding(
                outcome, op, runtime, len(failing), len(cases), groups, caused_by
            )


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


def _worst_outcome_text(counts: Mapping[str, int]) -> str:
    """Returns how many cases have the worst outcome in `counts`, such as `3/37 wrong`."""
    if not counts:
        return "-"
    worst = worst_outcome(counts)
    return f"{counts[worst]:,}/{claimed(counts) or counts[worst]:,} {OUTCOMES[worst]}"
