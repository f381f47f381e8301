"""Makes the manifest's fixtures, like make: only those that are out of date."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from persistor.atomic import recover
from persistor.errors import FixtureError, PersistorError, describe
from persistor.files import Stamp, file_stamp, shown
from persistor.fixtures.folders import find_fixtures
from persistor.fixtures.layout import RECORD_FILE
from persistor.fixtures.record import read_record
from persistor.fixtures.store import Store
from persistor.goldens.digests import SourceFinder
from persistor.goldens.keeping import keep
from persistor.goldens.staleness import (
    Freshness,
    assess,
    could_not_start,
)
from persistor.jobs.generate.request import GenerateRequest
from persistor.jobs.options import JobOptions
from persistor.manifest.cases import entries_by_case
from persistor.manifest.names import covers, select
from persistor.manifest.recipe import ReadyMade, Recipe
from persistor.results import Result, ResultKey, Results, Status
from persistor.workers.bundles import QuickTask
from persistor.workers.lanes import run_in_lanes
from persistor.workers.running import run_tasks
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
        self._entries: dict[str, str] = {}
        self._retries: dict[ResultKey, Task] = {}

    def run(self, recipes: Iterable[Recipe], prune: Sequence[str] = ()) -> Results:
        store = self._store
        recover(store.root)
        # First, since a renamed entry's folder may lie inside the old one's.
        yield from map(self._prune, prune)
        self._sweep(name.rpartition("/")[0] for name in prune)
        has_golden = False
        try:
            with contextlib.closing(self._results(recipes)) as results:
                for result in results:
                    has_golden |= result.status in _STORED
                    yield result
        finally:
            recover(store.root)
            self._sweep(self._entries.values())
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

    def _results(self, recipes: Iterable[Recipe]) -> Results:
        """A case that crashed is tried again alone, since a companion may have been the cause."""
        execution, again = self._options.execution, []
        job = run_in_lanes(map(self._step, recipes), execution, self._entries)
        with contextlib.closing(job) as results:
            for result in results:
                if (retry := self._retries.pop(result.key, None)) and result.crashed:
                    again.append(retry)
                else:
                    yield result
        yield from run_tasks(again, execution)

    def _sweep(self, entries: Iterable[str]) -> None:
        for entry in filter(None, set(entries)):
            self._store.sweep(entry)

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
        self._entries |= entries_by_case([recipe])  # One by one, since a suite comes as a stream.
        try:
            sources = self._finder.find(recipe)
            assessment = assess(recipe, sources, store)
            if assessment.freshness is Freshness.FOREIGN and not allowed.overwrite:
                raise FixtureError(
                    f"{shown(store.folder(recipe.name))} holds files that persistor did not write. "
                    "Pass --overwrite to replace the fixture there, or rename the entry."
                )
            if assessment.freshness is Freshness.MISSING and recipe.case:
                store.refuse_nesting(recipe.name)  # Before the model is opened for nothing.
            if assessment.freshness is not Freshness.CURRENT or allowed.force:
                self._records_before[recipe.name] = self._record_stamp(recipe.name)
            if (
                assessment.record
                and assessment.freshness is not Freshness.STALE
                and not allowed.force
            ):
                return keep(recipe, sources, assessment, store)
        except (PersistorError, OSError) as error:
            return could_not_start(recipe, error)
        request = GenerateRequest(recipe, sources, assessment, store, self._options, allowed.accept)
        key = ResultKey(recipe.name)
        if isinstance(recipe.model, ReadyMade):
            self._retries[key] = Task(key, replace(request, alone=True), recipe.place())
            if assessment.freshness is Freshness.MISSING:
                # An op's cases are computed together, so one worker should get them all.
                bundle = recipe.name.rpartition("/")[0]
                return QuickTask(key, request, recipe.place(), bundle=bundle)
        return Task(key, request, recipe.place())


def selection(
    everything: Sequence[Recipe], patterns: Sequence[str], store: Store, *, prune: bool
) -> tuple[list[Recipe], list[str]]:
    """The recipes that the patterns cover, and the names of the fixtures to prune."""
    unlisted = list(_orphans(everything, store, [store.root])) if prune else []
    covered = [name for name in unlisted if any(covers(p, name) for p in patterns or ["*"])]
    return select(everything, patterns, unlisted), covered


def leftover_cases(
    everything: Sequence[Recipe], chosen: Sequence[Recipe], store: Store
) -> list[str]:
    """The stored cases of the chosen entries that `--prune` would remove."""
    entries = sorted(set(entries_by_case(chosen).values()))
    return list(_orphans(everything, store, [store.root / entry for entry in entries]))


def _orphans(recipes: Sequence[Recipe], store: Store, trees: Iterable[Path]) -> Iterator[str]:
    """The fixtures that `generate` wrote here, and that the manifest no longer names."""
    names = {recipe.name for recipe in recipes}
    # A mistyped glob, or a folder that is not mounted, must not cost an entry all its cases.
    unlisted = {recipe.name for recipe in recipes if recipe.fault}
    for folder in (folder for tree in trees for folder in find_fixtures(tree)):
        name = folder.relative_to(store.root).as_posix()
        if name.rpartition("/")[0] in unlisted:
            continue
        try:
            record = None if name in names else read_record(folder)
        except FixtureError:
            continue
        # A copy under another name, or a fixture made from Python, is its user's.
        if record and record.provenance.recipe and record.provenance.recipe.get("name") == name:
            yield name
