"""The sliding windows (kernel, stride, dilation, padding) for convolutions, pools and patches."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict

from persistor.suite.labels import Edge, edges_that_hold


class Placement(TypedDict):
    strides: list[int]
    padding: str


class Padding(TypedDict):
    padding: str
    explicit_paddings: NotRequired[list[int]]


class WindowOptions(Padding):
    strides: list[int]
    edge: tuple[Edge, ...]


class ChannelsFirstOptions(WindowOptions):
    data_format: str


@dataclass(frozen=True)
class Window:
    """A convolution's or pool's spatial sizes. `padding` is SAME, VALID or 2 numbers per axis."""

    name: str
    image: tuple[int, ...]
    kernel: tuple[int, ...]
    padding: str | tuple[int, ...]
    stride: tuple[int, ...] | None = None
    dilation: tuple[int, ...] | None = None

    @property
    def strides(self) -> list[int]:
        return self._for_all_axes(self.stride)

    @property
    def dilations(self) -> list[int]:
        return self._for_all_axes(self.dilation)

    @property
    def sizes(self) -> list[int]:
        return self._for_all_axes(self.kernel)

    @property
    def output(self) -> list[int]:
        sizes = []
        for axis, size in enumerate(self.image):
            reach = (self.kernel[axis] - 1) * self.dilations[axis + 1]
            added = 0 if isinstance(self.padding, str) else sum(self.padding[2 * axis :][:2])
            starts = size if self.padding == "SAME" else size + added - reach
            sizes.append(-(-starts // self.strides[axis + 1]))
        return sizes

    @property
    def edges(self) -> tuple[Edge, ...]:
        found = {
            Edge.PADDING: self.padding != "VALID",
            Edge.STRIDE: bool(self.stride),
            Edge.DILATION: bool(self.dilation),
            Edge.WIDE: self.name.startswith("layer_"),
            Edge.KERNEL_SHAPE: len(set(self.kernel)) > 1 or self.kernel[0] % 2 == 0,
        }
        return edges_that_hold(found)

    @property
    def padding_attributes(self) -> Padding:
        if isinstance(self.padding, str):
            return {"padding": self.padding}
        return {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *self.padding, 0, 0]}

    @property
    def options(self) -> WindowOptions:
        """The keyword arguments for `definitions.case`: the strides, padding and edge cases."""
        return {"strides": self.strides, "edge": self.edges, **self.padding_attributes}

    @property
    def channels_first_options(self) -> ChannelsFirstOptions:
        data_format = "NCHW" if len(self.image) == 2 else "NCDHW"
        return {**self.options, "strides": channels_first(self.strides), "data_format": data_format}

    def _for_all_axes(self, spatial: tuple[int, ...] | None) -> list[int]:
        return [1, *(spatial or [1] * len(self.image)), 1]


def channels_first(sizes: list[int]) -> list[int]:
    return [sizes[0], sizes[-1], *sizes[1:-1]]


# The first window pads one axis unevenly, which shows the side on which SAME pads more.
EQUAL_STRIDES = (
    Window("same_stride_2", (6, 5), (3, 3), "SAME", (2, 2)),
    Window("same", (4, 5), (3, 3), "SAME"),
    Window("valid", (4, 6), (2, 3), "VALID"),
    Window("valid_stride_does_not_divide", (6, 8), (3, 3), "VALID", (2, 2)),
    Window("same_even_kernel", (4, 5), (2, 2), "SAME"),
    Window("same_even_kernel_stride_2", (5, 7), (2, 4), "SAME", (2, 2)),
    Window("same_row_kernel_stride_2", (3, 4), (1, 3), "SAME", (2, 2)),
    Window("same_column_kernel_stride_2", (4, 3), (3, 1), "SAME", (2, 2)),
    Window("same_stride_beyond_kernel", (6, 8), (2, 1), "SAME", (3, 3)),
    Window("same_kernel_beyond_image", (3, 5), (4, 6), "SAME"),
    Window("whole_image", (3, 4), (3, 4), "VALID"),
    Window("pointwise", (3, 4), (1, 1), "VALID"),
    Window("pointwise_stride_2", (5, 6), (1, 1), "SAME", (2, 2)),
    Window("same_whole_image", (3, 4), (3, 4), "SAME"),
    Window("same_halving_odd_sizes", (5, 7), (2, 2), "SAME", (2, 2)),
    Window("same_large_kernel", (10, 9), (7, 7), "SAME", (2, 2)),
)
UNEQUAL_STRIDES = (
    Window("same_unequal_strides", (7, 7), (3, 2), "SAME", (3, 2)),
    Window("valid_unequal_strides", (5, 7), (2, 2), "VALID", (1, 3)),
)
DILATED = (
    Window("same_dilated", (5, 6), (3, 3), "SAME", dilation=(2, 2)),
    Window("same_dilated_even_kernel", (5, 6), (2, 2), "SAME", dilation=(3, 2)),
    Window("valid_unequal_dilations", (6, 7), (2, 3), "VALID", dilation=(3, 2)),
)
STRIDED_AND_DILATED = (
    Window("same_strided_and_dilated", (8, 7), (3, 2), "SAME", (2, 2), (2, 3)),
    Window("valid_strided_and_dilated", (8, 9), (2, 3), "VALID", (2, 2), (3, 2)),
)
EXPLICIT = (
    Window("explicit_padding", (4, 5), (3, 3), (1, 2, 0, 1)),
    Window("explicit_padding_stride_2", (5, 6), (3, 3), (2, 0, 1, 2), (2, 2)),
)
FAR_STRIDES = (
    Window("same_stride_3", (11, 13), (3, 3), "SAME", (3, 3)),
    Window("same_stride_4", (14, 17), (5, 5), "SAME", (4, 4)),
    Window("valid_stride_4", (19, 16), (7, 7), "VALID", (4, 4)),
    Window("same_stride_2_even_image", (12, 14), (3, 3), "SAME", (2, 2)),
    Window("same_stride_2_kernel_4", (12, 11), (4, 4), "SAME", (2, 2)),
    Window("same_one_row", (1, 21), (1, 5), "SAME", (2, 2)),
    Window("same_one_column", (18, 1), (3, 3), "SAME"),
    Window("same_one_pixel", (1, 1), (3, 3), "SAME"),
)
FAR_DILATIONS = (
    Window("same_dilation_3", (11, 12), (3, 3), "SAME", dilation=(3, 3)),
    Window("same_dilation_4", (13, 14), (3, 3), "SAME", dilation=(4, 4)),
    Window("valid_dilation_5", (13, 14), (3, 2), "VALID", dilation=(5, 5)),
    Window("same_dilation_6_kernel_5", (14, 13), (5, 5), "SAME", dilation=(6, 6)),
    Window("same_dilation_beyond_image", (7, 14), (3, 3), "SAME", dilation=(12, 12)),
    Window("same_dilated_columns", (6, 13), (3, 3), "SAME", dilation=(1, 4)),
    Window("same_dilated_rows", (13, 6), (3, 3), "SAME", dilation=(4, 1)),
    Window("same_dilated_one_row", (1, 37), (1, 3), "SAME", dilation=(1, 8)),
    Window("pointwise_dilated", (5, 6), (1, 1), "SAME", dilation=(3, 3)),
    Window("same_stride_2_dilation_4", (13, 14), (3, 3), "SAME", (2, 2), (4, 4)),
)
# Runtimes have kernels of their own for common layers, and split large ones into tiles.
LAYERS = (
    (Window("layer_3x3_odd_channels", (19, 21), (3, 3), "SAME"), 17, 19),
    (Window("layer_3x3_valid", (26, 26), (3, 3), "VALID"), 16, 16),
    (Window("layer_3x3_64_channels", (13, 12), (3, 3), "SAME"), 64, 64),
    (Window("layer_3x3_stride_2", (24, 23), (3, 3), "SAME", (2, 2)), 12, 24),
    (Window("layer_3x3_valid_stride_2", (17, 35), (3, 3), "VALID", (2, 2)), 8, 5),
    (Window("layer_2x2_stride_2", (16, 34), (2, 2), "VALID", (2, 2)), 9, 4),
    (Window("layer_5x5", (14, 17), (5, 5), "SAME"), 8, 12),
    (Window("layer_1x7", (12, 17), (1, 7), "SAME"), 20, 6),
    (Window("layer_7x7_stride_2", (40, 37), (7, 7), "SAME", (2, 2)), 3, 16),
    (Window("layer_11x11_stride_4", (39, 43), (11, 11), "VALID", (4, 4)), 3, 8),
    (Window("layer_whole_image", (14, 14), (14, 14), "VALID"), 33, 2),
    (Window("layer_pointwise", (15, 13), (1, 1), "SAME"), 35, 67),
    (Window("layer_pointwise_stride_2", (15, 14), (1, 1), "VALID", (2, 2)), 32, 16),
    (Window("layer_pointwise_1031_channels", (2, 3), (1, 1), "VALID"), 1031, 5),
    (Window("layer_pointwise_260_filters", (3, 3), (1, 1), "VALID"), 9, 260),
    (Window("layer_5x5_stride_2", (14, 19), (5, 5), "SAME", (2, 2)), 6, 4),
    (Window("layer_3x3_260_channels", (4, 3), (3, 3), "SAME"), 260, 9),
    (Window("layer_3x3_stride_2_128_channels", (8, 7), (3, 3), "SAME", (2, 2)), 128, 8),
    (Window("layer_large_image", (203, 211), (3, 3), "SAME"), 1, 1),
)
"""Windows of the sizes that real layers have, each with its numbers of channels and filters."""
VOLUME_LAYER = Window("layer_3x3x3", (5, 11, 12), (3, 3, 3), "SAME", (1, 2, 2))
VOLUMES = (
    Window("same_stride_2", (4, 3, 5), (3, 2, 3), "SAME", (2, 2, 2)),
    Window("same_even_kernel", (2, 3, 4), (2, 2, 2), "SAME"),
    Window("valid", (3, 4, 5), (2, 3, 1), "VALID"),
    Window("valid_unequal_strides", (3, 5, 6), (2, 2, 2), "VALID", (1, 2, 3)),
)
DILATED_VOLUME = Window("same_dilated", (4, 3, 5), (2, 2, 2), "SAME", dilation=(2, 1, 3))
