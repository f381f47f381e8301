"""The report for a person with a browser: one file that loads nothing else."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from persistor.reports.html_markup import Content, Markup, table, tag
from persistor.reports.html_matrix import matrices
from persistor.reports.html_page import page
from persistor.reports.html_result import label, label_text, result_entry
from persistor.reports.html_scoreboard import scoreboard_sections, scoreboard_totals
from persistor.reports.scoreboard import is_scored, scoreboard
from persistor.reports.wording import counts_text, divergence_term
from persistor.results import Result, Status
from persistor.suite.labels import Label

_WORST_FIRST = (
    *(
        "failed",
        "nan",
        "order",
        "rounding",
        "error",
        "unsupported",
        "skipped",
        "expected",
        "folded",
    ),
    *("updated", "created", "passed", "unchanged"),
)
_GROUPS = ("Failures", "Worth a look", "All is well")
_OPEN_AT_FIRST = 10
_CAUSES_SHOWN, _EXAMPLES_OF_A_CAUSE = 10, 3

Anchored = tuple[str, Result]


def html_report(
    results: Sequence[Result], *, strict: bool = False, labels: Mapping[str, Label] | None = None
) -> bytes:
    """The results of the fixtures in `labels` are shown as a scoreboard, above the others."""
    labels = labels or {}
    board = scoreboard(results, labels)
    others = (result for result in results if not is_scored(result, labels))
    anchored = [(f"r{number}", result) for number, result in enumerate(others)]
    tone, verdict = _verdict(results, strict)
    counts = Counter(map(label, results))
    shares = (
        tag("span", class_=word, style=f"flex:{counts[word]}", title=_counted(word, counts))
        for word in _WORST_FIRST
        if counts[word]
    )
    header = tag(
        "header",
        tag("h1", verdict, class_=tone),
        tag("p", f"persistor: {counts_text(results)}", " (strict)" * strict, class_="note"),
        tag("div", shares, class_="shares"),
    )
    totals = scoreboard_totals(board) if board.ops else None
    main = tag(
        "main",
        scoreboard_sections(board, labels) if board.ops else None,
        matrices(anchored),
        _causes(anchored),
        _groups(anchored, strict),
    )
    return page(verdict, header, totals, _filter(results), main, script="html.js")


def _verdict(results: Sequence[Result], strict: bool) -> tuple[str, str]:
    if all(result.status is Status.SKIPPED for result in results):
        return "failed", "No fixture was looked at"
    if bad := sum(result.is_bad(strict) for result in results):
        return "failed", f"{bad:,} of {len(results):,} did not pass"
    return "passed", f"No failures in {len(results):,}"


def _counted(word: str, counts: Counter[str]) -> str:
    return f"{counts[word]:,} {label_text(word)}"


def _filter(results: Sequence[Result]) -> Markup:
    counts = Counter(map(label, results))
    counts["warning"] = sum(bool(result.warnings) for result in results)
    hint = "Filter by name, tensor, op or message"
    buttons = (
        tag("button", _counted(word, counts), value=word, class_=word, aria_pressed="false")
        for word in (*_WORST_FIRST, "warning")
        if counts[word]
    )
    search = tag("input", type="search", placeholder=hint, aria_label=hint)
    # The script shows it, since it does nothing without one.
    return tag("div", search, buttons, tag("output", class_="note"), id="filter", hidden=True)


def _causes(anchored: Sequence[Anchored]) -> Content:
    """One upgrade may move a thousand goldens: that should be the first thing that is read."""
    by_cause = defaultdict(list)
    for anchor, result in anchored:
        link = tag("a", result.name, href=f"#{anchor}")
        if result.is_bad():
            for cause in _causes_of(result):
                by_cause[cause].append(link)
    commonest = sorted(by_cause.items(), key=lambda item: -len(item[1]))[:_CAUSES_SHOWN]
    rows = [
        tag("tr", tag("td", f"{len(links):,}"), tag("td", cause), tag("td", _examples(links)))
        for cause, links in commonest
        if len(links) > 1
    ]
    if not rows:
        return None
    causes = table(("Failures", "Cause", "Such as"), rows, "causes")
    return tag("section", tag("h2", "Shared causes"), tag("div", causes, class_="card"))


def _causes_of(result: Result) -> Iterator[str]:
    runtime = f" on {result.runtime}" if result.runtime else ""
    if result.cause:
        yield result.cause
    if first := result.first_divergence:
        yield f"{divergence_term(first).lower()} at an op of type {first.op}{runtime}"
    for op in result.unsupported_ops:
        yield f"{op} is unsupported{runtime}"


def _examples(links: Sequence[Markup]) -> Content:
    return [links[0], *((", ", link) for link in links[1:_EXAMPLES_OF_A_CAUSE])]


def _groups(anchored: Sequence[Anchored], strict: bool) -> Iterator[Markup]:
    groups: dict[str, list[Anchored]] = {title: [] for title in _GROUPS}
    for anchor, result in sorted(anchored, key=lambda pair: _WORST_FIRST.index(label(pair[1]))):
        groups[_group_of(result, strict)].append((anchor, result))
    for title, members in groups.items():
        open_count = _OPEN_AT_FIRST if title == _GROUPS[0] else 0
        entries = (
            (result_entry(result, anchor, is_open=position < open_count), "\n")
            for position, (anchor, result) in enumerate(members)
        )
        if members:
            heading = tag("h2", f"{title} ({len(members):,})")
            yield tag("section", heading, tag("div", entries, class_="card"), class_="group")


def _group_of(result: Result, strict: bool) -> str:
    failures, noteworthy, routine = _GROUPS
    if result.is_bad(strict):
        return failures
    is_routine = label(result) in ("passed", "unchanged", "created")
    return routine if is_routine and not (result.warnings or result.message) else noteworthy
