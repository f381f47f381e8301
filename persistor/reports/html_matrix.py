"""Several runtimes side by side on the HTML page."""

from collections.abc import Mapping, Sequence

from persistor.reports.html_markup import Content, Markup, table, tag
from persistor.reports.html_result import label
from persistor.reports.matrix import OUTCOMES, Matrix, cell_text, matrix, outcome
from persistor.results import Result

# A longer table starts folded, or it would push the failures out of sight.
_ROWS_SHOWN_AT_FIRST = 12
_WRONG = ("failed", "unsupported", "error")


def matrices(anchored: Sequence[tuple[str, Result]]) -> Content:
    found = matrix(result for _, result in anchored)
    if len(found.runtimes) < 2:
        return None
    anchors = {(result.name, result.runtime): anchor for anchor, result in anchored}
    totals = (
        tag("tr", tag("td", runtime), (_count(counts.get(word, 0), word) for word in OUTCOMES))
        for runtime, counts in zip(found.runtimes, found.totals, strict=True)
    )
    return tag(
        "section",
        tag("h2", "Runtimes"),
        tag("div", table(("Runtime", *OUTCOMES), totals, "matrix"), class_="card"),
        _folded("op type", found, _op_rows(found), "by-op"),
        _folded("fixture", found, _fixture_rows(found, anchors), "by-fixture"),
    )


def _count(count: int, word: str) -> Markup:
    return tag("td", f"{count:,}", class_=word if count else "note")


def _folded(subject: str, found: Matrix, rows: Sequence[Markup], anchor: str) -> Markup:
    body = table((subject.capitalize(), *found.runtimes), rows, "matrix")
    return tag(
        "details",
        tag("summary", f"By {subject} ({len(rows):,})"),
        tag("div", body, class_="card"),
        class_="fold",
        id=anchor,
        open=len(rows) <= _ROWS_SHOWN_AT_FIRST,
    )


def _op_rows(found: Matrix) -> list[Markup]:
    def faults(op: str) -> int:
        return sum(counts.get(word, 0) for counts in found.by_op[op] for word in _WRONG)

    def cell(counts: Mapping[str, int]) -> Markup:
        return tag(
            "td", (tag("span", f"{n:,} {w}", class_=f"badge {w}") for w, n in counts.items())
        )

    worst_first = sorted(found.by_op, key=faults, reverse=True)
    return [tag("tr", tag("td", op), map(cell, found.by_op[op])) for op in worst_first]


def _fixture_rows(found: Matrix, anchors: Mapping[tuple[str, str | None], str]) -> list[Markup]:
    def faults(name: str) -> int:
        return sum(outcome(result) in _WRONG for result in found.by_fixture[name] if result)

    def cell(result: Result | None) -> Markup:
        if result is None:
            return tag("td", "–")
        target = f"#{anchors[result.name, result.runtime]}"
        return tag("td", tag("a", cell_text(result), href=target, class_=f"badge {label(result)}"))

    worst_first = sorted(found.by_fixture, key=faults, reverse=True)
    return [tag("tr", tag("td", name), map(cell, found.by_fixture[name])) for name in worst_first]
