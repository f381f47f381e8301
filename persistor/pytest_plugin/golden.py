"""The `golden` fixture of the pytest plugin."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from persistor.atomic import recover
from persistor.compare import Tolerance, ToleranceOverride, failure_text
from persistor.compare.weakness import weaknesses
from persistor.errors import FixtureError, InputError, MismatchError, UsageError, listed
from persistor.files import shown
from persistor.fixtures.environment import current_environment, environment_changes
from persistor.fixtures.fixture import Fixture, compare_to_fixture, input_tolerance
from persistor.fixtures.record import DamagedRecordError, Provenance, Record, read_record
from persistor.fixtures.store import Store
from persistor.fixtures.stored import damage, load_fixture
from persistor.tensors import as_array, plain_name

_UNSAFE = re.compile(r"[^\w.,=+\[\]-]|\.$", re.ASCII)
_LONGEST_NAME = 100


class Golden:
    """Compares a test's arrays with those that an earlier run stored."""

    def __init__(self, store: Store, test: str, update: bool) -> None:
        self._store, self._test, self._update = store, test, update
        self._checked: set[str] = set()
        self._created: list[str] = []
        self.updated: list[str] = []

    def check(
        self,
        outputs: Any,
        *,
        inputs: Any = None,
        name: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        mismatch: float | None = None,
    ) -> None:
        """`outputs` and `inputs` are each an array, or arrays by name.

        `name` tells apart the checks of one test.
        """
        __tracebackhide__ = True
        key = self._claim(name)
        new = _fixture(outputs, inputs, ToleranceOverride(rtol, atol, mismatch).over(Tolerance()))
        folder = self._store.folder(key)
        if not folder.exists():
            recover(self._store.root)
        if self._store.is_foreign(key):
            raise FixtureError(f"{shown(folder)} holds no fixture.json of persistor's. Move it.")
        try:
            record = read_record(folder)
        except DamagedRecordError as error:
            faults, is_current = [str(error)], False
        else:
            if record is None:
                self._create(key, new)
                return
            faults = self._faults(key, record, new)
            stored = {t.name: t.tolerance for t in record.tensors if t.tolerance}
            is_current = not faults and stored == new.tolerances
        if self._update and not is_current:
            self._put(key, new)
            self.updated.append(shown(folder))
        elif faults:
            remedy = "If the new values are right, run pytest with --golden-update."
            raise MismatchError("\n".join([f"{shown(folder)}: {faults[0]}", *faults[1:], remedy]))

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

    def _create(self, key: str, new: Fixture) -> None:
        self._put(key, new)
        self._created.append(f"There was no golden, so {shown(self._store.folder(key))} was made.")
        self._created += weaknesses(new.predictions, new.tolerances.__getitem__)

    def _put(self, key: str, new: Fixture) -> None:
        self._store.put(key, new, Provenance(environment=current_environment({})))
        self._store.protect_line_ends()

    def _faults(self, key: str, record: Record, new: Fixture) -> list[str]:
        folder = self._store.folder(key)
        try:
            old = load_fixture(folder)
        except FixtureError as error:
            return [str(error)]
        # The call's tolerance counts, so that tightening it needs no update.
        tolerances = dict.fromkeys(old.predictions, next(iter(new.tolerances.values())))
        verdicts = compare_to_fixture(replace(old, tolerances=tolerances), new.predictions)
        faults = failure_text(verdicts).splitlines()
        if old.inputs or new.inputs:
            held = dict.fromkeys(old.inputs, input_tolerance(new))
            verdicts = compare_to_fixture(Fixture({}, old.inputs, tolerances=held), new.inputs)
            faults += [f"input {line}" for line in failure_text(verdicts).splitlines()]
        changes = environment_changes(record.provenance.environment, current_environment({}))
        if faults and changes:
            faults.append(f"Since the golden was made: {'; '.join(changes)}.")
        if changed := damage(folder, record):
            faults.append(f"the golden is damaged: {listed(changed, 3)}.")
        return faults


def golden_for(item: pytest.Item, update: bool) -> Golden:
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    test = _folder_name(".".join([*classes, item.name]))
    return Golden(Store(item.path.with_suffix(".golden")), test, update)


def _folder_name(name: str) -> str:
    """Where a name has to be changed, a digest keeps it apart from every other."""
    safe = _UNSAFE.sub("_", name[:_LONGEST_NAME])
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]
    return name if safe == name else f"{safe}~{digest}"


def _fixture(outputs: Any, inputs: Any, tolerance: Tolerance) -> Fixture:
    predictions = _arrays(outputs, "output")
    if not predictions:
        raise InputError("there are no outputs to check. Give an array, or arrays by name.")
    fed = {} if inputs is None else _arrays(inputs, "input")
    return Fixture(fed, predictions, tolerances=dict.fromkeys(predictions, tolerance))


def _arrays(given: Any, sole_name: str) -> dict[str, np.ndarray]:
    named = given if isinstance(given, Mapping) else {sole_name: given}
    arrays = {plain_name(str(name)): as_array(value, str(name)) for name, value in named.items()}
    if len(arrays) < len(named):
        raise InputError(f"two of {listed(map(repr, named))} name the same tensor. Rename one.")
    return arrays
