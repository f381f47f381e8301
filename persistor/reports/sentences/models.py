from persistor.downloads.cache import UnpinnedDownload
from persistor.errors import listed
from persistor.models.causes import (
    DropoutSwitchedOff,
    KerasEvent,
    KerasRemark,
    NoFingerprints,
    OtherCheckpointUsed,
    TrainingMode,
)
from persistor.reports.sentences import words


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
