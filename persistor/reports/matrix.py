"""Results on several runtimes side by side: by fixture, and by op type."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from persistor.divergence.blame import faults_of
from persistor.reports.tables import aligned
from persistor.reports.terminal import printable
from persistor.reports.wording import worded
from persistor.results import Result, Status

OUTCOMES = ("passed", "folded", "failed", "unsupported", "error", "skipped")
UNTESTED = "untested"
"""For an op in a fixture that went wrong at another op, or at none that is known."""

_WORST_LAST = (Status.UNSUPPORTED, Status.ERROR, Status.FAILED)
# One long cell should not push every other row off the screen.
_WIDEST_COLUMN = 56


@dataclass(frozen=True)
class Matrix:
    """Rows hold a cell for each runtime, in the order of `runtimes`."""

    runtimes: tuple[str, ...]
    totals: tuple[Mapping[str, int], ...]
    """The count of fixtures by outcome."""
    by_fixture: Mapping[str, tuple[Result | None, ...]]
    by_op: Mapping[str, tuple[Mapping[str, int], ...]]
    """For each op type, the count of the fixtures that hold it, by what they say about it."""


def outcome(result: Result) -> str:
    """The status, with a pass in which the runtime computed nothing set apart as `folded`."""
    return "folded" if result.status is Status.PASSED and result.folded else str(result.status)


def matrix(results: Iterable[Result]) -> Matrix:
    """Of the results that name a runtime. With none, `runtimes` is empty."""
    cells = {(result.name, result.runtime): result for result in map(worded, results) if result.runtime}
    runtimes = tuple(dict.fromkeys(runtime for _, runtime in cells))
    by_fixture = {name: tuple(cells.get((name, r)) for r in runtimes) for name, _ in cells}
    totals: list[Counter[str]] = [Counter() for _ in runtimes]
    by_op: dict[str, list[Counter[str]]] = defaultdict(lambda: [Counter() for _ in runtimes])
    for row in by_fixture.values():
        # A crashed worker names no ops, but the same fixture on another runtime does.
        ops = {op for result in row if result for op in result.ops}
        for column, result in enumerate(row):
            if result is not None:
                totals[column][outcome(result)] += 1
                for op, word in _by_op(result, ops).items():
                    by_op[op][column][word] += 1
    return Matrix(
        runtimes,
        tuple(map(_in_order, totals)),
        by_fixture,
        {op: tuple(map(_in_order, by_op[op])) for op in sorted(by_op)},
    )


def cell_text(result: Result | None) -> str:
    """Such as `passed`, `failed: LRN`, or for a suspicion `failed: LRN?`."""
    if result is None:
        return "-"
    divergences = result.divergences or filter(None, [result.first_divergence])
    suspected = set(blamed(result)) - {d.op for d in divergences if d.confirmed is not False}
    suspected -= set(result.unsupported_ops)
    names = [f"{op}?" if op in suspected else op for op in sorted(blamed(result))]
    ops = f": {', '.join(names)}" if names else ""
    expected = " (expected)" if result.expected_failure else ""
    return f"{outcome(result)}{ops}{expected}"


def tally_text(counts: Mapping[str, int]) -> str:
    """Such as `3 passed, 1 failed`."""
    return ", ".join(f"{count:,} {word}" for word, count in counts.items()) or "-"


def matrix_text(table: Matrix, *, most: int | None = None) -> str:
    """Both matrices and the totals. One of over `most` rows leaves out those that all passed."""
    fixtures = [
        ([name, *map(cell_text, row)], all(r and outcome(r) == "passed" for r in row))
        for name, row in table.by_fixture.items()
    ]
    ops = [
        ([op, *map(tally_text, row)], all(set(counts) - {UNTESTED} == {"passed"} for counts in row))
        for op, row in table.by_op.items()
    ]
    totals = [
        [runtime, *(f"{counts.get(word, 0):,}" for word in OUTCOMES)]
        for runtime, counts in zip(table.runtimes, table.totals, strict=True)
    ]
    parts = [
        _abridged(["fixture", *table.runtimes], fixtures, most),
        _abridged(["op", *table.runtimes], ops, most),
        table_text([["runtime", *OUTCOMES], *totals]),
    ]
    return "\n\n".join(parts)


def blamed(result: Result) -> dict[str, Status]:
    """The op types at fault, each with the worst that the runtime makes of it."""
    faults = faults_of(result)
    return {
        fault.op: status for status in _WORST_LAST for fault in faults if fault.status is status
    }


def _by_op(result: Result, ops: set[str]) -> dict[str, str]:
    """What a result says about each op of its graph."""
    at_fault = {op: str(status) for op, status in blamed(result).items()}
    gave_no_values = result.status in (Status.ERROR, Status.UNSUPPORTED)
    is_spared = at_fault or (gave_no_values and len(ops) > 1)
    return dict.fromkeys(ops, UNTESTED if is_spared else outcome(result)) | at_fault


def _in_order(counts: Counter[str]) -> dict[str, int]:
    return {word: counts[word] for word in (*OUTCOMES, UNTESTED) if counts[word]}


def _abridged(head: list[str], rows: list[tuple[list[str], bool]], most: int | None) -> str:
    is_short = most is None or len(rows) <= most
    shown = [row for row, all_passed in rows if is_short or not all_passed]
    hidden = len(rows) - len(shown)
    note = f"\n({hidden:,} more passed on every runtime; -v lists them)" if hidden else ""
    return table_text([head, *shown]) + note


def table_text(rows: Sequence[Sequence[str]]) -> str:
    safe = [[printable(cell).replace("\n", r"\n") for cell in row] for row in rows]
    return "\n".join(aligned(safe, _WIDEST_COLUMN))
