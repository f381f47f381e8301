"""Exports one fixture to ONNX, in a worker. What ONNX Runtime does not pass is not written."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from persistor.compare import Tolerance, failure_text
from persistor.errors import ModelError, describe
from persistor.execution.subgraphs import Subgraph
from persistor.exports.onnx import LAYOUT, MODEL_FILE, onnx_files
from persistor.fixtures.fixture import Fixture, compare_parts, tolerance_of
from persistor.fixtures.stored import refuse_damage
from persistor.jobs.export.request import OnnxRequest
from persistor.jobs.replay.verdicts import piece_for
from persistor.models.replayable import load_replayable
from persistor.results import Result, Status
from persistor.runtimes.built_in.onnxruntime import BACKEND
from persistor.runtimes.libraries import import_onnx, one_line
from persistor.runtimes.protocol import Folded, UnsupportedError
from persistor.tensors import as_array

_FOLDED = "the converter made every output a constant, so this test could hardly fail."
_LENIENT = "\nONNX's tests compare every value: they have no `mismatch` and no `compare: shape`."


def export_onnx(request: OnnxRequest) -> Result:
    options = request.options
    stored = load_replayable(request.stored, trust=options.trust, intermediates=False)
    refuse_damage("the fixture", stored.damage)
    piece = piece_for(BACKEND, stored, options)
    try:
        result = _export(request, stored.fixture, piece)
    except UnsupportedError as error:
        result = Result(request.name, Status.UNSUPPORTED, str(error), unsupported_ops=error.ops)
    return replace(result, repairs=piece.repairs)


def _export(request: OnnxRequest, fixture: Fixture, piece: Subgraph) -> Result:
    name, options = request.name, request.options
    converted = BACKEND.convert(piece)
    # As in `replay`: this names an op that ONNX Runtime lacks, and tells an empty test.
    with contextlib.closing(BACKEND.open(converted)) as runner:
        is_folded = isinstance(runner.run(piece.inputs), Folded)
    names = piece.by_stored_name(converted.outputs)
    stored = {output: tolerance_of(fixture, output, options.tolerance) for output in names}
    tolerances = {output: Tolerance(t.rtol, t.atol) for output, t in stored.items()}
    widest = Tolerance(max(t.rtol for t in stored.values()), max(t.atol for t in stored.values()))
    golden = {names[output]: values for output, values in fixture.predictions.items()}
    source = piece.graph.SerializeToString(deterministic=True)
    files = onnx_files(converted.proto, source, converted.feeds(piece.inputs), golden, widest)
    computed = _run_files(files)
    parts = [(fixture.predictions, {output: computed[names[output]] for output in names})]
    tensors = compare_parts(
        fixture, parts, evidence=options.evidence, tolerance_for=tolerances.__getitem__
    )
    if failures := failure_text(tensors):
        hint = _LENIENT if tolerances != stored else ""
        message = f"not exported, since ONNX Runtime does not pass it.\n{failures}{hint}"
        return Result(name, Status.FAILED, message, tensors=tensors)
    status = request.destination.put_folder(files, LAYOUT, unsteady=MODEL_FILE)
    warnings = (_FOLDED,) if is_folded else ()
    return Result(name, status, warnings=warnings, tensors=tensors, folded=is_folded)


def _run_files(files: Mapping[str, bytes]) -> dict[str, np.ndarray]:
    """Runs the very bytes that will be written, as a backend test would."""
    onnx, ort = import_onnx("onnx"), import_onnx("onnxruntime")
    try:
        onnx.checker.check_model(files[MODEL_FILE])
    except onnx.checker.ValidationError as error:
        raise ModelError(
            f"onnx's checker refuses the model: {one_line(describe(error))}."
        ) from error
    inputs = [onnx.load_tensor_from_string(data) for f, data in files.items() if "/input_" in f]
    feeds: dict[str, Any] = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in inputs}
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(files[MODEL_FILE], options, providers=["CPUExecutionProvider"])
    pairs = zip(session.get_outputs(), session.run(None, feeds), strict=True)
    return {output.name: as_array(values, output.name) for output, values in pairs}
