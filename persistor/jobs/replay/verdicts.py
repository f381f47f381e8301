"""Runs a fixture's graph on a runtime, and judges what it gives."""

import functools
from dataclasses import replace
from pathlib import Path

from persistor.compare import failure_text
from persistor.divergence.harmless import with_harmless_marked
from persistor.divergence.mismatches import located_in_golden
from persistor.errors import describe
from persistor.execution.pieces import Piece
from persistor.fixtures.fixture import all_outputs, compare_parts, tolerance_of
from persistor.graphdef.known_reasons import known_reason
from persistor.graphdef.nodes import op_types
from persistor.jobs.options import JobOptions
from persistor.models.replayable import Replayable
from persistor.results import Result, ResultKey, Status
from persistor.runtimes.backend import Backend, run_once
from persistor.runtimes.protocol import UnsupportedError
from persistor.tensors import Arrays
from persistor.user_code import user_fault


def verdict(
    key: ResultKey,
    stored: Replayable,
    piece: Piece,
    backend: Backend,
    options: JobOptions,
    source: Path | None = None,
) -> Result:
    """`source` is the file of a user's runtime, in which an exception is placed."""
    ops = op_types(piece.graph, piece.outputs, piece.inputs) if key.runtime else ()
    result = replace(
        key.result(Status.ERROR), warnings=stored.warnings, repairs=piece.repairs, ops=ops
    )
    try:
        answer = run_once(backend, piece)
    except UnsupportedError as error:
        return replace(
            result, status=Status.UNSUPPORTED, message=str(error), unsupported_ops=error.ops
        )
    except (Exception, SystemExit) as error:
        return replace(result, message=user_fault(source, error) if source else describe(error))
    fixture, actual = stored.fixture, piece.by_stored_name(answer.arrays)
    parts = [fixture.predictions]
    if backend.is_reference:
        parts.append(stored.allowances.comparable(fixture.intermediates, actual))
    pairs = [(part, stored.allowances.as_stored(part, actual)) for part in parts]
    tensors = compare_parts(fixture, pairs, options.tolerance, options.evidence)
    result = replace(result, tensors=tensors, repairs=(*piece.repairs, *answer.repairs))
    if failures := failure_text(tensors):
        golden = all_outputs(fixture)
        result = with_harmless_marked(
            replace(result, status=Status.FAILED, message=failures),
            Piece(stored.graph, fixture.inputs, [name for name in golden if name in actual]),
            golden,
            actual,
            functools.partial(tolerance_of, fixture, override=options.tolerance),
            allow_rounding=options.allow_rounding,
        )
    if all(tensor.passed for tensor in result.tensors):
        is_folded = None if backend.is_reference else answer.is_folded or not ops
        return replace(result, status=Status.PASSED, folded=is_folded)
    if not (backend.is_reference and result.has_fault):
        return result
    reason = _known_reason(result, stored, actual)
    if key.runtime:
        return located_in_golden(result, stored, options.tolerance, reason)
    return replace(result, cause=reason)


def _known_reason(result: Result, stored: Replayable, actual: Arrays) -> str:
    if stored.damage:
        return ""  # The warning names the file.
    failed = [t.name for t in result.tensors if t.has_fault and t.name in actual]
    return known_reason(stored.graph, failed, stored.fixture.inputs)
