"""Which of a suite's results get an entry on the page, so that the page stays small."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from persistor.reports.html_markup import Markup
from persistor.reports.html_result import filter_labels, result_entry
from persistor.reports.scoreboard import OUTCOMES, Scoreboard, outcome_of
from persistor.results import Result, ResultKey, Status

# In characters. The entries get what the table of ops leaves of the page.
_PAGE, _TABLE_PER_RESULT, _LEAST_ROOM = 9_000_000, 110, 2_000_000
_TOO_LITTLE_TO_FILL = 40_000


class Place(NamedTuple):
    """The line of the page that a result's entry stands under."""

    outcome: str
    op: str
    runtime: str


@dataclass(frozen=True)
class Entries:
    results: Mapping[Place, Sequence[Result]]
    """All but the plain passes."""
    markup: Mapping[Place, Sequence[Markup]]
    anchors: Mapping[ResultKey, str]
    """Of the results that have an entry, or share one."""
    place_anchors: Mapping[Place, str]


def entries_within_limit(board: Scoreboard) -> Entries:
    """Every place gets its first entry before any gets a second. Then wrong values go first."""
    results = _by_place(board)
    queue = [
        ((rank > 0, list(OUTCOMES).index(place.outcome), rank), place, alike)
        for place, own in results.items()
        for rank, alike in enumerate(_alike(own))
    ]
    cells = sum(sum(counts.values()) for counts in board.case_totals.values())
    room = max(_PAGE - cells * _TABLE_PER_RESULT, _LEAST_ROOM)
    markup, anchors = defaultdict(list), {}
    for number, (_, place, alike) in enumerate(sorted(queue, key=lambda item: item[0])):
        entry = result_entry(alike[0], f"s{number}", is_open=False, alike=len(alike) - 1)
        if len(entry) <= room:
            room -= len(entry)
            markup[place].append(entry)
            anchors.update({result.key: f"s{number}" for result in alike})
        elif room < _TOO_LITTLE_TO_FILL:
            break
    return Entries(results, markup, anchors, {place: f"p{n}" for n, place in enumerate(results)})


def _by_place(board: Scoreboard) -> dict[Place, list[Result]]:
    found = defaultdict(list)
    for op, rows in board.ops.items():
        for row in rows.values():
            for runtime, result in zip(board.runtimes, row, strict=True):
                if result and _has_more_to_say(result):
                    found[Place(outcome_of(result), op, runtime)].append(result)
    return dict(found)


def _has_more_to_say(result: Result) -> bool:
    is_plain = result.status is Status.PASSED and not result.rounding
    return not is_plain or bool(result.message or result.warnings)


def _alike(results: Sequence[Result]) -> list[list[Result]]:
    """Results that say the same, with no wrong tensor to show, share an entry."""
    found: dict[Hashable, list[Result]] = defaultdict(list)
    for result in results:
        differs = any(tensor.rounding or not tensor.passed for tensor in result.tensors)
        said = result.message, result.warnings, result.unsupported_ops, filter_labels([result])
        found[result.key if differs else said].append(result)
    return list(found.values())
