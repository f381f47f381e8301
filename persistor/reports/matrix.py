"""Results on several runtimes side by side: by fixture, by op type and in total."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from persistor.reports.tables import Cell, Span, Table, code
from persistor.results import Result, ResultKey, Status

_UNTESTED = "untested"
"""The outcome of an op whose fixture failed at another op, or at an unknown op."""
_OUTCOMES = ("passed", "folded", "failed", "unsupported", "error", "skipped")
_WORST_LAST = (Status.UNSUPPORTED, Status.ERROR, Status.FAILED)


@dataclass(frozen=True)
class Matrix:
    """Results on several runtimes. Every tuple has one item per runtime, ordered as `runtimes`."""

    runtimes: tuple[str, ...]
    totals: tuple[Counter[str], ...]
    """One Counter per runtime, which maps an outcome such as `passed` to a number of fixtures."""
    by_fixture: Mapping[str, tuple[Result | None, ...]]
    by_op: Mapping[str, tuple[Counter[str], ...]]
    """Maps an op type to one Counter per runtime, such as `{"passed": 3, "failed": 1}` fixtures."""

    def totals_table(self) -> Table:
        rows: list[list[Cell]] = [
            [code(runtime), *(count_cell(counts[word], word) for word in _OUTCOMES)]
            for runtime, counts in zip(self.runtimes, self.totals, strict=True)
        ]
        return Table(("runtime", *_OUTCOMES), rows, style="matrix")

    def fixture_table(self, most: int | None, anchors: Mapping[ResultKey, str]) -> Table:
        """Returns a table of fixtures by runtime. `anchors` has each result's HTML link target."""
        rows = [
            Row(
                [code(name), *(_result_cell(result, anchors) for result in row)],
                failures=_failures([Counter([_outcome(result)]) for result in row if result]),
                all_passed=all(result and _outcome(result) == "passed" for result in row),
            )
            for name, row in self.by_fixture.items()
        ]
        return runtime_table("fixture", self.runtimes, rows, most)

    def op_table(self, most: int | None) -> Table:
        rows = [
            Row(
                [code(op), *map(_counts_cell, row)],
                failures=_failures(row),
                all_passed=all(set(counts) - {_UNTESTED} == {"passed"} for counts in row),
            )
            for op, row in self.by_op.items()
        ]
        return runtime_table("op", self.runtimes, rows, most)


@dataclass(frozen=True)
class Row:
    cells: Sequence[Cell]
    all_passed: bool
    failures: tuple[int, ...] = ()


def matrix(results: Iterable[Result]) -> Matrix:
    """Arranges the results by fixture and runtime. Results that have no runtime are ignored."""
    cells = {(result.name, result.runtime): result for result in results if result.runtime}
    runtimes = tuple(dict.fromkeys(runtime for _, runtime in cells))
    by_fixture = {name: tuple(cells.get((name, r)) for r in runtimes) for name, _ in cells}
    totals: list[Counter[str]] = [Counter() for _ in runtimes]
    by_op: dict[str, list[Counter[str]]] = defaultdict(lambda: [Counter() for _ in runtimes])
    for row in by_fixture.values():
        # A crashed worker names no ops, but the same fixture on another runtime does.
        ops = {op for result in row if result for op in result.ops}
        for column, result in enumerate(row):
            if result is not None:
                totals[column][_outcome(result)] += 1
                for op, outcome in _outcomes_by_op(result, ops).items():
                    by_op[op][column][outcome] += 1
    return Matrix(runtimes, tuple(totals), by_fixture, {op: (*by_op[op],) for op in sorted(by_op)})


def runtime_table(
    subject: str, runtimes: Sequence[str], rows: Sequence[Row], most: int | None
) -> Table:
    """Returns a table with a column per runtime, and the rows with the most failures first.

    If there are more than `most` rows, those that passed on every runtime are left out.
    """
    is_short = most is None or len(rows) <= most
    worst_first = sorted(rows, key=lambda row: row.failures, reverse=True)
    shown = [row.cells for row in worst_first if is_short or not row.all_passed]
    hidden = len(rows) - len(shown)
    note = f"{hidden:,} more passed on every runtime; -v lists them" if hidden else ""
    return Table((subject, *map(code, runtimes)), shown, note=note, style="matrix")


def _failures(row: Sequence[Counter[str]]) -> tuple[int, ...]:
    """Returns a row's numbers of wrong values, errors and unsupported fixtures, in that order."""
    return tuple(sum(counts[status] for counts in row) for status in reversed(_WORST_LAST))


def count_cell(count: int, style: str) -> Span:
    return Span(f"{count:,}", style=style if count else "note")


def _outcome(result: Result) -> str:
    """Returns the status, or `folded` if the test passed with outputs folded into constants."""
    return "folded" if result.status is Status.PASSED and result.folded else result.status.value


def _worst_status_by_op(result: Result) -> dict[str, str]:
    faulty = result.faulty_ops
    return {op.op: status.value for status in _WORST_LAST for op in faulty if op.status is status}


def _outcomes_by_op(result: Result, ops: set[str]) -> dict[str, str]:
    """Maps each op type to its outcome. If some ops are at fault, the others are `untested`."""
    at_fault = _worst_status_by_op(result)
    gave_no_values = result.status in (Status.ERROR, Status.UNSUPPORTED)
    others_are_untested = at_fault or (gave_no_values and len(ops) > 1)
    return dict.fromkeys(ops, _UNTESTED if others_are_untested else _outcome(result)) | at_fault


def _result_cell(result: Result | None, anchors: Mapping[ResultKey, str]) -> Cell:
    """Returns a cell such as `passed`, `failed: LRN`, or `failed: LRN?` if LRN is a suspect."""
    if result is None:
        return "-"
    confirmed = {op.op for op in result.faulty_ops if op.confirmed}
    names = [op if op in confirmed else f"{op}?" for op in sorted(_worst_status_by_op(result))]
    text = _outcome(result) + (f": {', '.join(names)}" if names else "")
    style = "expected" if result.expected_failure else _outcome(result)
    text += " (expected)" if result.expected_failure else ""
    return Span(text, is_code=True, style=f"badge {style}", link=anchors.get(result.key, ""))


def _counts_cell(counts: Counter[str]) -> Cell:
    """Returns a cell such as `3 passed, 1 failed`."""
    parts: list[Span] = []
    for word in (*_OUTCOMES, _UNTESTED):
        if counts[word]:
            count = Span(f"{counts[word]:,} {word}", style=f"badge {word}")
            parts += [Span(", ", style="separator"), count] if parts else [count]
    return tuple(parts) or "-"
