"""Convolutions and their transposes."""

import math
from collections.abc import Iterator
from dataclasses import replace

from persistor.suite.cases import Accuracy, summed
from persistor.suite.definitions import Variation, case, define, extend, needing_repair
from persistor.suite.labels import WIDE_INTEGERS, Edge
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    Values,
    between,
    const,
    data,
    fed,
    large,
    nan_in_first,
    nonzero,
    small,
    unit,
)
from persistor.suite.windows import (
    DILATED,
    DILATED_VOLUME,
    EQUAL_STRIDES,
    EXPLICIT,
    FAR_DILATIONS,
    FAR_STRIDES,
    LAYERS,
    STRIDED_AND_DILATED,
    UNEQUAL_STRIDES,
    VOLUME_LAYER,
    VOLUMES,
    Placement,
    Window,
)
from persistor.suite.wiring import Node, Operand

_SUM = summed(4)
_PLANES = (*EQUAL_STRIDES, *UNEQUAL_STRIDES, *EXPLICIT)
_SAME: Placement = {"strides": [1, 1, 1, 1], "padding": "SAME"}
_VALID: Placement = {"strides": [1, 1, 1, 1], "padding": "VALID"}
_ONE_NAN_ONE_INFINITY = fed([[[[NAN], [1.0], [2.0], [-1.0], [INF], [3.0]]]])


def _forward(window: Window, channels: int = 2, filters: int = 3) -> Variation:
    image, weights = small(1, *window.image, channels), unit(*window.kernel, channels, filters)
    return case(window.name, image, const(weights), dilations=window.dilations, **window.options)


def _transposed(window: Window, filters: int = 3, depthwise: bool = False) -> Variation:
    weights = const(unit(*window.kernel, 2, filters))
    values = small(1, *window.output, 2 * filters if depthwise else filters)
    sizes = [1, *window.image, 2]
    return case(window.name, sizes, weights, values, dilations=window.dilations, **window.options)


def _transposed_batch(name: str, window: Window, values: Sampler, channels: int = 3) -> Variation:
    weights = const(nonzero(*window.kernel, 2, 3))
    sizes, outputs = [2, *window.image, 2], values(2, *window.output, channels)
    return case(name, sizes, weights, outputs, **window.options, accuracy=summed(12))


def _transposed_batches(window: Window, channels: int = 3) -> tuple[Variation, ...]:
    return (
        _transposed_batch("batch", window, small, channels),
        _transposed_batch("nan_stays_in_its_image", window, nan_in_first(small), channels),
    )


def _channels_first_cube(filters: int) -> Variation:
    """Returns an NCHW test whose shapes also fit NHWC, so only the values reveal a wrong layout."""
    weights = const(unit(2, 3, 3, filters))
    return case(
        "channels_first_equal_sizes", small(1, 3, 3, 3), weights, **_SAME, data_format="NCHW"
    )


def _forward_channels_first(window: Window) -> Variation:
    weights = const(unit(*window.kernel, 3, 2))
    return case(
        "channels_first", small(1, 3, *window.image), weights, **window.channels_first_options
    )


def _transposed_channels_first(window: Window, channels: int = 3) -> Variation:
    sizes, weights = [1, 2, *window.image], const(unit(*window.kernel, 2, 3))
    values = small(1, channels, *window.output)
    return case("channels_first", sizes, weights, values, **window.channels_first_options)


def _dilation(window: Window) -> Variation:
    weights = const(small(*window.kernel, 2))
    return case(
        window.name, small(1, *window.image, 2), weights, rates=window.dilations, **window.options
    )


def _patches(window: Window) -> Variation:
    return case(
        window.name,
        data(1, *window.image, 2),
        ksizes=window.sizes,
        rates=window.dilations,
        **window.options,
    )


def _layers(op: str, window: Window, channels: int, filters: int) -> Iterator[Variation]:
    """Yields a large convolution alone, on a batch with fed weights, and with a bias and ReLU."""
    is_depthwise, is_transposed = op.startswith("Depthwise"), "Backprop" in op
    weights = unit(*window.kernel, channels, 1 if is_depthwise else filters)
    terms = math.prod(window.kernel) * (
        1 if is_depthwise else filters if is_transposed else channels
    )
    bias = const(small(channels if is_depthwise or is_transposed else filters))

    def layer(suffix: str, batch: int, weights: Values) -> Variation:
        image = (batch, *window.image, channels)
        operands: tuple[Operand, ...] = (small(*image), weights)
        if is_transposed:
            operands = (list(image), weights, small(batch, *window.output, filters))
        # Winograd's algorithm, which runtimes use at these sizes, rounds more than a plain sum.
        accuracy = summed(4 * math.sqrt(terms))
        name = window.name + suffix
        return case(
            name, *operands, dilations=window.dilations, accuracy=accuracy, **window.options
        )

    yield layer("", 1, const(weights))
    if (
        window.kernel in ((1, 1), (3, 3))
        and math.prod(window.image) * max(channels, filters) < 9000
    ):
        yield layer("_batch_fed_weights", 2, weights)
        fused = layer("_bias_relu", 1, const(weights))
        yield replace(fused, then=lambda y: Node("Relu", Node("BiasAdd", y, bias)))


