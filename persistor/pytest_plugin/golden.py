"""The `golden` fixture of the pytest plugin."""

import hashlib
import re

import pytest

from persistor.compare import Tolerance, ToleranceOverride
from persistor.errors import MismatchError, UsageError
from persistor.fixtures.store import Store
from persistor.jobs.check_arrays import check_arrays, fixture_of
from persistor.results import Status

_UNSAFE = re.compile(r"[^\w.,=+\[\]-]|\.$", re.ASCII)
_LONGEST_NAME = 100


class GoldenChecks:
    """Compares a test's arrays with those that an earlier run stored."""

    def __init__(self, store: Store, test: str, update: bool) -> None:
        self._store, self._test, self._update = store, test, update
        self._checked: set[str] = set()
        self._created: list[str] = []
        self.updated: list[str] = []

    def check(
        self,
        outputs: object,
        *,
        inputs: object = None,
        name: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        mismatch: float | None = None,
        compare: str | None = None,
        **options: object,
    ) -> None:
        """`outputs` and `inputs` are each an array, or arrays by name.

        `name` tells apart the checks of one test. `options` are the comparison's own, such as
        `axis` and `with_`.
        """
        __tracebackhide__ = True
        key = self._claim(name)
        arguments = {"rtol": rtol, "atol": atol, "mismatch": mismatch, "compare": compare}
        tolerance = ToleranceOverride.of_arguments(arguments | options).over(Tolerance())
        new = fixture_of(outputs, inputs, tolerance)
        result = check_arrays(self._store, key, new, update=self._update)
        if result.status is Status.CREATED:
            self._created.append(result.message)
        elif result.status is Status.UPDATED:
            self.updated.append(result.name)
        elif result.status is Status.FAILED:
            remedy = "If the new values are right, run pytest with --golden-update."
            raise MismatchError(f"{result.name}: {result.message}\n{remedy}")

    def fail_if_created(self) -> None:
        created, self._created = self._created, []
        if created:
            remedy = "Nothing was compared. Look the values over, commit them, and run again."
            pytest.fail("\n".join([*created, remedy]), pytrace=False)

    def _claim(self, name: str | None) -> str:
        key = self._test if name is None else f"{self._test}@{_folder_name(str(name))}"
        if key in self._checked:
            raise UsageError(f"'{key}' is checked twice. Give each check a name= of its own.")
        self._checked.add(key)
        return key


def golden_for(item: pytest.Item, update: bool) -> GoldenChecks:
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    test = _folder_name(".".join([*classes, item.name]))
    return GoldenChecks(Store(item.path.with_suffix(".golden")), test, update)


def _folder_name(name: str) -> str:
    """A name that is safe for a folder, with a digest where it had to be changed."""
    safe = _UNSAFE.sub("_", name[:_LONGEST_NAME])
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]
    return name if safe == name else f"{safe}~{digest}"
