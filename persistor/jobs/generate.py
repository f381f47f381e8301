"""Makes the manifest's fixtures, like make: only those that are out of date."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from persistor.compare.weakness import weaknesses
from persistor.errors import FixtureError, PersistorError, describe
from persistor.files import shown
from persistor.fixtures.atomic import recover
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Record, read_record
from persistor.fixtures.store import Store
from persistor.fixtures.stored import find_fixtures, stored_tensors
from persistor.jobs.options import JobOptions
from persistor.jobs.pool.running import Results, run_tasks
from persistor.jobs.pool.tasks import Task
from persistor.jobs.sources import SourceFinder, Sources
from persistor.jobs.state import Standing, State, assess, could_not_start, stored_warnings
from persistor.manifest.recipe import Recipe
from persistor.results import Result, Status


@dataclass(frozen=True)
class Permissions:
    force: bool = False
    accept: bool = False
    overwrite: bool = False


def generate(
    recipes: Sequence[Recipe],
    store: Store,
    options: JobOptions,
    permissions: Permissions,
    prune: Sequence[str] = (),
) -> Results:
    recover(store.root)
    # First, since a renamed entry's folder may lie inside the old one's.
    yield from (_prune(name, store) for name in prune)
    finder = SourceFinder(options.fetch)
    steps = (_step(recipe, finder, store, options, permissions) for recipe in recipes)
    has_golden = False
    try:
        with contextlib.closing(run_tasks(steps, options.execution)) as results:
            for result in results:
                has_golden |= result.status in (Status.CREATED, Status.UPDATED, Status.UNCHANGED)
                yield result
    finally:
        recover(store.root)
        if has_golden:
            store.protect_line_ends()


def orphans(recipes: Sequence[Recipe], store: Store) -> Iterator[str]:
    """The fixtures that `generate` wrote here, and that the manifest no longer names."""
    names = {recipe.name for recipe in recipes}
    for folder in find_fixtures(store.root):
        name = folder.relative_to(store.root).as_posix()
        try:
            record = None if name in names else read_record(folder)
        except FixtureError:
            continue
        # A copy under another name, or a fixture made from Python, is its user's.
        if record and record.provenance.recipe and record.provenance.recipe.get("name") == name:
            yield name


def _prune(name: str, store: Store) -> Result:
    try:
        store.remove(name)
    except (PersistorError, OSError) as error:
        return Result(name, Status.ERROR, f"cannot prune it: {describe(error)}")
    return Result(name, Status.UPDATED, "pruned, since the manifest no longer names it.")


def _step(
    recipe: Recipe, finder: SourceFinder, store: Store, options: JobOptions, allowed: Permissions
) -> Task | Result:
    try:
        sources = finder.find(recipe)
        standing = assess(recipe, sources, store)
        if standing.state is State.FOREIGN and not allowed.overwrite:
            raise FixtureError(
                f"{shown(store.folder(recipe.name))} holds files that persistor did not write. "
                "Pass --overwrite to replace the fixture there, or rename the entry."
            )
        if standing.record and standing.state is not State.STALE and not allowed.force:
            return keep(recipe, sources, standing, store)
    except (PersistorError, OSError) as error:
        return could_not_start(recipe, error)
    arguments = (recipe, sources, standing, store, options, allowed.accept)
    return Task(recipe.name, "persistor.jobs.generate_task:generate_one", arguments, recipe.place())


def keep(recipe: Recipe, sources: Sources, standing: Standing, store: Store) -> Result:
    """Leaves the stored values as they are. A changed tolerance rewrites fixture.json alone."""
    assert standing.record is not None
    record, result = standing.record, Result(recipe.name, Status.UNCHANGED)
    if standing.state is State.OTHER_TOLERANCE:
        record = _with_tolerances(record, recipe, store)
        store.put_record(recipe.name, record, replaces=standing.record)
        result = Result(recipe.name, Status.UPDATED, "the tolerance changed; the values stay.")
    warnings = stored_warnings(record, sources)
    return replace(result, warnings=warnings, repairs=record.provenance.repairs)


def _with_tolerances(record: Record, recipe: Recipe, store: Store) -> Record:
    spellings = record.provenance.output_names
    tensors = tuple(
        replace(tensor, tolerance=tensor.tolerance and recipe.tolerance_for(tensor.name, spellings))
        for tensor in record.tensors
    )
    stored = stored_tensors(store.folder(recipe.name), record)
    predictions = {t.names[0]: t.read() for t in stored if t.role is Role.PREDICTION}
    found = weaknesses(predictions, lambda name: recipe.tolerance_for(name, spellings))
    return Record(replace(record.provenance, weaknesses=found), tensors, record.files)