def _atrous(op: str, window: Window) -> Variation:
    """Returns a dilated convolution as `tf.nn.convolution` writes it, which converters rewrite."""
    blocks, paddings, crops = window.dilations[1:3], [], []
    for size, kernel, block in zip(window.image, window.kernel, blocks, strict=True):
        reach = (kernel - 1) * block if window.padding == "SAME" else 0
        paddings.append([reach // 2, reach - reach // 2 + -(size + reach) % block])
        crops.append([0, -(size + reach) % block])
    spread = Node("SpaceToBatchND", small(1, *window.image, 2), blocks, paddings)
    return case(
        f"space_to_batch_{window.name}",
        spread,
        const(unit(*window.kernel, 2, 2)),
        **_VALID,
        then=lambda y: Node("BatchToSpaceND", y, blocks, crops),
        edge=window.edges,
    )


_DILATED_LAYER = (replace(FAR_DILATIONS[1], name="layer_3x3_dilation_4", image=(19, 21)), 16, 12)
_UNSTRIDED_DILATIONS = [window for window in (*DILATED, *FAR_DILATIONS) if not window.stride]
_WIDER = [
    extend("Conv2D", *map(_forward, (*FAR_STRIDES, *FAR_DILATIONS)), accuracy=summed(8)),
    extend("Conv2D", *_layers("Conv2D", *_DILATED_LAYER)),
    extend("DepthwiseConv2dNative", *(_forward(w, 2, 2) for w in FAR_STRIDES), accuracy=summed(8)),
    extend("Conv2DBackpropInput", *map(_transposed, FAR_STRIDES), accuracy=summed(8)),
    extend("ExtractImagePatches", *map(_patches, (*FAR_STRIDES[:2], *FAR_DILATIONS[:3]))),
    extend(
        "Dilation2D", *map(_dilation, (*FAR_STRIDES[:2], *FAR_DILATIONS[:3])), accuracy=summed(1)
    ),
    *(
        extend(op, *(variation for layer in LAYERS for variation in _layers(op, *layer)))
        for op in ("Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput")
    ),
    *(extend(op, *_layers(op, VOLUME_LAYER, 9, 17)) for op in ("Conv3D", "Conv3DBackpropInputV2")),
    *(
        extend(op, *(_atrous(op, window) for window in _UNSTRIDED_DILATIONS), accuracy=summed(8))
        for op in ("Conv2D", "DepthwiseConv2dNative")
    ),
]

OPS = [
    *_WIDER,
    define(
        "Conv2D",
        *map(_forward, (*_PLANES, *DILATED, *STRIDED_AND_DILATED)),
        *needing_repair(_forward_channels_first(UNEQUAL_STRIDES[0]), _channels_first_cube(3)),
        _forward(Window("explicit_padding_dilated", (5, 6), (2, 3), (2, 1, 0, 3), dilation=(2, 2))),
        case(
            "grouped_stride_2",
            small(2, 6, 5, 4),
            const(unit(3, 3, 2, 4)),
            **EQUAL_STRIDES[0].options,
        ),
        case(
            "batch_equal_channels",
            small(3, 3, 3, 3),
            const(unit(3, 3, 3, 3)),
            **_SAME,
            edge=Edge.DEFAULTS_LEFT_OUT,
        ),
        case("grouped", small(1, 4, 5, 4), const(unit(2, 2, 2, 6)), **_VALID),
        case("grouped_one_channel_each", small(1, 4, 5, 3), const(unit(3, 3, 1, 6)), **_SAME),
        case(
            "one_channel",
            small(2, 5, 4, 1),
            const(unit(3, 2, 1, 1)),
            **_SAME,
            use_cudnn_on_gpu=False,
        ),
        case(
            "many_channels",
            small(1, 3, 4, 19),
            const(unit(3, 3, 19, 9)),
            **_SAME,
            accuracy=summed(12),
        ),
        case("not_finite", _ONE_NAN_ONE_INFINITY, const(nonzero(1, 2, 1, 2)), **_VALID),
        # Both sides have 2 channels, because an empty oneDNN result keeps the input's channels.
        case("empty_batch", small(0, 4, 4, 2), const(unit(3, 3, 2, 2)), **_SAME),
        accuracy=_SUM,
    ),
    define(
        "DepthwiseConv2dNative",
        *(_forward(window, channels=3, filters=2) for window in (*EQUAL_STRIDES, *EXPLICIT)),
        *needing_repair(
            *map(_forward, DILATED),
            _forward_channels_first(EQUAL_STRIDES[0]),
            _channels_first_cube(1),
        ),
        case(
            "multiplier_1_stride_2",
            small(2, 6, 5, 3),
            const(unit(3, 3, 3, 1)),
            **EQUAL_STRIDES[0].options,
        ),
        case(
            "multiplier_1",
            small(2, 4, 5, 3),
            const(unit(3, 3, 3, 1)),
            **_SAME,
            edge=Edge.DEFAULTS_LEFT_OUT,
        ),
        case(
            "multiplier_1_even_kernel",
            small(1, 3, 4, 2),
            const(unit(2, 2, 2, 1)),
            **_SAME,
            edge=Edge.KERNEL_SHAPE,
        ),
        *needing_repair(
            case(
                "multiplier_1_dilated",
                small(1, 5, 6, 4),
                const(unit(3, 3, 4, 1)),
                **_SAME,
                dilations=[1, 2, 2, 1],
                edge=Edge.DILATION,
            )
        ),
        case("multiplier_equals_channels", small(1, 4, 5, 2), const(unit(2, 3, 2, 2)), **_VALID),
        case("one_channel", small(1, 4, 5, 1), const(unit(3, 3, 1, 4)), **_SAME),
        case("many_channels", small(1, 3, 4, 19), const(unit(3, 3, 19, 1)), **_SAME),
        case("not_finite", _ONE_NAN_ONE_INFINITY, const(nonzero(1, 2, 1, 2)), **_VALID),
        accuracy=_SUM,
    ),
    define(
        "Conv2DBackpropInput",
        *map(_transposed, _PLANES),
        *_transposed_batches(EQUAL_STRIDES[0]),
        *needing_repair(*map(_transposed, DILATED), _transposed_channels_first(UNEQUAL_STRIDES[0])),
        case(
            "batch_equal_channels",
            [2, 6, 8, 3],
            const(unit(4, 4, 3, 3)),
            small(2, 3, 4, 3),
            strides=[1, 2, 2, 1],
            padding="SAME",
            use_cudnn_on_gpu=False,
            edge=(Edge.STRIDE, Edge.KERNEL_SHAPE),
        ),
        accuracy=_SUM,
    ),
    define(
        "DepthwiseConv2dNativeBackpropInput",
        *(_transposed(window, 2, depthwise=True) for window in (*EQUAL_STRIDES[:5], *EXPLICIT)),
        *_transposed_batches(EQUAL_STRIDES[0], channels=6),
        *needing_repair(
            _transposed_channels_first(EQUAL_STRIDES[0], channels=6),
        ),
        accuracy=_SUM,
    ),
    define(
        "Conv3D",
        *map(_forward, VOLUMES),
        *needing_repair(_forward(DILATED_VOLUME), _forward_channels_first(VOLUMES[-1])),
        case(
            "not_finite",
            fed([[[[[NAN], [1.0], [2.0], [-1.0], [INF]]]]]),
            const(nonzero(1, 1, 2, 1, 2)),
            strides=[1] * 5,
            padding="VALID",
        ),
        case(
            "batch",
            small(2, 2, 3, 3, 3),
            const(unit(2, 2, 2, 3, 3)),
            strides=[1] * 5,
            padding="SAME",
            edge=Edge.DEFAULTS_LEFT_OUT,
        ),
        accuracy=summed(6),
    ),
    define(
        "Conv3DBackpropInputV2",
        *map(_transposed, VOLUMES),
        *_transposed_batches(VOLUMES[0]),
        *needing_repair(_transposed(DILATED_VOLUME), _transposed_channels_first(VOLUMES[-1])),
        accuracy=summed(6),
    ),
    define(
        "Dilation2D",
        *map(_dilation, (*EQUAL_STRIDES[:6], *UNEQUAL_STRIDES, *DILATED, *STRIDED_AND_DILATED)),
        case(
            "all_negative",
            between(-9, -4)(1, 3, 4, 2),
            const(unit(3, 3, 2)),
            rates=[1, 1, 1, 1],
            **_SAME,
            edge=Edge.PADDING,
        ),
        case("batch", small(2, 3, 4, 2), const(small(2, 3, 2)), rates=[1, 1, 1, 1], **_SAME),
        case(
            "large",
            large(1, 3, 4, 2),
            const(small(2, 2, 2)),
            rates=[1, 1, 1, 1],
            **_VALID,
            on=WIDE_INTEGERS,
        ),
        accuracy=summed(1),
    ),
    define(
        "ExtractImagePatches",
        *map(_patches, (*EQUAL_STRIDES[:6], *UNEQUAL_STRIDES, *DILATED, *STRIDED_AND_DILATED)),
        case("batch", data(2, 3, 4, 3), ksizes=[1, 2, 3, 1], rates=[1, 1, 1, 1], **_VALID),
        moves_data=True,
    ),
    define(
        "FusedResizeAndPadConv2D",
        case(
            "reflect",
            small(1, 3, 4, 2),
            [5, 6],
            [[0, 0], [1, 2], [2, 0], [0, 0]],
            const(unit(3, 2, 2, 3)),
            mode="REFLECT",
            **_VALID,
        ),
        case(
            "symmetric_align_corners",
            small(1, 3, 4, 2),
            [5, 6],
            [[0, 0], [1, 1], [1, 1], [0, 0]],
            const(unit(3, 3, 2, 3)),
            mode="SYMMETRIC",
            resize_align_corners=True,
            strides=[1, 2, 2, 1],
            padding="SAME",
        ),
        accuracy=Accuracy(2, 4, computed_in_float32=True),
    ),
]
