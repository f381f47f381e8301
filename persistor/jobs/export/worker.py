"""Exports one fixture to ONNX, in a worker. What ONNX Runtime does not pass is not written."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from persistor.compare import Tolerance, failure_text
from persistor.errors import ModelError, describe
from persistor.exports.destination import Destination
from persistor.exports.onnx import LAYOUT, MODEL_FILE, onnx_files
from persistor.fixtures.fixture import Fixture, compare_parts, tolerance_of
from persistor.jobs.export.job import refuse_damage
from persistor.jobs.options import JobOptions
from persistor.jobs.replay.on_runtime import problem_of
from persistor.models.replayable import load_case
from persistor.results import Result, Status
from persistor.runtimes import onnxruntime
from persistor.runtimes.converting import gist
from persistor.runtimes.onnx_model import import_onnx, to_onnx
from persistor.runtimes.preparing import Problem
from persistor.runtimes.protocol import Folded, UnsupportedError
from persistor.tensors import as_array

_FOLDED = "the converter made every output a constant, so this test could hardly fail."
_LENIENT = "\nONNX's tests compare every value: they have no `mismatch` and no `compare: shape`."


def export_onnx(
    name: str,
    folder: Path,
    model: Path | None,
    destination: Destination,
    lift: bool,
    options: JobOptions,
) -> Result:
    case = load_case(folder, model, trust=options.trust, intermediates=False)
    refuse_damage(case.damage)
    problem = problem_of(case, lift)
    try:
        result = _export(name, case.fixture, problem, destination, options)
    except UnsupportedError as error:
        result = Result(name, Status.UNSUPPORTED, str(error), unsupported_ops=error.ops)
    return replace(result, repairs=problem.repairs)


def _export(
    name: str, fixture: Fixture, problem: Problem, destination: Destination, options: JobOptions
) -> Result:
    outputs = list(problem.outputs.values())
    converted = to_onnx(problem.graph, problem.inputs, outputs)
    # As in `replay`: this names an op that ONNX Runtime lacks, and tells an empty test.
    is_folded = isinstance(onnxruntime.run_converted(converted, problem.graph), Folded)
    names = {output: converted.outputs[tensor] for output, tensor in problem.outputs.items()}
    stored = {output: tolerance_of(fixture, output, options.tolerance) for output in names}
    tolerances = {output: Tolerance(t.rtol, t.atol) for output, t in stored.items()}
    widest = Tolerance(max(t.rtol for t in stored.values()), max(t.atol for t in stored.values()))
    golden = {names[output]: values for output, values in fixture.predictions.items()}
    source = problem.graph.SerializeToString(deterministic=True)
    files = onnx_files(converted.proto, source, converted.inputs, golden, widest)
    computed = _run_files(files)
    parts = [(fixture.predictions, {output: computed[names[output]] for output in names})]
    tensors = compare_parts(
        replace(fixture, tolerances=tolerances), parts, evidence=options.evidence
    )
    if failures := failure_text(tensors):
        hint = _LENIENT if tolerances != stored else ""
        message = f"not exported, since ONNX Runtime does not pass it.\n{failures}{hint}"
        return Result(name, Status.FAILED, message, tensors=tensors)
    status = destination.put_folder(files, LAYOUT, unsteady=MODEL_FILE)
    return Result(name, status, warnings=(_FOLDED,) * is_folded, tensors=tensors, folded=is_folded)


def _run_files(files: Mapping[str, bytes]) -> dict[str, np.ndarray]:
    """Runs the very bytes that will be written, as a backend test would."""
    onnx, ort = import_onnx("onnx"), import_onnx("onnxruntime")
    try:
        onnx.checker.check_model(files[MODEL_FILE])
    except onnx.checker.ValidationError as error:
        raise ModelError(f"onnx's checker refuses the model: {gist(describe(error))}.") from error
    inputs = [onnx.load_tensor_from_string(data) for f, data in files.items() if "/input_" in f]
    feeds: dict[str, Any] = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in inputs}
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(files[MODEL_FILE], options, providers=["CPUExecutionProvider"])
    pairs = zip(session.get_outputs(), session.run(None, feeds), strict=True)
    return {output.name: as_array(values, output.name) for output, values in pairs}
