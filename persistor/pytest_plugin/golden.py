"""The `golden` fixture of the pytest plugin."""

import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import pytest

from persistor.api import ComparisonOptions
from persistor.compare import Tolerance, ToleranceOverride
from persistor.errors import MismatchError, UsageError
from persistor.fixtures.record import PYTHON
from persistor.fixtures.store import Store
from persistor.jobs.check_arrays import check_arrays, fixture_of
from persistor.reports.wording import message
from persistor.results import Status

_UNSAFE = re.compile(r"[^\w.,=+\[\]-]|\.$", re.ASCII)
_LONGEST_NAME = 100
_CREATED = pytest.StashKey[list[str]]()


class GoldenChecks:
    def __init__(self, store: Store, test: str, update: bool) -> None:
        self._store, self._test, self._update = store, test, update
        self._checked: set[str] = set()
        self.created: list[str] = []
        """A message for each golden that this test has had to create."""
        self._has_failed = False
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
        **options: Unpack[ComparisonOptions],
    ) -> None:
        """Compares `outputs` and any `inputs`, each an array or arrays by name, with the golden.

        `name` separates several checks in one test. The other keywords set the tolerance.
        """
        __tracebackhide__ = True
        key = self._claim(name)
        arguments = {"rtol": rtol, "atol": atol, "mismatch": mismatch, "compare": compare}
        tolerance = ToleranceOverride.of_arguments({**arguments, **options}).over(Tolerance())
        new = fixture_of(outputs, inputs, tolerance)
        result = check_arrays(self._store, key, new, update=self._update)
        if result.status is Status.CREATED:
            self.created.append(message(result))
        elif result.status is Status.UPDATED:
            self.updated.append(result.name)
        elif result.status is Status.FAILED:
            remedy = "If the new values are right, run pytest with --golden-update."
            raise MismatchError(f"{result.name}: {message(result)}\n{remedy}")

    def fail_if_created(self) -> None:
        """Fails the test if it, or an earlier attempt at it, created a golden. It raises once."""
        if self.created and not self._has_failed:
            self._has_failed = True
            remedy = "Nothing was compared. Review and commit the new goldens, and run again."
            pytest.fail("\n".join([*self.created, remedy]), pytrace=False)

    def _claim(self, name: str | None) -> str:
        key = _golden_name(self._store.root, [self._test, *([] if name is None else [str(name)])])
        if key in self._checked:
            raise UsageError(f"'{key}' is checked twice. Pass a different `name=` to each check.")
        self._checked.add(key)
        return key


def golden_for(item: pytest.Item, update: bool) -> GoldenChecks:
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    test = ".".join([*classes, item.name])
    checks = GoldenChecks(Store(item.path.with_suffix(".golden"), PYTHON), test, update)
    # The list stays with the item, so that a plugin that runs a failed test again cannot make it
    # pass by comparing with the golden of the first attempt.
    checks.created = item.stash.setdefault(_CREATED, [])
    return checks


def _golden_name(root: Path, parts: Sequence[str]) -> str:
    """Returns a golden's folder name. `parts` has the test's id and any name given to `check`.

    macOS and Windows ignore case, so a hash is appended to a part with capital letters. An existing
    folder from before version 0.2 has no hash, and is still used.
    """
    plain = "@".join(_folder_name(part, with_digest=False) for part in parts)
    spellings = _existing_folders(root).get(plain.lower(), [])
    if plain in spellings:
        return plain
    is_taken = bool(spellings) and plain == plain.lower()
    return "@".join(_folder_name(p, with_digest=is_taken or p != p.lower()) for p in parts)


@functools.cache
def _existing_folders(root: Path) -> dict[str, list[str]]:
    """Returns the names in `root`, grouped by lower-case form. The first result is cached."""
    names: dict[str, list[str]] = {}
    for path in root.glob("*"):
        names.setdefault(path.name.lower(), []).append(path.name)
    return names


def _folder_name(name: str, with_digest: bool) -> str:
    """Returns `name` as a valid folder name. Appends a hash if it changed, or `with_digest`."""
    safe = _UNSAFE.sub("_", name[:_LONGEST_NAME])
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]
    return f"{safe}~{digest}" if with_digest or safe != name else name
