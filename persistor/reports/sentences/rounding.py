"""Sentences that say whether rounding explains a mismatch."""

from persistor.errors import listed
from persistor.graphdef.causes import (
    BeyondRounding,
    Float64Failed,
    NarrowOps,
    Rounding,
    TooLargeForFloat64,
)
from persistor.reports.sentences import words


@words
def _rounding(cause: Rounding) -> str:
    remedy = "" if cause.is_allowed else " Pass --allow-rounding to accept it."
    return f"The difference is only rounding, {_checked_against(cause.narrow_ops)}.{remedy}"


@words
def _beyond_rounding(cause: BeyondRounding) -> str:
    return f"The difference is more than rounding, {_checked_against(cause.narrow_ops)}."


@words
def _too_large(cause: TooLargeForFloat64) -> str:
    size = f"computes over {cause.limit:,} values"
    if cause.unit == "bytes":
        size = f"is over {cause.limit >> 20} MiB"
    return f"persistor did not check whether this is only rounding, because the graph {size}."


@words
def _float64_failed(cause: Float64Failed) -> str:
    return (
        "persistor could not check whether this is only rounding, because the graph does not run "
        f"in float64: {cause.error}"
    )


def _checked_against(narrow_ops: NarrowOps) -> str:
    narrow = listed((f"{op} in {dtype}" for op, dtype in narrow_ops), 4)
    exceptions = f" (except for {narrow})" if narrow_ops else ""
    return f"as checked value by value against the graph in float64{exceptions}"
