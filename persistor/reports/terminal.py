"""The report for a person at a terminal, or reading a nightly job's log."""

import re
from collections.abc import Sequence

from persistor.reports.wording import change_notes, full_message, qualifiers, subject, worded
from persistor.results import Result, Status

_INDENT = " " * 12
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_noteworthy(result: Result) -> bool:
    if result.expected_failure:
        return False
    is_routine = result.status in (Status.PASSED, Status.UNCHANGED)
    return not is_routine or bool(result.warnings or result.message or result.causes)


def result_text(result: Result) -> str:
    result = worded(result)
    words = "".join(f" ({word})" for word in qualifiers(result))
    details = [
        *full_message(result).splitlines(),
        *change_notes(result),
        *(f"warning: {warning}" for warning in result.warnings),
    ]
    head = f"{result.status:<{len(_INDENT)}}{subject(result)}{words}"
    return printable("\n".join([head, *(_INDENT + line for line in details)]))


def listing_text(results: Sequence[Result]) -> str:
    width = max((len(result.name) for result in results), default=0)
    return "".join(printable(f"{r.name:<{width}}  {r.message}\n") for r in map(worded, results))


def printable(text: str) -> str:
    """Names come from strangers' files, and must not steer the terminal."""
    return _CONTROL.sub(lambda control: repr(control[0])[1:-1], text)
