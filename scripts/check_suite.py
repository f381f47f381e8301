"""Checks the whole op catalogue against TensorFlow, NumPy and SciPy.

    python -m scripts.check_suite [OP or GLOB...]

Every case must run, give the same result with Grappler and with oneDNN on, be able to fail, and
agree with its reference. The exceptions are listed below, each with its reason.
"""

import fnmatch
import inspect
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np

from persistor.compare import compare_all, weak_goldens
from persistor.errors import PersistorError
from persistor.manifest.entries import SuiteEntry
from persistor.reports.sentences import sentence
from persistor.reports.sentences.comparisons import failure_text
from persistor.suite.cases import OpCase
from persistor.suite.catalogue import case_spec, cases_of, op_names
from persistor.suite.wiring import signature
from persistor.tensors import DTYPES, Arrays, is_inexact

_SHAPES = "NumPy raises an error, where incompatible_shape_error=false asks for one boolean."

DISAGREEMENTS = {
    "BatchMatMulV3/int8_widens_to_int32": "NumPy wraps in int8, where Tout asks for int32.",
    "Cast/float32_truncate_to_bfloat16": "NumPy always rounds; Truncate=true drops the low bits.",
    "Equal/float32_incompatible_shapes": _SHAPES,
    "GatherNd/float32_ignores_bad_index": "NumPy raises an error, where IGNORE asks for zeros.",
    "NotEqual/float32_incompatible_shapes": _SHAPES,
}
"""The cases in which NumPy or SciPy gives another result than TensorFlow, with the reason."""

_CASES_BY_BUG = {
    "oneDNN folds a Pad into a convolution, and loses the padding of the batch or the channels.": (
        "Conv2D/float32_pad_batch_then_valid Conv2D/float32_pad_batch_then_valid_dilated "
        "Conv2D/float32_pad_channels_then_valid Conv2D/float32_pad_channels_then_valid_dilated"
    ),
    "With oneDNN, Grappler fuses a node that is an output, and then cannot find that output.": (
        "Conv2D/float32_bias_leaky_relu_bias_add_is_output "
        "Conv3D/float32_pad_bias_leaky_relu_bias_add_is_output "
        "Conv3D/float32_pad_bias_relu_pad_is_output Maximum/float32_leaky_relu_mul_is_output "
        "Softplus/float32_mish_softplus_is_output Softplus/float32_mish_tanh_is_output"
    ),
    "Grappler gives wrong values for a channels-first batch norm after a convolution.": (
        "FusedBatchNormV3/float32_channels_first_after_convolution"
    ),
    "Grappler adds a column to a bias, and BiasAdd then rejects it.": (
        "MatMul/float32_biased_then_add_column"
    ),
    "Grappler gives wrong values for two transposes around an op that does nothing.": (
        "Max/float32_no_axes_shared_constants Transpose/float32_identity_between_transposes"
    ),
}
TENSORFLOW_BUGS = {path: bug for bug, paths in _CASES_BY_BUG.items() for path in paths.split()}
"""The cases that TensorFlow 2.22 itself fails when oneDNN or Grappler is on, each with its bug."""

Runs = dict[str, list[Arrays] | str]
"""Each case's outputs in each of its runs, or why it gave none."""


def run(case: OpCase, grappler: bool = False) -> Arrays:
    return run_all(case, grappler)[0]


def run_all(case: OpCase, grappler: bool = False) -> list[Arrays]:
    """Returns the outputs of each run of `case`."""
    return _run_graph(case, case.graph(), [case.inputs(), *case.later_inputs()], grappler)


def _run_graph(case: OpCase, data: bytes, runs: list[Arrays], grappler: bool) -> list[Arrays]:
    from persistor.execution.session import SETTINGS, GraphRunner
    from persistor.graphdef.graph import Graph
    from persistor.graphdef.tensorflow import GraphDef

    before, SETTINGS.optimise = SETTINGS.optimise, grappler
    try:
        with GraphRunner(Graph(GraphDef.FromString(data)), [*runs[0], *case.outputs]) as runner:
            outputs: list[Arrays] = [runner.run(inputs, case.outputs) for inputs in runs]
    finally:
        SETTINGS.optimise = before
    if runner.repairs and not case.needs_repair:
        raise PersistorError(f"it runs only after a repair: {sentence(runner.repairs[0])}")
    return outputs


def difference(case: OpCase, golden: Arrays, actual: Arrays) -> str:
    """Returns what `replay` would report, under the tolerances of the case's fixture."""
    tolerance_for = case_spec(case, SuiteEntry()).tolerances({})
    shared = {name: golden[name] for name in actual}
    return failure_text(compare_all(shared, actual, tolerance_for)) or ""


