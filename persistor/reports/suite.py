"""Shows the op suite's cases (`suite --list`), and how much of it a folder of fixtures covers."""

import json
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from persistor.errors import listed
from persistor.reports.html import as_html
from persistor.reports.sentences import sentence
from persistor.reports.tables import Block, Cell, Paragraph, Span, Table, as_markdown, as_text, code
from persistor.reports.writing import (
    STANDARD_OUTPUT,
    ReportOptions,
    check_report_paths,
    write_report,
)
from persistor.suite.coverage import ASPECTS, Coverage, OpCoverage
from persistor.suite.labels import KERNEL_BEHAVIOUR, RANDOM_GRAPHS, Label

_TITLES = {
    "ops": "ops",
    "dtypes": "pairs of op and dtype",
    "attributes": "attribute values",
    "edges": "edge kinds",
}
_ITEMS_SHOWN = 4
_WIDTH = 98


def write_catalogue(
    cases: Sequence[Label], left_out: Mapping[str, str], options: ReportOptions
) -> None:
    """Prints the name of each suite case on its own line, and writes the requested reports."""
    check_report_paths(options)
    by_op = Counter(case.op for case in cases)
    counts = f"{len(cases):,} cases of {len(by_op.keys() - {RANDOM_GRAPHS}):,} ops"
    table = Table(("Op", "Cases"), [(code(op), f"{count:,}") for op, count in by_op.items()])
    if options.json:
        listing = [
            {"name": case.path, "op": case.op, "dtype": case.dtype, "edges": sorted(case.edges)}
            | {KERNEL_BEHAVIOUR: case.is_kernel_behaviour}
            for case in cases
        ]
        document = {"version": 1, "cases": listing, "left_out": left_out}
        write_report(options.json, [f"{json.dumps(document, indent=1)}\n".encode()])
    if options.markdown:
        write_report(options.markdown, [as_markdown(f"persistor suite: {counts}", [table])])
    if options.html:
        rows = [(code(case.path), case.dtype, ", ".join(sorted(case.edges))) for case in cases]
        blocks = [table, Table(("Case", "Dtype", "Edge kinds"), rows)]
        write_report(options.html, [as_html(f"persistor suite: {counts}", blocks)])
    if STANDARD_OUTPUT not in (options.json, options.markdown):
        print(*(case.path for case in cases), sep="\n", flush=True)
    ops_by_reason = defaultdict(list)
    for op, reason in left_out.items():
        ops_by_reason[reason].append(op)
    for reason, ops in ops_by_reason.items():
        print(f"Left out: {', '.join(ops)}. {reason}", file=sys.stderr)
    pairs = {(case.op, case.dtype) for case in cases}
    print(f"{counts}, in {len(pairs):,} pairs of op and dtype.", file=sys.stderr)


def write_coverage(coverage: Coverage, options: ReportOptions) -> None:
    counted, notes = f"{coverage.fixtures:,} fixtures against ", list(_notes(coverage))
    heading = counted + _target(coverage)
    gaps = _gap_lists(coverage, options.verbose)
    print(as_text([*gaps, *notes, _totals(coverage, f"{heading}:")]), file=options.terminal)
    if options.json:
        write_report(options.json, [f"{json.dumps(_as_json(coverage), indent=1)}\n".encode()])
    if options.html:
        page = as_html(heading, [_totals(coverage, "Totals"), _gap_table(coverage), *notes])
        write_report(options.html, [page])
    if options.markdown:
        title = (f"persistor coverage: {counted}", code(_target(coverage)))
        blocks = [_totals(coverage, ""), *notes, *_gap_lists(coverage, verbose=False)]
        write_report(options.markdown, [as_markdown(title, blocks)])


def _target(coverage: Coverage) -> str:
    return coverage.model or "the catalogue"


def _totals(coverage: Coverage, title: str) -> Table:
    rows = [
        (_TITLES[aspect], f"{count:,} of {total:,}", f"{100 * count // total}%" if total else "")
        for aspect, (count, total) in coverage.totals().items()
    ]
    return Table(("", "Covered", "Share"), rows, title)


def _gap_lists(coverage: Coverage, verbose: bool) -> list[Paragraph]:
    """Lists what each op lacks, for the ops that at least one fixture has."""
    lines = []
    for name, op in coverage.ops.items():
        if op.found.fixtures and any(op.lacking.values()):
            lines.append(f"{name} (in {op.found.fixtures:,}) lacks")
            lines += [
                f"  {aspect}: {listed(gaps, len(gaps) if verbose else _ITEMS_SHOWN)}"
                for aspect, gaps in op.lacking.items()
                if gaps
            ]
    return [Paragraph("\n".join(lines))] if lines else []


def _gap_table(coverage: Coverage) -> Table:
    """Returns a table of what the fixtures do not cover for each op, largest gaps first."""
    ops = sorted(coverage.ops.items(), key=lambda item: -sum(map(len, item[1].lacking.values())))
    rows = [
        [code(name), f"{op.found.fixtures:,}", *(_aspect_cell(op, aspect) for aspect in ASPECTS)]
        for name, op in ops
        if op.found.fixtures
    ]
    return Table(("Op", "Fixtures", *ASPECTS), rows, "What each op lacks", style="coverage")


def _aspect_cell(op: OpCoverage, aspect: str) -> Cell:
    wanted, lacking = len(op.wanted.aspects[aspect]), op.lacking[aspect]
    if not wanted:
        return "–"
    style = f"badge {'warning' if lacking else 'passed'}"
    tooltip = f"the fixtures have: {', '.join(sorted(op.found.aspects[aspect])) or 'none'}"
    count = Span(f"{wanted - len(lacking)} of {wanted}", style=style, tooltip=tooltip)
    return count, " ", Span(", ".join(lacking), style="note")


def _notes(coverage: Coverage) -> Iterator[Block]:
    lists = {"No fixture has": coverage.lacking_ops, "Only the fixtures have": coverage.other_ops}
    for title, ops in lists.items():
        if ops:
            yield Paragraph(textwrap.fill(", ".join(ops), _WIDTH), title)
    unread = [f"{name} is not counted: {sentence(why)}" for name, why in coverage.unread.items()]
    if warnings := unread + _warnings(coverage):
        yield Paragraph("\n".join(warnings), "Warnings")


def _warnings(coverage: Coverage) -> list[str]:
    ops = coverage.uncatalogued_ops
    return (
        [f"the suite has no cases for {listed(ops, 30)}, so their edge cases are not counted."]
        if ops
        else []
    )


def _as_json(coverage: Coverage) -> dict[str, object]:
    ops = {
        name: {"fixtures": op.found.fixtures}
        | {a: {"held": sorted(op.found.aspects[a]), "lacking": op.lacking[a]} for a in ASPECTS}
        for name, op in coverage.ops.items()
    }
    return {
        "version": 1,
        "target": _target(coverage),
        "fixtures": coverage.fixtures,
        "totals": {k: {"held": held, "of": of} for k, (held, of) in coverage.totals().items()},
        "lacking_ops": coverage.lacking_ops,
        "other_ops": coverage.other_ops,
        "ops": ops,
        "not_counted": {name: sentence(why) for name, why in coverage.unread.items()},
        "warnings": _warnings(coverage),
    }
