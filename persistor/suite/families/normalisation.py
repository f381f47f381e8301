"""Bias, normalisation, softmax and cross-entropy ops."""

from typing import TypedDict, Unpack

import numpy as np

from persistor.suite.cases import RELATIVE, ROUNDED, Accuracy, scipy, summed
from persistor.suite.definitions import Definition, Variation, case, define
from persistor.suite.labels import COMMON, WIDE_FLOATS, Edge
from persistor.suite.values import (
    INF,
    NAN,
    Sampler,
    Values,
    among,
    between,
    const,
    data,
    fed,
    large,
    nan_in_first,
    nonzero,
    not_finite,
    positive,
    small,
)
from persistor.suite.wiring import Node, Operand

_SHIFTED_ROWS = [
    [1000.0, 1001.0, 999.5],
    [-1000.0, -1002.0, -999.0],
    [0.5, -0.5, 1.0],
    [95.0, 0.0, -95.0],
]
_tiny_variance = between(1e-6, 1e-4)


class _BatchNormMode(TypedDict):
    is_training: bool


_INFERENCE: _BatchNormMode = {"is_training": False}


def _softmax(op: str, function: str, accuracy: Accuracy) -> Definition:
    return define(
        op,
        case("rows", data(3, 7)),
        case("vector", data(5)),
        case("rank_3", data(3, 3, 3)),
        case("image", data(2, 3, 4, 5)),
        case("rank_5", data(2, 1, 2, 3, 4)),
        case("one_class", data(3, 1), uniform=True),
        case("long", data(2, 1031), accuracy=RELATIVE),
        case("very_long", data(1, 8209), accuracy=Accuracy(8)),
        case(
            "rows_far_apart",
            fed(_SHIFTED_ROWS),
            on=("float32", "float64", "float16"),
            edge=Edge.LARGE,
        ),
        case(
            "wide_spread",
            fed([[0.0, -30.0, -120.0, -800.0], [1e4, -1e4, 0.0, 9999.0]]),
            on=WIDE_FLOATS,
            edge=Edge.LARGE,
        ),
        case("masked", fed([[1.0, -INF, 2.0], [-INF, -INF, 0.5], [-1e9, 0.5, 1.5]])),
        # With oneDNN, one NaN does not reach the rest of its row.
        case("nan_stays_in_its_row", fed([[NAN, NAN, NAN], [0.5, 1.5, -1.0]])),
        case("ties", among(1, 2)(3, 5)),
        case("empty", data(0, 4)),
        accuracy=accuracy,
        reference=lambda x: scipy(function)(x, axis=-1),
    )


def _batch_norm_operands(
    *shape: int, channels: int, variance: Sampler = positive
) -> tuple[Values, ...]:
    return (data(*shape), *(const(kind(channels)) for kind in (nonzero, small, small, variance)))


def _with_statistics(norm: Node) -> tuple[Operand, ...]:
    return tuple(norm.output(index) for index in range(3))


class _BatchNormTypes(TypedDict, total=False):
    U: str


def _batch_norm(
    ops: str | tuple[str, ...], *others: Variation, **types: Unpack[_BatchNormTypes]
) -> Definition:
    usual = _batch_norm_operands(2, 3, 4, 5, channels=5)
    sensitive = _batch_norm_operands(1, 2, 3, 4, channels=4, variance=_tiny_variance)
    untrained = (const(nonzero(3)), const(small(3)), const([]), const([]))
    return define(
        ops,
        case("inference", *usual, epsilon=0.001, **_INFERENCE, **types),
        case("large_epsilon", *usual, epsilon=0.5, **_INFERENCE, **types),
        case(
            "tiny_variance",
            *sensitive,
            epsilon=0.001,
            **_INFERENCE,
            **types,
            edge=Edge.TINY,
            accuracy=summed(100),
        ),
        case(
            "default_epsilon",
            *sensitive,
            **_INFERENCE,
            **types,
            edge=(Edge.TINY, Edge.DEFAULTS_LEFT_OUT),
            accuracy=summed(200),
        ),
        case(
            "channels_first",
            *_batch_norm_operands(2, 3, 3, 3, channels=3),
            data_format="NCHW",
            **_INFERENCE,
            **types,
        ),
        case("not_finite", not_finite(1, 3, 4, 5), *usual[1:], **_INFERENCE, **types),
        case("training", data(2, 2, 2, 3), *untrained, **types, then=_with_statistics),
        case(
            "training_output_only",
            data(2, 2, 2, 3),
            *untrained,
            **types,
            edge=Edge.DEFAULTS_LEFT_OUT,
        ),
        case("training_ignores_moving_statistics", *usual, **types),
        case("training_large_epsilon", data(2, 2, 2, 3), *untrained, epsilon=0.5, **types),
        case(
            "training_channels_first",
            data(2, 3, 3, 3),
            *untrained,
            data_format="NCHW",
            **types,
            then=_with_statistics,
        ),
        case(
            "zero_variance",
            *_batch_norm_operands(1, 2, 3, 4, channels=4, variance=among(0, 0, 1, edges=())),
            epsilon=0.001,
            **_INFERENCE,
            **types,
            edge=Edge.ZERO,
            accuracy=summed(100),
        ),
        case(
            "training_far_from_zero",
            between(199, 201)(2, 3, 4, 3),
            *untrained,
            **types,
            edge=Edge.LARGE,
            accuracy=summed(50),
        ),
        case(
            "training_moving_average",
            *usual,
            exponential_avg_factor=0.25,
            **types,
            then=_with_statistics,
        ),
        *others,
        accuracy=summed(4),
        outputs=1,
    )


