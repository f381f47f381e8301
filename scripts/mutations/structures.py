"""Wrong kernels for control flow, state, boxes, quantisation, signals, sparse data and text."""

import math
from collections.abc import Callable

import numpy as np

from persistor.graphdef.tensorflow import NodeDef

from .call import Call, Outputs
from .mutant import Kernel, attribute, edited, forced, formula, operand, output, result, when, wrong

_NMS = "NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5"
_FAKE_QUANT = "FakeQuantWithMinMaxVars"


def _without_nudging(call: Call) -> Outputs:
    low, high = call.operands[1:] or (call["min"], call["max"])
    step = (high - low) / (2 ** call["num_bits"] - 1 - call["narrow_range"])
    return np.asarray(np.floor((np.clip(call[0], low, high) - low) / step + 0.5) * step + low)


def _just_below(threshold: np.ndarray) -> np.ndarray:
    return np.asarray(threshold - np.float32(1e-6))


def _become(node: NodeDef, op: str) -> None:
    node.op = op


def _padded_with_zeros(node: NodeDef) -> None:
    tensor = node.attr["value"].tensor
    if tensor.float_val:
        size = math.prod(axis.size for axis in tensor.tensor_shape.dim)
        tensor.float_val.extend([0.0] * (size - len(tensor.float_val)))


def _each(function: Callable[..., object]) -> Kernel:
    return formula(np.vectorize(function, otypes=[object]))


MUTANTS = [
    *wrong("If StatelessIf", "always takes the first branch", operand(0, lambda flag: np.ones(()))),
    *wrong(
        "If StatelessIf",
        "swaps the branches",
        lambda c: c.run(then_branch=c["else_branch"], else_branch=c["then_branch"]),
    ),
    *wrong(
        "While StatelessWhile",
        "runs the body before the test",
        lambda c: c.loop(c.functions[c["body"]](*c.operands)),
    ),
    *wrong(
        "While StatelessWhile",
        "runs once too often",
        lambda c: c.functions[c["body"]](*c.outputs()),
    ),
    *edited("Merge", "reverses its inputs", lambda node: node.input.reverse()),
    *edited("Const", "a short list of values is padded with 0", _padded_with_zeros),
    *wrong("TensorListStack", "stacks in reverse", result(lambda o, *_: o[::-1])),
    *wrong("TensorListGetItem TensorListSetItem", "takes item 0", operand(1, np.zeros_like)),
    *wrong("TensorListGather", "sorts its indices", operand(1, np.sort)),
    *edited(
        "LookupTableImportV2 InitializeTableV2",
        "swaps keys and values",
        lambda node: node.input.insert(1, node.input.pop(2)),
    ),
    *edited(
        "LookupTableInsertV2", "clears the table", lambda node: _become(node, "LookupTableImportV2")
    ),
    *edited("RandomUniform", "is normal", lambda node: _become(node, "RandomStandardNormal")),
    *edited(
        "TruncatedNormal", "is not truncated", lambda node: _become(node, "RandomStandardNormal")
    ),
    *edited("RandomStandardNormal", "is uniform", lambda node: _become(node, "RandomUniform")),
    *wrong(_NMS, "suppresses at the threshold", operand(3, _just_below)),
    *wrong(_NMS, "keeps a score at the threshold", operand(4, _just_below)),
    *wrong(_NMS, "ignores the score threshold", operand(4, lambda t: -np.inf)),
    *wrong(
        _NMS,
        "ignores the limit",
        when(lambda c: not c.attributes.get("pad_to_max_output_size"), operand(2, lambda n: 1000)),
    ),
    *wrong(_NMS, "sides are a pixel longer", operand(0, lambda b: b + np.array([0, 0, 1, 1]))),
    *wrong(
        _NMS,
        "flipped boxes have no area",
        operand(0, lambda b: np.hstack([b[:, :2], np.maximum(b[:, :2], b[:, 2:])])),
    ),
    *wrong("NonMaxSuppressionV3", "sorts by index", result(lambda o, *_: np.sort(o))),
    *wrong(
        "NonMaxSuppressionV3",
        "ties go to the higher index",
        lambda c: len(c[1]) - 1 - c.having(0, c[0][::-1]).having(1, c[1][::-1]).array(),
    ),
    *wrong("NonMaxSuppressionV5", "is never soft", operand(5, np.zeros_like)),
    *wrong(f"{_FAKE_QUANT} FakeQuantWithMinMaxArgs", "does not nudge the range", _without_nudging),
    *wrong("QuantizeAndDequantizeV4", "always rounds halves up", forced(round_mode="HALF_UP")),
    *wrong(
        "Dequantize", "is always scaled", forced(mode="SCALED"), "quint8 qint8 uint8 int8 float32"
    ),
    *wrong("FFT RFFT FFT2D", "has the other sign", result(lambda o, *_: o.conj())),
    *wrong("IFFT IRFFT", "is not scaled", result(lambda o, *_: o * o.shape[-1])),
    *wrong("RFFT", "ignores fft_length", lambda c: c.having(1, c[0].shape[-1:]).run()),
    *wrong("IRFFT", "the length is even", operand(1, lambda n: n // 2 * 2)),
    *wrong("LSTMBlockCell BlockLSTM", "has no forget bias", forced(forget_bias=0.0)),
    *wrong("LSTMBlockCell BlockLSTM", "does not clip", forced(cell_clip=-1.0)),
    *wrong("BlockLSTMV2", "has the older order of gates", forced("BlockLSTM", forget_bias=0.0)),
    *wrong("GRUBlockCell", "swaps its gates", operand(2, lambda w: np.roll(w, w.shape[1] // 2, 1))),
    *wrong("CTCGreedyDecoder", "the blank is class 0", forced(blank_index=0)),
    *wrong("SparseToDense", "the default is 0", operand(3, np.zeros_like)),
    *wrong("SparseFillEmptyRows", "the default is 0", operand(3, np.zeros_like)),
    *wrong("SparseReshape", "swaps coordinates", output(0, lambda i: i[:, ::-1]), "int64"),
    *wrong("StringLower", "lowers all of Unicode", _each(lambda s: s.decode().lower().encode())),
    *wrong(
        "StringSplitV2",
        "splits once too few",
        attribute("maxsplit", lambda n: n - 1 if n > 1 else n),
    ),
    *wrong(
        "StringToHashBucketFast", "has a bucket too few", attribute("num_buckets", lambda n: n - 1)
    ),
    *wrong(
        "StaticRegexFullMatch", "matches a part", attribute("pattern", lambda p: f".*(?:{p}).*")
    ),
    *wrong(
        "NonMaxSuppressionV3",
        "a box without area is dropped",
        lambda c: c.having(1, np.where((c[0][:, :2] == c[0][:, 2:]).any(1), -np.inf, c[1])).run(),
    ),
    *wrong("NonMaxSuppressionV3", "a limit of 0 is none", operand(2, lambda n: n or 1000)),
    *wrong(
        _FAKE_QUANT,
        "a zero point at a half goes to even",
        lambda c: c.having(1, c[1] + 1e-5).having(2, c[2] + 1e-5).run(),
    ),
    *wrong(_FAKE_QUANT, "has 8 bits at most", attribute("num_bits", lambda n: min(n, 8))),
    *wrong(
        "StringToNumber",
        "ignores an exponent",
        operand(0, np.vectorize(lambda s: s.split(b"e")[0], otypes=[object])),
    ),
    *wrong("AsString", "floats lose their zeros", _each(lambda x: str(x).encode()), "float32"),
]
