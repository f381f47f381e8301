"""A Coverage in the terminal, as JSON and as a page."""

import json
import textwrap
from collections.abc import Iterator

from persistor.errors import listed
from persistor.reports import markdown_markup as markdown
from persistor.reports.html_markup import Content, Markup, table, tag
from persistor.reports.html_page import page
from persistor.reports.tables import aligned
from persistor.reports.terminal import printable
from persistor.reports.writing import ReportOptions, write_report
from persistor.suite.coverage import ASPECTS, Coverage, OpCoverage, AspectCoverage

_TITLES = {
    "ops": "ops",
    "dtypes": "pairs of op and dtype",
    "attributes": "attribute values",
    "edges": "edge kinds",
}
_ITEMS_SHOWN = 4
_WIDTH = 100
_ROOM_FOR_TOTALS, _SUMMARY_LINES = 1_000, 100


def write_coverage(coverage: Coverage, options: ReportOptions) -> None:
    print(*map(printable, _lines(coverage, options.verbose)), sep="\n", file=options.terminal)
    if options.json:
        write_report(options.json, [f"{json.dumps(_as_json(coverage), indent=1)}\n".encode()])
    if options.html:
        write_report(options.html, [_as_html(coverage)])
    if options.markdown:
        write_report(options.markdown, [_as_markdown(coverage)])


def _headline(coverage: Coverage) -> str:
    return f"{coverage.fixtures:,} fixtures against {coverage.target}"


def _lines(coverage: Coverage, verbose: bool) -> Iterator[str]:
    yield from _gap_lines(coverage, verbose)
    yield f"\n{_headline(coverage)}:"
    yield from aligned([["", *row] for row in _total_rows(coverage)])


def _gap_lines(coverage: Coverage, verbose: bool) -> Iterator[str]:
    partial = [(op, found) for op, found in coverage.ops.items() if found.fixtures and _gaps(found)]
    for op, found in partial:
        yield f"{op} (in {found.fixtures:,}) lacks"
        for aspect in ASPECTS:
            if lacking := found.aspects[aspect].lacking:
                yield f"  {aspect}: {listed(lacking, len(lacking) if verbose else _ITEMS_SHOWN)}"
    for title, ops in (
        ("No fixture has", coverage.lacking_ops),
        ("Beyond the target", coverage.other_ops),
    ):
        if ops:
            yield ""
            yield from textwrap.wrap(f"{title}: {', '.join(ops)}", _WIDTH, subsequent_indent="  ")
    yield from (f"warning: {name} is not counted: {why}" for name, why in coverage.unread.items())
    yield from (f"warning: {warning}" for warning in coverage.warnings)


def _total_rows(coverage: Coverage) -> list[tuple[str, str, str]]:
    return [
        (_TITLES[aspect], f"{held:,} of {wanted:,}", f"{100 * held // wanted}%" if wanted else "")
        for aspect, (held, wanted) in coverage.totals().items()
    ]


def _gaps(found: OpCoverage) -> int:
    return sum(len(share.lacking) for share in found.aspects.values())


def _as_json(coverage: Coverage) -> dict[str, object]:
    ops = {
        op: {"fixtures": found.fixtures}
        | {name: {"held": s.held, "lacking": s.lacking} for name, s in found.aspects.items()}
        for op, found in coverage.ops.items()
    }
    return {
        "version": 1,
        "target": coverage.target,
        "fixtures": coverage.fixtures,
        "totals": {k: {"held": held, "of": of} for k, (held, of) in coverage.totals().items()},
        "lacking_ops": coverage.lacking_ops,
        "other_ops": coverage.other_ops,
        "ops": ops,
        "not_counted": coverage.unread,
        "warnings": coverage.warnings,
    }


def _as_markdown(coverage: Coverage) -> bytes:
    gaps = "\n".join(_gap_lines(coverage, verbose=False)).strip()
    totals = _total_rows(coverage)
    return markdown.document(
        f"### persistor coverage: {coverage.fixtures:,} fixtures against "
        + markdown.code(coverage.target),
        markdown.table(("", "Held", "Share"), totals, len(totals), _ROOM_FOR_TOTALS),
        gaps and markdown.code_block(gaps, _SUMMARY_LINES),
    )


def _as_html(coverage: Coverage) -> bytes:
    totals = [tag("tr", (tag("td", cell) for cell in row)) for row in _total_rows(coverage)]
    held = [(op, found) for op, found in coverage.ops.items() if found.fixtures]
    rows = [
        tag(
            "tr", tag("td", op), tag("td", f"{found.fixtures:,}"), map(_cell, found.aspects.values())
        )
        for op, found in sorted(held, key=lambda item: -_gaps(item[1]))
    ]
    notes = [f"{name} is not counted: {why}" for name, why in coverage.unread.items()]
    main = tag(
        "main",
        _section("Totals", table(("", "Held", "Share"), totals, "matrix")),
        _section("What each op lacks", table(("Op", "Fixtures", *ASPECTS), rows, "coverage")),
        _section("No fixture has", _paragraph(", ".join(coverage.lacking_ops))),
        _section("Beyond the target", _paragraph(", ".join(coverage.other_ops))),
        _section("Warnings", list(map(_paragraph, [*notes, *coverage.warnings]))),
    )
    title = _headline(coverage)
    return page(title, tag("header", tag("h1", title)), main)


def _section(title: str, content: Content) -> Content:
    return tag("section", tag("h2", title), tag("div", content, class_="card")) if content else None


def _paragraph(text: str) -> Markup | None:
    return tag("p", text, class_="prose") if text else None


def _cell(share: AspectCoverage) -> Markup:
    tone = "warning" if share.lacking else "passed"
    count = tag("span", f"{share.covered} of {share.wanted}", class_=f"badge {tone}")
    held = f"held: {', '.join(share.held) or 'none'}"
    lacking = tag("div", ", ".join(share.lacking), class_="note")
    return tag("td", [count, lacking] if share.wanted else "–", title=held)
