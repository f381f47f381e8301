"""Keeps a golden's values, and brings its record up to date. Needs no TensorFlow."""

from dataclasses import replace

from persistor.compare.weakness import weaknesses
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Record
from persistor.fixtures.store import Store
from persistor.fixtures.stored import StoredFixture
from persistor.goldens.digests import Sources
from persistor.goldens.staleness import Assessment, Freshness, stored_warnings
from persistor.manifest.recipe import Recipe
from persistor.results import Result, Status


def keep(
    recipe: Recipe, sources: Sources, assessment: Assessment, store: Store, add_hashes: bool = False
) -> Result:
    """Leaves the stored values as they are. A changed tolerance rewrites fixture.json alone.

    So does `add_hashes`, for a record that lacks those of the files that the model reaches.
    """
    assert assessment.record is not None
    record, changes = assessment.record, []
    if assessment.freshness is Freshness.OTHER_TOLERANCE:
        record = _with_tolerances(record, recipe, store)
        changes.append("the tolerance changed")
    if add_hashes and record.provenance.sources != sources.digests:
        record = replace(record, provenance=replace(record.provenance, sources=sources.digests))
        changes.append("the files that the model reaches are now hashed too")
    result = Result(recipe.name, Status.UNCHANGED)
    if changes:
        store.put_record(recipe.name, record, replaces=assessment.record)
        result = Result(recipe.name, Status.UPDATED, "; ".join([*changes, "the values stay."]))
    warnings = stored_warnings(record, sources)
    return replace(result, warnings=warnings, repairs=record.provenance.repairs)


def _with_tolerances(record: Record, recipe: Recipe, store: Store) -> Record:
    spellings = record.provenance.output_names
    tensors = tuple(
        replace(tensor, tolerance=tensor.tolerance and recipe.tolerance_for(tensor.name, spellings))
        for tensor in record.tensors
    )
    predictions = (
        StoredFixture(store.folder(recipe.name), record).load([Role.PREDICTION]).predictions
    )
    found = weaknesses(
        recipe.held_to_be_strong(predictions, spellings),
        lambda name: recipe.tolerance_for(name, spellings),
    )
    return replace(record, provenance=replace(record.provenance, weaknesses=found), tensors=tensors)
