"""Replays one fixture on TensorFlow, in a worker."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from persistor.compare import failure_text
from persistor.errors import FixtureError
from persistor.execution.intermediates import fetch_live, intermediate_names
from persistor.execution.session import GraphRunner
from persistor.fixtures.fixture import all_outputs, compare_parts
from persistor.graphdef.effects import is_random
from persistor.graphdef.known_reasons import cancellation_reason, known_reason
from persistor.jobs.options import JobOptions
from persistor.models.replayable import Case, load_case
from persistor.results import Result, Status, TensorResult
from persistor.tensors import Arrays

# With none of these, a tensor always has a value, and fetching it changes nothing.
_NEED_OWN_RUN = ("Switch", "Enter", "TemporaryVariable")


def replay_one(name: str, folder: Path, model: Path | None, options: JobOptions) -> Result:
    case = load_case(folder, model, trust=options.trust)
    fixture = case.fixture
    _refuse_uninitialised(case)
    actual, repairs = _run(case)
    # Published folders also hold what has no one value, such as a tensor inside a loop.
    intermediates = {
        tensor: values
        for tensor, values in fixture.intermediates.items()
        if tensor in actual or not case.is_published
    }
    parts = [(part, case.as_stored(part, actual)) for part in (fixture.predictions, intermediates)]
    tensors = compare_parts(fixture, parts, options.tolerance, options.evidence)
    failures = failure_text(tensors)
    return Result(
        name,
        Status.FAILED if failures else Status.PASSED,
        failures,
        warnings=case.warnings(),
        tensors=tensors,
        repairs=repairs,
        cause=_reason(case, tensors, actual) if failures else "",
    )


def _run(case: Case) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    inputs, outputs = case.fixture.inputs, list(case.fixture.predictions)
    others = [name for name in case.fixture.intermediates if name not in outputs]
    if others and case.is_published:
        defined = set(intermediate_names(case.graph, inputs, outputs, ["*"]))
        others = [name for name in others if name in defined]
    apart = any(word in node.op for node in case.graph.node for word in _NEED_OWN_RUN)
    together = outputs if apart else outputs + others
    with GraphRunner(case.graph, [*inputs, *together]) as runner:
        actual = runner.run(inputs, together)
    if apart and others:
        actual |= fetch_live(case.graph, inputs, others)[0]
    return actual, tuple(runner.repairs)


def _refuse_uninitialised(case: Case) -> None:
    """Such a fixture passes now and then by luck, which is worse than never."""
    for node in case.graph.node:
        is_output = (
            node.name in case.fixture.predictions and case.fixture.predictions[node.name].size
        )
        if node.op == "Empty" and is_random(node) and is_output:
            raise FixtureError(known_reason(case.graph, [node.name], case.fixture.inputs))


def _reason(case: Case, tensors: Sequence[TensorResult], actual: Arrays) -> str:
    if case.damage:
        return ""  # The warning names the file.
    golden = all_outputs(case.fixture)
    failed = [tensor.name for tensor in tensors if not tensor.passed and tensor.name in actual]
    reason = known_reason(case.graph, failed, case.fixture.inputs)
    return reason or "".join(cancellation_reason(golden[n], actual[n]) for n in failed[:1])
