"""NumPy versions of the ops of random graphs for which the catalogue has no reference.

Each function raises ValueError for operands that do not fit together.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from persistor.suite.cases import Reference

Sizes = Sequence[int]


def _same_padding(size: int, reach: int, stride: int) -> tuple[int, int]:
    total = max((math.ceil(size / stride) - 1) * stride + reach - size, 0)
    return total // 2, total - total // 2


def _padded(x: np.ndarray, spatial: Sequence[Sizes], fill: float = 0) -> np.ndarray:
    """Pads the axes between the batch and the channels. This is much faster than `np.pad`."""
    pairs = list(zip(x.shape[1:-1], spatial, strict=True))
    result = np.full((len(x), *(n + sum(pad) for n, pad in pairs), x.shape[-1]), fill, x.dtype)
    result[:, *(slice(pad[0], pad[0] + n) for n, pad in pairs)] = x
    return result


def _windows(
    x: np.ndarray, kernel: Sizes, strides: Sizes, dilations: Sizes, padding: str, fill: float
) -> np.ndarray:
    """Returns every window of `x`, with the axes (batch, *places, channels, *kernel)."""
    steps, rates = strides[1:-1], dilations[1:-1]
    reach = [(size - 1) * rate + 1 for size, rate in zip(kernel, rates, strict=True)]
    if padding == "SAME":
        x = _padded(x, list(map(_same_padding, x.shape[1:-1], reach, steps)), fill)
    view = sliding_window_view(x, reach, tuple(range(1, x.ndim - 1)))
    return np.asarray(view[tuple(slice(None, None, n) for n in (1, *steps, 1, *rates))])


def _convolution(
    x: np.ndarray, weights: np.ndarray, strides: Sizes, dilations: Sizes, padding: str
) -> np.ndarray:
    windows = _windows(x, weights.shape[:-2], strides, dilations, padding, 0)
    groups = x.shape[-1] // weights.shape[-2]
    rows = windows.reshape(*windows.shape[: x.ndim - 1], groups, 1, -1)
    columns = np.moveaxis(weights, -2, 0).reshape(rows.shape[-1], groups, -1).swapaxes(0, 1)
    return np.asarray(rows @ columns).reshape(*rows.shape[:-3], -1)


def _depthwise(
    x: np.ndarray, weights: np.ndarray, strides: Sizes, dilations: Sizes, padding: str
) -> np.ndarray:
    grouped = weights.reshape(*weights.shape[:2], 1, -1)
    return _convolution(x, grouped, strides, dilations, padding)


def _transposed_convolution(
    sizes: np.ndarray, weights: np.ndarray, x: np.ndarray, strides: Sizes, padding: str
) -> np.ndarray:
    kernel, (_, down, across, _) = weights.shape[:2], strides
    result = np.zeros(sizes + np.array([0, *kernel, 0]))
    for row, column in np.ndindex(kernel):
        places = result[:, row::down, column::across]
        places[:, : x.shape[1], : x.shape[2]] += x @ weights[row, column].T
    pads = map(_same_padding, sizes[1:3], kernel, (down, across))
    top, left = (before if padding == "SAME" else 0 for before, _ in pads)
    return result[:, top : top + sizes[1], left : left + sizes[2]]


def _max_pool(x: np.ndarray, ksize: Sizes, strides: Sizes, padding: str) -> np.ndarray:
    windows = _windows(x, ksize[1:-1], strides, [1] * x.ndim, padding, -np.inf)
    return np.asarray(windows.max(tuple(range(x.ndim, windows.ndim))))


def _average_pool(x: np.ndarray, ksize: Sizes, strides: Sizes, padding: str) -> np.ndarray:
    with_counts = np.concatenate([x, np.ones_like(x[..., :1])], axis=-1)
    windows = _windows(with_counts, ksize[1:-1], strides, [1] * x.ndim, padding, 0)
    sums = windows.sum(tuple(range(x.ndim, windows.ndim)))
    return np.asarray(sums[..., :-1] / sums[..., -1:])


def _batch_norm(
    x: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    epsilon: float,
    data_format: str,
) -> np.ndarray:
    channels = 1 if data_format == "NCHW" else -1
    result = (x.swapaxes(channels, -1) - mean) * scale / np.sqrt(variance + epsilon) + offset
    return np.asarray(result).swapaxes(channels, -1)


def _scale(old: int, new: int, align_corners: bool) -> float:
    return (old - 1) / (new - 1) if align_corners and new > 1 else old / new


def _bilinear(
    x: np.ndarray, size: np.ndarray, align_corners: bool, half_pixel_centers: bool
) -> np.ndarray:
    shift = 0.5 * half_pixel_centers
    for axis, new in enumerate(size, start=1):
        old = x.shape[axis]
        places = ((np.arange(new) + shift) * _scale(old, new, align_corners) - shift).clip(
            0, old - 1
        )
        weights = np.maximum(1 - np.abs(places - np.arange(old)[:, None]), 0)
        x = (x.swapaxes(axis, -1) @ weights).swapaxes(axis, -1)
    return x


def _nearest(
    x: np.ndarray, size: np.ndarray, align_corners: bool, half_pixel_centers: bool
) -> np.ndarray:
    for axis, new in enumerate(size, start=1):
        scale = _scale(x.shape[axis], new, align_corners)
        places = (np.arange(new) + 0.5 * half_pixel_centers) * scale + 0.5 * align_corners
        is_exact = math.frexp(scale)[0] == 0.5 and not align_corners
        if not is_exact and (np.abs(places - places.round())[1:] < 1e-3).any():
            raise ValueError("rounding would decide which of two pixels is the nearest")
        x = x.take(places.astype(int), axis, mode="clip")
    return x


def _depth_to_space(x: np.ndarray, block_size: int) -> np.ndarray:
    batch, height, width, _ = x.shape
    blocks = x.reshape(batch, height, width, block_size, block_size, -1).swapaxes(2, 3)
    return blocks.reshape(batch, height * block_size, width * block_size, -1)


def _blocks(x: np.ndarray, down: int, across: int) -> np.ndarray:
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // down, down, width // across, across, channels)


def _space_to_depth(x: np.ndarray, block_size: int) -> np.ndarray:
    blocks = _blocks(x, block_size, block_size).swapaxes(2, 3)
    return blocks.reshape(*blocks.shape[:3], -1)


def _space_to_batch(x: np.ndarray, block: np.ndarray, paddings: np.ndarray) -> np.ndarray:
    blocks = _blocks(_padded(x, paddings.tolist()), *block).transpose(2, 4, 0, 1, 3, 5)
    return blocks.reshape(-1, *blocks.shape[3:])


def _batch_to_space(x: np.ndarray, block: np.ndarray, crops: np.ndarray) -> np.ndarray:
    blocks = x.reshape(*block, -1, *x.shape[1:]).transpose(2, 3, 0, 4, 1, 5)
    height, width = block * x.shape[1:3]
    (top, bottom), (left, right) = crops
    if top + bottom >= height or left + right >= width:
        raise ValueError("the crops leave no values")
    return blocks.reshape(-1, height, width, x.shape[3])[
        :, top : height - bottom, left : width - right
    ]


KERNELS: dict[str, Reference] = {
    "AvgPool": _average_pool,
    "AvgPool3D": _average_pool,
    "BatchToSpaceND": _batch_to_space,
    "Cast": lambda x, DstT: x.astype(DstT),
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _transposed_convolution,
    "Conv3D": _convolution,
    "DepthToSpace": _depth_to_space,
    "DepthwiseConv2dNative": _depthwise,
    "FusedBatchNorm": _batch_norm,
    "FusedBatchNormV3": _batch_norm,
    "MaxPool": _max_pool,
    "MaxPool3D": _max_pool,
    "ResizeBilinear": _bilinear,
    "ResizeNearestNeighbor": _nearest,
    "SpaceToBatchND": _space_to_batch,
    "SpaceToDepth": _space_to_depth,
}
