"""Mistakes that only a size, several ops or a second run can show.

Each has the condition of a public report, which it names. Where a report does not say what went
wrong, or reports a crash, the mutant gives a wrong value under that condition.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .call import Call, Outputs
from .mutant import Condition, Kernel, Mutant, forced, fused, when, wrong

_DEPTHWISE = "DepthwiseConv2dNative"
_TO_FIRST, _TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def _in_graphs(ops: str, mistake: str, kernel: Kernel) -> list[Mutant]:
    return [replace(mutant, in_chains=True) for mutant in wrong(ops, mistake, kernel)]


def _last_value_wrong(call: Call) -> Outputs:
    first, *others = (output.copy() for output in call.outputs())
    first.reshape(-1)[-1:] = 100
    return [first, *others]


def _spoilt(ops: str, mistake: str, condition: Condition) -> list[Mutant]:
    return _in_graphs(ops, mistake, when(condition, _last_value_wrong))


def _source(call: Call, *ops: str, index: int = 0) -> Call | None:
    source = call.sources[index]
    return source if source and source.op in ops else None


def _after_layout_change(call: Call) -> bool:
    source = _source(call, "Transpose")
    return source is not None and source[1].tolist() in (_TO_FIRST, _TO_LAST)


def _earlier_reader(call: Call, index: int) -> Call | None:
    """Returns an earlier node of the same op that reads the same operand at `index`."""
    name = call.uses[index].name
    return next((c for c in call.before if c.op == call.op and c.uses[index].name == name), None)


def _shared_constant(index: int, change: Callable[[np.ndarray], np.ndarray]) -> Kernel:
    """Returns a kernel whose constant was already changed in place for another node."""

    def is_shared(call: Call) -> bool:
        return call.uses[index].op == "Const" and _earlier_reader(call, index) is not None

    return when(is_shared, lambda call: call.having(index, change(call[index])).run())


def _first_image_only(call: Call) -> Outputs:
    return call.having(0, np.broadcast_to(call[0][:1], call[0].shape)).run()


def _scaled_in_place(call: Call) -> Outputs:
    """Gives a convolution's other reader the result that a Mul was folded into."""
    for other in call.before:
        is_folded = other.op == "Mul" and other.uses[1].op == "Const"
        if is_folded and other.uses[0].name == call.uses[0].name and _source(other, "Conv2D"):
            return call.having(0, other.array()).run()
    return call.run()


def _bias_unscaled(bias: Call, product: Call) -> Outputs:
    if _source(bias, "MatMul") and product.uses[1].op == "Const" and product[1].ndim == 1:
        return np.asarray(bias[0] * product[1] + bias[1])
    return product.run()


def _scale_before_relu(relu: Call, product: Call) -> Outputs:
    if _source(relu, "Conv2D", "BiasAdd") and product.uses[1].op == "Const":
        return np.asarray(np.maximum(relu[0] * product[1], 0))
    return product.run()


def _stale(index: int) -> Kernel:
    """Returns a kernel that keeps the previous run's operand at `index`, if it has that shape."""

    def kernel(call: Call) -> Outputs:
        old = (call.previous or call)[index]
        return call.having(index, old).run() if old.shape == call[index].shape else call.run()

    return kernel


def _was_resized(call: Call) -> bool:
    return call.previous is not None and call.previous[0].shape != call[0].shape


