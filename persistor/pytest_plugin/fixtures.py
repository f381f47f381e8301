"""The part of the pytest plugin that runs a test once for each fixture under a folder.

A test is marked as xfail if the known-failures file lists its failure.
"""

import functools
import os
import subprocess
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from persistor.api import Fixture
from persistor.divergence.causes import Remark, RuntimeDoesNotStart, SearchNote
from persistor.downloads.cache import ModelUnavailableError, StoredModel, find_stored_model
from persistor.errors import PersistorError, UsageError, describe, listed
from persistor.files import check_exists, shown
from persistor.fixtures.layout import GRAPH_FILE
from persistor.fixtures.stored import check_undamaged, open_stored
from persistor.jobs.fixture_names import NamedFixtures
from persistor.jobs.known_failures import KnownFailures, Scope, did_not_start, read_known_failures
from persistor.jobs.replay_tasks import outside_claims, with_stored_ops
from persistor.reports.sentences import sentence
from persistor.reports.wording import message
from persistor.results import Result, ResultKey, Status, unsupported
from persistor.runtimes import StartError, UnsupportedError
from persistor.runtimes.cmd import CommandBackend
from persistor.runtimes.function import FunctionBackend, as_backend
from persistor.runtimes.interface import Backend
from persistor.runtimes.redaction import runtime_name
from persistor.runtimes.registry import find_runtime, is_importer_file, load_runtime
from persistor.runtimes.spec import RuntimeSpec

# A test that raises one of these never got as far as running the importer on its fixture.
_START_ERRORS = (StartError, UsageError, ImportError, OSError, SyntaxError)
# These OSErrors can also mean that the fixture crashed the importer's process, or made it hang.
_RUN_ERRORS = (BrokenPipeError, ConnectionResetError, TimeoutError)
_SHELL_CANNOT_START = (126, 127)

_ARGUMENT = "persistor_fixture"
_DEFAULT_RUNTIME = RuntimeSpec("pytest")
_USAGE = 'Write @pytest.mark.persistor_fixtures("golden") on a test that takes persistor_fixture.'


def _is_start_error(error: BaseException | None) -> bool:
    if isinstance(error, subprocess.CalledProcessError):
        return error.returncode in _SHELL_CANNOT_START
    return isinstance(error, _START_ERRORS) and not isinstance(error, _RUN_ERRORS)


@dataclass
class Listing:
    """One test's fixture folder, together with the rules of the known-failures file."""

    folder: Path
    name: str
    runtime: RuntimeSpec
    """The runtime whose lines apply. Only its names are used."""
    read: Callable[[RuntimeSpec], KnownFailures]
    replayed: Result | None = None
    """The result of `persistor_replay`, if the test called it."""

    @property
    def key(self) -> ResultKey:
        return ResultKey(self.name, self.runtime.name)

    @property
    def known(self) -> KnownFailures:
        return self.read(self.runtime)

    def settle(self, item: pytest.Item, error: BaseException | None) -> None:
        """Marks a finished test as a strict xfail if a known-failures line applies to it."""
        lines = [line for line in self.known.lines if self.key.name in line.fixtures]
        if not lines or isinstance(error, pytest.skip.Exception):
            return
        if self.replayed and self.replayed.is_bad() == (error is not None):
            result = replace(self.replayed, name=self.key.name, runtime=self.key.runtime)
            cause = result.root_cause
            if isinstance(cause, SearchNote) and cause.remark is Remark.EVERY_GRAPH_UNSUPPORTED:
                result = replace(result, root_cause=RuntimeDoesNotStart())
            line = self.known.excuse(result)
        else:
            result = self._result_of(error, needs_ops=any(one.rule.names_ops for one in lines))
            line = self.known.excuse(result, was_searched=False)
        if error is None:
            line = next(iter(self.known.own_lines(result)), None)
        if line:
            reason = f"{line.place} lists this fixture as a known failure"
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
        elif error is not None and (why := self._why_not_excused(result)):
            item.add_report_section("call", "known failures", why)

    def _result_of(self, error: BaseException | None, *, needs_ops: bool) -> Result:
        """Converts a test's exception, or None, to a result to look up in the known failures."""
        if error is None:
            return self.key.result(Status.PASSED)
        result = self.key.result(Status.ERROR)
        if _is_start_error(error) or _is_start_error(error.__cause__):
            return replace(result, root_cause=RuntimeDoesNotStart())
        if isinstance(error, UnsupportedError | NotImplementedError):
            ops = error.ops if isinstance(error, UnsupportedError) else ()
            result = replace(result, status=Status.UNSUPPORTED, faulty_ops=unsupported(ops))
        elif isinstance(error, AssertionError | pytest.fail.Exception):
            result = replace(result, status=Status.FAILED)
        if not needs_ops:
            return result
        try:
            return with_stored_ops(result, find_stored_model(self.folder, fetch=False), trust=True)
        except (PersistorError, OSError):
            return result  # Without a graph, no `op=` can fit.

    def _why_not_excused(self, result: Result) -> str:
        if did_not_start(result):
            return "An importer that does not start is never a known failure."
        if difference := self.known.difference(result):
            return sentence(difference)
        for line in self.known.lines:
            if self.key.name in line.fixtures and not line.is_pattern:
                other = line.runtimes[0]
                return (
                    f"{line.place} is for the runtime {other}. Add runtime={other!r} to the marker."
                )
        return ""


