"""Marks the failures for which no op is to blame: rounding, and an order that is left open."""

from dataclasses import replace

from persistor.compare import ToleranceFor, compare_all, failure_text
from persistor.compare.verdicts import rearranged
from persistor.divergence.open_order import open_order_cause, unsorted_top_k, with_open_order
from persistor.errors import listed
from persistor.execution.float64.verdict import judge_rounding
from persistor.execution.pieces import Piece
from persistor.results import Result, Status, TensorResult
from persistor.tensors import Arrays


def with_harmless_marked(
    result: Result,
    piece: Piece,
    golden: Arrays,
    actual: Arrays,
    tolerance_for: ToleranceFor,
    *,
    allow_rounding: bool,
) -> Result:
    """For a failed result. The piece's outputs are the tensors that both sides have."""
    failed = [tensor.name for tensor in result.tensors if not tensor.passed]
    compared = {name: golden[name] for name in piece.outputs}
    reordered = _in_open_order(piece, compared, actual, tolerance_for)
    suspects = {name: golden[name] for name in failed if name in compared.keys() - reordered.keys()}
    arranged = {**actual, **rearranged(compared, actual, tolerance_for)}
    rounding = judge_rounding(piece, suspects, arranged, tolerance_for)

    def marked(tensor: TensorResult) -> TensorResult:
        if tensor.name in rounding.explained:
            message = f"{tensor.message} Rounding explains it."
            return replace(tensor, passed=allow_rounding, rounding=True, message=message)
        if tensor.name in reordered and not tensor.passed:
            message = f"{tensor.name}: the same values, in another order."
            return replace(tensor, open_order=True, message=message)
        return tensor

    tensors = tuple(map(marked, result.tensors))
    lines = [failure_text(tensors)]
    if allow_rounding and rounding.explained:
        names = listed(name for name in failed if name in rounding.explained)
        lines.append(f"{names}: outside the tolerance by rounding alone, which is allowed.")
    if rounding.obstacle:
        lines.append(f"Rounding was not judged, since {rounding.obstacle}")
    if not rounding.is_all_float64 and any(tensor.has_fault for tensor in tensors):
        lines.append(f"It is more than rounding, judged against {rounding.reference}.")
    result = replace(result, tensors=tensors, message="\n".join(filter(None, lines)))
    if all(tensor.passed for tensor in tensors):
        result = replace(result, status=Status.PASSED)
    if result.has_fault:
        return result
    causes = [reordered[name] for name in failed if name in reordered][:1]
    if rounding.explained:
        remedy = "" if allow_rounding else "; --allow-rounding lets it pass"
        causes.append(f"rounding, judged value by value against {rounding.reference}{remedy}")
    return replace(result, cause="; ".join(causes))


def _in_open_order(
    piece: Piece, golden: Arrays, actual: Arrays, tolerance_for: ToleranceFor
) -> dict[str, str]:
    """The tensors that match once their order is left open, each with the cause to report."""
    if not (sources := unsorted_top_k(piece)):
        return {}
    verdicts = compare_all(golden, actual, with_open_order(piece, tolerance_for))
    # Values that match in some order are not right unless their indices follow them.
    broken = {sources[v.name].name for v in verdicts if not v.passed and v.name in sources}
    return {name: open_order_cause(op) for name, op in sources.items() if op.name not in broken}
