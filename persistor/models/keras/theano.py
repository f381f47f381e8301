"""Makes tf-keras compute what Keras computed on Theano, which flips kernels and pads otherwise."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tf_keras import layers

from persistor.graphdef.tensorflow import tf, without_autograph
from persistor.models import keras_internals
from persistor.models.keras.types import (
    Json,
    LiveModel,
)


def _spatial_padding(
    layer: layers.Layer, margins: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    is_first = layer.data_format == "channels_first"
    return [(0, 0), (0, 0), *margins] if is_first else [(0, 0), *margins, (0, 0)]


def _layout(layer: layers.Layer, rank: int) -> Any:
    """A data format such as NHWC. TensorFlow's stubs take other literals for each rank."""
    axes = "DHW"[-rank:]
    return f"NC{axes}" if layer.data_format == "channels_first" else f"N{axes}C"


class _Convolution:
    """Theano pads half a kernel in front whatever the stride, and also knows `full` padding."""

    def __init__(self: layers.Layer, *args: Json, padding: str = "valid", **settings: Json) -> None:
        super().__init__(*args, padding=padding.replace("full", "valid"), **settings)  # type: ignore[call-arg]
        self.padding = padding

    @without_autograph
    def convolution_op(self: layers.Layer, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        spans = [(k - 1) * d for k, d in zip(self.kernel_size, self.dilation_rate, strict=True)]
        is_centred = set(self.strides) == {1} and not any(span % 2 for span in spans)
        if self.padding != "full" and (self.padding != "same" or is_centred):
            return super().convolution_op(inputs, kernel)  # type: ignore[misc]
        margins = [(s, s) if self.padding == "full" else (s - s // 2, s // 2) for s in spans]
        return tf.nn.convolution(
            tf.pad(inputs, _spatial_padding(self, margins)),
            kernel,
            strides=list(self.strides),
            dilations=list(self.dilation_rate),
            data_format=_layout(self, self.rank),
        )


class _Pooling:
    """Theano puts nearly all of a window's `same` padding in front."""

    @without_autograph
    def call(self: layers.Layer, inputs: tf.Tensor) -> tf.Tensor:
        if self.padding != "same":
            return super().call(inputs)  # type: ignore[misc]
        margins = [(p - 2, 1) if p > 2 and p % 2 else (p - 1, 0) for p in self.pool_size]

        def pooled(values: tf.Tensor, kind: str, filler: float) -> tf.Tensor:
            padded = tf.pad(values, _spatial_padding(self, margins), constant_values=filler)
            if len(margins) == 1:
                pool = tf.nn.max_pool1d if kind == "max" else tf.nn.avg_pool1d
            else:
                pool = tf.nn.max_pool if kind == "max" else tf.nn.avg_pool
            return pool(padded, self.pool_size, self.strides, "VALID", _layout(self, len(margins)))

        if type(self).__name__.startswith("Max"):
            return pooled(inputs, "max", inputs.dtype.min)
        return pooled(inputs, "average", 0) / pooled(tf.ones_like(inputs), "average", 0)


LAYERS = {
    name: type(
        name, (mixin, getattr(layers, name)), {"__module__": getattr(layers, name).__module__}
    )
    for mixin, kinds in ((_Convolution, ["Conv"]), (_Pooling, ["MaxPooling", "AveragePooling"]))
    for name in (f"{kind}{rank}D" for kind in kinds for rank in (1, 2, 3))
}


def flipped(kernel: np.ndarray) -> np.ndarray:
    return np.flip(kernel, tuple(range(kernel.ndim - 2)))


def flip_kernels(model: LiveModel) -> bool:
    """Turns every convolution into TensorFlow's correlation. Tells whether there was one."""
    kernels = []
    for layer in keras_internals.all_layers(model):
        if isinstance(layer, layers.Conv1D | layers.Conv2D | layers.Conv3D):
            kernels.append(layer.kernel)
        elif isinstance(layer, layers.ConvLSTM2D):
            kernels += [layer.cell.kernel, layer.cell.recurrent_kernel]
    for kernel in kernels:
        kernel.assign(flipped(kernel.numpy()))
    return bool(kernels)


def padding_warnings(model: LiveModel) -> list[str]:
    """Warnings for the layers whose padding on Theano is not reproduced."""
    found = []
    for layer in keras_internals.all_layers(model):
        if getattr(layer, "padding", None) != "same" or type(layer) in LAYERS.values():
            continue
        sizes, strides = getattr(layer, "kernel_size", ()), getattr(layer, "strides", ())
        is_cell = type(layer).__name__.endswith("Cell")
        if not is_cell and (any(size % 2 == 0 for size in sizes) or any(s > 1 for s in strides)):
            found.append(
                f"layer '{layer.name}' was trained on Theano, whose `same` padding for this kernel "
                "and stride differs from TensorFlow's: its output may be shifted by a pixel."
            )
    return found
