"""Sentences that every report words alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from persistor.compare.agreement import agreement_text
from persistor.errors import listed
from persistor.reports.sentences import sentence
from persistor.results import Change, Divergence, Result, Status, TensorResult

_CHANGES = {
    Change.WITHIN_TOLERANCE: "within tolerance",
    Change.SHAPE: "other shape",
    Change.DTYPE: "other dtype",
}
_FAULTS = {Status.FAILED: "wrong", Status.ERROR: "raises", Status.UNSUPPORTED: "unsupported"}


def divergence_term(divergence: Divergence) -> str:
    return "Suspected first divergence" if divergence.confirmed is False else "First divergence"


def divergence_text(divergence: Divergence) -> str:
    return f"{divergence_term(divergence)}: {_op_text(divergence)}."


def fault_word(divergence: Divergence) -> str:
    return _FAULTS[divergence.status] + (" (suspected)" if divergence.confirmed is False else "")


def _op_text(divergence: Divergence) -> str:
    attributes = ", ".join(f"{key}={value}" for key, value in divergence.attributes)
    details = f"{divergence.op}; {attributes}" if attributes else divergence.op
    return f"'{divergence.node}' ({details})"


def _fault_lines(divergences: Sequence[Divergence]) -> list[str]:
    """Ops that differ by their names alone share a line."""
    alike: dict[Divergence, list[Divergence]] = {}
    for divergence in divergences:
        message = "" if divergence.status is Status.FAILED else divergence.message
        alike.setdefault(replace(divergence, node="", message=message), []).append(divergence)
    lines = [f"Ops at fault: {len(divergences):,}"]
    for first, *others in alike.values():
        names = listed((f"'{other.node}'" for other in others), 3)
        parts = [f"{_op_text(first)}.", first.message, f"Likewise {names}." if others else ""]
        lines.append(f"  {fault_word(first)}: {' '.join(filter(None, parts))}")
    return lines


def full_message(result: Result) -> str:
    lines = [result.message, result.cause and f"Cause: {result.cause.rstrip('.')}."]
    if result.first_divergence:
        lines.append(divergence_text(result.first_divergence))
    if result.divergences:
        lines += _fault_lines(result.divergences)
    return "\n".join(filter(None, lines))


def subject(result: Result) -> str:
    """Its name, with what was run in place of the entry's own model."""
    other = result.target or result.runtime
    return f"{result.name} [{other}]" if other else result.name


def change_notes(result: Result) -> list[str]:
    """A line for each thing that had to be changed before it could be run and compared."""
    return [
        *(f"repaired: {repair}" for repair in result.repairs),
        *(f"adapted: {adaptation}" for adaptation in result.adaptations),
    ]


def qualifiers(result: Result) -> list[str]:
    """The words that stand beside a result's status."""
    facts = {
        "folded": result.folded,
        "rounding": result.rounding,
        "order only": result.open_order,
        "NaN only": result.nan_only,
    }
    return [word for word, holds in facts.items() if holds]


def tensor_verdict(tensor: TensorResult, word: str) -> str:
    """The word for its status, or else its change, and the figure that it reached."""
    if tensor.change:
        word = _CHANGES.get(tensor.change, tensor.change)
    return f"{word}: {agreement_text(tensor.agreement)}" if tensor.agreement else word


def counts_text(results: Sequence[Result]) -> str:
    """Such as `3 passed (1 folded), 1 failed, 2 with warnings`."""
    parts = []
    for status in Status:
        found = [result for result in results if result.status is status]
        details = Counter(word for result in found for word in qualifiers(result))
        if expected := sum(result.expected_failure for result in found):
            details["expected"] = expected
        detail = ", ".join(f"{count:,} {word}" for word, count in details.items())
        if found:
            parts.append(f"{len(found):,} {status}" + (f" ({detail})" if detail else ""))
    if warned := sum(bool(result.warnings) for result in results):
        parts.append(f"{warned:,} with warnings")
    return ", ".join(parts) or "nothing to do"


def worded(result: Result) -> Result:
    """The result with its causes as sentences."""

    def op(found: Divergence) -> Divergence:
        if found.change:
            found = replace(
                found, attributes=(("changed", sentence(found.change)), *found.attributes)
            )
        return replace(
            found,
            message="\n".join(filter(None, [found.message, *map(sentence, found.causes)])),
            causes=(),
        )

    if result.faulty_ops or result.searched_all_ops:
        result = replace(
            result,
            first_divergence=result.first_faulty_op,
            unsupported_ops=tuple(result.unsupported_op_types),
            divergences=tuple(d for d in result.faulty_ops if d.node)
            if result.searched_all_ops
            else None,
        )
    message = "\n".join(filter(None, [result.message, *map(sentence, result.causes)]))
    return replace(
        result,
        message=f"{result.place}: {result.name}: {message}" if result.place else message,
        causes=(),
        place="",
        cause=sentence(result.root_cause) if result.root_cause else result.cause,
        warnings=tuple(map(sentence, result.warnings)),
        repairs=tuple(map(sentence, result.repairs)),
        adaptations=tuple(map(sentence, result.adaptations)),
        first_divergence=result.first_divergence and op(result.first_divergence),
        divergences=result.divergences and tuple(map(op, result.divergences)),
    )
