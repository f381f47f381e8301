"""What a replay comes to, for the terminal and for Markdown: the worst first, and a headline."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from persistor.divergence.causes import SinceBaseline, Trend
from persistor.errors import listed
from persistor.reports.conditions import dtype_order
from persistor.reports.matrix import matrix
from persistor.reports.scoreboard import is_scored, scoreboard, severity
from persistor.reports.tables import Block, Cell, Paragraph, Table, as_text, code
from persistor.reports.wording import Outcome, is_noteworthy, outcome_of, plain_outcome, result_text
from persistor.results import Result, Status
from persistor.suite.labels import Label

MOST_RESULTS = 40
"""The terminal shows every problem of a replay with up to this many results, as they come."""
_MOST_IN_FULL, _WORST_IN_FULL = 20, 3
_MOST_ROWS = 10
_NAMES_IN_A_ROW = 4


def worst_first(
    results: Sequence[Result], labels: Mapping[str, Label], *, strict: bool = False
) -> list[Result]:
    """Sorts results by outcome, and then by how badly their op does.

    Each op shows one case before any op shows a second, so that a short list covers many ops.
    """
    groups = [(labels[r.name].op if r.name in labels else "", r.runtime) for r in results]
    outcomes: dict[object, Counter[str]] = defaultdict(Counter)
    keys, order = {}, list(Outcome)
    # Within an op, a float32 case is the one that is most likely to matter.
    dtypes = [dtype_order(labels[r.name].dtype if r.name in labels else "") for r in results]
    for at in sorted(range(len(results)), key=dtypes.__getitem__):
        result, group = results[at], groups[at]
        outcomes[group][outcome := outcome_of(result)] += 1
        is_bad = result.is_bad(strict)
        urgency = not is_bad, result.status is not Status.UPDATED, not is_noteworthy(result)
        keys[at] = (*urgency, order.index(outcome) if is_bad else 0, outcomes[group][outcome])
    ranks = {group: severity([counts]) for group, counts in outcomes.items()}

    def key(at: int) -> tuple[object, ...]:
        return (*keys[at], ranks[groups[at]]) if groups[at][0] else keys[at][:-1]

    return [results[at] for at in sorted(range(len(results)), key=key)]


def conformance(
    results: Sequence[Result], labels: Mapping[str, Label], claiming: Collection[str] = ()
) -> dict[str, tuple[str, str]]:
    """Maps each runtime to (the share of cases that it passes, a note on those counted apart).

    It covers the runtimes that ran suite cases, and those in `claiming`, which have claims.
    """
    by_runtime = defaultdict(list)
    for result in results:
        if is_scored(result, labels) or result.runtime in claiming:
            by_runtime[result.runtime or ""].append(result)
    found = {}
    for runtime, own in by_runtime.items():
        ran = [result for result in own if result.status is not Status.SKIPPED]
        outside = [result for result in ran if result.outside_claims]
        kernel = [r for r in ran if r.is_kernel_behaviour and not r.outside_claims]
        if counted := [r for r in ran if not (r.outside_claims or r.is_kernel_behaviour)]:
            scope = " within its claims" if runtime in claiming else ""
            # Rounded down, so that 100% means every case.
            share = f"{_passes(counted) * 1000 // len(counted) / 10:g}%"
            headline = f"passes {_passes(counted):,} of {len(counted):,} cases{scope} ({share})"
            found[runtime] = headline, " ".join(_counted_apart(outside, kernel))
    return found


def _passes(results: Sequence[Result]) -> int:
    return sum(result.status is Status.PASSED for result in results)


def _counted_apart(outside: Sequence[Result], kernel: Sequence[Result]) -> Iterator[str]:
    if outside:
        wrong = sum(plain_outcome(result) is Outcome.FAILED for result in outside)
        yield (
            f"Outside its claims, it passes {_passes(outside):,} of {len(outside):,}, and gives "
            f"wrong values for {wrong:,}."
        )
    if kernel:
        yield (
            "Where TensorFlow's kernel decides what the op's documentation does not, it matches "
            f"{_passes(kernel):,} of {len(kernel):,}."
        )


def baseline_tables(results: Sequence[Result]) -> Iterator[Table]:
    """Yields a table each for the regressions, the new fixtures that fail, and the fixes."""
    titles = {Trend.REGRESSED: "Regressed", Trend.NEW: "New and failing", Trend.FIXED: "Fixed"}
    headings = ("Cases", "Change", "Runtime", "Fixtures")
    for trend, title in titles.items():
        alike = defaultdict(list)
        for result in results:
            if (since := result.find(SinceBaseline)) and since.trend is trend:
                change = " to ".join(filter(None, [since.before, plain_outcome(result)]))
                alike[result.name.partition("/")[0], result.runtime, change].append(result.name)
        rows: list[list[Cell]] = [
            [f"{len(names):,}", change, code(runtime or ""), code(listed(names, _NAMES_IN_A_ROW))]
            for (_, runtime, change), names in sorted(alike.items(), key=lambda kv: -len(kv[1]))
        ]
        if rows:
            total = sum(map(len, alike.values()))
            yield Table(headings, rows, f"{title} since the baseline: {total:,}")


def baseline_text(results: Sequence[Result]) -> str:
    trends = Counter(since.trend for result in results if (since := result.find(SinceBaseline)))
    new = f", {trends[Trend.NEW]:,} new and failing" if trends[Trend.NEW] else ""
    fixed, regressed = trends[Trend.FIXED], trends[Trend.REGRESSED]
    return f"Since the baseline: {fixed:,} fixed, {regressed:,} regressed{new}."


def worst_results_text(results: Sequence[Result], labels: Mapping[str, Label], strict: bool) -> str:
    """Returns the full text of a long replay's problems if they are few, or else of the worst."""
    problems = list(filter(is_noteworthy, worst_first(results, labels, strict=strict)))
    bad = sum(result.is_bad(strict) for result in problems)
    count = _MOST_IN_FULL if bad <= _MOST_IN_FULL else _WORST_IN_FULL
    texts = list(map(result_text, problems[:count]))
    if hidden := len(problems) - len(texts):
        texts.append(f"({hidden:,} more; -v shows them all, and --only NAME shows one)")
    return "\n".join(texts)


def terminal_scoreboard(
    results: Sequence[Result],
    labels: Mapping[str, Label],
    claiming: Collection[str] = (),
    *,
    verbose: bool = False,
) -> str:
    """Returns the tables that end a replay. Fixtures in `labels` are grouped by op."""
    most = None if verbose else _MOST_ROWS
    blocks: list[Block] = []
    others = matrix(result for result in results if not is_scored(result, labels))
    rows = None if verbose else MOST_RESULTS
    if len(others.runtimes) > 1:
        blocks += [others.fixture_table(rows, {}), others.op_table(rows), others.totals_table()]
    elif len(others.by_fixture) > MOST_RESULTS:
        blocks += [others.op_table(rows).shortened(most), others.totals_table()]
    if (board := scoreboard(results, labels)).ops:
        blocks += [board.op_table(rows)] if len(board.runtimes) > 1 else []
        blocks += [replace(table, headings=()) for table in board.failure_tables(most)]
        blocks += board.totals_tables()
    blocks += [replace(table, headings=()).shortened(rows) for table in baseline_tables(results)]
    for runtime, (headline, apart) in conformance(results, labels, claiming).items():
        blocks.append(Paragraph(f"{runtime} {headline}.\n{apart}".rstrip()))
    return as_text(blocks)
