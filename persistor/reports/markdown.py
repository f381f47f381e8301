"""The summary for a pull request or a CI job's page. The worst results come first."""

import operator
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from persistor.reports.scoreboard import scoreboard
from persistor.reports.summary import baseline_tables, conformance, worst_first
from persistor.reports.tables import (
    SEE_JSON,
    Cell,
    Span,
    Table,
    code,
    fitting,
    left_out,
    markdown_blocks,
    markdown_cell,
    markdown_code_block,
    markdown_document,
    markdown_table,
)
from persistor.reports.wording import (
    TENSOR_HEADINGS,
    counts_text,
    failure_headline,
    is_noteworthy,
    message,
    note_lines,
    qualifiers,
    subject,
    tensor_row,
)
from persistor.results import Change, Result, TensorResult
from persistor.suite.labels import Label

# In bytes. Together they stay below the 65,536 characters of a comment on GitHub.
_ROOM_FOR_TOTALS, _ROOM_FOR_RESULTS = 4_000, 10_000
_ROOM_FOR_TENSORS, _ROOM_FOR_MESSAGES = 18_000, 26_000
# A scoreboard takes this share of the room of the results, tensors and messages.
_SHARE_OF_A_SCOREBOARD = 0.6
_ROWS_OF_A_SCOREBOARD = 24
_TENSORS_FOR_A_RESULT = 10
_MOST_ROUTINE_ROWS = 20
_MOST_OPEN_MESSAGES = 10


def markdown_report(
    results: Sequence[Result],
    command: str = "",
    *,
    strict: bool = False,
    labels: Mapping[str, Label] | None = None,
    claiming: Collection[str] = (),
) -> bytes:
    """Returns the summary. `labels` has the suite's cases, `claiming` the runtimes with claims."""
    labels = labels or {}
    ordered, headline = (
        worst_first(results, labels, strict=strict),
        failure_headline(results, strict),
    )
    board = [
        *baseline_tables(results),
        *scoreboard(results, labels).failure_tables(_ROWS_OF_A_SCOREBOARD, SEE_JSON),
    ]
    rooms = _ROOM_FOR_RESULTS, _ROOM_FOR_TENSORS, _ROOM_FOR_MESSAGES
    for_board = [int(room * _SHARE_OF_A_SCOREBOARD) if board else 0 for room in rooms]
    for_results, for_tensors, for_messages = map(operator.sub, rooms, for_board)
    parts = [
        f"### {f'persistor {command}'.strip()}: {counts_text(results)}",
        *(
            f"**{markdown_cell(code(runtime))} {passes}.** {apart}".rstrip()
            for runtime, (passes, apart) in conformance(results, labels, claiming).items()
        ),
        f"**{headline}.**" if headline else "",
        markdown_table(_totals(results), _ROOM_FOR_TOTALS),
        *markdown_blocks(board, sum(for_board)),
        markdown_table(_results(ordered, strict), for_results),
        markdown_table(_tensors(ordered), for_tensors),
        _messages(ordered, strict, for_messages),
    ]
    return markdown_document(parts)


def _ran_on(result: Result) -> tuple[str | Span, ...]:
    if result.target:
        return "target ", code(result.target)
    return ("runtime ", code(result.runtime)) if result.runtime else ()


def _totals(results: Sequence[Result]) -> Table:
    """Returns a table of result counts per target and runtime. It is empty if there are none."""
    groups = defaultdict(list)
    for result in results:
        groups[_ran_on(result)].append(result)
    rows: list[list[Cell]] = [[on or "the model", counts_text(own)] for on, own in groups.items()]
    return Table(("On", "Results"), rows if any(groups) else [])


def _results(results: Sequence[Result], strict: bool) -> Table:
    if len(results) > _MOST_ROUTINE_ROWS:
        results = [result for result in results if result.is_bad(strict) or is_noteworthy(result)]
    columns = 3 if any(map(_ran_on, results)) else 2
    rows: list[list[Cell]] = [[_status(r, strict), code(r.name), _ran_on(r)] for r in results]
    return Table(("Status", "Fixture", "On")[:columns], [row[:columns] for row in rows])


def _status(result: Result, strict: bool) -> Cell:
    words = [*qualifiers(result), *(["warning"] if result.warnings else [])]
    status = Span(result.status, is_strong=result.is_bad(strict))
    return (status, f" ({', '.join(words)})") if words else status


def _tensors(results: Sequence[Result]) -> Table:
    rows: list[list[Cell]] = []
    hidden = 0
    for result in results:
        tensors = (
            []
            if result.expected_failure or result.outside_claims
            else list(filter(_is_worth_a_row, result.tensors))
        )
        shown = sorted(tensors, key=lambda tensor: tensor.passed)[:_TENSORS_FOR_A_RESULT]
        name = (code(result.name), " ", *on) if (on := _ran_on(result)) else code(result.name)
        rows += ([name, *tensor_row(tensor)] for tensor in shown)
        hidden += len(tensors) - len(shown)
    return Table(("Fixture", *TENSOR_HEADINGS), rows, note=left_out(hidden, "tensors"))


def _is_worth_a_row(tensor: TensorResult) -> bool:
    if tensor.change:
        return tensor.change is not Change.SAME
    return not tensor.passed or tensor.agreement is not None


def _messages(results: Sequence[Result], strict: bool, room: int) -> str:
    texts = [
        (result, text)
        for result in filter(is_noteworthy, results)
        if (text := "\n".join(filter(None, [message(result), *note_lines(result)])))
    ]
    if not texts:
        return ""
    blocks = (markdown_code_block(f"{r.status} {subject(r)}\n{text}") for r, text in texts)
    shown = fitting(blocks, room)
    body = "\n\n".join(filter(None, [*shown, left_out(len(texts) - len(shown), "messages")]))
    is_open = len(texts) <= _MOST_OPEN_MESSAGES and any(r.is_bad(strict) for r, _ in texts)
    start = "<details open>" if is_open else "<details>"
    return f"{start}<summary>Messages</summary>\n\n{body}\n\n</details>"
