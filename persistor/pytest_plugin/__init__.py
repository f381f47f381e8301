"""The pytest plugin: a test for each fixture under a folder, and the `golden` fixture.

pytest loads this module in every suite. So it imports nothing heavy until a test asks for it, and
a suite's own fixture or option of the same name takes precedence.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import pluggy

    from persistor.api import Fixture
    from persistor.pytest_plugin.golden import GoldenChecks

__all__ = ["persistor_fixture", "persistor_golden", "persistor_replay"]

_UPDATE = "--golden-update"
_UPDATED, _FOLDED = "golden updated", "persistor folded"
_goldens_in_use: dict[pytest.Item, GoldenChecks] = {}


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    parser: pytest.Parser, args: list[str]
) -> Generator[None, object, None]:
    # pytest stops if an option is added twice. So this waits for the conftest files, and adds the
    # option only if it is wanted. The parser reads any @file in the arguments.
    yield
    known, unknown = parser.parse_known_and_unknown_args(args)
    if _UPDATE in unknown or (known.help and _is_free(parser, _UPDATE)):
        summary = "store the new values of each `golden` check that would fail"
        parser.getgroup("persistor").addoption(_UPDATE, action="store_true", help=summary)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "persistor_fixtures(folder, *, expect=None, runtime='pytest'): run the test once for each "
        "fixture under the folder, through `persistor_fixture` or `persistor_replay`.",
    )
    if not hasattr(config, "workerinput"):  # Under xdist, only the controller sees every test.
        config.pluginmanager.register(_SessionSummary(), "persistor-summary")
    if not any(map(_defines_golden, config.pluginmanager.get_plugins())):
        config.pluginmanager.register(_ShortName(), "persistor-golden")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("persistor_fixtures"):
        from persistor.pytest_plugin.fixtures import parametrize

        parametrize(metafunc, marker)


@pytest.fixture
def persistor_fixture(request: pytest.FixtureRequest) -> Fixture:
    """Provides each fixture under the folder in `@pytest.mark.persistor_fixtures(folder)`."""
    from persistor.pytest_plugin.fixtures import open_fixture

    return open_fixture(getattr(request, "param", None))


@pytest.fixture
def persistor_replay(
    request: pytest.FixtureRequest, persistor_fixture: Fixture
) -> Callable[..., None]:
    """Provides a function that runs the fixture on a runtime and fails the test on a mismatch."""
    from persistor.pytest_plugin.fixtures import replay

    def note_folded(is_folded: bool) -> None:
        request.node.user_properties.append((_FOLDED, is_folded))

    return functools.partial(replay, _listing(request.node), persistor_fixture, note_folded)


@pytest.hookimpl(hookwrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, pluggy.Result[object], None]:
    outcome = yield
    if pyfuncitem.get_closest_marker("persistor_fixtures"):
        from persistor.pytest_plugin.fixtures import Listing

        if isinstance(listing := _listing(pyfuncitem), Listing):
            listing.settle(pyfuncitem, outcome.excinfo[1] if outcome.excinfo else None)


@pytest.fixture
def persistor_golden(request: pytest.FixtureRequest) -> Iterator[GoldenChecks]:
    """Provides an object whose `check(outputs)` compares arrays with the test's stored goldens."""
    from persistor.pytest_plugin.golden import golden_for

    update = request.config.getoption(_UPDATE, False) is True
    golden = _goldens_in_use[request.node] = golden_for(request.node, update)
    yield golden
    del _goldens_in_use[request.node]
    request.node.user_properties += [(_UPDATED, folder) for folder in golden.updated]
    golden.fail_if_created()


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    # This fails only after the test's body, so that one run creates all of its goldens.
    if item in _goldens_in_use:
        _goldens_in_use[item].fail_if_created()


class _SessionSummary:
    """Prints the updated goldens. Fails the run if a runtime only returned precomputed values."""

    def __init__(self) -> None:
        self._updated: set[str] = set()
        self._only_folded: dict[str, bool] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        function = report.nodeid.partition("[")[0]
        for key, value in report.user_properties:
            if key == _UPDATED:
                self._updated.add(str(value))
            elif key == _FOLDED:
                self._only_folded[function] = self._only_folded.get(function, True) and bool(value)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if any(self._only_folded.values()) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for folder in sorted(self._updated):
            terminalreporter.write_line(f"{_UPDATED}: {folder}")
        for function in sorted(name for name, only in self._only_folded.items() if only):
            terminalreporter.write_line(
                f"ERROR {function}: the importer computed nothing: every passing fixture was "
                "constant-folded. Pass lift=True to persistor_replay, or add fixtures with inputs.",
                red=True,
            )


class _ShortName:
    @pytest.fixture
    def golden(self, persistor_golden: GoldenChecks) -> GoldenChecks:
        """`golden.check(outputs)` compares arrays with those stored beside the test file."""
        return persistor_golden


def _listing(item: pytest.Item) -> object:
    """Returns the parameter that the `persistor_fixtures` marker gave the test, or None."""
    return item.callspec.params.get("persistor_fixture") if hasattr(item, "callspec") else None


def _is_free(parser: pytest.Parser, option: str) -> bool:
    """Whether no conftest or other plugin has added this option."""
    try:
        return option in parser.parse_known_and_unknown_args([option])[1]
    except pytest.UsageError:
        return False


def _defines_golden(plugin: object) -> bool:
    """Whether `plugin` defines a pytest fixture called `golden`. conftest files do not count."""
    if (
        not isinstance(plugin, ModuleType)
        or Path(vars(plugin).get("__file__") or "").stem == "conftest"
    ):
        return False
    fixtures = (v for v in vars(plugin).values() if type(v).__module__ == "_pytest.fixtures")
    return "golden" in vars(plugin) or any(getattr(f, "name", "") == "golden" for f in fixtures)
