"""Checks the whole op catalogue against TensorFlow, NumPy and SciPy.

    python -m scripts.check_suite [OP or GLOB...] [-j WORKERS]

Every case must run, give the same result with Grappler and with oneDNN on, be able to fail, and
agree with its reference. The exceptions are the disagreements below, and the failures that a bug in
`scripts.tensorflow_bugs` explains.
"""

import argparse
import copy
import fnmatch
import inspect
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from persistor.compare import compare_all, weak_goldens
from persistor.errors import PersistorError
from persistor.fixtures.fixture import FixtureData, Run
from persistor.manifest.entries import SuiteEntry
from persistor.reports.sentences import sentence
from persistor.reports.sentences.comparisons import failure_text
from persistor.reports.wording import explanation
from persistor.results import Result, ResultKey
from persistor.suite.cases import OpCase
from persistor.suite.catalogue import case_spec, cases_of, find_case, op_names
from persistor.suite.labels import RANDOM_GRAPHS
from persistor.suite.wiring import signature
from persistor.tensors import DTYPES, Arrays, is_inexact
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Execution, Step, Task, usable_cores
from scripts.check_random_graphs import MakeFixture, optimised, unexplained

_SHAPES = "NumPy raises an error, where incompatible_shape_error=false asks for one boolean."

DISAGREEMENTS = {
    "BatchMatMulV3/int8_widens_to_int32": "NumPy wraps in int8, where Tout asks for int32.",
    "Cast/float32_truncate_to_bfloat16": "NumPy always rounds; Truncate=true drops the low bits.",
    "Equal/float32_incompatible_shapes": _SHAPES,
    "GatherNd/float32_ignores_bad_index": "NumPy raises an error, where IGNORE asks for zeros.",
    "NotEqual/float32_incompatible_shapes": _SHAPES,
}
"""The cases in which NumPy or SciPy gives another result than TensorFlow, with the reason."""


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


def _fixture_of(path: str) -> tuple[FixtureData, list[str]]:
    """Returns a case with its goldens, and what is wrong with it."""
    case = find_case(path)
    goldens, tolerance_for = run_all(case), case_spec(case, SuiteEntry()).tolerances({})
    first, *later = map(Run, (case.inputs(), *case.later_inputs()), goldens)
    fixture = FixtureData(
        first.inputs,
        first.predictions,
        graph=case.graph(),
        tolerances={name: tolerance_for(name) for name in case.outputs},
        later_runs=later,
    )
    return fixture, list(faults(case, goldens[0]))


def _with_repairs(graph: bytes, runs: Sequence[Arrays], outputs: Sequence[str]) -> list[Arrays]:
    """Runs a graph as `replay` does, under the worker's settings."""
    from persistor.execution.session import GraphRunner
    from persistor.graphdef.graph import Graph
    from persistor.graphdef.tensorflow import GraphDef

    with GraphRunner(Graph(GraphDef.FromString(graph)), [*runs[0], *outputs]) as runner:
        return [runner.run(inputs, outputs) for inputs in runs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=["*"], help="op names or globs")
    parser.add_argument("-j", type=int, default=usable_cores(), metavar="WORKERS")
    options = parser.parse_args()
    ops = (*op_names(), RANDOM_GRAPHS)
    chosen = [op for op in ops if any(fnmatch.fnmatchcase(op, glob) for glob in options.ops)]
    cases = [case for op in chosen for case in cases_of(op, with_repairs=True)]
    fixtures: dict[str, MakeFixture] = {}
    found: list[str] = []

    def keep(path: str, value: tuple[FixtureData, list[str]] | Result) -> list[Result]:
        if isinstance(value, Result):
            found.append(f"{path}: {explanation(value)}")
        else:
            fixtures[path] = partial(copy.copy, value[0])
            found.extend(f"{path}: {fault}" for fault in value[1])
        return []

    def task(case: OpCase) -> Step:
        work, then = partial(_fixture_of, case.path), partial(keep, case.path)
        return Task(ResultKey(case.path), work, group=case.op, is_quick=True, then=then)

    list(run_tasks(map(task, cases), Execution(options.j)))
    for onednn, grappler in ((False, True), (True, False), (True, True)):
        execution = optimised(options.j, onednn=onednn, grappler=grappler)
        found += unexplained(fixtures, execution, _with_repairs)
    with_reference = sum(case.reference is not None for case in cases)
    print(*found, sep="\n")
    print(f"{len(cases):,} cases, {with_reference:,} with a reference: {len(found):,} faults.")
    return 1 if found or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
