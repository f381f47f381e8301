"""Makes tf-keras layers that compute what the layers of Keras 1, or Keras on Theano, computed.

Theano flips convolution kernels and pads differently from TensorFlow. Importing this module loads
tf-keras, which takes seconds.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from tf_keras import activations, backend, layers

from persistor.graphdef.tensorflow import tf, without_autograph
from persistor.models import keras_internals
from persistor.models.causes import KerasEvent, KerasRemark
from persistor.models.keras_internals import Config, CustomObjects, Json, Layer, LiveModel, Nested
from persistor.results import Cause

Tensor: TypeAlias = tf.Tensor
Weights = list[np.ndarray]

_CLASSES = {
    "TimeDistributedDense": "Dense",
    **{f"{old}Convolution{n}D": f"Conv{n}D" for old in ("", "Atrous") for n in (1, 2, 3)},
    "SeparableConvolution2D": "SeparableConv2D",
    # Keras 1 stored no rate for some of these, and in inference none of them does anything.
    **dict.fromkeys(("GaussianNoise", "GaussianDropout", "ActivityRegularization"), "Identity"),
    **dict.fromkeys(("Dropout", *(f"SpatialDropout{n}D" for n in (1, 2, 3))), "Identity"),
}
_SAME_CLASS = re.compile(
    r"Dense|Activation|Flatten|Reshape|Permute|RepeatVector|Masking|Embedding|BatchNormalization"
    r"|SimpleRNN|GRU|LSTM|ConvLSTM2D|LeakyReLU|ELU|ThresholdedReLU|LocallyConnected[12]D"
    r"|((Global)?(Max|Average)Pooling|ZeroPadding|Cropping|UpSampling)[123]D"
)
# The settings that matter in inference, by their old names.
_SETTINGS = {
    **{name: name for name in ("name", "trainable", "activation", "target_shape", "dims", "n")},
    **{name: name for name in ("mask_value", "mask_zero", "axis", "epsilon", "alpha", "theta")},
    **{name: name for name in ("return_sequences", "go_backwards", "stateful", "unroll")},
    **{name: name for name in ("pool_size", "strides", "cropping", "size", "depth_multiplier")},
    **{"output_dim": "units", "nb_filter": "filters", "bias": "use_bias", "length": "size"},
    **{"border_mode": "padding", "subsample": "strides", "subsample_length": "strides"},
    **{"atrous_rate": "dilation_rate", "inner_activation": "recurrent_activation"},
    **{"filter_length": "kernel_size", "pool_length": "pool_size", "stride": "strides"},
}
_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}
# LSTMs kept their gates in the order i, c, f, o.
_GATE_ORDER = {9: (0, 1, 2), 12: (0, 2, 1, 3)}


@dataclass(frozen=True)
class TranslationContext:
    is_theano: bool
    objects: CustomObjects


class Formula(layers.Layer):  # type: ignore[misc]  # tf-keras has no types.
    """A layer that computes `function(inputs, *weights)`, to replace a removed Keras 1 layer."""

    def __init__(self, name: str, function: Callable[..., Tensor], weights: Weights) -> None:
        super().__init__(name=name)
        self.function = function
        self.terms = [
            self.add_weight(f"weight_{index}", values.shape, initializer="zeros")
            for index, values in enumerate(weights)
        ]
        self.set_weights(weights)

    @without_autograph
    def call(self, inputs: Nested) -> Tensor:
        return self.function(inputs, *self.terms)


def weight_counts(kind: str, settings: Config) -> tuple[int, int]:
    """Returns how many trainable and non-trainable arrays Keras 1 stored for a layer."""
    biases = 1 if settings.get("bias", True) else 0
    if kind == "BatchNormalization":
        return 2, 2
    if kind in ("GRU", "LSTM") and settings.get("consume_less") == "gpu":
        return 3, 0
    fixed = {"Embedding": 1, "PReLU": 1, "ParametricSoftplus": 2, "SReLU": 4, "SimpleRNN": 3}
    fixed |= {"GRU": 9, "LSTM": 12, "ConvLSTM2D": 12}
    fixed |= {"Highway": 2 * (1 + biases), "SeparableConvolution2D": 2 + biases}
    has_kernel = re.fullmatch(r"\w*(Dense|[cC]onvolution\dD|LocallyConnected\dD)", kind)
    return fixed.get(kind, 1 + biases if has_kernel else 0), 0


def translate_layer(
    kind: str, old: Config, weights: Weights, context: TranslationContext
) -> tuple[Layer, Weights]:
    """Returns the tf-keras layer for a Keras 1 layer, and the weights to set after building."""
    if kind in context.objects:
        own = {k: v for k, v in old.items() if k not in ("input_dtype", "batch_input_shape")}
        return context.objects[kind].from_config(own), weights
    if kind == "Merge":
        return MergeLoader.from_config(old, context.objects), []
    if kind == "Lambda":
        return _lambda_layer(old, "function", context.objects), []
    if formula := _formula(kind, old, context):
        return Formula(old["name"], formula, weights), []
    if kind not in _CLASSES and not _SAME_CLASS.fullmatch(kind):
        raise ValueError(f"Unknown layer: '{kind}'")
    kind = _CLASSES.get(kind, kind)
    if kind == "Identity":
        return layers.Activation("linear", name=old["name"]), []
    replacements = THEANO_LAYERS if context.is_theano else {}
    make = replacements.get(kind) or getattr(layers, kind)
    return make(**_settings(kind, old, context)), _weights(kind, old, weights)


def _activation(name: str, context: TranslationContext) -> Callable[[Tensor], Tensor]:
    function: Callable[[Tensor], Tensor] = context.objects.get(name) or activations.get(name)
    return function


def _settings(kind: str, old: Config, context: TranslationContext) -> Config:
    new = {_SETTINGS[key]: value for key, value in old.items() if key in _SETTINGS}
    for key in {"activation", "recurrent_activation"}.intersection(new):
        new[key] = _activation(new[key], context)
    window = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
    if sizes := [old[key] for key in window if key in old]:
        new["kernel_size"] = sizes
    if kind.endswith(("2D", "3D")):
        is_first = old.get("dim_ordering") == "th"
        new["data_format"] = "channels_first" if is_first else "channels_last"
    if kind == "Embedding":
        new |= {"input_dim": old["input_dim"], "output_dim": new.pop("units")}
    elif kind == "GRU":
        new["reset_after"] = False
    elif kind.startswith("ZeroPadding"):
        new["padding"] = _margins(old["padding"], int(kind[-2]))
    return new


def _margins(padding: Json, rank: int) -> Json:
    if isinstance(padding, dict):
        sides = ("top", "bottom", "left", "right")[-2 * rank :]
        padding = [padding.get(f"{side}_pad", 0) for side in sides]
    return [padding[:2], padding[2:]] if rank == 2 and len(padding) == 4 else padding


def _weights(kind: str, old: Config, weights: Weights) -> Weights:
    if old.get("dim_ordering") == "th" and "Conv" in kind:
        weights = [_channels_last(values) for values in weights]
    if kind == "Conv1D":
        # It was stored as a 2D kernel with one column, in a layout that changed during Keras 1.
        fits = weights[0].shape[:2] == (old["filter_length"], 1)
        is_late = fits and weights[0].shape[3] == old["nb_filter"]
        return [(weights[0] if is_late else _channels_last(weights[0]))[:, 0], *weights[1:]]
    if kind in ("GRU", "LSTM", "ConvLSTM2D") and len(weights) in _GATE_ORDER:
        gates = _GATE_ORDER[len(weights)]
        return [np.concatenate([weights[3 * g + part] for g in gates], -1) for part in range(3)]
    return weights


def _channels_last(kernel: np.ndarray) -> np.ndarray:
    """Transposes a kernel from (outputs, inputs, *window) to (*window, inputs, outputs)."""
    return kernel.transpose(*range(2, kernel.ndim), 1, 0) if kernel.ndim > 2 else kernel


def _lambda_layer(old: Config, key: str, objects: CustomObjects) -> Layer:
    """Returns a Lambda layer for the function that the Keras 1 settings `old` store under `key`."""
    settings = {
        "name": old["name"],
        "function": old[key],
        "function_type": old[f"{key}_type"],
        "arguments": old.get("arguments") or {},
        "output_shape": None,
        "output_shape_type": "raw",
    }
    layer: Layer = layers.Lambda.from_config(settings, dict(objects))
    return layer


class MergeLoader:
    """Loads Keras 1's Merge layer, which files can contain up to Keras 2.2."""

    @staticmethod
    def from_config(old: Config, custom_objects: CustomObjects | None = None) -> Layer:
        name, mode, axes = old["name"], old["mode"], old.get("dot_axes", -1)
        layer: Layer
        if old.get("mode_type", "raw") != "raw":
            layer = _lambda_layer(old, "mode", custom_objects or {})
        elif mode == "concat":
            layer = layers.Concatenate(old.get("concat_axis", -1), name=name)
        elif mode == "dot":
            layer = layers.Dot(axes, name=name)
        elif mode == "cos":
            layer = Formula(name, functools.partial(_cosine, axes), [])
        else:
            layer = getattr(layers, _MERGES[mode])(name=name)
        return layer


