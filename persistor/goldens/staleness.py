"""How an entry stands to its stored golden, found without TensorFlow."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from persistor.downloads.cache import NotDownloadedError
from persistor.errors import PersistorError, describe, listed
from persistor.fixtures.record import DamagedRecordError, Record
from persistor.fixtures.store import Store
from persistor.fixtures.stored import open_stored
from persistor.goldens.digests import REACHED, Sources
from persistor.manifest.description import describe_recipe
from persistor.manifest.recipe import Recipe
from persistor.results import Result, Status


class Freshness(StrEnum):
    MISSING = "missing"
    FOREIGN = "foreign"
    STALE = "stale"
    OTHER_TOLERANCE = "other tolerance"
    CURRENT = "up to date"


@dataclass(frozen=True)
class Assessment:
    freshness: Freshness
    record: Record | None = None
    changes: tuple[str, ...] = ()
    """In the entry, the model and the input files."""
    damage: tuple[str, ...] = ()
    """In the stored files."""

    def cause(self) -> str:
        stored = (
            [f"the stored golden was damaged ({listed(self.damage, 3)})"] if self.damage else []
        )
        return "; ".join([*self.changes, *stored])


def assess(recipe: Recipe, sources: Sources, store: Store) -> Assessment:
    try:
        with open_stored(store.folder(recipe.name)) as stored:
            record, faults = stored.record, stored.damage()
    except DamagedRecordError as error:
        return Assessment(Freshness.STALE, damage=(str(error).rstrip("."),))
    if record is None:
        return Assessment(Freshness.FOREIGN if store.is_foreign(recipe.name) else Freshness.MISSING)
    changes = [
        *recipe_changes(record.provenance.recipe, describe_recipe(recipe)),
        *source_changes(record.provenance.sources, sources.digests),
    ]
    tolerances = [
        (tensor.tolerance, recipe.tolerance_for(tensor.name, record.provenance.output_names))
        for tensor in record.tensors
        if tensor.tolerance
    ]
    # Values that nobody was to compare were never tried for randomness.
    if any(then.reads_values != now.reads_values for then, now in tolerances):
        changes.append("the entry's compare changed")
    if changes or faults:
        return Assessment(Freshness.STALE, record, tuple(changes), tuple(faults))
    is_same = all(then == now for then, now in tolerances)
    return Assessment(Freshness.CURRENT if is_same else Freshness.OTHER_TOLERANCE, record)


def recipe_changes(then: Mapping[str, Any] | None, now: Mapping[str, Any]) -> list[str]:
    if then is None:
        return ["the golden was made from Python, not from this entry"]
    # By their spelling, since 1, 1.0 and true are equal in Python and not to a builder.
    keys = [key for key in {**then, **now} if repr(then.get(key)) != repr(now.get(key))]
    return [f"the entry's {', '.join(keys)} changed"] if keys else []


def source_changes(
    then: Mapping[str, Mapping[str, str]], now: Mapping[str, Mapping[str, str]]
) -> list[str]:
    changes = []
    for kind, what in (("model", "the model"), ("inputs", "an input file")):
        old, new = dict(then.get(kind, {})), dict(now.get(kind, {}))
        # A record of the first release lacks these, and must not go stale for that.
        if kind == "model" and REACHED in then:
            old, new = old | dict(then[REACHED]), new | dict(now.get(REACHED, {}))
        files = [file for file in {**old, **new} if old.get(file) != new.get(file)]
        if files:
            changes.append(f"{what} changed ({listed(files, 3)})")
    return changes


def stored_warnings(record: Record, sources: Sources) -> tuple[str, ...]:
    """A golden's warnings hold for as long as it is up to date."""
    download = sources.download.warnings if sources.download else ()
    return (*download, *record.provenance.warnings, *record.provenance.weaknesses)


def could_not_start(recipe: Recipe, error: PersistorError | OSError) -> Result:
    if isinstance(error, NotDownloadedError):
        return Result(recipe.name, Status.SKIPPED, str(error))
    return Result(recipe.name, Status.ERROR, f"{recipe.place()}: {recipe.name}: {describe(error)}")
