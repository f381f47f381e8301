from persistor.errors import listed
from persistor.graphdef.causes import (
    AppliedRepair,
    BeyondRounding,
    Float64Failed,
    Instability,
    NarrowIds,
    NarrowOps,
    ReadsFiles,
    RepairKind,
    Rounding,
    TooLargeForFloat64,
    UnrepeatableOp,
)
from persistor.reports.sentences import words

_LONGEST_PATH = 300

_INSTABILITIES = {
    Instability.UNINITIALISED: "which gives uninitialised memory: no run can repeat its values",
    Instability.UNSEEDED: "which has no seed: every run draws different numbers",
    Instability.UNSORTED: "which has sorted=False: TensorFlow may give its values in any order",
    Instability.SEEDED: "whose seed may give different numbers in another version of TensorFlow",
}
# Fixtures of the suite store these texts, so a change to one changes the bytes of the suite.
_REPAIRS = {
    RepairKind.COLOCATION: "stale-attributes: dropped colocation with nodes that are gone (_class)",
    RepairKind.OUTPUT_SHAPES: "stale-attributes: dropped recorded shapes (_output_shapes)",
    RepairKind.KERNEL_LABELS: "stale-attributes: dropped requests for special kernels (_kernel)",
    RepairKind.REFERENCE_OPS: "reference-ops: ran {ops} on the frozen values of their variables",
    RepairKind.RESOURCE_OPS: "resource-ops: gave {ops} variables that hold the frozen values",
    RepairKind.REMOVED_OPS: "removed-ops: computed {ops} with today's ops",
    RepairKind.DEVICE_PINS: "device-pins: ran on the CPU what was pinned to other devices",
    RepairKind.DILATIONS: (
        "dilations: ran {ops} undilated, with zeros between the taps of the filter"
    ),
    RepairKind.CHANNELS_FIRST: "channels-first: ran {ops} as channels-last, between transposes",
    RepairKind.UNNEEDED_NODES: "unneeded-nodes: dropped nodes that the outputs do not need",
}


@words
def _reads_files(cause: ReadsFiles) -> str:
    paths = listed((repr(path[:_LONGEST_PATH]) for path in cause.paths), 3)
    paths = paths if cause.paths else "a path that it computes"
    return (
        f"the graph's {cause.op} op reads {paths}, outside the model. The fixture cannot be "
        "replayed on a machine without that file. Make the file an asset of a SavedModel, or feed "
        "its content as an input."
    )


@words
def _narrow_ids(cause: NarrowIds) -> str:
    return (
        f"'{cause.input}' touches only {cause.rows_used:,} of the {cause.high - cause.low:,} rows "
        "of the table that it indexes, so the golden would miss a change to the other rows. Use a "
        f"wider range of ids, such as `random: integers, low: {max(cause.low, 0)}, "
        f"high: {cause.high}`."
    )


@words
def _unrepeatable_op(cause: UnrepeatableOp) -> str:
    reason = _INSTABILITIES[cause.instability]
    return f"The outputs depend on '{cause.node}' ({cause.op}), {reason}."


@words
def _applied_repair(cause: AppliedRepair) -> str:
    return _REPAIRS[cause.kind].format(ops=listed(cause.ops))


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
