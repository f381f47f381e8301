"""Goldens that could hardly fail."""

from collections.abc import Container

import numpy as np

from persistor.compare.comparison import comparison
from persistor.compare.differences import blocks, widen
from persistor.compare.tolerance import Tolerance, ToleranceFor
from persistor.compare.verdicts import in_effect, refuse_misfits
from persistor.tensors import STRING, Arrays, is_inexact

# Exact zeros are common in sound outputs (after a ReLU), so they only count once they dominate.
_MOST_TINY, _MOST_TINY_OR_ZERO = 0.5, 0.9
_SAMPLE = 4096


class Shortlist(dict[str, np.ndarray]):
    """The outputs to warn of. Their tolerances may name any of those that they are `among`."""

    def __init__(self, among: Arrays, excused: Container[str]) -> None:
        super().__init__((name, values) for name, values in among.items() if name not in excused)
        self.among = among


def weaknesses(predictions: Arrays, tolerance_for: ToleranceFor) -> tuple[str, ...]:
    """A warning for each such output. A tolerance that cannot apply at all raises."""
    outputs = predictions.among if isinstance(predictions, Shortlist) else predictions
    refuse_misfits(outputs, tolerance_for)
    held = in_effect(outputs, tolerance_for)
    found = ((name, _weakness(values, held[name])) for name, values in predictions.items())
    return tuple(f"'{name}' could hardly fail: {fault}" for name, fault in found if fault)


def _weakness(values: np.ndarray, tolerance: Tolerance) -> str | None:
    if not tolerance.reads_values:
        return None
    if values.size == 0:
        return "it holds no values. Choose inputs that give some."
    if not tolerance.is_by_value:
        kind = comparison(tolerance.compare)
        if not kind.misfit(values, tolerance):
            return kind.weakness(values, tolerance)
        tolerance = tolerance.by_values()
    if not is_inexact(values.dtype):
        return _nearly_one_value(values, tolerance)
    nan = tiny = zero = 0
    low, high = np.full(2, np.inf), np.full(2, -np.inf)
    for (block,) in blocks(values):
        wide = widen(block)
        nan += int(np.isnan(wide).sum())
        tiny += int((np.abs(wide) < tolerance.atol).sum())
        zero += int((wide == 0).sum()) if tolerance.atol else 0
        low = np.minimum(low, [wide.real.min(), wide.imag.min()])
        high = np.maximum(high, [wide.real.max(), wide.imag.max()])
    if nan == values.size:
        return "all its values are NaN. Check the inputs' range and the weights."
    with np.errstate(all="ignore"):
        middle = (low + high) / 2
        reach = tolerance.allowance(np.hypot(*middle))
        is_flat = np.all(low == high) or np.hypot(*(high - low)) / 2 <= reach < np.inf
    if values.size > 1 and is_flat:
        return (
            f"all its values are within tolerance of one constant, {middle[0]:g}. "
            "Check the weights and the inputs, or tighten the tolerance."
        )
    if tiny - zero > _MOST_TINY * values.size or tiny > _MOST_TINY_OR_ZERO * values.size:
        return (
            f"{tiny:,} of its {values.size:,} values are below atol {tolerance.atol:g}. "
            "Lower atol (`persistor calibrate`), or store the logits too."
        )
    return None


def _nearly_one_value(values: np.ndarray, tolerance: Tolerance) -> str | None:
    flat = values.reshape(-1)
    candidates, counts = np.unique(flat[:: -(-flat.size // _SAMPLE)], return_counts=True)
    commonest = candidates[[np.argmax(counts)]]
    others = sum(np.count_nonzero(block != commonest) for (block,) in blocks(flat))
    if flat.size == 1 or others / flat.size > tolerance.mismatch:
        return None
    shown = repr(commonest[0]) if values.dtype == STRING else commonest[0]
    return (
        f"all its values are within tolerance of one constant, {shown}. "
        "Check the weights and the inputs."
    )
