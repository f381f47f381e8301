"""Runs a fixture's graph on a runtime, and judges what it gives."""

import functools
from dataclasses import replace
from pathlib import Path

from persistor.compare import failure_text
from persistor.divergence.describing import typed_ops
from persistor.divergence.harmless import with_harmless_marked
from persistor.divergence.mismatches import located_in_golden
from persistor.divergence.refusals import with_evident_op
from persistor.errors import UsageError, describe
from persistor.execution.pieces import Piece
from persistor.fixtures.fixture import all_outputs, compare_parts, tolerance_of
from persistor.graphdef.known_reasons import known_reason
from persistor.graphdef.nodes import op_types
from persistor.jobs.options import JobOptions
from persistor.models.replayable import Replayable
from persistor.results import Result, ResultKey, Status
from persistor.runtimes.backend import AnswerError, Backend, run_once
from persistor.runtimes.narrowing import with_narrowing_explained
from persistor.runtimes.preparing import with_unknown_dimensions
from persistor.runtimes.protocol import UnsupportedError
from persistor.tensors import Arrays
from persistor.user_code import user_fault

_NO_FAULT_OF_AN_OP = (AnswerError, ImportError, UsageError)


def piece_for(backend: Backend, stored: Replayable, options: JobOptions) -> Piece:
    piece = backend.piece_for(stored.graph, stored.fixture, lift=options.lift)
    is_dynamic = options.dynamic and not backend.is_reference
    return with_unknown_dimensions(piece, stored.graph) if is_dynamic else piece


def with_ops(result: Result, piece: Piece, options: JobOptions) -> Result:
    """The result with its graph's ops, as far as a report or `--expect` will ask for them."""
    if result.runtime or options.typed_ops:
        result = replace(result, ops=op_types(piece.graph, piece.outputs, piece.inputs))
    return replace(result, typed_ops=typed_ops(piece)) if options.typed_ops else result


def verdict(
    key: ResultKey,
    stored: Replayable,
    piece: Piece,
    backend: Backend,
    options: JobOptions,
    source: Path | None = None,
) -> Result:
    """`source` is the file of a user's runtime, in which an exception is placed."""
    result = with_ops(key.result(Status.ERROR), piece, options)
    result = replace(result, warnings=stored.warnings, repairs=piece.repairs)
    try:
        answer = run_once(backend, piece)
    except (Exception, SystemExit) as error:
        return _refused(result, piece, error, source)
    fixture, actual = stored.fixture, piece.by_stored_name(answer.arrays)
    parts = [fixture.predictions]
    if backend.is_reference:
        parts.append(stored.allowances.comparable(fixture.intermediates, actual))
    pairs = [(part, stored.allowances.as_stored(part, actual)) for part in parts]
    tensors = compare_parts(fixture, pairs, options.tolerance, options.evidence)
    repairs = (*piece.repairs, *answer.repairs)
    result = replace(result, tensors=tensors, repairs=repairs, adaptations=answer.notes)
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
        result = with_narrowing_explained(result, piece, answer)
        if result.status is Status.UNSUPPORTED:
            return result
    if all(tensor.passed for tensor in result.tensors):
        is_folded = None if backend.is_reference else answer.is_folded or not result.ops
        return replace(result, status=Status.PASSED, folded=is_folded)
    if not (backend.is_reference and result.has_fault):
        return result
    reason = _known_reason(result, stored, actual)
    if key.runtime:
        return located_in_golden(result, stored, options.tolerance, reason)
    return replace(result, cause=reason)


def _refused(result: Result, piece: Piece, error: BaseException, source: Path | None) -> Result:
    if isinstance(error, UnsupportedError):
        result = replace(
            result, status=Status.UNSUPPORTED, message=str(error), unsupported_ops=error.ops
        )
        return result if error.ops else with_evident_op(result, piece)
    result = replace(result, message=user_fault(source, error) if source else describe(error))
    if isinstance(error, _NO_FAULT_OF_AN_OP):
        return replace(result, ops=(), typed_ops=())
    return with_evident_op(result, piece, error) if result.runtime else result


def _known_reason(result: Result, stored: Replayable, actual: Arrays) -> str:
    if stored.damage:
        return ""  # The warning names the file.
    failed = [t.name for t in result.tensors if t.has_fault and t.name in actual]
    return known_reason(stored.graph, failed, stored.fixture.inputs)
