"""The part of the pytest plugin that runs a test once for each fixture under a folder."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import pytest

from persistor.api import Fixture
from persistor.downloads.cache import ModelUnavailableError, StoredModel, find_stored_model
from persistor.errors import PersistorError, UsageError, describe
from persistor.files import check_exists, shown
from persistor.fixtures.layout import GRAPH_FILE, find_fixtures
from persistor.fixtures.stored import check_undamaged, open_stored
from persistor.pytest_plugin.known_failures import Listing, listings
from persistor.reports.sentences import sentence
from persistor.reports.wording import message
from persistor.results import Status
from persistor.runtimes.cmd import CommandBackend
from persistor.runtimes.function import FunctionBackend, as_backend
from persistor.runtimes.interface import Backend
from persistor.runtimes.registry import find_runtime, load_runtime

_ARGUMENT = "persistor_fixture"
_USAGE = 'Write @pytest.mark.persistor_fixtures("golden") on a test that takes persistor_fixture.'


def parametrize(metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
    """Parametrises a test with the marker's fixtures. An error becomes one failing test."""
    if _ARGUMENT not in metafunc.fixturenames:
        return
    try:
        parameters = [
            pytest.param(found, id=found.folder.resolve().name if name == "." else name)
            for found in _find(metafunc.definition.path.parent, marker)
            if (name := found.key.name)
        ]
    except (PersistorError, OSError) as error:
        parameters = [pytest.param(describe(error), id="no fixtures")]
    metafunc.parametrize(_ARGUMENT, parameters, indirect=True)


def open_fixture(found: Listing | str | None) -> Fixture:
    """Loads a test's fixture. If `found` is an error message or None, the test fails instead."""
    try:
        if isinstance(found, Listing):
            return _load(found.folder)
        problem = found or f"the test does not name a folder of fixtures. {_USAGE}"
    except (PersistorError, OSError) as error:
        problem = describe(error)
    pytest.fail(problem, pytrace=False)


def replay(
    listing: object,
    fixture: Fixture,
    note_folded: Callable[[bool], None],
    importer: object,
    *,
    lift: bool = True,
    trust: bool = False,
    dynamic: bool = False,
    all_ops: bool = False,
    timeout: float | None = None,
) -> None:
    """Runs the fixture's graph with `importer`, and fails the test if the outputs do not match."""
    __tracebackhide__ = True
    from persistor.divergence.verdict import replay_here  # It loads TensorFlow.

    assert fixture.path is not None
    name, raised = shown(fixture.path), list[Exception]()
    backend = _backend(importer, timeout, raised)
    try:
        download = find_stored_model(fixture.path, fetch=False).download
    except ModelUnavailableError as error:
        pytest.skip(f"{name}: {error}")
    options = {"lift": lift, "trust": trust, "dynamic": dynamic, "all_ops": all_ops}
    options["all_wrong_ops"] = isinstance(listing, Listing) and listing.known.names_ops
    result = replay_here(name, fixture.path, backend, download, **options)
    if isinstance(listing, Listing):
        listing.replayed = result
    if result.status is Status.ERROR and raised:
        if result.first_faulty_op:
            raised[0].add_note(message(result))
        raise raised[0]  # It keeps its traceback, for the report and for --pdb.
    if result.is_bad():
        pytest.fail(f"{name}: {message(result)}", pytrace=False)
    note_folded(bool(result.folded))
    folded = (
        ["folded: the outputs were precomputed, so the importer computed nothing."]
        if result.folded
        else []
    )
    for warning in [*map(sentence, result.warnings), *folded]:
        warnings.warn(f"{name}: {warning}", pytest.PytestWarning, stacklevel=2)


def _backend(importer: object, timeout: float | None, raised: list[Exception]) -> Backend:
    """Returns the backend that runs `importer`. A Python function's exceptions go into `raised`."""
    found = as_backend(
        load_runtime(find_runtime(importer)) if isinstance(importer, str) else importer
    )
    if isinstance(found, CommandBackend):
        return CommandBackend(found.command, timeout)
    if timeout is not None:
        raise UsageError("`timeout=` works only with a `cmd:` runtime. Remove the argument.")
    if not isinstance(found, FunctionBackend):
        return found

    @functools.wraps(found.run)  # The signature shows whether the function takes `run`.
    def watched(*arguments: object, **keywords: object) -> object:
        __tracebackhide__ = True
        try:
            return found.run(*arguments, **keywords)
        except Exception as error:
            raised.append(error)
            raise

    return FunctionBackend(watched, found.reset, found.file)


def _find(home: Path, marker: pytest.Mark) -> list[Listing]:
    arguments = dict(zip(["folder"], marker.args, strict=False)) | dict(marker.kwargs)
    runtime = str(arguments.pop("runtime", "pytest"))
    are_paths = all(isinstance(path, str | os.PathLike) for path in arguments.values())
    if len(marker.args) > 1 or set(arguments) - {"expect"} != {"folder"} or not are_paths:
        raise UsageError(f"the marker takes one folder and an optional `expect=FILE`. {_USAGE}")
    root = home / arguments["folder"]
    check_exists(root, UsageError)
    folders = {folder.relative_to(root).as_posix(): folder for folder in find_fixtures(root)}
    if not folders:
        raise UsageError(f"{shown(root)} holds no fixtures. Make some with `persistor generate`.")
    return listings(folders, home / arguments["expect"] if "expect" in arguments else None, runtime)


def _load(folder: Path) -> Fixture:
    with open_stored(folder) as stored:
        check_undamaged(shown(folder), stored.damage())
        if stored.record or not (folder / GRAPH_FILE).is_file():
            return Fixture.copy_of(stored.load())
    # A published `dtypes` file may be wrong or missing, so TensorFlow reads them from the graph.
    from persistor.models.replayable import load_replayable

    return Fixture.copy_of(load_replayable(StoredModel(folder), trust=True).fixture)
