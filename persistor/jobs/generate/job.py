"""Makes the manifest's fixtures, like make: only those that are out of date."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from persistor.atomic import recover
from persistor.compare.weakness import weaknesses
from persistor.errors import FixtureError, PersistorError, describe
from persistor.files import Stamp, file_stamp, shown
from persistor.fixtures.layout import RECORD_FILE, Role
from persistor.fixtures.record import Record, read_record
from persistor.fixtures.store import Store
from persistor.fixtures.stored import find_fixtures, stored_tensors
from persistor.goldens.digests import SourceFinder, Sources
from persistor.goldens.staleness import Standing, State, assess, could_not_start, stored_warnings
from persistor.jobs.options import JobOptions
from persistor.manifest.recipe import Recipe
from persistor.results import Result, Status
from persistor.workers.running import Results, run_tasks
from persistor.workers.tasks import Task

_STORED = (Status.CREATED, Status.UPDATED, Status.UNCHANGED)
_PRUNED = "pruned, since the manifest no longer names it."


@dataclass(frozen=True)
class Permissions:
    force: bool = False
    accept: bool = False
    overwrite: bool = False


class Generation:
    """One run of `generate`. It can tell afterwards what an interrupted run had already stored."""

    def __init__(self, store: Store, options: JobOptions, permissions: Permissions) -> None:
        self._store, self._options, self._permissions = store, options, permissions
        self._finder = SourceFinder(options.fetch)
        self._records_before: dict[str, Stamp | None] = {}

    def run(self, recipes: Sequence[Recipe], prune: Sequence[str] = ()) -> Results:
        store = self._store
        recover(store.root)
        # First, since a renamed entry's folder may lie inside the old one's.
        yield from map(self._prune, prune)
        has_golden = False
        try:
            steps = map(self._step, recipes)
            with contextlib.closing(run_tasks(steps, self._options.execution)) as results:
                for result in results:
                    has_golden |= result.status in _STORED
                    yield result
        finally:
            recover(store.root)
            if has_golden or any(self._record_stamp(name) for name in self._rewritten()):
                store.protect_line_ends()

    def unreported(self) -> Iterator[Result]:
        """A result for each golden that has been rewritten, whether or not its worker said so."""
        for name in self._rewritten():
            if self._record_stamp(name) is None:
                yield Result(name, Status.UPDATED, _PRUNED)
            else:
                status = Status.UPDATED if self._records_before[name] else Status.CREATED
                yield Result(name, status, "stored just before the run was interrupted.")

    def _rewritten(self) -> Iterator[str]:
        before = self._records_before
        return (name for name in before if self._record_stamp(name) != before[name])

    def _record_stamp(self, name: str) -> Stamp | None:
        return file_stamp(self._store.root / name / RECORD_FILE)

    def _prune(self, name: str) -> Result:
        self._records_before[name] = self._record_stamp(name)
        try:
            self._store.remove(name)
        except (PersistorError, OSError) as error:
            return Result(name, Status.ERROR, f"cannot prune it: {describe(error)}")
        return Result(name, Status.UPDATED, _PRUNED)

    def _step(self, recipe: Recipe) -> Task | Result:
        store, allowed = self._store, self._permissions
        try:
            sources = self._finder.find(recipe)
            standing = assess(recipe, sources, store)
            if standing.state is State.FOREIGN and not allowed.overwrite:
                raise FixtureError(
                    f"{shown(store.folder(recipe.name))} holds files that persistor did not write. "
                    "Pass --overwrite to replace the fixture there, or rename the entry."
                )
            if standing.state is not State.CURRENT or allowed.force:
                self._records_before[recipe.name] = self._record_stamp(recipe.name)
            if standing.record and standing.state is not State.STALE and not allowed.force:
                return keep(recipe, sources, standing, store)
        except (PersistorError, OSError) as error:
            return could_not_start(recipe, error)
        arguments = (recipe, sources, standing, store, self._options, allowed.accept)
        function = "persistor.jobs.generate.worker:generate_one"
        return Task(recipe.name, function, arguments, recipe.place())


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


def keep(
    recipe: Recipe, sources: Sources, standing: Standing, store: Store, add_hashes: bool = False
) -> Result:
    """Leaves the stored values as they are. A changed tolerance rewrites fixture.json alone.

    So does `add_hashes`, for a record that lacks those of the files that the model reaches.
    """
    assert standing.record is not None
    record, changes = standing.record, []
    if standing.state is State.OTHER_TOLERANCE:
        record = _with_tolerances(record, recipe, store)
        changes.append("the tolerance changed")
    if add_hashes and record.provenance.sources != sources.digests:
        record = replace(record, provenance=replace(record.provenance, sources=sources.digests))
        changes.append("the files that the model reaches are now hashed too")
    result = Result(recipe.name, Status.UNCHANGED)
    if changes:
        store.put_record(recipe.name, record, replaces=standing.record)
        result = Result(recipe.name, Status.UPDATED, "; ".join([*changes, "the values stay."]))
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
