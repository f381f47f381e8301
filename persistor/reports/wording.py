"""Builds the text that describes a whole result. `sentences` has the text of each cause."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum

from persistor.errors import listed
from persistor.reports.sentences import sentence
from persistor.reports.sentences.comparisons import agreement_text
from persistor.reports.tables import Span, Table, code, printable
from persistor.results import Change, Divergence, Result, Status, TensorResult

TENSOR_HEADINGS = ("Tensor", "Verdict", "Mismatched", "Max abs", "Max rel")

_INDENT = " " * 12
_CHANGES = {
    Change.WITHIN_TOLERANCE: "within tolerance",
    Change.SHAPE: "other shape",
    Change.DTYPE: "other dtype",
}
_OUTCOME_WORDS = {
    "nan": "NaN only",
    "order": "order only",
    "kernel": "kernel behaviour",
    "unclaimed": "outside claims",
}
_FAULTS = {Status.FAILED: "wrong", Status.ERROR: "raises", Status.UNSUPPORTED: "unsupported"}


class Outcome(StrEnum):
    """A status in more detail, from worst to best. The values are also CSS classes."""

    FAILED = "failed"
    NAN_ONLY = "nan"
    ORDER_ONLY = "order"
    ROUNDING = "rounding"
    ERROR = "error"
    UNSUPPORTED = "unsupported"
    KERNEL = "kernel"
    """A failed case in which TensorFlow's kernel decides what the op's documentation does not."""
    SKIPPED = "skipped"
    UPDATED = "updated"
    CREATED = "created"
    PASSED = "passed"
    FOLDED = "folded"
    UNCHANGED = "unchanged"
    UNCLAIMED = "unclaimed"


def outcome_of(result: Result) -> Outcome:
    """Returns the result's detailed status, or else the reason why the result is counted apart."""
    if result.outside_claims:
        return Outcome.UNCLAIMED
    is_excepted = result.is_kernel_behaviour and result.status is Status.FAILED
    return Outcome.KERNEL if is_excepted else plain_outcome(result)


def plain_outcome(result: Result) -> Outcome:
    """Returns the result's detailed status, ignoring claims and any known-failures file."""
    if result.status is Status.FAILED:
        return failure_kind(result)
    is_folded = result.status is Status.PASSED and result.folded
    return Outcome.FOLDED if is_folded else Outcome(result.status)


def failure_kind(found: Result | TensorResult) -> Outcome:
    if found.rounding:
        return Outcome.ROUNDING
    if found.open_order:
        return Outcome.ORDER_ONLY
    return Outcome.NAN_ONLY if found.nan_only else Outcome.FAILED


def outcome_text(outcome: str) -> str:
    return _OUTCOME_WORDS.get(outcome, outcome)


def explanation(result: Result) -> str:
    """Returns the text of the result's causes, after the manifest line if that is known."""
    text = "\n".join(map(sentence, result.causes))
    return f"{result.place}: {result.name}: {text}" if result.place else text


def message(result: Result) -> str:
    """Returns a result's full message: its causes, why the values changed, and the ops at fault."""
    lines = [explanation(result)]
    if result.root_cause:
        lines.append(f"Cause: {sentence(result.root_cause).rstrip('.')}.")
    if first := result.first_faulty_op:
        lines.append(f"{divergence_term(first)}: {_op_text(first)}.")
    if faulty_ops := listed_faulty_ops(result):
        lines += _faulty_op_lines(faulty_ops)
    return "\n".join(filter(None, lines))


def note_lines(result: Result) -> list[str]:
    return [
        *([f"not claimed: {listed(result.outside_claims)}"] if result.outside_claims else []),
        *(f"repaired: {sentence(repair)}" for repair in result.repairs),
        *(f"adapted: {sentence(adaptation)}" for adaptation in result.adaptations),
        *(f"warning: {text}" for text in warning_texts(result)),
    ]


def warning_texts(result: Result) -> list[str]:
    """Returns each warning once. A run can raise a warning that its golden has stored too."""
    return list(dict.fromkeys(map(sentence, result.warnings)))


def result_text(result: Result) -> str:
    words = "".join(f" ({word})" for word in qualifiers(result))
    head = f"{result.status:<{len(_INDENT)}}{subject(result)}{words}"
    details = [*message(result).splitlines(), *note_lines(result)]
    return printable("\n".join([head, *(_INDENT + line for line in details)]))


def is_noteworthy(result: Result) -> bool:
    """Whether the result is shown without `--verbose`."""
    if result.expected_failure or result.outside_claims:
        return False
    is_routine = result.status in (Status.PASSED, Status.UNCHANGED) and not result.is_bad()
    return not is_routine or bool(result.warnings or result.causes)


