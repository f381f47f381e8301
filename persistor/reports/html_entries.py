"""Which of a suite's results get an entry on the page, so that the page stays small."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from persistor.reports.html_markup import Markup
from persistor.reports.html_result import filter_labels, result_entry
from persistor.reports.scoreboard import OUTCOMES, Scoreboard, outcome_of
from persistor.results import Result, ResultKey, Status

_MOST_CHARACTERS = 4_000_000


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
    markup, anchors, room = defaultdict(list), {}, _MOST_CHARACTERS
    for number, (_, place, alike) in enumerate(sorted(queue, key=lambda item: item[0])):
        entry = result_entry(alike[0], f"s{number}", is_open=False, alike=len(alike) - 1)
        if len(entry) <= room:
            room -= len(entry)
            markup[place].append(entry)
            anchors.update({result.key: f"s{number}" for result in alike})
        elif room < _MOST_CHARACTERS // 100:
            break
    return Entries(results, markup, anchors, {place: f"p{n}" for n, place in enumerate(results)})


def _by_place(board: Scoreboard) -> dict[Place, list[Result]]:
    found = defaultdict(list)
    for op, rows in board.ops.items():
        for row in rows.values():
            for runtime, result in zip(board.runtimes, row, strict=True):
                if result and (result.status != Status.PASSED or result.message or result.warnings):
                    found[Place(outcome_of(result), op, runtime)].append(result)
    return dict(found)


def _alike(results: Sequence[Result]) -> list[list[Result]]:
    """Results that say the same, with no wrong tensor to show, share an entry."""
    found: dict[Hashable, list[Result]] = defaultdict(list)
    for result in results:
        said = result.message, result.warnings, result.unsupported_ops, filter_labels([result])
        found[said if all(t.passed for t in result.tensors) else result.key].append(result)
    return list(found.values())
