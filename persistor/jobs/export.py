"""`persistor export`: writes fixtures in the format of another test suite.

The array formats are written in the command's own process. The others need TensorFlow, so their
functions run in workers, and import what loads it only there.
"""

import functools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from persistor.atomic import recover
from persistor.compare import Tolerance, failures
from persistor.downloads.cache import ModelUnavailableError, StoredModel, find_stored_model
from persistor.errors import FixtureError, ModelError, PersistorError, UsageError
from persistor.exports import Destination, folders, portable_tolerance
from persistor.files import shown
from persistor.fixtures import causes
from persistor.fixtures.fixture import FixtureData, Run, arrays_of, compare_parts, tolerance_of
from persistor.fixtures.layout import Role
from persistor.fixtures.ownership import Files, check_output_folder
from persistor.fixtures.record import Provenance, read_record
from persistor.fixtures.stored import StoredFixture, check_undamaged, open_stored
from persistor.jobs import JobOptions
from persistor.reports.sentences import sentence
from persistor.results import Cause, Raised, Result, ResultKey, Results, Status, unsupported
from persistor.runtimes import UnsupportedError
from persistor.runtimes.interface import Answer, one_line, run_in_order
from persistor.runtimes.onnxruntime import BACKEND as ONNX_RUNTIME
from persistor.runtimes.onnxruntime import import_onnx
from persistor.runtimes.registry import find_runtime
from persistor.tensors import Arrays
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task

if TYPE_CHECKING:
    from onnx import ModelProto

    from persistor.execution.subgraphs import Subgraph
    from persistor.models.replayable import Replayable

FORMATS = ("npz", "onnx", "hdf5", "graph", "dl4j")
_FILE_ENDINGS = {"npz": ".npz", "hdf5": "_inputs_and_outputs.h5"}
_ONNX_PREFIX = "test_"


@dataclass(frozen=True)
class ExportFormat:
    name: str
    test_prefix: bool = False
    """For `onnx`: whether every folder's name starts with `test_`."""
    prepared: bool = False
    """For `dl4j`: whether to write the graph as `replay` rewrites it, instead of as stored."""

    @property
    def prepares_graph(self) -> bool:
        return self.prepared or self.name in ("onnx", "graph")

    def path_for(self, name: str) -> str:
        if self.name != "onnx":
            return name + _FILE_ENDINGS.get(self.name, "")
        # onnx's loader reads one level of folders, and fails on a name no longer than its prefix.
        name = name.replace("/", "__")
        lacks_prefix = self.test_prefix and not name.startswith(_ONNX_PREFIX)
        return _ONNX_PREFIX + name if lacks_prefix or len(name) <= len(_ONNX_PREFIX) else name


def export(
    fixtures: Mapping[str, Path],
    form: ExportFormat,
    out: Path,
    options: JobOptions,
    overwrite: bool,
) -> Results:
    """Exports the fixtures, and yields a result for each. Invalid arguments raise at once."""
    if form.name == "onnx":
        find_runtime("onnxruntime")  # If the extra is missing, this says so once.
    root = out.absolute()
    paths = {
        name: root / form.path_for(folder.resolve().name if name == "." else name)
        for name, folder in fixtures.items()
    }
    _check_destinations(paths, fixtures)
    recover(root)

    def steps() -> Iterator[Step]:
        first_names: dict[Path, str] = {}
        for name, folder in fixtures.items():
            key, destination = ResultKey(name), Destination(root, paths[name], overwrite)
            if (other := first_names.setdefault(paths[name], name)) != name:
                yield key.result(Status.ERROR, causes.ExportNameTaken(other, shown(paths[name])))
                continue
            try:
                if form.name in _FILE_ENDINGS:
                    yield _export_arrays(name, folder, form, destination)
                    continue
                model = find_stored_model(folder, options.fetch)
                work = _export_onnx if form.name == "onnx" else _export_graph
                yield Task(key, functools.partial(work, name, model, form, destination, options))
            except ModelUnavailableError as error:
                yield key.result(Status.SKIPPED, Raised.of(error))
            except (PersistorError, OSError, MemoryError) as error:
                yield key.error(error)

    return run_tasks(steps(), options.execution)


def _check_destinations(paths: Mapping[str, Path], fixtures: Mapping[str, Path]) -> None:
    for parent in dict.fromkeys(path.parent for path in paths.values()):
        check_output_folder(parent)
    sources = {folder.resolve() for folder in fixtures.values()}
    sources |= {parent for folder in sources for parent in folder.parents}
    for path in paths.values():
        if path.resolve() in sources:
            raise UsageError(
                f"-o: {shown(path)} holds a fixture that is being exported. Pass another folder to "
                "-o."
            )


