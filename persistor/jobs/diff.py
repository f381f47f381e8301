"""`persistor diff`: compares two folders of fixtures, or one folder with a git revision.

It does not load TensorFlow.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from persistor.errors import FixtureError, PersistorError, describe
from persistor.files import shown
from persistor.fixtures.causes import Damaged
from persistor.fixtures.record import Provenance
from persistor.fixtures.revisions import Revision
from persistor.fixtures.stored import StoredFixture, open_stored
from persistor.goldens.causes import Note, Noted, OnlyOneSide
from persistor.goldens.diff import Golden, GoldenDiff
from persistor.jobs import JobOptions
from persistor.results import Cause, Result, ResultKey, Results, Status


def diff(
    old: Mapping[str, Path],
    new: Mapping[str, Path],
    options: JobOptions,
    revision: Revision | None = None,
) -> Results:
    """Compares each fixture in `new` with the one of that name in `old`, using `old`'s tolerances.

    If `old` comes from a git `revision`, changes within tolerance are reported too.
    """
    for name in sorted({*old, *new}):
        key, started = ResultKey(name), time.perf_counter()
        if name not in old or name not in new:
            side = OnlyOneSide(name in new, revision.name if revision else None)
            yield key.result(Status.FAILED, side)
            continue
        try:
            with open_stored(old[name]) as first, open_stored(new[name]) as second:
                result = _compare(key, first, second, options, revision)
        except (PersistorError, OSError) as error:
            result = key.error(FixtureError(_git_paths(describe(error), revision)))
        yield replace(result, seconds=time.perf_counter() - started)


def _compare(
    key: ResultKey,
    first: StoredFixture,
    second: StoredFixture,
    options: JobOptions,
    revision: Revision | None,
) -> Result:
    old, new = (
        Golden(side.load(), side.record.provenance if side.record else Provenance())
        for side in (first, second)
    )
    if not old.fixture.predictions and not new.fixture.predictions:
        raise FixtureError("neither fixture holds a prediction, so there is nothing to compare.")
    found = GoldenDiff(old, new, options.tolerance, options.evidence, uses_old_tolerances=True)
    damage = [
        Damaged(tuple(faults), _git_paths(shown(side.folder), revision))
        for side in (first, second)
        if (faults := side.damage())
    ]
    # Another script's fixture has no record, and so no tolerances of its own.
    tolerances = found.tolerance_changes() if second.record or revision else []
    weakenings: list[Cause] = [change for change in tolerances if change.is_weaker]
    weakenings += found.newly_allowed_weak()
    if revision and first.record and not second.record:
        weakenings.append(Noted(Note.RECORD_REMOVED))
    runs = found.run_changes()
    # The runs that `generate` adds to a golden of an earlier release are no change, unless they
    # are from another model or other inputs.
    has_other_runs = bool(runs) and (found.changes.is_stale or not found.is_upgrade)
    has_changed = found.failures or weakenings or has_other_runs
    status = Status.FAILED if has_changed else Status.PASSED
    if damage and not found.failures:
        status = Status.ERROR
    if revision:
        stricter = [change for change in tolerances if not change.is_weaker]
        tensors, causes = found.movement, (*found.movement_summary(), *stricter)
    else:
        tensors, causes = found.tensors, found.failure_causes(found.failures)
    changes = (
        found.changes if found.changes and (found.failures or has_other_runs or revision) else None
    )
    return Result(
        key.name,
        status,
        causes=(*causes, *runs, *weakenings, *damage)
        or ((Noted(Note.SAME_VALUES),) if changes else ()),
        root_cause=changes,
        warnings=tuple(dict.fromkeys([*first.warnings(), *second.warnings()])),
        tensors=tensors,
    )


def _git_paths(text: str, revision: Revision | None) -> str:
    return revision.git_paths(text) if revision else text