def subject(result: Result) -> str:
    """Returns the result's name with its target or runtime, such as `mnist [onnxruntime]`."""
    other = result.target or result.runtime
    return f"{result.name} [{other}]" if other else result.name


def qualifiers(result: Result) -> list[str]:
    """Returns the words, such as `rounding`, that are shown in brackets after a result's status."""
    facts = {
        "folded": result.folded,
        "rounding": result.rounding,
        "order only": result.open_order,
        "NaN only": result.nan_only,
        "kernel behaviour": result.is_kernel_behaviour,
        "outside claims": result.outside_claims,
        "expected": result.expected_failure,
        "unexpected": result.unexpected_pass,
    }
    return [word for word, holds in facts.items() if holds]


def counts_text(results: Sequence[Result]) -> str:
    """Returns a summary such as `3 passed (1 folded), 1 failed, 2 with warnings`."""
    parts = []
    for status in Status:
        if found := [result for result in results if result.status is status]:
            details = Counter(word for result in found for word in qualifiers(result))
            detail = ", ".join(f"{count:,} {word}" for word, count in details.items())
            parts.append(f"{len(found):,} {status}" + (f" ({detail})" if detail else ""))
    if warned := sum(bool(result.warnings) for result in results):
        parts.append(f"{warned:,} with warnings")
    return ", ".join(parts) or "nothing to do"


def failure_headline(results: Sequence[Result], strict: bool) -> str | None:
    """Returns a headline such as `2 of 9 did not pass`, or None if the command succeeds."""
    if all(result.status is Status.SKIPPED for result in results):
        return "No fixture was looked at"
    bad = sum(result.is_bad(strict) for result in results)
    claimed = sum(not result.outside_claims for result in results)
    return f"{bad:,} of {claimed:,} did not pass" if bad else None


def tensor_row(tensor: TensorResult) -> list[str | Span]:
    """Returns a tensor's table row: name, verdict, mismatch count, and largest errors."""
    outcome = Outcome.PASSED if tensor.passed and not tensor.rounding else failure_kind(tensor)
    verdict = _CHANGES.get(tensor.change, tensor.change) if tensor.change else outcome_text(outcome)
    if tensor.agreement:
        verdict = f"{verdict}: {agreement_text(tensor.agreement)}"
    errors = (
        "–" if error is None else f"{error:.3g}" for error in (tensor.max_abs, tensor.max_rel)
    )
    return [code(tensor.name), Span(verdict, style=outcome), f"{tensor.mismatched:,}", *errors]


def listed_faulty_ops(result: Result) -> list[Divergence]:
    """Returns every op at fault if the search looked for all of them, and otherwise nothing."""
    return [op for op in result.faulty_ops if op.node] if result.searched_all_ops else []


def faulty_op_table(faulty_ops: Iterable[Divergence]) -> Table:
    rows = [
        [code(_op_text(op)), Span(_fault_word(op), style=op.status), code(op_message(op))]
        for op in faulty_ops
    ]
    return Table(("Op at fault", "Fault", "When run alone"), rows, style="causes")


def divergence_term(op: Divergence) -> str:
    return "First divergence" if op.confirmed else "Suspected first divergence"


def op_attributes(op: Divergence) -> dict[str, str]:
    return ({"changed": sentence(op.change)} if op.change else {}) | dict(op.attributes)


def op_message(op: Divergence) -> str:
    """Returns one line on what went wrong when the op ran alone."""
    return sentence(op.causes[0]).partition("\n")[0] if op.causes else ""


def _fault_word(op: Divergence) -> str:
    return _FAULTS[op.status] + ("" if op.confirmed else " (suspected)")


def _op_text(op: Divergence) -> str:
    attributes = ", ".join(f"{key}={value}" for key, value in op_attributes(op).items())
    details = f"{op.op}; {attributes}" if attributes else op.op
    return f"'{op.node}' ({details})"


def _faulty_op_lines(faulty_ops: Sequence[Divergence]) -> list[str]:
    """Returns lines that list the faulty ops. Ops of one type that fail alike share a line."""
    alike: dict[object, list[Divergence]] = {}
    for op in faulty_ops:
        error = "" if op.status is Status.FAILED else op_message(op)
        kind = op.op, op.attributes, op.dtype, op.status, op.confirmed, error
        alike.setdefault(kind, []).append(op)
    lines = [f"Ops at fault: {len(faulty_ops):,}"]
    for first, *others in alike.values():
        names = listed((f"'{other.node}'" for other in others), 3)
        parts = [f"{_op_text(first)}.", op_message(first), f"Likewise {names}." if others else ""]
        lines.append(f"  {_fault_word(first)}: {' '.join(filter(None, parts))}")
    return lines
