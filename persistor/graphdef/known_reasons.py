"""Why a graph may not give the values that another TensorFlow recorded for it."""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from persistor.graphdef.effects import is_random
from persistor.graphdef.nodes import attribute, needed_nodes, output_ports, with_function_bodies
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf

_HALVES = {tf.float16.as_datatype_enum: "float16", tf.bfloat16.as_datatype_enum: "bfloat16"}
# These only move or choose values, which is exact in any precision.
_EXACT = (
    *("Const", "Placeholder", "Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Pad"),
    *("Concat", "Split", "Slice", "StridedSlice", "Gather", "Pack", "Unpack", "Tile", "Reverse"),
    *("Switch", "Merge", "Enter", "Exit", "NextIteration", "Select", "Bitcast", "Cast", "Fill"),
    *("Max", "Min", "Neg", "Abs", "Relu", "TopK", "ZerosLike", "OnesLike", "BroadcastTo", "Empty"),
)
_FEW_STEPS = 16
_CALLS = ("PartitionedCall", "While", "If", "Case")


def known_reason(graph: GraphDef, outputs: Iterable[str], fed: Collection[str] = ()) -> str:
    """Names the nodes that may be behind a mismatch in `outputs`; empty where none is known."""
    nodes = with_function_bodies(graph, needed_nodes(graph, outputs, fed))[::-1]

    def sentence(reason: Callable[[NodeDef], str]) -> str:
        node = next(filter(reason, nodes), None)
        return f"The outputs depend on '{node.name}' ({node.op}), {reason(node)}." if node else ""

    certain = sentence(_uninitialised) or sentence(_unseeded)
    return certain or " ".join(filter(None, map(sentence, (_unsorted, _half_precision, _seeded))))


def cancellation_reason(golden: np.ndarray, actual: np.ndarray) -> str:
    """For a failed tensor whose differences are tiny beside its largest value; else empty."""
    if golden.dtype != np.float32 or golden.shape != actual.shape or not golden.size:
        return ""
    largest = np.abs(golden).max()
    with np.errstate(all="ignore"):
        steps = np.abs(actual.astype(np.float64) - golden) / np.spacing(largest)
        beyond_own_rounding = np.abs(actual - golden) > _FEW_STEPS * np.spacing(np.abs(golden))
    # Rounding touches most values of a sum. One changed value among exact ones is something else.
    if not (steps.max() <= _FEW_STEPS and np.count_nonzero(beyond_own_rounding) > 1):
        return ""
    return (
        f"No difference is over {np.ceil(steps.max()):.0f} float32 steps of the largest value, "
        f"{largest:.5g}, as when sums of large terms nearly cancel and are added in another order."
    )


def _uninitialised(node: NodeDef) -> str:
    if node.op == "Empty" and is_random(node):
        return "which gives uninitialised memory: no run can repeat the stored values"
    return ""


def _unseeded(node: NodeDef) -> str:
    has_seed = attribute(node, "seed").i or attribute(node, "seed2").i
    if is_random(node) and not has_seed:
        return "which has no seed: every run draws other numbers"
    return ""


def _seeded(node: NodeDef) -> str:
    if is_random(node):
        return "whose seed need not give the same numbers in another version of TensorFlow"
    return ""


def _unsorted(node: NodeDef) -> str:
    if node.op in ("TopK", "TopKV2") and not attribute(node, "sorted").b:
        return "which has sorted=False: TensorFlow may give its values in any order"
    return ""


def _half_precision(node: NodeDef) -> str:
    if node.op.startswith(_EXACT) or node.op.endswith(_CALLS):
        return ""
    for port in output_ports(node):
        if port.type in _HALVES:
            return (
                f"which computes in {_HALVES[port.type]}: "
                "a value rounded the other way moves by more than 1e-4 of itself"
            )
    return ""
