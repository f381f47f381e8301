"""The summary for a pull request or a job's page: what needs reading first, in a limited size."""

from collections import defaultdict
from collections.abc import Sequence

from persistor.reports.markdown_markup import code, code_block, document, fitting, left_out, table
from persistor.reports.terminal import is_noteworthy
from persistor.reports.wording import (
    change_notes,
    counts_text,
    full_message,
    qualifiers,
    subject,
    tensor_verdict,
)
from persistor.results import Change, Result, Status, TensorResult

# In bytes. Together they stay below the 65,536 characters of a comment on GitHub.
_ROOM_FOR_TOTALS, _ROOM_FOR_RESULTS = 4_000, 10_000
_ROOM_FOR_TENSORS, _ROOM_FOR_MESSAGES = 18_000, 26_000
_TENSORS_FOR_A_RESULT = 10
_MOST_ROUTINE_ROWS = 20
_MOST_OPEN_MESSAGES = 10


def markdown_report(results: Sequence[Result], command: str = "", *, strict: bool = False) -> bytes:
    ordered = sorted(results, key=lambda result: _urgency(result, strict))
    return document(
        f"### {f'persistor {command}'.strip()}: {counts_text(results)}",
        _verdict(results, strict),
        _totals(results),
        _results(ordered, strict),
        _tensors(ordered),
        _messages(ordered, strict),
    )


def _urgency(result: Result, strict: bool) -> tuple[bool, ...]:
    is_updated = result.status is Status.UPDATED
    return not result.is_bad(strict), not is_updated, not is_noteworthy(result)


def _verdict(results: Sequence[Result], strict: bool) -> str:
    if all(result.status is Status.SKIPPED for result in results):
        return "**No fixture was looked at.**"
    bad = sum(result.is_bad(strict) for result in results)
    return f"**{bad:,} of {len(results):,} did not pass.**" if bad else ""


def _ran_on(result: Result) -> str:
    facts = {"target": result.target, "runtime": result.runtime}
    return ", ".join(f"{word} {code(name)}" for word, name in facts.items() if name)


def _totals(results: Sequence[Result]) -> str:
    groups = defaultdict(list)
    for result in results:
        groups[_ran_on(result)].append(result)
    if list(groups) in ([], [""]):
        return ""
    rows = ([name or "the model", counts_text(found)] for name, found in groups.items())
    return table(("On", "Results"), rows, len(groups), _ROOM_FOR_TOTALS)


def _status(result: Result, strict: bool) -> str:
    words = qualifiers(result)
    words += ["expected"] if result.expected_failure else []
    words += ["warning"] if result.warnings else []
    status = f"**{result.status}**" if result.is_bad(strict) else str(result.status)
    return f"{status} ({', '.join(words)})" if words else status


def _results(results: Sequence[Result], strict: bool) -> str:
    """Of many results, the heading's count says enough about the routine ones."""
    if len(results) > _MOST_ROUTINE_ROWS:
        results = [r for r in results if r.is_bad(strict) or is_noteworthy(r)]
    has_others = any(map(_ran_on, results))
    rows = (
        [_status(r, strict), code(_name(r)), *([_ran_on(r)] if has_others else [])] for r in results
    )
    headings = ("Status", "Fixture", *(["On"] if has_others else []))
    return table(headings, rows, len(results), _ROOM_FOR_RESULTS)


def _name(result: Result) -> str:
    return result.name


def _tensors(results: Sequence[Result]) -> str:
    telling = [
        (result, sorted(filter(_is_telling, result.tensors), key=lambda tensor: tensor.passed))
        for result in results
        if not result.expected_failure
    ]
    rows = (
        [f"{code(_name(result))} {_ran_on(result)}".strip(), code(tensor.name), *_figures(tensor)]
        for result, tensors in telling
        for tensor in tensors[:_TENSORS_FOR_A_RESULT]
    )
    headings = ("Fixture", "Tensor", "Verdict", "Mismatched", "Max abs", "Max rel")
    return table(headings, rows, sum(len(tensors) for _, tensors in telling), _ROOM_FOR_TENSORS)


def _is_telling(tensor: TensorResult) -> bool:
    if tensor.change:
        return tensor.change is not Change.SAME
    return not tensor.passed or tensor.agreement is not None


def _figures(tensor: TensorResult) -> list[str]:
    verdict = tensor_verdict(tensor, "passed" if tensor.passed else "failed")
    errors = ("" if error is None else f"{error:.3g}" for error in (tensor.max_abs, tensor.max_rel))
    return [verdict, f"{tensor.mismatched:,}", *errors]


def _messages(results: Sequence[Result], strict: bool) -> str:
    told = [(r, text) for r in results if is_noteworthy(r) and (text := _message(r))]
    if not told:
        return ""
    parts = fitting(
        (code_block(f"{r.status} {subject(r)}\n{t}") for r, t in told), _ROOM_FOR_MESSAGES
    )
    body = "\n\n".join(parts) + left_out(len(told) - len(parts), "messages")
    is_open = len(told) <= _MOST_OPEN_MESSAGES and any(r.is_bad(strict) for r, _ in told)
    return (
        f"<details{' open' if is_open else ''}><summary>Messages</summary>\n\n{body}\n\n</details>"
    )


def _message(result: Result) -> str:
    warnings = (f"warning: {warning}" for warning in result.warnings)
    return "\n".join(filter(None, [full_message(result), *change_notes(result), *warnings]))
