"""Reduces one fixture, in a worker."""

from pathlib import Path

from persistor.compare import compare_all
from persistor.divergence.findings import Finding, as_divergence
from persistor.divergence.mismatches import tolerances
from persistor.divergence.open_order import with_open_order
from persistor.divergence.refusals import NO_OP_AT_FAULT, refused_input, refuses_any_graph
from persistor.divergence.search import search
from persistor.divergence.shrinking import with_shared_sources
from persistor.divergence.trials import Obstacle, Symptom, Trials
from persistor.errors import FixtureError
from persistor.execution.pieces import Piece, on_tensorflow
from persistor.execution.session import current_settings
from persistor.files import shown
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.store import Store
from persistor.goldens.provenance import Findings, make_provenance
from persistor.graphdef.lifting import lift as lift_constants
from persistor.graphdef.serialising import graph_bytes
from persistor.jobs.reduce.destination import MARK, refuse_taken
from persistor.jobs.reduce.request import ReduceRequest
from persistor.jobs.replay.verdicts import piece_for, verdict
from persistor.models.replayable import load_replayable
from persistor.results import Result, Status, TensorResult
from persistor.runtimes.function import as_backend
from persistor.runtimes.loading import load_runtime
from persistor.runtimes.preparing import prepare


def reduce_one(request: ReduceRequest) -> Result:
    spec, options, journal, out = request.runtime, request.options, request.journal, request.out
    source = load_replayable(request.stored, trust=options.trust, intermediates=False)
    backend = as_backend(load_runtime(spec))
    whole = piece_for(backend, source, options)
    on_tensorflow(whole)  # Without its values there is nothing to cut with, and it says why.
    outputs = list(source.fixture.predictions)
    tolerance_for = tolerances(source.fixture, outputs, options.tolerance)
    trial = Trials(backend, tolerance_for, journal).run(whole)
    rounded: tuple[TensorResult, ...] = ()
    if not trial.refusal:
        replayed = verdict(request.key, source, whole, backend, options, spec.file)
        if replayed.status is Status.PASSED:
            how = " but for rounding" if replayed.rounding else ""
            raise FixtureError(f"it passes on {spec.name}{how}, so there is nothing to reduce.")
        if replayed.open_order:
            raise FixtureError(f"there is nothing to reduce: {replayed.cause}.")
        rounded = replayed.tensors if replayed.rounding else ()
        if not trial.wrong:
            raise FixtureError(
                f"{spec.name} agrees with TensorFlow, so there is nothing to reduce. It is the "
                "golden that differs: see `persistor replay --runtime tensorflow`."
            )
        tolerance_for = tolerances(source.fixture, trial.faulty or trial.wrong, options.tolerance)
    trials = Trials(backend, tolerance_for, journal)
    names_no_op = trial.refusal is not None and not trial.refusal.ops
    if names_no_op and refuses_any_graph(whole, trials):
        raise FixtureError(f"{NO_OP_AT_FAULT}, so there is nothing to reduce: {trial.message}")
    finding = (refused_input(whole, trials) if names_no_op else None) or search(whole, trials)
    if finding is None:
        raise FixtureError(
            f"no part of the graph fails on {spec.name} once it is cut out. "
            "Attach the fixture as it is."
        )
    symptom = Symptom.of(trials.run(finding.piece) if trial.refusal else trial)

    def fails(piece: Piece) -> bool:
        return symptom.shows_in(trials.run(piece))

    piece, warnings = with_shared_sources(finding.piece, fails), []
    graph, constants = lift_constants(piece.graph, piece.outputs)
    if constants and fails(fed := Piece(graph, {**piece.inputs, **constants}, piece.outputs)):
        piece = fed
    elif constants:
        warnings.append("it fails only with constants for inputs, so replay it with --no-lift.")
    if options.dynamic and not fails(prepare(piece.graph, piece.inputs, piece.outputs)):
        warnings.append("it fails only with unknown dimensions, so replay it with --dynamic.")
    values = on_tensorflow(piece)
    if not all(v.passed for v in compare_all(values, on_tensorflow(piece), tolerance_for)):
        warnings.append("its values differ on every run, so it fails on TensorFlow too.")
    held_to = with_open_order(piece, tolerance_for)
    stored = {tensor: held_to(tensor) for tensor in values}
    fixture = Fixture(piece.inputs, values, {}, graph_bytes(piece.graph), None, stored)
    _write(out, fixture, finding, warnings)
    count = len(piece.graph.node)
    how = "it fails"
    if refusal := symptom.refusal:
        words = trials.run(piece).message if refusal.obstacle is Obstacle.EXCEPTION else refusal
        how = f"it meets the same fault ({str(words).rstrip('.')})"
    if rounded:
        how += ", but only by rounding"
    return Result(
        request.key.name,
        Status.CREATED,
        f"{shown(out)} holds {count} of the graph's {len(source.graph.node):,} nodes, with "
        f"TensorFlow's values. On {spec.name} {how}.",
        warnings=tuple(warnings),
        tensors=rounded,
        cause=finding.note,
        runtime=spec.name,
        first_divergence=None if rounded else as_divergence(finding, trials),
    )


def _write(out: Path, fixture: Fixture, finding: Finding, warnings: list[str]) -> None:
    fault = "fault" if finding.confirmed else "suspected fault"
    note = f"{MARK} to show a runtime's {fault} at '{finding.node.name}' ({finding.node.op})."
    provenance = make_provenance(current_settings(), Findings(notes=[note], warnings=warnings))
    refuse_taken(out)
    Store(out.parent).put(out.name, fixture, provenance)
