"""Weak goldens as sentences."""

from collections.abc import Container

import numpy as np

from persistor.compare.tolerance import ToleranceFor
from persistor.compare.verdicts import weak_goldens
from persistor.tensors import Arrays


class Shortlist(dict[str, np.ndarray]):
    def __init__(self, among: Arrays, excused: Container[str]) -> None:
        super().__init__((name, values) for name, values in among.items() if name not in excused)
        self.among = among


def weaknesses(
    predictions: Arrays, tolerance_for: ToleranceFor, allowed: Container[str] = ()
) -> tuple[str, ...]:
    from persistor.reports.sentences import sentence

    outputs = predictions.among if isinstance(predictions, Shortlist) else predictions
    found = weak_goldens(outputs, tolerance_for, allowed)
    return tuple(sentence(cause) for cause in found if cause.output in predictions)
