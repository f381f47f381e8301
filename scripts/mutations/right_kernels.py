"""Kernels that differ from TensorFlow's and are right, so that no case may fail them."""

import numpy as np

from persistor.suite.cases import scipy
from persistor.suite.catalogue import op_names
from persistor.suite.labels import HALVES

from .call import Call, Outputs
from .mutant import Kernel, Mutant, formula, on_operands, operand, when, wrong
from .reductions import top_k_backwards

# Their results depend on the dtype's limits, like the maximum of an empty segment.
_BOUND_TO_DTYPE = ("Bitcast", "Cast", "UnsortedSegmentMax", "UnsortedSegmentMin")


def _computed_in(wide: str, *narrow: str) -> Kernel:
    def widened(array: np.ndarray) -> np.ndarray:
        is_narrow = isinstance(array, np.ndarray) and array.dtype.name in narrow
        return array.astype(wide) if is_narrow else array

    return lambda call: on_operands(call, widened).outputs()


def _summed_backwards(call: Call) -> Outputs:
    return call.having(0, np.flip(call[0], tuple(call[1].ravel()))).run()


def _nan_wins(call: Call) -> Outputs:
    has_nan = call.having(0, np.isnan(call[0])).array() > 0
    return np.where(has_nan, np.nan, call.run())


def right_kernels() -> list[Mutant]:
    ops = " ".join(op for op in op_names() if op not in (*_BOUND_TO_DTYPE, "Erf"))
    halves = " ".join(HALVES)
    return [
        *wrong(ops, "computes in float64", _computed_in("float64", "float32"), "float32"),
        *wrong(ops, "computes 16 bits in float32", _computed_in("float32", *HALVES), halves),
        # TensorFlow's own Erf gives NaN for infinity in float64.
        *wrong(
            "Erf",
            "is SciPy's",
            formula(lambda x: scipy("special.erf")(x.astype(float))),
            f"float32 {halves}",
        ),
        *wrong("Sum Mean Prod", "runs backwards", _summed_backwards, f"float32 float64 {halves}"),
        *wrong("TopKV2", "gives another order", when(lambda c: not c["sorted"], top_k_backwards)),
        *wrong("MaxPool MaxPool3D", "passes NaN on", _nan_wins, "float32"),
        *wrong("Relu Relu6 Max Min", "has no minus zero", operand(0, lambda x: x + 0), "float32"),
    ]
