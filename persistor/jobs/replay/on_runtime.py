"""Replays one fixture on one runtime."""

from dataclasses import replace
from pathlib import Path

from persistor.compare import failure_text
from persistor.divergence.mismatches import (
    located,
    located_before_error,
    located_in_golden,
    unsearched,
)
from persistor.fixtures.fixture import compare_parts
from persistor.jobs.options import JobOptions
from persistor.jobs.replay.worker import replay_one
from persistor.models.replayable import Case, load_case
from persistor.results import Result, Status
from persistor.runtimes.calling import call, op_types
from persistor.runtimes.loading import RuntimeSpec, load_runtime, runtime_fault
from persistor.runtimes.preparing import Problem, lifted, prepare
from persistor.runtimes.protocol import Folded, Runtime, UnsupportedError


def replay_on_runtime(
    name: str, folder: Path, model: Path | None, spec: RuntimeSpec, lift: bool, options: JobOptions
) -> Result:
    """A worker's task. It leaves a mismatch's first divergence to a task of its own."""
    if not spec.target:
        return _on_tensorflow(name, folder, model, spec, options)
    case = load_case(folder, model, trust=options.trust, intermediates=False)
    runtime, problem = load_runtime(spec), problem_of(case, lift)
    result = verdict(name, case, problem, runtime, spec, options)
    # A built-in runtime's errors are its converter's, and a search with that is slow.
    if result.status is Status.ERROR and not spec.is_built_in:
        return located_before_error(result, case, problem, runtime, options.tolerance)
    if result.status is not Status.FAILED:
        return result
    return unsearched(result, case.graph, "the search for the first divergence did not finish")


def locate(
    result: Result,
    folder: Path,
    model: Path | None,
    spec: RuntimeSpec,
    lift: bool,
    options: JobOptions,
    journal: Path,
) -> Result:
    """A worker's task: the failed result with its first divergence."""
    case = load_case(folder, model, trust=options.trust)
    runtime = load_runtime(spec)
    return located(result, case, problem_of(case, lift), runtime, options.tolerance, journal)


def replay_here(
    name: str,
    folder: Path,
    runtime: Runtime,
    *,
    label: str = "runtime",
    model: Path | None = None,
    lift: bool = True,
    options: JobOptions | None = None,
) -> Result:
    """The whole result for one fixture, computed in this process.

    A fixture that cannot be read raises. What the runtime raises is an `error` result.
    """
    options = options or JobOptions()
    case = load_case(folder, model, trust=options.trust)
    problem = problem_of(case, lift)
    result = verdict(name, case, problem, runtime, RuntimeSpec(label), options)
    if result.status is Status.ERROR:
        return located_before_error(result, case, problem, runtime, options.tolerance)
    if result.status is not Status.FAILED:
        return result
    return located(result, case, problem, runtime, options.tolerance)


def problem_of(case: Case, lift: bool) -> Problem:
    problem = prepare(case.graph, case.fixture.inputs, list(case.fixture.predictions))
    return lifted(problem) if lift else problem


def verdict(
    name: str,
    case: Case,
    problem: Problem,
    runtime: Runtime,
    spec: RuntimeSpec,
    options: JobOptions,
) -> Result:
    fixture = case.fixture
    result = Result(
        name,
        Status.ERROR,
        warnings=case.warnings(),
        repairs=problem.repairs,
        runtime=spec.name,
        ops=op_types(problem.graph, problem.outputs.values()),
    )
    try:
        answer = call(runtime, problem.graph, problem.inputs, list(problem.outputs.values()))
    except UnsupportedError as error:
        return replace(
            result, status=Status.UNSUPPORTED, message=str(error), unsupported_ops=error.ops
        )
    except (Exception, SystemExit) as error:
        return replace(result, message=runtime_fault(spec, error))
    actual = {name: answer[tensor] for name, tensor in problem.outputs.items() if tensor in answer}
    parts = [(fixture.predictions, case.as_stored(fixture.predictions, actual))]
    tensors = compare_parts(fixture, parts, options.tolerance, options.evidence)
    failures = failure_text(tensors)
    return replace(
        result,
        status=Status.FAILED if failures else Status.PASSED,
        message=failures,
        tensors=tensors,
        folded=None if failures else isinstance(answer, Folded) or not result.ops,
    )


def _on_tensorflow(
    name: str, folder: Path, model: Path | None, spec: RuntimeSpec, options: JobOptions
) -> Result:
    result = replay_one(name, folder, model, options)
    has_failed = result.status is Status.FAILED
    case = load_case(folder, model, trust=options.trust, intermediates=has_failed)
    ops = op_types(case.graph, case.fixture.predictions, case.fixture.inputs)
    result = replace(result, runtime=spec.name, ops=ops)
    return (
        located_in_golden(result, case, options.tolerance, result.cause) if has_failed else result
    )
