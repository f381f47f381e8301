"""Convolutions and their transposes."""

from persistor.suite.cases import Accuracy, summed
from persistor.suite.definitions import Variation, case, define, needing_repair
from persistor.suite.labels import WIDE_INTEGERS, Edge
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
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
    STRIDED_AND_DILATED,
    UNEQUAL_STRIDES,
    VOLUMES,
    Placement,
    Window,
)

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


OPS = [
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