_ONE_OP = [
    *_spoilt(
        "Conv2DBackpropInput",
        "a computed output shape is guessed (onnxruntime 6067)",
        lambda c: c.uses[0].op == "Pack" and c["padding"] == "SAME" and max(c["strides"]) > 1,
    ),
    *_spoilt(
        "Conv2D",
        "a stride of 5 by 2 gives zeros (tfjs 5907)",
        lambda c: max(c["strides"]) >= 4 and c["padding"] == "SAME",
    ),
    *_spoilt(
        "MatMul",
        "a product with one column loses its shape (tensorflow 30232)",
        lambda c: c.array().shape[1] == 1 < c.array().shape[0],
    ),
    *_spoilt(
        "BatchMatMulV2",
        "batches of different rank are paired wrongly (tfjs 7062)",
        lambda c: c[0].ndim > c[1].ndim > 2 and c[0].shape[0] > 1 and c[0].shape[1] > 1,
    ),
    *_spoilt(
        "Conv2D",
        "an image of one pixel is reshaped wrongly (tf2onnx 2300)",
        lambda c: c[0].shape[1:3] == (1, 1),
    ),
    *_spoilt(
        "ConcatV2",
        "a constant after a computed operand is lost (opencv 12931)",
        lambda c: c.sources[0] and c.uses[1].op == "Const" and c[0].dtype == np.float32,
    ),
]
_SIZES = [
    *_spoilt(
        "Conv2D",
        "a large pointwise layer is wrong (tfjs 1735)",
        lambda c: c[1].shape[:2] == (1, 1) and c[0].shape[3] >= 24 and min(c[0].shape[1:3]) > 10,
    ),
    *_spoilt("Conv2D", "a side of 200 is wrong (tfjs 1936)", lambda c: min(c[0].shape[1:3]) >= 200),
    *_spoilt(
        "Conv2D",
        "Winograd's kernel reads past its weights (opencv 23151)",
        lambda c: c[1].shape[:2] == (3, 3) and min(c[0].shape[1:]) >= 12 and max(c["strides"]) == 1,
    ),
    *_spoilt(
        _DEPTHWISE,
        "128 channels at stride 2 read past the image (opencv 23151)",
        lambda c: c[0].shape[3] >= 128 and 2 in c["strides"],
    ),
    *_spoilt(
        "ConcatV2 Pack",
        "16n + 1 operands are wrong (tfjs 7012)",
        lambda c: c["N"] > 1 and c["N"] % 16 == 1,
    ),
    *_spoilt(
        "BatchMatMulV2",
        "a batch of 65,536 is cut short (tensorflow 29374)",
        lambda c: c[0].ndim > 2 and len(c[0]) >= 2**16,
    ),
    *_spoilt(
        "MatMul",
        "65,536 rows or columns are cut short (tensorflow 32877)",
        lambda c: max(c.array().shape) >= 2**16,
    ),
    *_in_graphs(
        "Conv2D",
        "fed weights see one image of a batch (tfjs 6442)",
        when(lambda c: c.uses[1].op == "Placeholder", _first_image_only),
    ),
]
_SEVERAL_OPS = [
    *_in_graphs(
        "Conv2D", "a shared filter is transposed twice (tf2onnx 356)", _shared_constant(1, np.flip)
    ),
    *_in_graphs(
        "Pad",
        "shared paddings are permuted twice (tf2onnx 854)",
        when(_after_layout_change, _shared_constant(1, lambda pads: pads[_TO_FIRST])),
    ),
    *_spoilt(
        "Slice StridedSlice",
        "shared bounds are permuted twice (tf2onnx 934)",
        lambda c: _after_layout_change(c) and _earlier_reader(c, 1),
    ),
    *_in_graphs(
        "Mul",
        "a shared factor is permuted twice (tf2onnx 1255)",
        when(lambda c: _source(c, "Transpose", "Conv2D"), _shared_constant(1, np.flip)),
    ),
    *_in_graphs(
        "Neg Relu AddV2", "a folded Mul reaches another reader (tf2onnx 1528)", _scaled_in_place
    ),
    *_spoilt(
        "Transpose",
        "a pair is removed though the first has readers (tf2onnx 2272)",
        lambda c: _source(c, "Transpose") and c.uses[0].readers > 1,
    ),
    *_spoilt(
        "Transpose",
        "a pair is removed though the first is an output (tf2onnx 407)",
        lambda c: _source(c, "Transpose") and c.uses[0].is_output,
    ),
    *fused(
        "Transpose",
        "Shape",
        "the sizes are not permuted (tf2onnx 172)",
        lambda t, c: c.having(0, t[0]).run(),
    ),
    *fused(
        "Transpose",
        "Transpose",
        "negative axes are not resolved (tvm 7656)",
        lambda t, c: _last_value_wrong(c) if min(*t[1], *c[1]) < 0 else c.run(),
    ),
    *_spoilt(
        "Maximum",
        "only one operand's transpose is moved (tf2onnx 327)",
        lambda c: _after_layout_change(c) and c.uses[1].op not in ("Const", "Transpose"),
    ),
    *_spoilt(
        "AddV2",
        "a bias is folded along the wrong axis (tf2onnx 2454)",
        lambda c: _source(c, "Conv2DBackpropInput") and c.uses[1].op == "Const",
    ),
    *_spoilt(
        "FusedBatchNormV3",
        "two share one set of folded weights (tfjs 2284)",
        lambda c: _source(c, "Conv2D") and _earlier_reader(c, 1),
    ),
    *fused("BiasAdd", "Mul", "the bias is not scaled (tensorflow 39572)", _bias_unscaled),
    *fused("Relu", "Mul", "a scale of either sign moves before it (tvm 16211)", _scale_before_relu),
    *_spoilt(
        "MatMul",
        "a Mul that broadcasts its input is folded (tensorflow 124109)",
        lambda c: (m := _source(c, "Mul")) and m[0].shape != c[0].shape,
    ),
    *_spoilt(
        "MatMul",
        "an Add and a Mul before it are folded wrongly (tensorflow 61967)",
        lambda c: (m := _source(c, "Mul")) and _source(m, "AddV2"),
    ),
    *_spoilt(
        "AddV2",
        "a column becomes a bias (tensorflow 30232)",
        lambda c: _source(c, "MatMul") and c[1].ndim == 2 and c[1].shape[1] == 1,
    ),
    *_in_graphs(
        "LeakyRelu",
        "alpha is lost after Pad, Conv3D and BiasAdd (tensorflow 57515)",
        when(lambda c: (b := _source(c, "BiasAdd")) and _source(b, "Conv3D"), forced(alpha=0.2)),
    ),
    *_spoilt(
        "AddV2",
        "a tensor added to itself is folded wrongly (tvm 13275)",
        lambda c: c.uses[0].name == c.uses[1].name and _source(c, "Conv2D"),
    ),
    *_spoilt(
        "Mul",
        "a squeeze-and-excitation gate is folded (tvm 17151)",
        lambda c: (
            _source(c, "Conv2D", "BiasAdd", "Relu")
            and c.uses[1].op != "Const"
            and c[1].shape[1:3] == (1, 1)
        ),
    ),
    *_spoilt(
        "ConcatV2",
        "the axis is not mapped to channels first (opencv 11809)",
        lambda c: _source(c, "Conv2D", "Relu") and c[0].ndim == 4 and int(c[c["N"]]) in (1, 2),
    ),
]
_SECOND_RUN = [
    *_spoilt(
        "Conv2D",
        "an odd width spoils the second run (tfjs 4844)",
        lambda c: c.previous and c[1].shape[:2] == (1, 1) and c[0].shape[2] % 2,
    ),
    *_spoilt(
        "BatchToSpaceND",
        "a dilated convolution keeps its old sizes (tensorflow 50448)",
        lambda c: _source(c, "Conv2D") and _was_resized(c),
    ),
    *_in_graphs(
        "Reshape",
        "a computed shape is kept from the first run (tensorflow 22377)",
        when(lambda c: c.uses[1].op == "Pack" and _was_resized(c), _last_value_wrong),
    ),
    *_spoilt(
        "StridedSlice",
        "the output is not resized (tensorflow 43291)",
        lambda c: c[0].dtype == np.float32 and _was_resized(c),
    ),
    *_in_graphs("Conv2D MatMul", "the input buffer is stale (tensorflow 19641)", _stale(0)),
]

KINDS = {"one op": _ONE_OP, "sizes": _SIZES, "several ops": _SEVERAL_OPS, "second run": _SECOND_RUN}
