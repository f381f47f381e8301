"""Replays one fixture on one runtime, in a worker or in the caller's own process."""

from dataclasses import replace
from pathlib import Path

from persistor.divergence.mismatches import located, located_before_error, unsearched
from persistor.downloads.stored_models import StoredModel
from persistor.graphdef.nodes import op_types
from persistor.jobs.options import JobOptions
from persistor.jobs.replay.request import LocateRequest, OpsRequest, ReplayRequest
from persistor.jobs.replay.verdicts import verdict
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
        request.stored, trust=options.trust, intermediates=backend.is_reference
    )
    piece = backend.piece_for(stored.graph, stored.fixture, lift=options.lift)
    result = verdict(request.key, stored, piece, backend, options, spec.file)
    # A built-in runtime's errors are its converter's, and a search with that is slow.
    if result.status is Status.ERROR and not spec.is_built_in:
        return located_before_error(result, stored, piece, backend, options.tolerance)
    if not result.has_fault or backend.is_reference:
        return result
    return unsearched(result, stored.graph, "the search for the first divergence did not finish")


def locate(request: LocateRequest) -> Result:
    """The failed result with its first divergence."""
    options = request.replay.options
    backend = as_backend(load_runtime(request.replay.runtime))
    stored = load_replayable(request.replay.stored, trust=options.trust)
    piece = backend.piece_for(stored.graph, stored.fixture, lift=options.lift)
    return located(request.failed, stored, piece, backend, options.tolerance, request.journal)


def with_ops(request: OpsRequest) -> Result:
    stored = load_replayable(request.stored, trust=request.trust, intermediates=False)
    ops = op_types(stored.graph, stored.fixture.predictions, stored.fixture.inputs)
    return replace(request.key.result(Status.PASSED), ops=ops)


def replay_here(
    name: str,
    folder: Path,
    runtime: Runtime | Backend,
    *,
    download: Path | None = None,
    lift: bool = True,
    trust: bool = False,
    allow_rounding: bool = False,
) -> Result:
    """The whole result for one fixture, computed in this process.

    A fixture that cannot be read raises. What the runtime raises is an `error` result.
    """
    options, backend = JobOptions(allow_rounding=allow_rounding), as_backend(runtime)
    stored = load_replayable(StoredModel(folder, download), trust=trust)
    piece = backend.piece_for(stored.graph, stored.fixture, lift=lift)
    result = verdict(ResultKey(name, runtime="runtime"), stored, piece, backend, options)
    if backend.is_reference or not (result.status is Status.ERROR or result.has_fault):
        return result
    search = located if result.status is Status.FAILED else located_before_error
    return search(result, stored, piece, backend, options.tolerance)
