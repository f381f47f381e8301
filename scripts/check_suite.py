"""Checks the whole op catalogue against TensorFlow, NumPy and SciPy.

    python -m scripts.check_suite [OP or GLOB...]

Every case must run, give the same result with Grappler and with oneDNN on, be able to fail, and
agree with its reference unless it is listed as a disagreement.
"""

import fnmatch
import inspect
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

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

Runs = dict[str, Arrays | str]
"""Each case's outputs, or why it gave none."""


def run(case: OpCase, grappler: bool = False) -> Arrays:
    from persistor.execution.session import SETTINGS, GraphRunner
    from persistor.graphdef.graph import Graph
    from persistor.graphdef.tensorflow import GraphDef

    inputs, graph = case.inputs(), Graph(GraphDef.FromString(case.graph()))
    before, SETTINGS.optimise = SETTINGS.optimise, grappler
    try:
        with GraphRunner(graph, [*inputs, *case.outputs]) as runner:
            outputs = runner.run(inputs, case.outputs)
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


def _run_all(ops: Sequence[str], grappler: bool) -> Runs:
    runs: Runs = {}
    for case in (case for op in ops for case in cases_of(op, with_repairs=True)):
        try:
            runs[case.path] = run(case, grappler)
        except PersistorError as error:
            runs[case.path] = str(error)
    return runs


def _in_new_process(ops: Sequence[str], optimised: bool, onednn: bool) -> Runs:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1" if onednn else "0"  # It is read once, on import.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_all, ops, optimised).result()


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
    yield from faults(case, golden)
    for setting, runs in others.items():
        actual = runs[case.path]
        if differs := actual if isinstance(actual, str) else difference(case, golden, actual):
            yield f"with {setting}: {differs}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
