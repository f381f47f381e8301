"""Sentences for the warnings about downloads and Keras models."""

from persistor.downloads.cache import UnpinnedDownload
from persistor.errors import listed
from persistor.models import keras_causes
from persistor.reports.sentences import words


@words
def _unpinned_download(cause: UnpinnedDownload) -> str:
    return f"the download has no checksum. Pin it with `sha256: {cause.sha256}`."


@words
def _layer_in_training_mode(cause: keras_causes.LayerInTrainingMode) -> str:
    return (
        f"layer '{cause.layer}' is hard-wired to training mode (training=True), so the golden is "
        "not one of inference and may not repeat."
    )


@words
def _random_in_inference(cause: keras_causes.RandomInInference) -> str:
    return (
        "the model draws random numbers even with training=False, as if hard-wired to training "
        f"mode ({listed(cause.nodes, 3)}), so the golden may not repeat."
    )


@words
def _uses_batch_statistics(cause: keras_causes.UsesBatchStatistics) -> str:
    return (
        f"layer '{cause.layer}' is hard-wired to training mode (mode 2): it normalises by each "
        "batch's own statistics, so the golden depends on the batch."
    )


@words
def _assumed_dim_ordering(cause: keras_causes.AssumedDimOrdering) -> str:
    return (
        f"Keras 1 did not store the dim_ordering of layer '{cause.layer}'; "
        f"'{cause.ordering}' was assumed."
    )


@words
def _theano_padding_differs(cause: keras_causes.TheanoPaddingDiffers) -> str:
    return (
        f"layer '{cause.layer}' was trained on Theano, whose `same` padding for this kernel and "
        "stride differs from TensorFlow's: its output may be shifted by a pixel."
    )
