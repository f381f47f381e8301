"""Sentences about opening a model, and about analysing and repairing its graph."""

from persistor.downloads.cache import UnpinnedDownload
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
from persistor.models.causes import (
    DropoutSwitchedOff,
    KerasEvent,
    KerasRemark,
    NoFingerprints,
    OtherCheckpointUsed,
    TrainingMode,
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
def _training_mode(cause: TrainingMode) -> str:
    signs = {
        "batch normalisation uses the batch's own statistics": cause.batch_norms,
        "dropout is on": cause.dropouts,
        "random noise is drawn": cause.random_ops,
        "a training switch is true by default": cause.default_switches,
    }
    found = "; ".join(f"{sign} ({listed(nodes, 3)})" for sign, nodes in signs.items() if nodes)
    if cause.default_switches:
        remedy = (
            f"Feed the switch under `inputs`, as in `{cause.default_switches[0]}: "
            f"{{value: false}}`."
        )
    elif cause.switches:
        remedy = f"Set these inputs to their values for inference: {listed(cause.switches)}."
    else:
        remedy = "No input turns that off. To get inference values, export the model for serving."
    return f"the graph ran in training mode, not inference: {found}. {remedy}"


@words
def _dropout_switched_off(cause: DropoutSwitchedOff) -> str:
    return f"dropout in the training graph was switched off ({listed(cause.nodes)})."


@words
def _other_checkpoint_used(cause: OtherCheckpointUsed) -> str:
    return (
        f"the `checkpoint` file names {cause.recorded}, which is not in the folder, so "
        f"{cause.used} was used. To choose a checkpoint yourself, use the path of its .meta file "
        "as the model."
    )


@words
def _no_fingerprints(cause: NoFingerprints) -> str:
    return f"there are no fingerprints, because the model cannot be frozen: {cause.error}"


_KERAS_SENTENCES = {
    KerasEvent.LAYER_IN_TRAINING_MODE: "layer '{names}' is hard-wired to training mode "
    "(training=True), so the golden is not one of inference and may not repeat.",
    KerasEvent.RANDOM_IN_INFERENCE: "the model draws random numbers even with training=False, as "
    "if hard-wired to training mode ({names}), so the golden may not repeat.",
    KerasEvent.USES_BATCH_STATISTICS: "layer '{names}' is hard-wired to training mode (mode 2): it "
    "normalises by each batch's own statistics, so the golden depends on the batch.",
    KerasEvent.ASSUMED_DIM_ORDERING: "Keras 1 did not store the dim_ordering of layer '{names}'; "
    "'{substitute}' was assumed.",
    KerasEvent.THEANO_PADDING_DIFFERS: "layer '{names}' was trained on Theano, whose `same` "
    "padding for this kernel and stride differs from TensorFlow's: its output may be shifted by a "
    "pixel.",
    KerasEvent.STATE_WAS_RESET: "Stateful recurrent layers start from their reset state.",
    KerasEvent.GOLDEN_FROM_FROZEN_GRAPH: "Keras cannot run this model on a CPU, so its repaired "
    "frozen graph gave the golden.",
    KerasEvent.TRANSLATED_FROM_KERAS_1: "The configuration and weights of Keras 1 were translated "
    "for tf-keras.",
    KerasEvent.THEANO_KERNELS_FLIPPED: "The weights come from Theano, so convolution kernels were "
    "flipped.",
    KerasEvent.GPU_LAYER_REPLACED: "{names} needs a GPU, so the equivalent {substitute} was run.",
}


@words
def _keras_remark(cause: KerasRemark) -> str:
    template = _KERAS_SENTENCES[cause.event]
    return template.format(names=listed(cause.names, 3), substitute=cause.substitute)


@words
def _unpinned_download(cause: UnpinnedDownload) -> str:
    return f"the download has no checksum. Add `sha256: {cause.sha256}` next to the entry's `url`."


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