def _export_arrays(name: str, folder: Path, form: ExportFormat, destination: Destination) -> Result:
    from persistor.exports.archives import hdf5_bytes, npz_bytes  # h5py is slow to import.

    started = time.perf_counter()
    with open_stored(folder) as stored:
        fixture = stored.load()
        check_undamaged("the fixture", stored.damage())
    if not fixture.predictions:
        raise FixtureError(
            f"{shown(folder)} has no .prediction files, so it tests nothing. Generate or copy the "
            "fixture again."
        )
    status = destination.put_file((npz_bytes if form.name == "npz" else hdf5_bytes)(fixture))
    warnings = (*stored.warnings(), *_dtype_warnings(stored, fixture))
    return Result(name, status, seconds=time.perf_counter() - started, warnings=warnings)


def _dtype_warnings(stored: StoredFixture, fixture: FixtureData) -> tuple[Cause, ...]:
    """Warns of tensors that were read as float32 for lack of a dtype, but look like integers."""
    guessed = (t for t in stored.tensors([Role.INPUT, Role.PREDICTION]) if t.dtype is None)
    arrays = {t.names[0]: arrays_of(fixture, t.role)[t.names[0]] for t in guessed}
    names = [n for n, v in arrays.items() if v.dtype == np.float32 and np.all(v == np.round(v))]
    return (causes.FixtureWarning(causes.Caveat.DTYPES_GUESSED, tuple(names)),) if names else ()


def _load(model: StoredModel, form: ExportFormat, options: JobOptions) -> "Replayable":
    from persistor.models.replayable import load_replayable

    # A stored graph that is only copied never runs, so it needs no trust.
    trust = options.trust or not (form.prepares_graph or model.download)
    stored = load_replayable(model, trust=trust, intermediates=not form.prepares_graph)
    check_undamaged("the fixture", stored.damage)
    return stored


def _prepare(stored: "Replayable", options: JobOptions) -> tuple["Subgraph", FixtureData]:
    """Returns the graph that a runtime gets, and the fixture under that graph's names.

    A model's state becomes ordinary inputs, so that a test suite can do each run by itself.
    """
    from persistor.runtimes.preparing import lifted, prepare, with_unknown_dimensions

    source, inputs = stored.fixture, _inputs_with_state(stored)
    subgraph = prepare(stored.graph, inputs[0], list(source.predictions))
    subgraph = lifted(subgraph) if options.lift else subgraph
    shapes_vary = any(run[name].shape != inputs[0][name].shape for run in inputs for name in run)
    if options.dynamic or shapes_vary:
        subgraph = with_unknown_dimensions(subgraph, stored.graph)
    names = subgraph.by_stored_name({name: name for name in (*subgraph.inputs, *subgraph.outputs)})
    first, *later = (
        Run(
            {**subgraph.inputs, **{names[n]: values for n, values in fed.items() if n in names}},
            {names[name]: values for name, values in run.predictions.items()},
        )
        for fed, run in zip(inputs, source.runs, strict=True)
    )
    tolerances = {
        names[name]: tolerance_of(source, name, options.tolerance).with_output_names(names)
        for name in source.predictions
    }
    return subgraph, FixtureData(
        first.inputs,
        first.predictions,
        graph=subgraph.graph.to_bytes(),
        tolerances={name: replace(own, context=None) for name, own in tolerances.items()},
        later_runs=later,
    )


def _inputs_with_state(stored: "Replayable") -> list[Arrays]:
    """Returns each run's inputs, with the inner state that TensorFlow has before that run."""
    from persistor.execution.session import GraphRunner
    from persistor.graphdef.state import initial_state

    fixture, outputs = stored.fixture, list(stored.fixture.predictions)
    starts = initial_state(stored.graph) if fixture.later_runs else {}
    if not (starts := {name: values for name, values in starts.items() if name in fixture.state}):
        return [run.inputs for run in fixture.runs]
    inputs: list[Arrays] = []
    with GraphRunner(stored.graph, [*fixture.inputs, *outputs]) as runner:
        for run in fixture.runs:
            inputs.append({**starts, **runner.carried, **run.inputs})
            runner.run(run.inputs, outputs)
    return inputs


