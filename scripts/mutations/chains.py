"""Neighbouring ops that are fused or folded wrongly."""

import numpy as np

from .call import Call, Outputs
from .mutant import fused


def _skipping(first: Call, second: Call) -> Outputs:
    return second.having(second.sources.index(first), first[0]).run()


def _pad_as_same(pad: Call, window: Call) -> Outputs:
    return window.having(0, pad[0]).run(padding="SAME")


def _pad_never_wins(pad: Call, pool: Call) -> Outputs:
    return pool.having(0, np.pad(pad[0], pad[1], constant_values=-np.inf)).run()


def _pad_not_counted(pad: Call, pool: Call) -> Outputs:
    return np.asarray(pool.array() / pool.having(0, np.pad(np.ones_like(pad[0]), pad[1])).array())


def _pad_with_zeros(pad: Call, window: Call) -> Outputs:
    return window.having(0, np.pad(pad[0], pad[1])).run()


def _activation_first(bias: Call, activation: Call) -> Outputs:
    return bias.having(0, activation.having(0, bias[0]).run()).run()


def _bias_unscaled(bias: Call, norm: Call) -> Outputs:
    outputs = norm.having(0, bias[0]).outputs()
    return [outputs[0] + bias[1], *outputs[1:]]


_CONVOLUTIONS = "Conv2D DepthwiseConv2dNative"

MUTANTS = [
    *fused("Pad", _CONVOLUTIONS, "the padding becomes SAME", _pad_as_same),
    *fused("Pad", "MaxPool", "the zeros never win", _pad_never_wins),
    *fused("Pad", "AvgPool", "the zeros are not counted", _pad_not_counted),
    *fused("Pad", "Conv2D", "its own SAME is lost", lambda pad, conv: conv.run(padding="VALID")),
    *fused("PadV2", "Conv2D", "the value becomes 0", _pad_with_zeros),
    *fused("MirrorPad", "Conv2D", "the mirror becomes zeros", _pad_with_zeros),
    *fused("BiasAdd", "Relu Relu6", "the activation comes first", _activation_first),
    *fused("BiasAdd Conv2D FusedBatchNormV3", "Relu6", "it is a Relu", lambda _, c: c.run("Relu")),
    *fused("BiasAdd Conv2D", "LeakyRelu", "alpha is lost", lambda _, c: c.run(alpha=0.2)),
    *fused(_CONVOLUTIONS, "FusedBatchNormV3", "epsilon is lost", lambda _, c: c.run(epsilon=1e-4)),
    *fused("BiasAdd", "FusedBatchNormV3", "the bias is not scaled", _bias_unscaled),
    *fused(
        "MatMul",
        "BiasAdd",
        "transpose_b is lost",
        lambda m, c: c.having(0, m.run(transpose_b=False)).run(),
    ),
    *fused("Transpose", "Transpose", "both are dropped", lambda first, _: first[0]),
    *fused(
        "Transpose", "Transpose", "they compose backwards", lambda a, b: a[0].transpose(b[1][a[1]])
    ),
    *fused("Transpose", "Reshape", "the transpose is dropped", _skipping),
    *fused("Transpose", "MatMul", "the transpose is dropped", _skipping),
    *fused(
        "Transpose",
        "BatchMatMulV2",
        "the transpose is taken as a reshape",
        lambda t, c: c.having(c.sources.index(t), t[0].reshape(t.run().shape)).run(),
    ),
    *fused("Cast", "Cast", "the first is dropped", lambda first, _: first[0]),
    *fused("Relu Maximum", "Minimum", "the bound is 6", lambda _, c: np.minimum(c[0], 6)),
    *fused("Square", "Sqrt", "both are dropped", lambda first, _: first[0]),
    *fused(
        "Mul",
        "Maximum",
        "it is a LeakyRelu for any alpha",
        lambda m, c: np.where(m[0] > 0, m[0], m.run()),
    ),
    *fused("Sigmoid", "Mul", "it is a swish of any operand", lambda s, c: s[0] * s.run()),
    *fused("Pad", "Pad", "the first is dropped", _skipping),
    *fused("Relu", "Neg", "they change places", lambda first, _: np.maximum(-first[0], 0)),
    *fused("Neg", "Max ArgMax", "the negation is dropped", _skipping),
    *fused("Transpose", "Mean Softmax", "the transpose is dropped", _skipping),
    *fused("Split", "ConcatV2", "both are dropped", lambda first, _: first[1]),
    *fused("Unpack", "Pack", "both are dropped", lambda first, _: first[0]),
    *fused(
        "ConcatV2",
        "ConcatV2",
        "they share an axis",
        lambda a, b: b.having(len(b.operands) - 1, a.operands[-1]).run(),
    ),
    *fused("StridedSlice", "StridedSlice", "the first is dropped", _skipping),
    *fused("Mul", "Relu", "the scale comes last", lambda m, _: np.maximum(m[0], 0) * m[1]),
    *fused("Mul", "MaxPool", "the scale comes last", lambda m, c: c.having(0, m[0]).run() * m[1]),
]
