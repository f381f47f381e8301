"""Compares tensors with their goldens. Nothing here loads TensorFlow."""

from persistor.compare.causes import failures
from persistor.compare.tolerance import Tolerance, ToleranceFor, ToleranceOverride
from persistor.compare.verdicts import compare_all, compare_tensor, weak_goldens, worst_by_name

__all__ = [
    "Tolerance",
    "ToleranceFor",
    "ToleranceOverride",
    "compare_all",
    "compare_tensor",
    "failures",
    "weak_goldens",
    "worst_by_name",
]
