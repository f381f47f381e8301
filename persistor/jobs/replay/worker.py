"""Replays one fixture on one runtime, in a worker or in the caller's own process."""

from dataclasses import replace
from pathlib import Path

from persistor.divergence.blame import doubted, needs_search
from persistor.divergence.mismatches import diagnosed, unsearched
from persistor.divergence.refusals import with_evident_op
from persistor.downloads.stored_models import StoredModel
from persistor.execution.pieces import Piece
from persistor.jobs.options import JobOptions
from persistor.jobs.replay.request import LocateRequest, ReplayRequest
from persistor.jobs.replay.verdicts import piece_for, verdict, with_ops
from persistor.models.replayable import load_replayable
from persistor.results import Result, ResultKey, Status
from persistor.runtimes.backend import Backend
from persistor.runtimes.function import as_backend
from persistor.runtimes.loading import load_runtime
from persistor.runtimes.protocol import Runtime


def replay_one(request: ReplayRequest) -> Result:
    options, spec = request.options, request.runtime
    backend = as_backend(load_runtime(spec))
    stored = load_replayable(
        request.stored, trust=options.trust, intermediates=backend.is_reference, early=request.early
    )
    piece = piece_for(backend, stored, options)
    result = verdict(request.key, stored, piece, backend, options, spec.file)
    if not result.has_fault or backend.is_reference:
        # A user's importer may be failing on every graph, or only now and then.
        return result if spec.is_built_in else doubted(result)
    return unsearched(result, stored.graph, "the search for the first divergence did not finish")


def locate(request: LocateRequest) -> Result:
    """The result with its ops at fault, and as `failed`: an `error` would be the search's own."""
    options = request.replay.options
    backend = as_backend(load_runtime(request.replay.runtime))
    stored = load_replayable(request.replay.stored, trust=options.trust)
    piece = piece_for(backend, stored, options)
    result = with_ops(request.failed, piece, options)  # A crashed worker told none.
    if result.crashed:
        result = with_evident_op(result, piece)
        result = result if request.replay.runtime.is_built_in else doubted(result)
    result = diagnosed(
        result,
        stored,
        piece,
        backend,
        options.tolerance,
        request.journal,
        all_ops=options.all_ops,
        all_wrong_ops=options.all_wrong_ops,
    )
    return replace(result, status=Status.FAILED, crashed=False)


def with_stored_ops(result: Result, model: StoredModel, trust: bool) -> Result:
    """The result with the ops of a fixture's graph, which is not run."""
    stored = load_replayable(model, trust=trust, intermediates=False)
    piece = Piece(stored.graph, stored.fixture.inputs, list(stored.fixture.predictions))
    return with_ops(result, piece, JobOptions(typed_ops=True))


def replay_here(
    name: str,
    folder: Path,
    runtime: Runtime | Backend,
    *,
    download: Path | None = None,
    lift: bool = True,
    trust: bool = False,
    allow_rounding: bool = False,
    dynamic: bool = False,
    all_ops: bool = False,
    all_wrong_ops: bool = False,
) -> Result:
    """The whole result for one fixture, computed in this process.

    A fixture that cannot be read raises. What the runtime raises is an `error` result.
    """
    backend = as_backend(runtime)
    options = JobOptions(lift=lift, allow_rounding=allow_rounding, dynamic=dynamic, typed_ops=True)
    stored = load_replayable(StoredModel(folder, download), trust=trust)
    piece = piece_for(backend, stored, options)
    result = verdict(ResultKey(name, runtime="runtime"), stored, piece, backend, options)
    if backend.is_reference or not needs_search(result := doubted(result), all_ops=all_ops):
        return result
    return diagnosed(
        result,
        stored,
        piece,
        backend,
        options.tolerance,
        all_ops=all_ops,
        all_wrong_ops=all_wrong_ops,
    )
