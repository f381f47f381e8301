"""Sentences for the warnings and notes about downloads and Keras models."""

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


@words
def _state_was_reset(_: keras_causes.StateWasReset) -> str:
    return "Stateful recurrent layers start from their reset state."


@words
def _golden_from_frozen_graph(_: keras_causes.GoldenFromFrozenGraph) -> str:
    return "Keras cannot run this model on a CPU, so its repaired frozen graph gave the golden."


@words
def _translated_from_keras1(_: keras_causes.TranslatedFromKeras1) -> str:
    return "The configuration and weights of Keras 1 were translated for tf-keras."


@words
def _theano_kernels_flipped(_: keras_causes.TheanoKernelsFlipped) -> str:
    return "The weights come from Theano, so convolution kernels were flipped."


@words
def _gpu_layer_replaced(cause: keras_causes.GpuLayerReplaced) -> str:
    return f"{cause.original} needs a GPU, so the equivalent {cause.replacement} was run."
