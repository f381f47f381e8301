"""The mutants that no fixture should catch, each with the reason."""

import fnmatch
from dataclasses import dataclass

from .mutant import Mutant


@dataclass(frozen=True)
class Exemption:
    reason: str
    mistakes: tuple[str, ...]
    """Globs of the mistakes' names."""
    ops: str = "*"
    """Globs of op names, separated by spaces."""

    def covers(self, mutant: Mutant) -> bool:
        return any(fnmatch.fnmatchcase(mutant.op, op) for op in self.ops.split()) and any(
            fnmatch.fnmatchcase(mutant.mistake, mistake) for mistake in self.mistakes
        )


def _ignored(attributes: str) -> tuple[str, ...]:
    return tuple(f"{name} is ignored" for name in attributes.split())


_NAN, _NARROWER = ("NaN is read as 0",), ("* is held as *",)

# The mutant gives what the right kernel gives, on any valid input.
_EQUIVALENT = (
    Exemption(
        "It matters only to gradients.", _ignored("grad_a grad_b grad_x grad_y sparse_gradient")
    ),
    Exemption(
        "It is a hint on how to run, or a name.",
        _ignored(
            "use_cudnn_on_gpu use_locking parallel_iterations config config_proto executor_type "
            "container shared_name use_node_name_sharing tensor_array_name"
        ),
    ),
    Exemption(
        "It repeats a shape that the values show.",
        _ignored(
            "shape output_shapes identical_element_shapes element_shape element_shape_except0 "
            "num_elements"
        ),
    ),
    Exemption(
        "It only decides whether, or with what words, bad input is refused.",
        _ignored("validate_indices validate_shape summarize message clear_after_read"),
    ),
    Exemption("It only saves the work of outputs that are not read.", _ignored("compute_uv")),
    Exemption("The sorted order is one of those allowed without it.", _ignored("sorted")),
    Exemption(
        "The op is commutative.",
        ("* are swapped",),
        "Add AddV2 Mul Maximum Minimum Equal NotEqual ApproximateEqual SquaredDifference "
        "LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor BroadcastArgs",
    ),
    Exemption(
        "The op does not read its operand's values.",
        (*_NAN, *_NARROWER),
        "Shape ShapeN Size Rank ZerosLike OnesLike Assert",
    ),
    Exemption("NaN and 0 give the same result.", _NAN, "Acosh IsInf"),
    Exemption("A narrower float is NaN just as often.", _NARROWER, "IsNan"),
    Exemption("The op refuses NaN.", _NAN, "CheckNumerics* Range RaggedRange"),
    Exemption("The op takes no negative axis.", ("* if negative",), "ReverseSequence Dequantize"),
    Exemption(
        "These are places in a tensor, which would need over 2^31 values.",
        ("int64 is held as int32",),
        "InTopK InTopKV2 InvertPermutation TensorListConcatV2",
    ),
)
# The mutant differs, but only where TensorFlow's documentation leaves the result open.
_UNSPECIFIED = (
    Exemption("An importer has a random generator of its own.", _ignored("seed seed2")),
    Exemption(
        "The op compares values, and NaN has no specified place in their order.",
        (*_NAN, "picks NaN *"),
        "ArgM* TopKV2 NthElement Unique* ListDiff *Bound Bucketize HistogramFixedWidth MaxPool* "
        "Dilation2D *SegmentMax *SegmentMin TensorScatterM* *NonMaxSuppression* CTC* FakeQuant* "
        "QuantizeAndDequantizeV4 AdjustHue AdjustSaturation RGBToHSV HSVToRGB",
    ),
    Exemption(
        "How far a NaN spreads depends on the algorithm.",
        _NAN,
        "*MatrixInverse *MatrixDeterminant Cholesky Lu Svd Matrix*Solve RFFT* AudioSpectrogram "
        "Mfcc ImageProjectiveTransformV* FusedResizeAndPadConv2D LinSpace",
    ),
    Exemption(
        "Nothing says what NaN means as a range or a colour, or how it is spelt or encoded.",
        _NAN,
        "Dequantize DrawBoundingBoxesV2 AsString Bitcast",
    ),
    Exemption(
        "TensorFlow computes it in float32 itself.",
        ("float64 is held as float32",),
        "Resize* CropAndResize ImageProjectiveTransformV* FusedResizeAndPadConv2D CTCLoss",
    ),
    Exemption(
        "It is within the error of TensorFlow's own table of weights.",
        ("float32 is held as float16",),
        "ResizeBicubic",
    ),
    Exemption(
        "TensorFlow's CPU kernel ignores it too, so there is no golden.",
        _ignored("dilations"),
        "DepthwiseConv2dNativeBackpropInput",
    ),
    Exemption("That is the documented formula.", ("exp(x) - 1 cancels",), "Elu Selu"),
    Exemption("The accumulator's width is left open.", ("accumulates in float16",), "Sum"),
    Exemption(
        "At the tolerance, the kernel and its documentation disagree.",
        ("includes the tolerance",),
        "ApproximateEqual",
    ),
)


def reason_to_set_apart(mutant: Mutant) -> str | None:
    return next((e.reason for e in (*_EQUIVALENT, *_UNSPECIFIED) if e.covers(mutant)), None)
