"""The HTML report: one file that loads nothing else. The markup is in `templates/`.

The plots are laid out here, and `templates/plots.html` draws them as inline SVG.
"""

import base64
import functools
import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from persistor.layers.causes import LayerComparison
from persistor.reports import scoreboard, summary, wording
from persistor.reports.conditions import dtype_order
from persistor.reports.matrix import matrix
from persistor.reports.scoreboard import CaseResults, Scoreboard
from persistor.reports.sentences import sentence
from persistor.reports.sentences.layers import comparison_verdict, layer_table, percent
from persistor.reports.tables import Block, Cell, Span, Table, code, printable, spans
from persistor.reports.wording import Outcome, outcome_of
from persistor.results import LayerRow, Result, ResultKey, Status, TensorResult
from persistor.suite.labels import Label

Point = tuple[float, float]

# The room around the plotted area, for the labels of the axes.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 8, 22
_SCATTER_SIZE, _LAYERS_SIZE = (258, 222), (880, 230)
# The plot of layers shows relative errors between these powers of ten.
_LOWEST_DECADE, _HIGHEST_DECADE = -7, 2
_MOST_TICKS = 5

_EXPECTED = "expected"
_WORST_FIRST = (
    *("failed", "nan", "order", "rounding", "error", "unsupported", "kernel", "skipped"),
    *(_EXPECTED, "folded", "updated", "created", "passed", "unchanged", "unclaimed"),
)
_FAILURES, _NOTEWORTHY, _ROUTINE = _SECTIONS = ("Failures", "Worth a look", "All is well")
_SCOREBOARD_HEADINGS = {
    **scoreboard.FAILURES,
    Outcome.SKIPPED: "Skipped",
    Outcome.PASSED: "Passed with a remark",
    Outcome.FOLDED: "Folded with a remark",
}
_SHARED_CAUSES_SHOWN, _EXAMPLES_OF_A_CAUSE = 10, 3
# A fixture may hold thousands of intermediates.
_FAILED_TENSORS_SHOWN, _PASSED_TENSORS_SHOWN = 20, 5
# In characters. The details of a suite's results get the room that its table of ops leaves.
_PAGE_SIZE, _TABLE_SIZE_PER_RESULT, _LEAST_ROOM = 9_000_000, 110, 2_000_000
_TOO_LITTLE_TO_FILL = 40_000


@dataclass(frozen=True)
class Marker:
    at: Point
    style: str
    tooltip: str