def _cosine(axes: Json, pair: Sequence[Tensor]) -> Tensor:
    a, b = pair
    lengths = backend.sqrt(backend.batch_dot(a, a, axes) * backend.batch_dot(b, b, axes))
    cosine: Tensor = tf.expand_dims(backend.batch_dot(a, b, axes) / tf.maximum(lengths, 1e-7), 1)
    return cosine


def _formula(kind: str, old: Config, context: TranslationContext) -> Callable[..., Tensor] | None:
    activation = _activation(old.get("activation", "linear"), context)

    def highway(
        x: Tensor,
        kernel: Tensor,
        gate_kernel: Tensor,
        bias: Tensor | int = 0,
        gate_bias: Tensor | int = 0,
    ) -> Tensor:
        gate = tf.sigmoid(x @ gate_kernel + gate_bias)
        return gate * activation(x @ kernel + bias) + (1 - gate) * x

    def s_shaped(
        x: Tensor, left: Tensor, left_slope: Tensor, width: Tensor, right_slope: Tensor
    ) -> Tensor:
        right = left + tf.abs(width)
        middle = tf.minimum(tf.nn.relu(x - left), right - left)
        return (
            left - left_slope * tf.nn.relu(left - x) + middle + right_slope * tf.nn.relu(x - right)
        )

    def normalise(x: Tensor, scale: Tensor, offset: Tensor, *_running: Tensor) -> Tensor:
        if old["mode"] == 1:  # This mode works per sample. Keras 1 added epsilon twice.
            mean, variance = tf.nn.moments(x, [-1], keepdims=True)
            spread = tf.sqrt(variance + old["epsilon"]) + old["epsilon"]
            normalised: Tensor = scale * (x - mean) / spread + offset
            return normalised
        kept = old["axis"] % x.shape.rank
        mean, variance = tf.nn.moments(
            x, [a for a in range(x.shape.rank) if a != kept], keepdims=True
        )
        shape = [-1 if axis == kept else 1 for axis in range(x.shape.rank)]
        offset, scale = tf.reshape(offset, shape), tf.reshape(scale, shape)
        return tf.nn.batch_normalization(x, mean, variance, offset, scale, old["epsilon"])

    formulas: dict[str, Callable[..., Tensor] | None] = {
        "PReLU": lambda x, slope: tf.nn.relu(x) - slope * tf.nn.relu(-x),
        "ParametricSoftplus": lambda x, scale, gain: scale * tf.nn.softplus(gain * x),
        "SReLU": s_shaped,
        "Highway": highway,
        "MaxoutDense": lambda x, w, b=0: tf.reduce_max(tf.einsum("bi,fio->bfo", x, w) + b, 1),
        "BatchNormalization": normalise if old.get("mode") else None,
        "Deconvolution2D": lambda *terms: activation(_deconvolve(old, context.is_theano, *terms)),
    }
    return formulas.get(kind)


