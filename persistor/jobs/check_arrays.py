"""Compares a test's own arrays with those that an earlier run stored, for the pytest plugin.

It does not load TensorFlow.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from persistor.atomic import recover
from persistor.compare import Tolerance, failures, weak_goldens
from persistor.compare.verdicts import check_tolerances
from persistor.errors import FixtureError, InputError, listed
from persistor.files import shown
from persistor.fixtures.causes import Damaged
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.record import DamagedRecordError, Provenance, current_environment
from persistor.fixtures.store import Store
from persistor.fixtures.stored import StoredFixture, open_stored
from persistor.goldens.causes import GoldenCreated, InputsDiffer
from persistor.goldens.diff import Golden, GoldenDiff
from persistor.goldens.weakness import check_not_all_nan
from persistor.results import Raised, Result, ResultKey, Status
from persistor.tensors import as_array, plain_name

_NAN_PERMISSION = "assert that in the test itself"


def check_arrays(store: Store, name: str, fixture: FixtureData, *, update: bool) -> Result:
    """Compares `fixture` with the stored golden `name`, or creates that golden if it is missing."""
    folder = store.folder(name)
    if not folder.exists():
        recover(store.root)
    store.check_writable(name)
    key, new = (
        ResultKey(shown(folder)),
        Golden(fixture, Provenance(environment=current_environment({}))),
    )
    try:
        with open_stored(folder) as stored:
            record = stored.record
            result = _compare(key, stored, record.provenance, new) if record else None
    except DamagedRecordError as error:
        record, result = None, key.result(Status.FAILED, Raised.of(error))
    weak = weak_goldens(fixture.predictions, fixture.tolerances.__getitem__)
    if result is None:
        check_not_all_nan(weak, _NAN_PERMISSION)
        store.put(name, fixture, new.provenance)
        return key.result(Status.CREATED, GoldenCreated(key.name), *weak)
    tolerances = {t.name: t.tolerance for t in record.tensors if t.tolerance} if record else {}
    if update and (result.status is Status.FAILED or tolerances != fixture.tolerances):
        check_not_all_nan(weak, _NAN_PERMISSION)
        store.put(name, fixture, new.provenance)
        return key.result(Status.UPDATED)
    return result


def _compare(key: ResultKey, stored: StoredFixture, then: Provenance, new: Golden) -> Result:
    try:
        old = Golden(stored.load(), then)
    except FixtureError as error:
        return key.result(Status.FAILED, Raised.of(error))
    # The call's tolerance applies to every stored output, so tightening it needs no update.
    tolerance = next(iter(new.fixture.tolerances.values()))
    tolerances = dict.fromkeys([*old.fixture.predictions, *new.fixture.predictions], tolerance)
    diff = GoldenDiff(old, replace(new, fixture=replace(new.fixture, tolerances=tolerances)))
    inputs = tuple(t for t in diff.failures if t.name not in tolerances)
    causes = [
        *failures([t for t in diff.failures if t.name in tolerances]),
        *([InputsDiffer(inputs)] if inputs else []),
        *diff.run_changes(),  # The arrays are one run, so they cannot confirm a golden of several.
        *([Damaged(tuple(damage), "the golden")] if (damage := stored.damage()) else []),
    ]
    result = key.result(Status.FAILED if causes else Status.PASSED, *causes)
    return replace(result, root_cause=diff.changes if diff.failures and diff.changes else None)


def fixture_of(outputs: object, inputs: object, tolerance: Tolerance) -> FixtureData:
    """Makes a fixture from a test's outputs and inputs. Each is one array, or arrays by name."""
    predictions = _arrays(outputs, "output")
    if not predictions:
        raise InputError(
            "there are no outputs to check. Pass an array, or a dict of arrays, to `golden.check`."
        )
    fed = {} if inputs is None else _arrays(inputs, "input")
    check_tolerances(predictions, lambda _: tolerance)
    return FixtureData(fed, predictions, tolerances=dict.fromkeys(predictions, tolerance))


def _arrays(given: object, sole_name: str) -> dict[str, np.ndarray]:
    named = given if isinstance(given, Mapping) else {sole_name: given}
    arrays = {plain_name(str(name)): as_array(value, str(name)) for name, value in named.items()}
    if len(arrays) < len(named):
        raise InputError(
            f"two of {listed(map(repr, named))} name the same tensor, but each output needs its "
            "own key. Rename one."
        )
    return arrays
