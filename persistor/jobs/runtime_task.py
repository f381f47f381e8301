"""Replays one fixture on one runtime."""

from dataclasses import replace
from pathlib import Path

from persistor.compare import compare_all, failure_text
from persistor.compare.evidence import add_evidence
from persistor.errors import listed
from persistor.fixtures.fixture import tolerance_of
from persistor.jobs.case import Case, load_case
from persistor.jobs.options import JobOptions
from persistor.jobs.replay_task import replay_one
from persistor.results import Result, Status
from persistor.runtimes.calling import call, op_types
from persistor.runtimes.loading import RuntimeSpec, load_runtime, runtime_fault
from persistor.runtimes.preparing import Problem, lifted, prepare
from persistor.runtimes.protocol import Folded, Runtime, UnsupportedError


def replay_on_runtime(
    name: str, folder: Path, model: Path | None, spec: RuntimeSpec, lift: bool, options: JobOptions
) -> Result:
    """A worker's task. It leaves a mismatch's first divergence to a task of its own."""
    case = load_case(folder, model, trust=options.trust, intermediates=False)
    if not spec.target:
        ops = op_types(case.graph, case.fixture.predictions, case.fixture.inputs)
        return replace(replay_one(name, folder, model, options), runtime=spec.name, ops=ops)
    return _verdict(name, case, load_runtime(spec), spec, lift, options)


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
    return _verdict(name, case, runtime, RuntimeSpec(label), lift, options)


def problem_of(case: Case, lift: bool) -> Problem:
    problem = prepare(case.graph, case.fixture.inputs, list(case.fixture.predictions))
    return lifted(problem) if lift else problem


def _verdict(
    name: str, case: Case, runtime: Runtime, spec: RuntimeSpec, lift: bool, options: JobOptions
) -> Result:
    fixture, problem = case.fixture, problem_of(case, lift)
    result = Result(
        name,
        Status.ERROR,
        warnings=(f"the fixture is damaged: {listed(case.damage, 3)}.",) if case.damage else (),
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
    golden = fixture.predictions
    tensors = compare_all(golden, actual, lambda n: tolerance_of(fixture, n, options.tolerance))
    failures = failure_text(tensors)
    return replace(
        result,
        status=Status.FAILED if failures else Status.PASSED,
        message=failures,
        tensors=add_evidence(tensors, golden, actual) if options.evidence else tensors,
        folded=None if failures else isinstance(answer, Folded) or not result.ops,
    )
