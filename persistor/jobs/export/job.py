"""Writes fixtures in another suite's layout. One with a graph needs TensorFlow, and so workers."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from persistor.atomic import recover
from persistor.downloads.stored_models import find_model
from persistor.errors import FixtureError, PersistorError, UsageError, describe
from persistor.exports.destination import Destination
from persistor.files import shown
from persistor.fixtures.fixture import Fixture, arrays_of
from persistor.fixtures.layout import Role
from persistor.fixtures.published import guessed_dtype_warnings
from persistor.fixtures.stored import StoredFixture, open_stored, refuse_damage
from persistor.jobs.export.request import GraphRequest, OnnxRequest
from persistor.jobs.options import JobOptions
from persistor.results import Result, ResultKey, Results, Status
from persistor.runtimes.loading import find_runtime
from persistor.workers.running import run_tasks
from persistor.workers.tasks import Task

FORMATS = ("npz", "onnx", "hdf5", "graph", "dl4j")
_ENDINGS = {"npz": ".npz", "hdf5": "_inputs_and_outputs.h5"}
_ONNX_PREFIX = "test_"


def export(
    fixtures: Mapping[str, Path],
    layout: str,
    out: Path,
    options: JobOptions,
    *,
    overwrite: bool = False,
    test_prefix: bool = False,
    prepared: bool = False,
) -> Results:
    if prepared and layout != "dl4j":
        raise UsageError("--prepared is for --format dl4j. Remove it.")
    if test_prefix and layout != "onnx":
        raise UsageError("--test-prefix is for --format onnx. Remove it.")
    if layout == "onnx":
        find_runtime("onnxruntime")  # Says once that the extra is missing.
    root = out.absolute()
    paths = {
        name: root / _file_name(name, folder, layout, test_prefix)
        for name, folder in fixtures.items()
    }
    _refuse_unfit(root, paths, fixtures)
    recover(root)

    def steps() -> Iterator[Task | Result]:
        owners: dict[Path, str] = {}
        for name, folder in fixtures.items():
            destination = Destination(root, paths[name], overwrite)
            if (owner := owners.setdefault(paths[name], name)) != name:
                clash = f"'{owner}' is exported as {shown(paths[name])} too. Rename one of them."
                yield Result(name, Status.ERROR, clash)
            elif layout in _ENDINGS:
                yield _export_arrays(name, folder, layout, destination)
            else:
                yield graph_step(name, folder, destination)

    def graph_step(name: str, folder: Path, destination: Destination) -> Task | Result:
        stored = find_model(key := ResultKey(name), folder, options.fetch)
        if isinstance(stored, Result):
            return stored
        if layout == "onnx":
            return Task(key, OnnxRequest(name, stored, destination, options))
        is_prepared = prepared or layout == "graph"
        return Task(key, GraphRequest(name, stored, destination, options, layout, is_prepared))

    return run_tasks(steps(), options.execution)


def _file_name(name: str, folder: Path, layout: str, test_prefix: bool) -> str:
    name = folder.resolve().name if name == "." else name
    if layout != "onnx":
        return name + _ENDINGS.get(layout, "")
    # onnx's loader reads one level of folders, and trips over a name no longer than its prefix.
    name = name.replace("/", "__")
    lacks_prefix = test_prefix and not name.startswith(_ONNX_PREFIX)
    return _ONNX_PREFIX + name if lacks_prefix or len(name) <= len(_ONNX_PREFIX) else name


def _refuse_unfit(root: Path, paths: Mapping[str, Path], fixtures: Mapping[str, Path]) -> None:
    if root.exists() and not root.is_dir():
        raise UsageError(f"{shown(root)} is a file. Name a folder with -o.")
    folders = {folder.resolve() for folder in fixtures.values()}
    around = {parent for folder in folders for parent in folder.parents}
    for path in paths.values():
        resolved = path.resolve()
        if not folders.isdisjoint([resolved, *resolved.parents]):
            raise UsageError(f"{shown(path)} would lie in a fixture. Name another folder with -o.")
        if resolved in around:
            raise UsageError(f"{shown(path)} holds a fixture. Name another folder with -o.")


def _export_arrays(name: str, folder: Path, layout: str, destination: Destination) -> Result:
    # Imported here, since every command loads this module, and h5py is slow to import.
    from persistor.exports.hdf5 import hdf5_bytes
    from persistor.exports.npz import npz_bytes

    started = time.perf_counter()
    try:
        with open_stored(folder) as stored:
            fixture = stored.load()
            refuse_damage("the fixture", stored.damage())
        if not fixture.predictions:
            raise FixtureError(f"{shown(folder)} has no .prediction files, so it tests nothing.")
        status = destination.put_file((npz_bytes if layout == "npz" else hdf5_bytes)(fixture))
        result = Result(name, status, warnings=(*stored.warnings(), *_guessed(stored, fixture)))
    except (PersistorError, OSError, MemoryError) as error:
        result = Result(name, Status.ERROR, describe(error))
    return replace(result, seconds=time.perf_counter() - started)


def _guessed(stored: StoredFixture, fixture: Fixture) -> tuple[str, ...]:
    tensors = () if stored.record else stored.tensors([Role.INPUT, Role.PREDICTION])
    return guessed_dtype_warnings(
        {t.names[0]: arrays_of(fixture, t.role)[t.names[0]] for t in tensors if t.dtype is None}
    )
