"""Holds a test's own arrays against those that an earlier run stored. Needs no TensorFlow."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from persistor.atomic import recover
from persistor.compare import Tolerance, failure_text
from persistor.compare.verdicts import refuse_misfits
from persistor.compare.weakness import weaknesses
from persistor.errors import FixtureError, InputError, listed
from persistor.files import shown
from persistor.fixtures.environment import current_environment, environment_changes
from persistor.fixtures.fixture import Fixture, compare_to_fixture, input_tolerance
from persistor.fixtures.record import DamagedRecordError, Record
from persistor.fixtures.store import Store
from persistor.fixtures.stored import StoredFixture, damage_text, open_stored
from persistor.goldens.provenance import Findings, make_provenance
from persistor.results import Result, Status
from persistor.tensors import as_array, plain_name


def check_arrays(store: Store, name: str, new: Fixture, *, update: bool) -> Result:
    """A result named after the golden's folder. A golden that is missing is made."""
    folder = store.folder(name)
    if not folder.exists():
        recover(store.root)
    if store.is_foreign(name):
        raise FixtureError(f"{shown(folder)} holds no fixture.json of persistor's. Move it.")
    try:
        with open_stored(folder) as stored:
            record = stored.record
            faults = _faults(stored, record, new) if record else []
    except DamagedRecordError as error:
        record, faults = None, [str(error)]
    if record is None and not faults:
        _put(store, name, new)
        made = f"There was no golden, so {shown(folder)} was made."
        lines = [made, *weaknesses(new.predictions, new.tolerances.__getitem__)]
        return Result(shown(folder), Status.CREATED, "\n".join(lines))
    tolerances = {t.name: t.tolerance for t in record.tensors if t.tolerance} if record else {}
    if update and (faults or tolerances != new.tolerances):
        _put(store, name, new)
        return Result(shown(folder), Status.UPDATED)
    return Result(shown(folder), Status.FAILED if faults else Status.PASSED, "\n".join(faults))


def _put(store: Store, name: str, new: Fixture) -> None:
    store.put(name, new, make_provenance({}, Findings()))
    store.protect_line_ends()


def _faults(stored: StoredFixture, record: Record, new: Fixture) -> list[str]:
    try:
        old = stored.load()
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
    if damage := stored.damage():
        faults.append(f"{damage_text('the golden', damage)}.")
    return faults


def fixture_of(outputs: object, inputs: object, tolerance: Tolerance) -> Fixture:
    predictions = _arrays(outputs, "output")
    if not predictions:
        raise InputError("there are no outputs to check. Give an array, or arrays by name.")
    fed = {} if inputs is None else _arrays(inputs, "input")
    refuse_misfits(predictions, lambda _: tolerance)
    return Fixture(fed, predictions, tolerances=dict.fromkeys(predictions, tolerance))


def _arrays(given: object, sole_name: str) -> dict[str, np.ndarray]:
    named = given if isinstance(given, Mapping) else {sole_name: given}
    arrays = {plain_name(str(name)): as_array(value, str(name)) for name, value in named.items()}
    if len(arrays) < len(named):
        raise InputError(f"two of {listed(map(repr, named))} name the same tensor. Rename one.")
    return arrays
