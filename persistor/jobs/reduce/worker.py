"""Reduces one fixture, in a worker."""

from pathlib import Path

from persistor.compare import compare_all
from persistor.divergence.describing import divergence_at
from persistor.divergence.mismatches import tolerances, whole_of
from persistor.divergence.search import Finding, search
from persistor.divergence.shrinking import with_shared_sources
from persistor.divergence.trials import Bench, Symptom, on_tensorflow
from persistor.errors import FixtureError
from persistor.execution.pieces import Piece
from persistor.files import shown
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store
from persistor.goldens.recording import environment
from persistor.graphdef.lifting import lift as lift_constants
from persistor.graphdef.serialising import graph_bytes
from persistor.jobs.options import JobOptions
from persistor.jobs.reduce.job import MARK, refuse_taken
from persistor.jobs.replay.on_runtime import problem_of, verdict
from persistor.models.replayable import load_case
from persistor.results import Result, Status
from persistor.runtimes.loading import RuntimeSpec, load_runtime


def reduce_one(
    name: str,
    folder: Path,
    model: Path | None,
    spec: RuntimeSpec,
    lift: bool,
    out: Path,
    options: JobOptions,
    journal: Path,
) -> Result:
    case = load_case(folder, model, trust=options.trust, intermediates=False)
    runtime, problem = load_runtime(spec), problem_of(case, lift)
    whole = whole_of(problem)
    on_tensorflow(whole)  # Without its values there is nothing to cut with, and it says why.
    outputs = list(case.fixture.predictions)
    tolerance_for = tolerances(case.fixture, outputs, options.tolerance)
    trial = Bench(runtime, tolerance_for, journal).run(whole)
    if not trial.refusal:
        replayed = verdict(name, case, problem, runtime, spec, options)
        if replayed.status is Status.PASSED:
            raise FixtureError(f"it passes on {spec.name}, so there is nothing to reduce.")
        if not trial.wrong:
            raise FixtureError(
                f"{spec.name} agrees with TensorFlow, so there is nothing to reduce. It is the "
                "golden that differs: see `persistor replay --runtime tensorflow`."
            )
        tolerance_for = tolerances(case.fixture, trial.wrong, options.tolerance)
    bench = Bench(runtime, tolerance_for, journal)
    finding = search(whole, bench)
    if finding is None:
        raise FixtureError(
            f"no part of the graph fails on {spec.name} once it is cut out. "
            "Attach the fixture as it is."
        )
    symptom = Symptom.of(bench.run(finding.piece) if trial.refusal else trial)

    def fails(piece: Piece) -> bool:
        return symptom.shows_in(bench.run(piece))

    piece, warnings = with_shared_sources(finding.piece, fails), []
    graph, constants = lift_constants(piece.graph, piece.outputs)
    if constants and fails(fed := Piece(graph, {**piece.inputs, **constants}, piece.outputs)):
        piece = fed
    elif constants:
        warnings.append("it fails only with constants for inputs, so replay it with --no-lift.")
    values = on_tensorflow(piece)
    if not all(v.passed for v in compare_all(values, on_tensorflow(piece), tolerance_for)):
        warnings.append("its values differ on every run, so it fails on TensorFlow too.")
    stored = {tensor: tolerance_for(tensor) for tensor in values}
    fixture = Fixture(piece.inputs, values, {}, graph_bytes(piece.graph), None, stored)
    _write(out, fixture, finding, warnings)
    count = len(piece.graph.node)
    how = f"it meets the same fault ({symptom.refusal})" if symptom.refusal else "it fails"
    return Result(
        name,
        Status.CREATED,
        f"{shown(out)} holds {count} of the graph's {len(case.graph.node):,} nodes, with "
        f"TensorFlow's values. On {spec.name} {how}.",
        warnings=tuple(warnings),
        cause=finding.note,
        runtime=spec.name,
        first_divergence=divergence_at(finding.node),
    )


def _write(out: Path, fixture: Fixture, finding: Finding, warnings: list[str]) -> None:
    note = f"{MARK} to show a runtime's fault at '{finding.node.name}' ({finding.node.op})."
    provenance = Provenance(environment=environment(), notes=(note,), warnings=tuple(warnings))
    refuse_taken(out)
    Store(out.parent).put(out.name, fixture, provenance)