def _deconvolve(
    old: Config, is_theano: bool, x: Tensor, kernel: Tensor, bias: Tensor | int = 0
) -> Tensor:
    """Computes Deconvolution2D, which stores its output size, unlike Conv2DTranspose."""
    is_first = old["dim_ordering"] == "th"
    size = old["output_shape"][-2:] if is_first else old["output_shape"][-3:-1]
    kernel = tf.transpose(kernel, (2, 3, 0, 1) if is_first else (0, 1, 3, 2))
    padding = old["border_mode"].upper()
    if is_theano:
        kernel = tf.reverse(kernel, [0, 1])
        sizes = old["nb_row"], old["nb_col"]
        margins = [{"VALID": 0, "SAME": k // 2, "FULL": k - 1}[padding] for k in sizes]
        padding = [[0, 0], *([margin, margin] for margin in margins), [0, 0]]
    x = tf.transpose(x, (0, 2, 3, 1)) if is_first else x
    shape = [tf.shape(x)[0], *size, old["nb_filter"]]
    y = tf.nn.conv2d_transpose(x, kernel, tf.stack(shape), old["subsample"], padding) + bias
    y = tf.ensure_shape(y, [None, *shape[1:]])
    return tf.transpose(y, (0, 3, 1, 2)) if is_first else y


def _spatial_padding(
    layer: layers.Layer, margins: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    is_first = layer.data_format == "channels_first"
    return [(0, 0), (0, 0), *margins] if is_first else [(0, 0), *margins, (0, 0)]


def _layout(layer: layers.Layer, rank: int) -> Any:
    """Returns the layer's TensorFlow data format, such as NHWC, for `rank` spatial axes."""
    axes = "DHW"[-rank:]
    return f"NC{axes}" if layer.data_format == "channels_first" else f"N{axes}C"


class _TheanoConvolution:
    """Makes a convolution pad as Theano does: half a kernel in front, or `full` padding."""

    def __init__(self: layers.Layer, *args: Json, padding: str = "valid", **settings: Json) -> None:
        super().__init__(*args, padding=padding.replace("full", "valid"), **settings)  # type: ignore[call-arg]
        self.padding = padding

    @without_autograph
    def convolution_op(self: layers.Layer, inputs: Tensor, kernel: Tensor) -> Tensor:
        spans = [(k - 1) * d for k, d in zip(self.kernel_size, self.dilation_rate, strict=True)]
        is_centred = set(self.strides) == {1} and not any(span % 2 for span in spans)
        if self.padding != "full" and (self.padding != "same" or is_centred):
            return super().convolution_op(inputs, kernel)  # type: ignore[misc, no-any-return]
        margins = [(s, s) if self.padding == "full" else (s - s // 2, s // 2) for s in spans]
        return tf.nn.convolution(
            tf.pad(inputs, _spatial_padding(self, margins)),
            kernel,
            strides=list(self.strides),
            dilations=list(self.dilation_rate),
            data_format=_layout(self, self.rank),
        )


class _TheanoPooling:
    """Makes a pooling layer pad as Theano does, with nearly all `same` padding in front."""

    @without_autograph
    def call(self: layers.Layer, inputs: Tensor) -> Tensor:
        if self.padding != "same":
            return super().call(inputs)  # type: ignore[misc, no-any-return]
        margins = [(p - 2, 1) if p > 2 and p % 2 else (p - 1, 0) for p in self.pool_size]

        def pooled(values: Tensor, kind: str, filler: float) -> Tensor:
            padded = tf.pad(values, _spatial_padding(self, margins), constant_values=filler)
            if len(margins) == 1:
                pool = tf.nn.max_pool1d if kind == "max" else tf.nn.avg_pool1d
            else:
                pool = tf.nn.max_pool if kind == "max" else tf.nn.avg_pool
            return pool(padded, self.pool_size, self.strides, "VALID", _layout(self, len(margins)))

        if type(self).__name__.startswith("Max"):
            return pooled(inputs, "max", inputs.dtype.min)
        return pooled(inputs, "average", 0) / pooled(tf.ones_like(inputs), "average", 0)


THEANO_LAYERS = {
    name: type(
        name, (mixin, getattr(layers, name)), {"__module__": getattr(layers, name).__module__}
    )
    for mixin, kinds in (
        (_TheanoConvolution, ["Conv"]),
        (_TheanoPooling, ["MaxPooling", "AveragePooling"]),
    )
    for name in (f"{kind}{rank}D" for kind in kinds for rank in (1, 2, 3))
}


def flip_kernels(model: LiveModel) -> bool:
    """Flips each convolution kernel to TensorFlow's convention. Returns whether there was any."""
    kernels = []
    for layer in keras_internals.all_layers(model):
        if isinstance(layer, layers.Conv1D | layers.Conv2D | layers.Conv3D):
            kernels.append(layer.kernel)
        elif isinstance(layer, layers.ConvLSTM2D):
            kernels += [layer.cell.kernel, layer.cell.recurrent_kernel]
    for kernel in kernels:
        kernel.assign(np.flip(kernel.numpy(), tuple(range(kernel.shape.rank - 2))))
    return bool(kernels)


def padding_warnings(model: LiveModel) -> list[Cause]:
    """Returns a warning for each layer that TensorFlow pads differently than Theano did."""
    found: list[Cause] = []
    for layer in keras_internals.all_layers(model):
        if getattr(layer, "padding", None) != "same" or type(layer) in THEANO_LAYERS.values():
            continue
        sizes, strides = getattr(layer, "kernel_size", ()), getattr(layer, "strides", ())
        is_cell = type(layer).__name__.endswith("Cell")
        if not is_cell and (any(size % 2 == 0 for size in sizes) or any(s > 1 for s in strides)):
            found.append(KerasRemark(KerasEvent.THEANO_PADDING_DIFFERS, (layer.name,)))
    return found
