"""Replays one fixture on TensorFlow, in a worker."""

from pathlib import Path

from persistor.compare import compare_all, failure_text
from persistor.compare.evidence import add_evidence
from persistor.errors import listed
from persistor.fixtures.fixture import all_outputs, tolerance_of
from persistor.graphs.intermediates import fetch_live
from persistor.graphs.session import GraphRunner
from persistor.jobs.case import load_case
from persistor.jobs.options import JobOptions
from persistor.results import Result, Status


def replay_one(name: str, folder: Path, model: Path | None, options: JobOptions) -> Result:
    case = load_case(folder, model, trust=options.trust)
    fixture = case.fixture
    with GraphRunner(case.graph, [*fixture.inputs, *fixture.predictions]) as runner:
        actual = runner.run(fixture.inputs, list(fixture.predictions))
    others = [name for name in fixture.intermediates if name not in actual]
    actual |= fetch_live(case.graph, fixture.inputs, others)[0]
    golden = all_outputs(fixture)
    tensors = compare_all(golden, actual, lambda n: tolerance_of(fixture, n, options.tolerance))
    failures = failure_text(tensors)
    return Result(
        name,
        Status.FAILED if failures else Status.PASSED,
        failures,
        warnings=(f"the fixture is damaged: {listed(case.damage, 3)}.",) if case.damage else (),
        tensors=add_evidence(tensors, golden, actual) if options.evidence else tensors,
        repairs=tuple(runner.repairs),
    )