def _lrn(x: np.ndarray, depth_radius: int, bias: float, alpha: float, beta: float) -> np.ndarray:
    channels = np.arange(x.shape[-1])
    near = np.abs(channels[:, None] - channels) <= depth_radius
    return np.asarray(x / (bias + alpha * (x * x @ near)) ** beta)


def _bias_add(x: np.ndarray, bias: np.ndarray, data_format: str = "NHWC") -> np.ndarray:
    return np.asarray(
        x + (bias.reshape(-1, *[1] * (x.ndim - 2)) if data_format == "NCHW" else bias)
    )


def _cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logs = scipy("special.log_softmax")(logits, axis=-1)
    return -(labels * logs).sum(axis=-1), np.exp(logs) - labels


_DISTRIBUTIONS = [[0.5, 0.25, 0.25], [0.0, 1.0, 0.0], [0.125, 0.125, 0.75], [0.0, 0.5, 0.5]]

OPS = [
    define(
        "BiasAdd",
        case("image", small(2, 3, 4, 5), const(small(5))),
        case("matrix", small(3, 4), const(small(4)), edge=Edge.DEFAULTS_LEFT_OUT),
        case("equal_sizes", small(3, 3, 3, 3), const(small(3))),
        case("rank_5", small(2, 1, 2, 3, 4), const(small(4))),
        case("channels_first", small(2, 3, 3, 3), const(small(3)), data_format="NCHW", on=COMMON),
        case("channels_first_rank_3", small(2, 3, 4), const(small(3)), data_format="NCHW"),
        case("channels_first_rank_5", small(2, 3, 2, 3, 3), const(small(3)), data_format="NCHW"),
        case("not_finite", not_finite(3, 6), not_finite(6)),
        case("large", large(2, 3), large(3), on=("int32", "int64")),
        case("empty", small(0, 3), const(small(3))),
        accuracy=ROUNDED,
        reference=_bias_add,
    ),
    define(
        "BiasAddV1",
        case("image", small(2, 3, 3, 3), const(small(3))),
        case("not_finite", not_finite(3, 6), not_finite(6)),
        case("large", large(2, 3), large(3), on=("int32", "int64")),
        accuracy=ROUNDED,
        reference=np.add,
    ),
    _softmax("Softmax", "special.softmax", Accuracy(4, scale=0.02)),
    _softmax("LogSoftmax", "special.log_softmax", summed(1)),
    _batch_norm("FusedBatchNorm"),
    _batch_norm("FusedBatchNormV2", U="float32"),
    _batch_norm(
        "FusedBatchNormV3",
        case(
            "volume",
            *_batch_norm_operands(1, 2, 3, 2, 4, channels=4),
            data_format="NDHWC",
            U="float32",
            **_INFERENCE,
        ),
        U="float32",
    ),
    define(
        "BatchNormWithGlobalNormalization",
        *(
            case(
                name,
                values(2, 2, 3, 4),
                *(const(kind(4)) for kind in (small, positive, small, nonzero)),
                variance_epsilon=epsilon,
                scale_after_normalization=scaled,
            )
            for name, values, epsilon, scaled in (
                ("scaled", data, 0.001, True),
                ("unscaled", data, 0.5, False),
                ("not_finite", not_finite, 0.001, True),
            )
        ),
        accuracy=summed(4),
    ),
    define(
        "LRN",
        case("every_attribute", data(1, 2, 3, 7), depth_radius=2, bias=1.5, alpha=0.25, beta=0.75),
        case("defaults", data(1, 2, 2, 13), edge=Edge.DEFAULTS_LEFT_OUT),
        case(
            "alexnet", between(-90, 90)(2, 2, 2, 8), depth_radius=2, bias=2.0, alpha=1e-4, beta=0.75
        ),
        case("radius_1_equal_sizes", data(1, 4, 4, 4), depth_radius=1, beta=1.0),
        case("radius_0", data(1, 2, 3, 4), depth_radius=0, alpha=2.0),
        case("radius_beyond_channels", data(1, 2, 3, 3), depth_radius=4, beta=0.25),
        case(
            "nan_stays_in_its_pixel", fed([[[[NAN, NAN, NAN], [1.0, -2.0, 3.0]]]]), depth_radius=1
        ),
        case("empty", data(0, 2, 2, 3)),
        accuracy=Accuracy(4, scale=0.1),
        reference=_lrn,
    ),
    define(
        "SoftmaxCrossEntropyWithLogits",
        case("soft_labels", data(4, 3), fed(_DISTRIBUTIONS)),
        case("rows_far_apart", fed(_SHIFTED_ROWS), fed(_DISTRIBUTIONS), edge=Edge.LARGE),
        case("nan_stays_in_its_row", nan_in_first(data)(4, 3), fed(_DISTRIBUTIONS)),
        case("loss_only", data(4, 3), fed(_DISTRIBUTIONS), then=lambda y: y.output(0)),
        accuracy=summed(1),
        reference=_cross_entropy,
    ),
    define(
        "SparseSoftmaxCrossEntropyWithLogits",
        case("labels", data(4, 5), fed([3, 0, 4, 3])),
        case("rows_far_apart", fed(_SHIFTED_ROWS), fed([0, 1, 2, 2]), edge=Edge.LARGE),
        case("nan_stays_in_its_row", nan_in_first(data)(4, 5), fed([3, 0, 4, 3])),
        case("loss_only", data(4, 5), fed([3, 0, 4, 3]), then=lambda y: y.output(0)),
        accuracy=summed(1),
        reference=lambda logits, labels: _cross_entropy(logits, np.eye(logits.shape[1])[labels]),
    ),
]
