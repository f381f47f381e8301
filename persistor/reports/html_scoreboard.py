"""A suite's scoreboard on the HTML page: totals, ops by runtime, and failures by condition."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from persistor.reports.conditions import dtype_order
from persistor.reports.html_entries import Entries, Place, entries_within_limit
from persistor.reports.html_markup import Content, Markup, table, tag
from persistor.reports.html_result import filter_labels
from persistor.reports.scoreboard import (
    FAILURES,
    OUTCOMES,
    VERDICTS,
    Finding,
    Row,
    Scoreboard,
    outcome_of,
    tallies,
    totals_table,
    verdict,
)
from persistor.results import Result
from persistor.suite.labels import Label

_HEADINGS = FAILURES | {
    "skipped": "Skipped",
    "passed": "Passed with a remark",
    "folded": "Folded with a remark",
}


def scoreboard_totals(board: Scoreboard) -> Markup:
    return tag(
        "section",
        tag("h2", "Scoreboard"),
        _totals("Ops, by their worst case", board.op_totals, VERDICTS),
        _totals("Cases", board.case_totals, OUTCOMES),
    )


def scoreboard_sections(board: Scoreboard, labels: Mapping[str, Label]) -> Content:
    entries = entries_within_limit(board)
    by_op = defaultdict(list)
    for finding in board.findings:
        by_op[finding.op].append(finding)
    head = tag("div", tag("span", "Op"), (tag("span", r) for r in board.runtimes), class_="line")
    ops = (_op(op, rows, by_op[op], labels, entries) for op, rows in board.ops.items())
    grid = tag("div", head, ops, class_="card board", style=f"--runtimes:{len(board.runtimes)}")
    findings = {Place(f.outcome, f.op, f.runtime): f for f in board.findings}
    sections = {
        outcome: [_place(place, findings.get(place), entries) for place in places]
        for outcome in _HEADINGS
        if (places := sorted(place for place in entries.results if place.outcome == outcome))
    }
    links = (tag("a", _HEADINGS[outcome], href=f"#{outcome}") for outcome in sections)
    return [
        tag("nav", links),
        tag("section", tag("h2", f"Ops ({len(board.ops):,})"), grid, class_="group wide"),
        [
            tag(
                "section",
                tag("h2", _HEADINGS[outcome], id=outcome),
                tag("div", rows, class_="card"),
                class_="group",
            )
            for outcome, rows in sections.items()
        ],
    ]


def _totals(
    title: str, totals: Mapping[str, Mapping[str, int]], words: Mapping[str, str]
) -> Markup:
    columns = totals_table(totals, words)
    rows = (
        tag(
            "tr",
            tag("td", runtime),
            tag("td", f"{sum(totals[runtime].values()):,}"),
            (
                tag("td", f"{counts[row]:,}", class_=key if counts[row] else "note")
                for key, counts in columns.items()
            ),
        )
        for row, runtime in enumerate(totals)
    )
    headings = (title, "all", *(words[key] for key in columns))
    return tag("div", table(headings, rows, "matrix totals"), class_="card")


def _op(
    op: str,
    rows: Mapping[str, Row],
    findings: Sequence[Finding],
    labels: Mapping[str, Label],
    entries: Entries,
) -> Content:
    by_dtype: dict[str, dict[str, Row]] = defaultdict(dict)
    for name, row in rows.items():
        by_dtype[labels[name].dtype][name] = row
    dtypes = (
        tag(
            "details",
            _tally_line(dtype, by_dtype[dtype].values()),
            (_case_line(labels[name], row, entries) for name, row in by_dtype[dtype].items()),
        )
        for dtype in sorted(by_dtype, key=dtype_order)
    )
    results = (result for row in rows.values() for result in row if result)
    details = tag(
        "details",
        _tally_line(op, rows.values()),
        tag("ul", (_finding_item(finding, entries) for finding in findings)) if findings else None,
        dtypes,
        class_="op",
        data_labels=filter_labels(results),
    )
    return details, "\n"


def _tally_line(title: str, rows: Iterable[Row]) -> Markup:
    cells = map(_tally_cell, tallies(rows))
    return tag("summary", tag("span", title, class_="name"), cells, class_="line")


def _tally_cell(counts: Mapping[str, int]) -> Markup:
    if not counts:
        return tag("span", "–")
    parts = [f"{count:,} {OUTCOMES[outcome]}" for outcome, count in counts.items()]
    if len(parts) == 1:
        return tag("span", parts, class_=verdict(counts))
    total = tag("small", f" of\xa0{sum(counts.values()):,}")
    return tag("span", parts[0], total, class_=verdict(counts), title=", ".join(parts))


def _case_line(label: Label, row: Row, entries: Entries) -> Markup:
    cells = (_case_cell(result, entries) if result else tag("span", "–") for result in row)
    name = tag("span", label.case, class_="name", title=", ".join(sorted(label.edges)) or None)
    return tag("div", name, cells, class_="line")


def _case_cell(result: Result, entries: Entries) -> Markup:
    outcome, anchor = outcome_of(result), entries.anchors.get(result.key)
    link = anchor and f"#{anchor}"
    return tag("a" if link else "span", OUTCOMES[outcome], class_=outcome, href=link)


def _finding_item(finding: Finding, entries: Entries) -> Markup:
    anchor = entries.place_anchors[Place(finding.outcome, finding.op, finding.runtime)]
    words = f"{finding.count:,} {OUTCOMES[finding.outcome]} on {finding.runtime}"
    return tag("li", tag("a", words, href=f"#{anchor}", class_=finding.outcome), " ", finding.text)


def _place(place: Place, finding: Finding | None, entries: Entries) -> Content:
    """A line with the conditions, which opens into the results' entries."""
    results = entries.results[place]
    summary = tag(
        "summary",
        tag("span", f"{len(results):,} {OUTCOMES[place.outcome]}", class_=f"badge {place.outcome}"),
        tag("span", place.op, class_="name"),
        tag("span", place.runtime, class_="runtime"),
        tag("span", _conditions(finding), class_="conditions") if finding else None,
    )
    left_out = sum(result.key not in entries.anchors for result in results)
    note = f"{left_out:,} are left out to keep the page small. The JSON report has them all."
    details = tag(
        "details",
        summary,
        entries.markup.get(place),
        tag("p", note, class_="note prose") if left_out else None,
        class_="finding",
        id=entries.place_anchors[place],
        data_labels=filter_labels(results),
    )
    return details, "\n"


def _conditions(finding: Finding) -> Iterator[Markup]:
    for group in finding.groups:
        has_count = group.condition and len(finding.groups) > 1
        yield tag("span", group.text, f" ({len(group.fixtures):,})" if has_count else None)
