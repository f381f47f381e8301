"""A suite's scoreboard in the terminal: ops and conditions, and no row for a case."""

from collections.abc import Iterator, Mapping, Sequence

from persistor.reports.matrix import matrix, matrix_text, table_text
from persistor.reports.scoreboard import (
    FAILURES,
    OUTCOMES,
    VERDICTS,
    Scoreboard,
    is_scored,
    scoreboard,
    tallies,
    totals_table,
    verdict,
)
from persistor.results import Result
from persistor.suite.labels import Label

_FINDINGS_SHOWN = 100


def runtimes_text(
    results: Sequence[Result], labels: Mapping[str, Label], *, most: int | None = None
) -> str:
    """A matrix of the fixtures that are not a suite's, and a scoreboard of those that are.

    With `most`, long tables are cut short.
    """
    others = [result for result in results if not is_scored(result, labels)]
    parts = [matrix_text(matrix(others), most=most)] if others else []
    if (board := scoreboard(results, labels)).ops:
        parts += [
            _ops(board, most),
            *_findings(board, None if most is None else _FINDINGS_SHOWN),
            _totals("cases", board.case_totals, OUTCOMES),
            _totals("ops", board.op_totals, VERDICTS),
        ]
    return "\n\n".join(parts)


def _ops(board: Scoreboard, most: int | None) -> str:
    is_short = most is None or len(board.ops) <= most
    counts = {op: tallies(rows.values()) for op, rows in board.ops.items()}
    shown = [
        [op, *map(_cell, row)]
        for op, row in counts.items()
        if is_short or not all(own and verdict(own) == "passed" for own in row)
    ]
    hidden = len(counts) - len(shown)
    note = f"\n({hidden:,} more passed on every runtime; -v lists them)" if hidden else ""
    return table_text([["op", *board.runtimes], *shown]) + note


def _cell(counts: Mapping[str, int]) -> str:
    """The worst outcome alone, such as `3/37 wrong`."""
    if not counts:
        return "-"
    worst = next(iter(counts))
    return f"{counts[worst]:,}/{sum(counts.values()):,} {OUTCOMES[worst]}"


def _findings(board: Scoreboard, most: int | None) -> Iterator[str]:
    for outcome, heading in FAILURES.items():
        rows = [
            ["", finding.op, finding.runtime, f"{finding.count:,}", finding.text]
            for finding in board.findings
            if finding.outcome == outcome
        ]
        hidden = len(rows) - len(rows[:most])
        note = f"\n  ({hidden:,} more; -v lists them)" if hidden else ""
        if rows:
            yield f"{heading}:\n{table_text(rows[:most])}{note}"


def _totals(title: str, totals: Mapping[str, Mapping[str, int]], words: Mapping[str, str]) -> str:
    columns = totals_table(totals, words)
    rows = (
        [runtime, *(f"{counts[row]:,}" for counts in columns.values())]
        for row, runtime in enumerate(totals)
    )
    return table_text([[title, *(words[key] for key in columns)], *rows])
