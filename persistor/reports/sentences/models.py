from persistor.errors import listed
from persistor.models.causes import (
    DropoutSwitchedOff,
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
        remedy = f"Feed it under `inputs`, as in `{cause.default_switches[0]}: {{value: false}}`."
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
        f"{cause.used} was used. To choose a checkpoint yourself, name its .meta file."
    )


@words
def _no_fingerprints(cause: NoFingerprints) -> str:
    return f"there are no fingerprints, because the model cannot be frozen: {cause.error}"
