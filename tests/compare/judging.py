"""Shorthands for the tests of the comparisons."""

import numpy as np

from persistor.compare import (
    Tolerance,
    ToleranceOverride,
    compare_all,
    compare_tensor,
    weak_goldens,
)
from persistor.reports.sentences import sentence
from persistor.reports.sentences.comparisons import tensor_line


def tolerance_of(compare, **keys):
    return ToleranceOverride.of_arguments({"compare": compare, **keys}).over(Tolerance())


def judged(compare, golden, actual, **keys):
    return compare_tensor(
        "t", np.asarray(golden), np.asarray(actual), tolerance_of(compare, **keys)
    )


def judged_together(compare, golden, actual, **keys):
    """Under one tolerance for all, by name."""
    tolerance = tolerance_of(compare, **keys)
    return {verdict.name: verdict for verdict in compare_all(golden, actual, lambda _: tolerance)}


def warned(compare, golden, **keys):
    found = weak_goldens({"t": np.asarray(golden)}, lambda _: tolerance_of(compare, **keys))
    return " ".join(map(sentence, found))


def said(compare, golden, actual, **keys):
    """The line that reports show for the tensor."""
    return tensor_line(judged(compare, golden, actual, **keys))
