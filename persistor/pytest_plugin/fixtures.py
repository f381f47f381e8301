"""The pytest plugin's test for each fixture under a folder."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pytest
from numpy.typing import ArrayLike

from persistor.api import Fixture
from persistor.downloads.cache import StoredModel, find_model
from persistor.errors import PersistorError, UsageError, describe
from persistor.files import check_exists, shown
from persistor.fixtures.layout import GRAPH_FILE, find_fixtures
from persistor.fixtures.stored import check_undamaged, open_stored
from persistor.jobs.replay.expectations import Expectations, read_expectations
from persistor.pytest_plugin.known_failures import Listing
from persistor.reports.wording import message
from persistor.results import Result, ResultKey, Status
from persistor.runtimes.function import as_runtime
from persistor.runtimes.protocol import Runtime
from persistor.runtimes.registry import find_runtime, load_runtime

if TYPE_CHECKING:
    from persistor.graphdef.tensorflow import GraphDef
    from persistor.runtimes.interface import Backend

_ARGUMENT = "persistor_fixture"
_USAGE = 'Write @pytest.mark.persistor_fixtures("golden") on a test that takes persistor_fixture.'


def parametrize(metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
    """Gives the test its fixtures. A fault becomes a failing test, not the end of the suite."""
    if _ARGUMENT not in metafunc.fixturenames:
        return
    try:
        parameters = _parameters(metafunc.definition.path.parent, marker)
    except (PersistorError, OSError) as error:
        parameters = [pytest.param(describe(error), id="no fixtures")]
    metafunc.parametrize(_ARGUMENT, parameters, indirect=True)


def open_fixture(found: Listing | str | None) -> Fixture:
    """Opens a fixture. A string is what went wrong in looking for it."""
    try:
        if isinstance(found, Listing):
            return _load(found.folder)
        fault = found or f"no folder of fixtures is named. {_USAGE}"
    except (PersistorError, OSError) as error:
        fault = describe(error)
    pytest.fail(fault, pytrace=False)


def replay(
    listing: object,
    fixture: Fixture,
    importer: object,
    *,
    lift: bool = True,
    trust: bool = False,
    dynamic: bool = False,
    all_ops: bool = False,
    timeout: float | None = None,
) -> None:
    __tracebackhide__ = True
    from persistor.jobs.replay.worker import replay_here  # It loads TensorFlow.

    assert fixture.path is not None
    name, raised = shown(fixture.path), list[Exception]()
    runtime = _runtime(importer, timeout, raised)
    stored = find_model(ResultKey(name), fixture.path, fetch=False)
    if isinstance(stored, Result):
        result = stored
    else:
        options = {"lift": lift, "trust": trust, "dynamic": dynamic, "all_ops": all_ops}
        options["all_wrong_ops"] = isinstance(listing, Listing) and listing.known.asks_for_ops
        result = replay_here(name, fixture.path, runtime, download=stored.download, **options)
    if isinstance(listing, Listing):
        listing.replayed = result
    if result.status is Status.ERROR and raised:
        if result.first_divergence:
            raised[0].add_note(message(result))
        raise raised[0]  # With its traceback, for the report and for --pdb.
    if result.status is Status.SKIPPED:
        pytest.skip(f"{name}: {result.message}")
    if result.is_bad():
        pytest.fail(f"{name}: {message(result)}", pytrace=False)
    folded = ["folded: it computed nothing."] if result.folded else []
    for warning in [*result.warnings, *folded]:
        warnings.warn(f"{name}: {warning}", pytest.PytestWarning, stacklevel=2)


def _runtime(
    importer: object, timeout: float | None, raised: list[Exception]
) -> "Runtime | Backend":
    """A string is what `--runtime` takes. What a function raises is added to `raised`."""
    from persistor.runtimes.cmd import CommandBackend
    from persistor.runtimes.interface import Backend

    found = load_runtime(find_runtime(importer)) if isinstance(importer, str) else importer
    if isinstance(found, CommandBackend):
        return CommandBackend(found.command, timeout)
    if timeout is not None:
        raise UsageError("timeout= is for a command. A runtime in this process cannot be stopped.")
    if isinstance(found, Backend):
        return found
    runtime = as_runtime(found, "the importer")

    def watched(
        graph: "GraphDef", inputs: dict[str, np.ndarray], outputs: list[str]
    ) -> Mapping[str, ArrayLike]:
        __tracebackhide__ = True
        try:
            return runtime(graph, inputs, outputs)
        except Exception as error:
            raised.append(error)
            raise

    return watched


def _parameters(home: Path, marker: pytest.Mark) -> list:
    arguments = dict(zip(["folder"], marker.args, strict=False)) | dict(marker.kwargs)
    runtime = str(arguments.pop("runtime", "pytest"))
    are_paths = all(isinstance(path, str | os.PathLike) for path in arguments.values())
    if len(marker.args) > 1 or set(arguments) - {"expect"} != {"folder"} or not are_paths:
        raise UsageError(f"the marker takes a folder, and a file as expect=. {_USAGE}")
    root = home / arguments["folder"]
    check_exists(root, UsageError)
    folders = {folder.relative_to(root).as_posix(): folder for folder in find_fixtures(root)}
    if not folders:
        raise UsageError(f"{shown(root)} holds no fixtures. Make some with `persistor generate`.")
    known = Expectations()
    if "expect" in arguments:
        known = read_expectations(home / arguments["expect"], folders)
    for stray in known.strays:
        warnings.warn(stray, pytest.PytestWarning, stacklevel=1)
    listings = (
        Listing(path, ResultKey(name, runtime=runtime), known) for name, path in folders.items()
    )
    return [
        pytest.param(
            listing,
            id=root.resolve().name if listing.key.name == "." else listing.key.name,
            marks=listing.marks(),
        )
        for listing in listings
    ]


def _load(folder: Path) -> Fixture:
    with open_stored(folder) as stored:
        check_undamaged(shown(folder), stored.damage())
        if stored.record or not (folder / GRAPH_FILE).is_file():
            return Fixture(**vars(stored.load()))
    # Another tool's `dtypes` file may be wrong or missing. Only TensorFlow can ask the graph.
    from persistor.models.replayable import load_replayable

    return Fixture(**vars(load_replayable(StoredModel(folder), trust=True).fixture))