def _export_graph(
    name: str, model: StoredModel, form: ExportFormat, destination: Destination, options: JobOptions
) -> Result:
    stored = _load(model, form, options)
    result = Result(name, Status.CREATED, warnings=stored.warnings)
    if form.prepares_graph:
        subgraph, fixture = _prepare(stored, options)
        warnings = (*result.warnings, *_tensorflow_warnings(subgraph, fixture, stored))
        result = replace(result, repairs=subgraph.repairs, warnings=warnings)
        provenance = Provenance(repairs=tuple(map(sentence, subgraph.repairs)))
    else:
        fixture = replace(stored.fixture, graph=stored.fixture.graph or stored.graph.to_bytes())
        record = read_record(model.folder)
        provenance = record.provenance if record else Provenance()
    if form.name == "graph":
        nodes = stored.graph.nodes
        lifted = [name for name in fixture.inputs if name in nodes and nodes[name].op == "Const"]
        status = destination.put_folder(folders.graph_files(fixture, lifted), folders.GRAPH_PATHS)
        return replace(result, status=status)
    status = destination.put_folder(folders.dl4j_files(fixture, provenance), folders.DL4J_PATHS)
    warnings = (*result.warnings, *folders.java_warnings(fixture))
    return replace(result, status=status, warnings=warnings)


def _tensorflow_warnings(
    subgraph: "Subgraph", fixture: FixtureData, stored: "Replayable"
) -> tuple[Cause, ...]:
    """Runs the exported test on TensorFlow, and warns of the first run that fails."""
    from persistor.execution.session import GraphRunner

    with GraphRunner(subgraph.graph, [*subgraph.inputs, *subgraph.outputs]) as runner:
        for run in fixture.runs:
            try:
                arrays = runner.run(run.inputs, subgraph.outputs)
            except ModelError as error:
                return (causes.ExportFailsOnTensorFlow(Raised.of(error)),)
            actual = stored.allowances.as_stored(run.predictions, arrays)
            if failed := failures(compare_parts(run, [(run.predictions, actual)])):
                return tuple(map(causes.ExportFailsOnTensorFlow, failed))
    return ()


def _export_onnx(
    name: str, model: StoredModel, form: ExportFormat, destination: Destination, options: JobOptions
) -> Result:
    """Exports a fixture as an ONNX test, if ONNX Runtime and onnx's checker accept the test."""
    stored = _load(model, form, options)
    subgraph, fixture = _prepare(stored, options)
    result = Result(name, Status.FAILED, warnings=stored.warnings, repairs=subgraph.repairs)
    own = {
        output: portable_tolerance(tolerance, (run.predictions[output] for run in fixture.runs))
        for output, tolerance in fixture.tolerances.items()
    }
    # An ONNX test has only one rtol and one atol, and always compares every value.
    plain = {output: Tolerance(tolerance.rtol, tolerance.atol) for output, tolerance in own.items()}
    widest = Tolerance(*map(max, zip(*(t.fixed_bounds() for t in own.values()), strict=True)))
    try:
        files, answers = _convert_and_run(subgraph, fixture, widest)
    except UnsupportedError as error:
        cause, ops = Raised.of(error), unsupported(error.ops)
        return replace(result, status=Status.UNSUPPORTED, causes=(cause,), faulty_ops=ops)
    for run, answer in zip(fixture.runs, answers, strict=True):
        parts = [(run.predictions, answer.arrays)]
        tensors = compare_parts(
            run, parts, evidence=options.evidence, tolerance_for=plain.__getitem__
        )
        result = replace(result, tensors=tensors, folded=answer.is_folded)
        if failed := failures(tensors):
            failure = causes.ExportFailsOnOnnxRuntime(failed[0], plain != own, run.run)
            return replace(result, causes=(failure,))
    status = destination.put_folder(files, folders.ONNX_PATHS, volatile=folders.ONNX_MODEL_FILE)
    constant = [causes.FixtureWarning(causes.Caveat.CONSTANT_OUTPUTS)] if result.folded else []
    return replace(result, status=status, warnings=(*result.warnings, *constant))


def _convert_and_run(
    subgraph: "Subgraph", fixture: FixtureData, tolerance: Tolerance
) -> tuple[Files, list[Answer]]:
    """Converts `subgraph` to ONNX. Returns the ONNX test's files, and ONNX Runtime's outputs."""
    onnx, file = import_onnx("onnx"), ONNX_RUNTIME.convert(subgraph)
    names = file.output_names or {}
    runs = [
        Run(file.feeds(run.inputs), {names[n]: values for n, values in run.predictions.items()})
        for run in fixture.runs
    ]
    model = cast("ModelProto", file.content)
    files = folders.onnx_files(model, subgraph.graph.to_bytes(), runs, tolerance)
    exported = onnx.load_from_string(files[folders.ONNX_MODEL_FILE])
    inputs = (run.inputs for run in fixture.runs)
    answers = list(run_in_order(ONNX_RUNTIME, replace(file, content=exported), inputs, {}))
    try:
        onnx.checker.check_model(exported)
    except onnx.checker.ValidationError as error:
        raise ModelError(
            f"onnx's checker rejects the model: {one_line(error)}. Export this fixture in another "
            "--format."
        ) from error
    return files, answers
