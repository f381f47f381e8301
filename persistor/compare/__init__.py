"""Arrays and tolerances to verdicts."""

from persistor.compare.tolerance import Tolerance, ToleranceOverride
from persistor.compare.verdicts import compare_all, compare_tensor, failure_text

__all__ = ["Tolerance", "ToleranceOverride", "compare_all", "compare_tensor", "failure_text"]
