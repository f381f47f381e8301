"""Compares tensors with their goldens. Nothing here loads TensorFlow."""

from persistor.compare.causes import failures
from persistor.compare.tolerance import Tolerance, ToleranceFor, ToleranceOverride, fit_to_runs
from persistor.compare.verdicts import (
    Pool,
    compare_all,
    compare_tensor,
    share_of,
    with_pooled,
    worst_by_name,
)
from persistor.compare.weaknesses import ConstantAnswers, weak_goldens

__all__ = [
    "ConstantAnswers",
    "Pool",
    "Tolerance",
    "ToleranceFor",
    "ToleranceOverride",
    "compare_all",
    "compare_tensor",
    "failures",
    "fit_to_runs",
    "share_of",
    "weak_goldens",
    "with_pooled",
    "worst_by_name",
]