def reference_outputs(case: OpCase) -> Arrays:
    """Returns the reference's outputs, computed in float64. Empty if there is no reference."""
    if (reference := case.reference) is None:
        return {}
    node, arrays = case.wiring.nodes[-1], case.inputs() | case.inputs("Const")
    flat = iter(_widened(arrays[wire.node]) for wire in node.inputs)
    operands = [
        [next(flat) for _ in range(port.length(node.attributes))] if port.count else next(flat)
        for port in signature(node.op).inputs
    ]
    named = list(inspect.signature(reference).parameters) if inspect.isfunction(reference) else []
    attributes = {name: node.attributes[name] for name in named if name in node.attributes}
    with warnings.catch_warnings(action="ignore"):  # Many cases produce NaN on purpose.
        found = reference(*operands, **attributes)
        results = found if isinstance(found, tuple) else (found,)
        pairs = zip(node.outputs, results, strict=False)
        outputs = {wire.name: np.asarray(array).astype(DTYPES[wire.dtype]) for wire, array in pairs}
    return {name: array for name, array in outputs.items() if name in case.tolerances}


def _widened(array: np.ndarray) -> np.ndarray:
    if not is_inexact(array.dtype):
        return array
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def faults(case: OpCase, golden: Arrays) -> Iterator[str]:
    """Yields what is wrong with a case, as far as its golden and its reference show."""
    if not case.is_weak_on_purpose:
        yield from map(sentence, weak_goldens(golden, case.tolerances.__getitem__))
    try:
        differs = difference(case, golden, reference_outputs(case))
    except (ValueError, IndexError) as error:
        differs = f"it fails on the operands: {error}"
    if differs and case.path not in DISAGREEMENTS:
        yield f"the reference disagrees: {differs}"
    if case.path in DISAGREEMENTS and not differs:
        yield "it is listed as a disagreement, but agrees with its reference"


def rounding_faults(case: OpCase, goldens: list[Arrays]) -> Iterator[str]:
    """Yields a fault if float32's rounding uses over a third of the tolerance of `case`.

    It finds that out by running the graph in float64, where TensorFlow has the kernels for it.
    """
    from persistor.suite.graph_def import graph_def

    if case.dtype != "float32" or not case.accuracy.units or case.wiring.functions:
        return
    wide, constants = replace(case, dtype="float64").wiring, case.inputs("Const")
    dtypes = {node.name: node.outputs[0].dtype for node in wide.nodes if node.values}
    graph = graph_def(wide, lambda node: constants[node.name].astype(DTYPES[dtypes[node.name]]))
    runs: list[Arrays] = [
        {name: array.astype(DTYPES[dtypes[name]]) for name, array in inputs.items()}
        for inputs in (case.inputs(), *case.later_inputs())
    ]
    try:
        precise = _run_graph(case, graph.SerializeToString(), runs, grappler=False)
    except PersistorError:
        return
    strict = replace(case, accuracy=replace(case.accuracy, units=case.accuracy.units / 3))
    for golden, outputs in zip(goldens, precise, strict=True):
        rounded = {name: array.astype(golden[name].dtype) for name, array in outputs.items()}
        if differs := difference(strict, golden, rounded):
            yield f"float64 gives a result too far away: {differs}"


def _run_ops(ops: Sequence[str], grappler: bool) -> Runs:
    runs: Runs = {}
    for case in (case for op in ops for case in cases_of(op, with_repairs=True)):
        try:
            runs[case.path] = run_all(case, grappler)
        except PersistorError as error:
            runs[case.path] = str(error)
    return runs


def _in_new_process(ops: Sequence[str], optimised: bool, onednn: bool) -> Runs:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1" if onednn else "0"  # It is read once, on import.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_ops, ops, optimised).result()


def main(patterns: Sequence[str]) -> int:
    ops = [op for op in op_names() if any(fnmatch.fnmatchcase(op, p) for p in patterns or ["*"])]
    goldens = _in_new_process(ops, optimised=False, onednn=False)
    others = {
        "Grappler": _in_new_process(ops, optimised=True, onednn=False),
        "oneDNN": _in_new_process(ops, optimised=False, onednn=True),
        "oneDNN and Grappler": _in_new_process(ops, optimised=True, onednn=True),
    }
    cases = [case for op in ops for case in cases_of(op, with_repairs=True)]
    found = [f"{case.path}: {fault}" for case in cases for fault in _judge(case, goldens, others)]
    with_reference = sum(case.reference is not None for case in cases)
    print(*found, sep="\n")
    print(f"{len(cases):,} cases, {with_reference:,} with a reference: {len(found):,} faults.")
    return 1 if found else 0


def _judge(case: OpCase, goldens: Runs, others: dict[str, Runs]) -> Iterator[str]:
    golden = goldens[case.path]
    if isinstance(golden, str):
        yield golden
        return
    yield from faults(case, golden[0])
    found = [
        f"with {setting}: {differs}"
        for setting, runs in others.items()
        if (differs := _first_difference(case, golden, runs[case.path]))
    ]
    if case.path not in TENSORFLOW_BUGS:
        yield from found
    elif not found:
        yield "it is listed as a bug of TensorFlow, but passes in every setting"


def _first_difference(case: OpCase, goldens: list[Arrays], runs: list[Arrays] | str) -> str:
    if isinstance(runs, str):
        return runs
    found = (difference(case, *pair) for pair in zip(goldens, runs, strict=True))
    return next(filter(None, found), "")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