def listings(fixtures: NamedFixtures, expect: Path | None, runtime: RuntimeSpec) -> list[Listing]:
    """Returns a Listing per fixture. Warns about lines in the file `expect` that match nothing."""
    read = functools.cache(lambda spec: read_known_failures(expect, Scope(fixtures, [spec])))
    for warning in read(runtime).warnings:
        warnings.warn(sentence(warning), pytest.PytestWarning, stacklevel=1)
    return [Listing(folder, name, runtime, read) for name, folder in fixtures.items()]


def parametrize(metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
    """Parametrises a test with the marker's fixtures. An error becomes one failing test."""
    if _ARGUMENT not in metafunc.fixturenames:
        return
    try:
        parameters = _find(metafunc.definition.path.parent, marker)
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
    spec = find_runtime(os.fspath(importer)) if isinstance(importer, str | Path) else None
    try:
        model = find_stored_model(fixture.path, fetch=False)
    except ModelUnavailableError as error:
        pytest.skip(f"{name}: {error}")
    if spec and spec.claims.are_limited and (outside := outside_claims(model, spec.claims, trust)):
        pytest.skip(f"{name}: {spec.name} does not claim {listed(outside)}.")
    if spec and spec.plain_name and isinstance(listing, Listing):
        listing.runtime = spec if listing.runtime == _DEFAULT_RUNTIME else listing.runtime
    backend = _backend(load_runtime(spec) if spec else importer, timeout, raised)
    options = {"lift": lift, "trust": trust, "dynamic": dynamic, "all_ops": all_ops}
    options["all_wrong_ops"] = isinstance(listing, Listing) and listing.known.names_ops
    result = replay_here(name, fixture.path, backend, model.download, **options)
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
    found = as_backend(importer)
    if isinstance(found, CommandBackend):
        return replace(found, timeout=timeout)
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

    return replace(found, run=watched)


def _find(home: Path, marker: pytest.Mark) -> list[object]:
    """Returns a pytest parameter for each fixture under the marker's folder."""
    arguments = dict(zip(["folder"], marker.args, strict=False)) | dict(marker.kwargs)
    runtime = str(arguments.pop("runtime", _DEFAULT_RUNTIME.name))
    are_paths = all(isinstance(path, str | os.PathLike) for path in arguments.values())
    if len(marker.args) > 1 or set(arguments) - {"expect"} != {"folder"} or not are_paths:
        raise UsageError(f"the marker takes one folder and an optional `expect=FILE`. {_USAGE}")
    root = home / arguments["folder"]
    check_exists(root, UsageError)
    if not (root.is_dir() and (fixtures := NamedFixtures.under(root))):
        raise UsageError(f"{shown(root)} holds no fixtures. Make some with `persistor generate`.")
    is_file = is_importer_file(runtime)
    spec = find_runtime(str(home / runtime)) if is_file else RuntimeSpec(runtime_name(runtime))
    found = listings(fixtures, home / arguments["expect"] if "expect" in arguments else None, spec)
    paths = (fixtures.path_from_root(one.name) for one in found)
    ids = (root.resolve().name if path == "." else path for path in paths)
    return [pytest.param(one, id=path) for one, path in zip(found, ids, strict=True)]


def _load(folder: Path) -> Fixture:
    with open_stored(folder) as stored:
        check_undamaged(shown(folder), stored.damage())
        if stored.record or not (folder / GRAPH_FILE).is_file():
            return Fixture.copy_of(stored.load())
    # A published `dtypes` file may be wrong or missing, so TensorFlow reads them from the graph.
    from persistor.models.replayable import load_replayable

    return Fixture.copy_of(load_replayable(StoredModel(folder), trust=True).fixture)
