"""Arrays and tolerances to verdicts."""

from persistor.compare.tolerance import Tolerance, ToleranceFor, ToleranceOverride
from persistor.compare.verdicts import compare_all, compare_tensor, failure_text, worst_by_name

__all__ = [
    "Tolerance",
    "ToleranceFor",
    "ToleranceOverride",
    "compare_all",
    "compare_tensor",
    "failure_text",
    "worst_by_name",
]