@dataclass(frozen=True)
class Plot:
    """A plot in the coordinates of its picture, where y grows downwards."""

    size: tuple[int, int]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    paths: Sequence[tuple[str, str]]
    """The CSS class and the SVG path data of each line or cloud of points."""
    markers: Sequence[Marker] = ()

    @property
    def area(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom edges of the plotted area."""
        return _LEFT, _TOP, self.size[0] - _RIGHT, self.size[1] - _BOTTOM


def scatter_plot(points: Sequence[Point]) -> Plot:
    """Plots each (golden, actual) pair. Equal values lie on the diagonal."""
    values = [value for point in points for value in point]
    low, high = min(values), max(values)
    margin = (high / 25 - low / 25) or abs(high) / 25 or 1
    ticks = _round_numbers(low - margin, high + margin)
    x, y = _scales(_SCATTER_SIZE, (low - margin, high + margin), (low - margin, high + margin))
    dots = dict.fromkeys(f"M{x(golden):.0f} {y(actual):.0f}h0" for golden, actual in points)
    diagonal = _line((x(end), y(end)) for end in (low - margin, high + margin))
    return Plot(
        _SCATTER_SIZE,
        [(x(tick), f"{tick:.4g}") for tick in ticks],
        [(y(tick), f"{tick:.4g}") for tick in ticks],
        [("expected", diagonal), ("dots", "".join(dots))],
    )


def layer_plot(layers: Sequence[LayerRow]) -> Plot:
    """Plots the errors of each layer in order, on a logarithmic scale."""
    whole, added, explained = (
        [_decade(getattr(layer, name)) for layer in layers]
        for name in ("error", "added_error", "explained_error")
    )
    low = math.floor(min(*whole, *added, *explained))
    high = max(math.ceil(max(*whole, *added, *explained)), low + 1)
    x, y = _scales(_LAYERS_SIZE, (0.5, len(layers) + 0.5), (low - 0.2, high + 0.1))
    numbers = range(1, len(layers) + 1)
    markers = [
        Marker(
            (x(number), y(height)),
            "failed" if layer.fault else "passed",
            f"{number}. {layer.node} adds {percent(layer.added_error)}, and its precision "
            f"explains {percent(layer.explained_error)}",
        )
        for number, layer, height in zip(numbers, layers, added, strict=True)
    ]
    return Plot(
        _LAYERS_SIZE,
        [(x(number), str(number)) for number in numbers[:: -(-len(layers) // 20)]],
        [(y(power), f"{100 * 10.0**power:g}%") for power in range(low, high + 1)],
        [
            (style, _line(zip(map(x, numbers), map(y, heights), strict=True)))
            for style, heights in (("expected", explained), ("whole", whole))
        ],
        markers,
    )


def _decade(error: float) -> float:
    return min(math.log10(max(error, 10.0**_LOWEST_DECADE)), _HIGHEST_DECADE)


def _scales(
    size: tuple[int, int], across: Point, up: Point
) -> tuple[Callable[[float], float], Callable[[float], float]]:
    """Returns the functions that turn an x value and a y value into coordinates of the picture."""

    def scale(values: Point, start: int, end: int) -> Callable[[float], float]:
        low, high = values
        return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)

    return scale(across, _LEFT, size[0] - _RIGHT), scale(up, size[1] - _BOTTOM, _TOP)


def _round_numbers(low: float, high: float) -> list[float]:
    """Returns a few evenly spaced round numbers between `low` and `high`."""
    least = (high - low) / _MOST_TICKS
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _line(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{x} {y}" for x, y in points)


def as_html(title: str, blocks: Sequence[Block]) -> bytes:
    return _render("blocks.html", title=title, blocks=blocks).encode()


def html_report(
    results: Sequence[Result],
    *,
    strict: bool = False,
    labels: Mapping[str, Label] | None = None,
    claiming: Collection[str] = (),
) -> bytes:
    """Returns the HTML page. Fixtures named in `labels` are op tests, and get a table by op."""
    labels = labels or {}
    board = scoreboard.scoreboard(results, labels)
    others = [result for result in results if not scoreboard.is_scored(result, labels)]
    anchors = {result.key: f"r{number}" for number, result in enumerate(others)}
    counts = Counter(map(_badge, results))
    headline = wording.failure_headline(results, strict)
    script = _asset("filter.js")
    page = _render(
        "report.html",
        title=headline or f"No failures in {len(results):,}",
        has_failed=headline is not None,
        summary=wording.counts_text(results) + (" (strict)" if strict else ""),
        counts={badge: counts[badge] for badge in _WORST_FIRST if counts[badge]},
        warned=sum(bool(result.warnings) for result in results),
        conformance=summary.conformance(results, labels, claiming),
        changes=list(summary.baseline_tables(results)),
        board=board,
        details=_scoreboard_details(board),
        labels=labels,
        matrix=matrix(others),
        anchors=anchors,
        shared_causes=_shared_causes(others, anchors),
        sections=_sections(others, strict),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def _badge(result: Result) -> str:
    """Returns the word on a result's badge: its outcome, or `expected` for a known failure."""
    if result.expected_failure:
        return _EXPECTED
    return Outcome.FAILED if result.unexpected_pass else outcome_of(result)


def _filter_words(results: Iterable[Result]) -> str:
    """Returns the keywords of these results for the page's filter, such as `failed warning`."""
    words = set()
    for result in results:
        words.update([_badge(result), "warning"] if result.warnings else [_badge(result)])
    return " ".join(sorted(words))


def _sections(results: Sequence[Result], strict: bool) -> dict[str, list[Result]]:
    sections: dict[str, list[Result]] = {title: [] for title in _SECTIONS}
    for result in sorted(results, key=lambda result: _WORST_FIRST.index(_badge(result))):
        is_plain = _badge(result) in (Outcome.PASSED, Outcome.UNCHANGED, Outcome.CREATED)
        if result.is_bad(strict):
            sections[_FAILURES].append(result)
        else:
            sections[_ROUTINE if is_plain and not _has_remark(result) else _NOTEWORTHY].append(
                result
            )
    return {title: members for title, members in sections.items() if members}


def _has_remark(result: Result) -> bool:
    return bool(result.warnings or result.causes)


def _shared_causes(results: Sequence[Result], anchors: Mapping[ResultKey, str]) -> Table:
    """Returns a table of the causes that several failures share, such as one library upgrade."""
    by_cause = defaultdict(list)
    for result in filter(Result.is_bad, results):
        for cause in _shareable_causes(result):
            by_cause[cause].append(Span(result.name, is_code=True, link=anchors[result.key]))
    commonest = sorted(by_cause.items(), key=lambda item: -len(item[1]))[:_SHARED_CAUSES_SHOWN]
    rows: list[list[Cell]] = []
    for cause, (first, *others) in commonest:
        if others:
            more = (part for link in others[: _EXAMPLES_OF_A_CAUSE - 1] for part in (", ", link))
            rows.append([f"{len(others) + 1:,}", code(cause), (first, *more)])
    return Table(("Failures", "Cause", "Such as"), rows, "Shared causes", style="causes")


def _shareable_causes(result: Result) -> Iterator[str]:
    runtime = f" on {result.runtime}" if result.runtime else ""
    if result.root_cause:
        yield sentence(result.root_cause)
    if first := result.first_faulty_op:
        yield f"{wording.divergence_term(first).lower()} at an op of type {first.op}{runtime}"
    for op in result.unsupported_op_types:
        yield f"{op} is unsupported{runtime}"


def _explanation(result: Result) -> str:
    """Returns the text of the result's causes, except the layers, which have their own section."""
    causes = tuple(cause for cause in result.causes if not isinstance(cause, LayerComparison))
    return wording.explanation(replace(result, causes=causes))


def _layer_verdict(result: Result) -> str:
    return comparison_verdict(found) if (found := result.find(LayerComparison)) else ""


def _tensor_table(tensors: Sequence[TensorResult]) -> Table:
    failed = [tensor for tensor in tensors if not tensor.passed]
    passed = [tensor for tensor in tensors if tensor.passed]
    shown = [*failed[:_FAILED_TENSORS_SHOWN], *passed[:_PASSED_TENSORS_SHOWN]]
    note = ""
    if len(shown) < len(tensors):
        note = (
            f"{len(shown)} of {len(tensors):,} tensors are shown; {len(failed):,} failed. The JSON "
            "report has every tensor."
        )
    rows = list(map(wording.tensor_row, shown))
    return Table(wording.TENSOR_HEADINGS, rows, note=note, style="tensors")


class _Line(NamedTuple):
    """A collapsible line of the page, for the results of one op with one outcome on one runtime."""

    outcome: str
    op: str
    runtime: str


@dataclass(frozen=True)
class _ScoreboardDetails:
    results: Mapping[_Line, Sequence[Result]]
    """The results under each collapsible line. Omits passed tests that have no remark."""
    markup: Mapping[_Line, Sequence[Markup]]
    """For each collapsible line, the HTML of as many results as fit in the page's size limit."""
    anchors: Mapping[ResultKey, str]
    """The HTML id to link to, for each result whose details are on the page."""
    line_anchors: Mapping[_Line, str]
    findings: Mapping[_Line, scoreboard.ScoreboardFinding]

    def sections(self) -> dict[str, list[_Line]]:
        lines = list(dict.fromkeys([*self.findings, *sorted(self.results)]))  # The worst first.
        by_outcome = {key: [x for x in lines if x.outcome == key] for key in _SCOREBOARD_HEADINGS}
        return {outcome: own for outcome, own in by_outcome.items() if own}

    def lines_of(self, op: str) -> list[_Line]:
        return [line for line in self.findings if line.op == op]


def _scoreboard_details(board: Scoreboard) -> _ScoreboardDetails:
    """Chooses the results whose details are shown, so that the page stays small.

    Each collapsible line first gets one result. The remaining space goes to the worst outcomes.
    """
    results = defaultdict(list)
    for op, cases in board.ops.items():
        for result in (result for row in cases.values() for result in row if result):
            is_notable = result.status is not Status.PASSED or result.rounding
            if (is_notable or _has_remark(result)) and not result.outside_claims:
                results[_Line(outcome_of(result), op, result.runtime or "")].append(result)
    queue = [
        ((rank > 0, list(scoreboard.OUTCOMES).index(line.outcome), rank), line, alike)
        for line, own in results.items()
        for rank, alike in enumerate(_alike(own))
    ]
    cells = sum(counts.total() for counts in board.case_totals.values())
    room = max(_PAGE_SIZE - cells * _TABLE_SIZE_PER_RESULT, _LEAST_ROOM)
    render = vars(_environment().get_template("result.html").module)["result_details"]
    markup, anchors = defaultdict(list), {}
    for number, (_, line, alike) in enumerate(sorted(queue, key=lambda item: item[0])):
        details: Markup = render(alike[0], f"s{number}", alike=len(alike) - 1)
        if len(details) <= room:
            room -= len(details)
            markup[line].append(details)
            anchors.update({result.key: f"s{number}" for result in alike})
        elif room < _TOO_LITTLE_TO_FILL:
            break
    line_anchors = {line: f"p{number}" for number, line in enumerate(results)}
    findings = {_Line(found.outcome, found.op, found.runtime): found for found in board.findings}
    return _ScoreboardDetails(results, markup, anchors, line_anchors, findings)


def _alike(results: Sequence[Result]) -> list[list[Result]]:
    """Groups the results whose details would look the same. One with a wrong tensor stays alone."""
    groups: dict[Hashable, list[Result]] = defaultdict(list)
    for result in results:
        differs = any(tensor.rounding or not tensor.passed for tensor in result.tensors)
        shown = (
            *(wording.explanation(result), *wording.note_lines(result)),
            *(*result.unsupported_op_types, _filter_words([result])),
        )
        groups[result.key if differs else shown].append(result)
    return list(groups.values())


def _by_dtype(
    cases: Mapping[str, CaseResults], labels: Mapping[str, Label]
) -> dict[str, dict[str, CaseResults]]:
    groups: dict[str, dict[str, CaseResults]] = defaultdict(dict)
    for name, row in cases.items():
        groups[labels[name].dtype][name] = row
    return {dtype: groups[dtype] for dtype in sorted(groups, key=dtype_order)}


def _render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def _asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath("templates", name).read_text("utf-8"))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_control_characters,
    )
    environment.filters.update(
        number="{:,}".format,
        base64=lambda data: base64.b64encode(data).decode(),
        sentence=sentence,
        spans=spans,
        badge=_badge,
        filter_words=_filter_words,
        explanation=_explanation,
        layer_verdict=_layer_verdict,
        layer_table=layer_table,
        layer_plot=layer_plot,
        scatter_plot=scatter_plot,
        tensor_table=_tensor_table,
        by_dtype=_by_dtype,
    )
    environment.globals.update(
        style=_asset("page.css"),
        wording=wording,
        scoreboard=scoreboard,
        scoreboard_headings=_SCOREBOARD_HEADINGS,
    )
    return environment


def _without_control_characters(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
