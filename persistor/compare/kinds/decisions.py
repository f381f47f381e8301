"""`compare: decisions` requires a share `min` of the samples to have the golden's decisions.

A score above `threshold` means yes. Of several independent labels, most say no on both sides, so a
sample agrees only if all its decisions do.
"""

import numpy as np

from persistor.compare import causes, differences
from persistor.compare.differences import row_blocks, widen
from persistor.compare.tolerance import Comparison, Pair, Tolerance, read_min, read_number
from persistor.results import Agreement, TensorResult


def _threshold(tolerance: Tolerance) -> float:
    return tolerance.setting("threshold", 0.5)


def _samples(values: np.ndarray) -> np.ndarray:
    """Returns `values` as (samples, labels). Each value of a vector is a sample."""
    labels = values.shape[-1] if values.ndim > 1 and values.size else 1
    return values.reshape(-1, labels)


def _decisions(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Returns 1 for yes, 0 for no and -1 for NaN."""
    wide = widen(scores)
    return np.where(np.isnan(wide), -1, wide > threshold).astype(np.int8)


def _judge(pair: Pair, tolerance: Tolerance) -> TensorResult:
    threshold, golden, actual = _threshold(tolerance), _samples(pair.golden), _samples(pair.actual)
    differ = np.concatenate(
        [
            _decisions(g, threshold) != _decisions(a, threshold)
            for g, a in row_blocks(golden, actual)
        ]
    )
    wrong = np.flatnonzero(differ.any(axis=1))
    needed = tolerance.setting("min", 1.0 - tolerance.mismatch)
    agreement = Agreement("decision", "samples", len(golden) - len(wrong), len(golden), needed)
    cause = None
    if not agreement.is_enough:
        examples = (
            (
                differences.index_of(row * golden.shape[1] + label, pair.golden.shape or (1,)),
                float(golden[row, label]),
                float(actual[row, label]),
            )
            for row in wrong[: causes.MOST_EXAMPLES].tolist()
            for label in [int(differ[row].argmax())]
        )
        cause = causes.WrongDecisions(agreement, threshold, tuple(examples))
    gross = differences.first_broken_sample(golden, actual, wrong)
    return differences.agreement_result(pair, agreement, cause, gross)


def _weakness(values: np.ndarray, tolerance: Tolerance) -> causes.Weakness | None:
    decisions = _decisions(_samples(values), _threshold(tolerance))
    needed = tolerance.setting("min", 1.0 - tolerance.mismatch)
    same, answer = max((int((decisions == yes).all(axis=1).sum()), yes) for yes in (False, True))
    if len(decisions) == 1 or same < needed * len(decisions):
        return None
    kind = causes.WeaknessKind.SAME_DECISIONS
    return causes.Weakness(
        kind, same, len(decisions), _threshold(tolerance), "yes" if answer else "no"
    )


COMPARISON = Comparison(
    _judge,
    options={"min": read_min, "threshold": read_number},
    is_by_value=False,
    check_golden=lambda values, _: differences.require_real(values),
    weakness=_weakness,
)
