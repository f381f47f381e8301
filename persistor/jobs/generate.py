"""`persistor generate`: makes the goldens that are missing or stale, and leaves the others.

The command's own process decides what is stale, without TensorFlow. A worker computes each such
golden, compares it with the stored one, and stores it unless its values have *drifted*, which
means that they moved although the user changed nothing that affects them.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from persistor.atomic import reading, recover
from persistor.errors import PersistorError
from persistor.files import Stamp, file_stamp
from persistor.fixtures.causes import EnvironmentChange
from persistor.fixtures.layout import DOWNLOAD_FILE, PREVIEW_FILE, RECORD_FILE, Role
from persistor.fixtures.preview import draw_preview
from persistor.fixtures.record import Provenance, Record, environment_changes, salvaged_versions
from persistor.fixtures.store import StorageForm, Store, shared_graphs, size_warnings
from persistor.fixtures.stored import StoredFixture, open_stored
from persistor.goldens.behind import with_behind
from persistor.goldens.causes import (
    Drift,
    Freshness,
    Note,
    Noted,
    Recomputed,
    RecordRewritten,
    StoredText,
    Strengthened,
)
from persistor.goldens.diff import Golden, GoldenDiff
from persistor.goldens.drift import drifted
from persistor.goldens.freshness import (
    Assessment,
    SharedFolder,
    assess,
    could_not_start,
    has_private_text,
)
from persistor.goldens.salvage import salvage
from persistor.goldens.sources import SourceFinder, Sources
from persistor.goldens.weakness import weak_outputs
from persistor.jobs import JobOptions
from persistor.manifest.loading import FailedEntry
from persistor.manifest.spec import FixtureSpec, GeneratedGraph, upgraded_description
from persistor.reports.sentences import sentence
from persistor.results import Cause, Change, Crashed, Result, ResultKey, Results, Status
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task

_KEEPS_VALUES = (Freshness.CURRENT, Freshness.OTHER_TOLERANCE)


@dataclass(frozen=True)
class Permissions:
    force: bool = False
    """Recompute even the goldens that are up to date."""
    accept: bool = False
    """Store the new values even if they changed while the model and the entry did not."""


class Generation:
    """One run of `generate`. After an interrupt, it can tell which goldens were already stored."""

    def __init__(
        self,
        store: Store,
        options: JobOptions,
        permissions: Permissions,
        shared: SharedFolder | None = None,
    ) -> None:
        self._store, self._options, self._permissions = store, options, permissions
        self._shared = shared
        self._finder = SourceFinder(options.fetch)
        self._records_before: dict[str, Stamp | None] = {}
        self._entries_with_cases: set[str] = set()

    def run(self, specs: Iterable[FixtureSpec | FailedEntry], prune: Sequence[str] = ()) -> Results:
        """Removes the goldens named in `prune`, and then brings those of `specs` up to date."""
        recover(self._store.root)
        # Pruning comes first, since a renamed entry's folder may lie inside the old one.
        yield from map(self._prune, prune)
        self._sweep(name.rpartition("/")[0] for name in prune)
        try:
            yield from run_tasks(map(self._step, specs), self._options.execution)
        finally:
            recover(self._store.root)
            self._sweep(self._entries_with_cases)

    def unreported(self) -> Iterator[Result]:
        """Yields a result for each golden that was rewritten, even if its worker never answered."""
        for name, before in self._records_before.items():
            if (now := self._record_stamp(name)) != before:
                note = Note.STORED_BEFORE_INTERRUPT if now else Note.PRUNED
                status = Status.UPDATED if before else Status.CREATED
                yield ResultKey(name).result(status, Noted(note))

    def _sweep(self, entries: Iterable[str]) -> None:
        for entry in filter(None, set(entries)):
            self._store.sweep(entry)

    def _record_stamp(self, name: str) -> Stamp | None:
        return file_stamp(self._store.root / name / RECORD_FILE)

    def _prune(self, name: str) -> Result:
        self._records_before[name] = self._record_stamp(name)
        try:
            if self._shared and not self._shared.may_prune(name):
                return ResultKey(name).result(Status.SKIPPED, Noted(Note.NOT_PRUNED))
            self._store.remove(name)
        except (PersistorError, OSError) as error:
            return ResultKey(name).error(error)
        return ResultKey(name).result(Status.UPDATED, Noted(Note.PRUNED))

    def _step(self, spec: FixtureSpec | FailedEntry) -> Step:
        if isinstance(spec, FailedEntry):
            return ResultKey(spec.name).error(spec.error, spec.place)
        if spec.case:
            self._entries_with_cases.add(spec.entry)
        is_generated = isinstance(spec.model, GeneratedGraph)
        try:
            sources = self._finder.find(spec)
            found = assess(spec, sources, self._store)
            is_current = found.freshness is Freshness.CURRENT and not self._permissions.force
            if is_current and found.record and not has_private_text(found.record.provenance):
                return _unchanged(spec, sources, found.record)
            self._records_before[spec.name] = self._record_stamp(spec.name)
            store = self._shared.store_for(spec, found) if self._shared else self._store
            # The store checks this again. Checking now avoids opening a model for nothing.
            is_quick = is_generated and found.freshness is Freshness.MISSING
            if found.freshness is not Freshness.CURRENT and not is_quick:
                store.check_writable(spec.name)
            update = _Update(spec, sources, found, store, self._options, self._permissions.accept)
            if found.freshness in _KEEPS_VALUES and not self._permissions.force:
                return update.keep_values()
        except (PersistorError, OSError) as error:
            return could_not_start(spec, error)
        task = Task(ResultKey(spec.name), update.run, spec.place(), spec.group)
        if not is_generated:
            return task
        alone = replace(task, work=functools.partial(update.run, alone=True))
        # A crash may have been caused by a companion that ran in the same Session.
        return replace(
            task,
            is_quick=is_quick,
            then=lambda result: [alone if result.find(Crashed) else result],
        )


def _unchanged(spec: FixtureSpec, sources: Sources, record: Record) -> Result:
    """Returns the `unchanged` result for a golden, with the warnings stored in its fixture.json."""
    stored = record.provenance
    warnings = map(StoredText, (*stored.warnings, *stored.weaknesses))
    return Result(
        spec.name,
        Status.UNCHANGED,
        warnings=(*_download_warnings(sources), *warnings),
        repairs=tuple(map(StoredText, stored.repairs)),
    )


def _download_warnings(sources: Sources) -> Sequence[Cause]:
    return sources.download.warnings if sources.download else ()


@dataclass(frozen=True)
class _Update:
    """Updates one golden. The update runs in a worker, unless the stored values can be kept."""

    spec: FixtureSpec
    sources: Sources
    found: Assessment
    store: Store
    options: JobOptions
    accepts_drift: bool

    @property
    def _folder(self) -> Path:
        return self.store.folder(self.spec.name)

    def run(self, alone: bool = False) -> Result:
        from persistor.goldens.recording import record_spec  # It loads TensorFlow.

        key, freshness = ResultKey(self.spec.name), self.found.freshness
        root, earlier = self.store.root.resolve(), self.found.earlier
        new = record_spec(self.spec, self.sources, root, earlier, alone=alone)
        if freshness is Freshness.MISSING:
            return self._put(new, key.result(Status.CREATED))
        diff = self._diff(new, restores=False)
        if freshness is Freshness.FOREIGN:
            result = key.result(Status.UPDATED, Noted(Note.REPLACED_FOREIGN_FILES))
        elif freshness is Freshness.STALE:
            result = self._compare_stale(
                self._diff(new, restores=True) if self.found.changes.damage else diff
            )
        else:
            result = self._compare_fresh(diff)
        if result.status is Status.UNCHANGED:
            return replace(self._keep_verified(diff.old, new), tensors=result.tensors)
        if freshness is not Freshness.FOREIGN and not result.find(Strengthened):
            result = replace(result, causes=(*result.causes, *diff.run_changes()))
        if result.status is Status.FAILED:
            if not self.accepts_drift:
                return replace(result, causes=(*result.causes, Noted(Note.NEEDS_ACCEPT)))
            causes = (Noted(Note.ACCEPTED), *result.causes)
            result = replace(result, status=Status.UPDATED, causes=causes)
        shown = (
            t for t in diff.movement if t.name not in new.fixture.inputs or t.change != Change.SAME
        )
        causes = (*result.causes, *diff.movement_summary())
        return self._put(new, replace(result, causes=causes, tensors=tuple(shown)))

    def _diff(self, new: Golden, *, restores: bool) -> GoldenDiff:
        with reading(self._folder):
            old = salvage(self._folder, self.found.record, new.fixture, restores=restores)
        return GoldenDiff(old, new, evidence=self.options.evidence)

    def keep_values(self, made: Provenance | None = None) -> Result:
        """Rewrites only fixture.json, with the current tolerances and what a new run has `made`."""
        old = self.found.record
        assert old is not None
        recipe = upgraded_description(old.provenance.recipe or {})
        provenance = replace(old.provenance, recipe=recipe)
        if made:
            provenance = replace(
                provenance,
                sources=made.sources,
                ranges=made.ranges,
                input_order=made.input_order,
                ops=made.ops,
            )
        record = self._with_tolerances(replace(old, provenance=provenance))
        result = _unchanged(self.spec, self.sources, record)
        if record == old and self.found.freshness is not Freshness.UNVERIFIED:
            return result
        self.store.put_record(self.spec.name, record, replaces=old)
        cause = RecordRewritten(
            was_from_earlier_release=provenance.ranges != old.provenance.ranges,
            has_new_tolerance=record.tensors != old.tensors,
            has_new_hashes=provenance.sources != old.provenance.sources,
            lost_private_text=has_private_text(old.provenance),
        )
        return replace(result, status=Status.UPDATED, causes=(cause,))

    def _with_tolerances(self, record: Record) -> Record:
        spec, names = self.spec, record.provenance.output_names
        behind = record.provenance.behind
        tolerance_for = with_behind(spec.tolerances(names), behind)
        tensors = tuple(
            replace(tensor, tolerance=tensor.tolerance and tolerance_for(tensor.name))
            for tensor in record.tensors
        )
        if tensors == record.tensors:
            return record
        roles = [Role.PREDICTION, *([Role.INTERMEDIATE] if behind else [])]
        stored = StoredFixture(self._folder, record).load(roles)
        allowed = spec.allowed_weak(stored.predictions, names)
        weak = weak_outputs(stored, behind, tolerance_for, allowed)
        provenance = replace(record.provenance, weaknesses=tuple(map(sentence, weak)))
        return replace(record, provenance=provenance, tensors=tensors)

    def _keep_verified(self, old: Golden, new: Golden) -> Result:
        """Keeps old values that a new run confirmed, and records the files the model read."""
        assert self.found.record is not None
        if DOWNLOAD_FILE in self.found.record.files and has_private_text(old.provenance):
            # That file holds the whole URL, so the graph takes its place.
            fixture = replace(
                old.fixture, graph=new.fixture.graph, tolerances=new.fixture.tolerances
            )
            result = ResultKey(self.spec.name).result(
                Status.UPDATED, RecordRewritten(lost_private_text=True)
            )
            return self._put(replace(new, fixture=fixture), result)
        return self.keep_values(new.provenance)

    def _compare_fresh(self, diff: GoldenDiff) -> Result:
        """Compares new values with an up-to-date golden. Any difference beyond tolerance fails."""
        key = ResultKey(self.spec.name)
        old, new = diff.old.provenance, diff.new.provenance
        added = Strengthened(1 + len(diff.new.fixture.later_runs), tuple(new.behind))
        is_stronger = diff.is_upgrade and (added.runs > 1 or bool(added.behind))
        # --rtol and --atol apply only where a pass leaves both the values and the hashes alone.
        if old.sources == new.sources and not is_stronger:
            diff = replace(diff, override=self.options.tolerance)
        if diff.failures or (diff.run_changes() and not is_stronger):
            result = key.result(Status.FAILED, *diff.failure_causes(diff.failures))
            return replace(
                result, tensors=diff.outputs_and_failures, root_cause=Drift(diff.changes)
            )
        if is_stronger:
            secrets = [RecordRewritten(lost_private_text=True)] if has_private_text(old) else []
            return key.result(Status.UPDATED, added, *secrets)
        return replace(key.result(Status.UNCHANGED), tensors=diff.outputs_and_failures)

    def _compare_stale(self, diff: GoldenDiff) -> Result:
        """Compares new values with a stale golden. Only differences caused by an edit may pass."""
        key, changes = ResultKey(self.spec.name), self.found.changes
        if self.found.record is None:  # Nothing is known about the change, so it explains nothing.
            moved = diff.moved
            environment = _salvaged_changes(self._folder, diff.new.provenance)
        else:
            moved = drifted(diff, self.spec, self.found.sources)
            environment = diff.changes.environment
        if moved:
            result = key.result(Status.FAILED, *diff.failure_causes(moved))
            cause = Drift(replace(changes, environment=environment))
            return replace(result, tensors=moved, root_cause=cause)
        if changes.model_files:
            changes = replace(
                changes, touched=diff.changes.touched, untouched=diff.changes.untouched
            )
        shown = {*diff.new.fixture.predictions, *diff.behind}
        names = tuple(tensor.name for tensor in diff.moved if tensor.name in shown)
        return key.result(Status.UPDATED, Recomputed(changes, names))

    def _put(self, new: Golden, result: Result) -> Result:
        spec, folder = self.spec, self._folder
        extra_files = self._extra_files(new)
        stores_graph = spec.store_graph and DOWNLOAD_FILE not in extra_files
        fixture = new.fixture if stores_graph else replace(new.fixture, graph=None)
        graphs_before = shared_graphs(folder.parent) if spec.case else []
        form = StorageForm(spec.is_binary, shares_graph=spec.case is not None)
        self.store.put(spec.name, fixture, new.worded(sentence), extra_files, form)
        warnings = [*_download_warnings(self.sources), *new.warnings, *new.weaknesses]
        if spec.format_warnings:
            warnings += _size_warnings(folder, graphs_before)
        causes = (*result.causes, *new.notes)
        return replace(result, causes=causes, warnings=tuple(warnings), repairs=new.repairs)

    def _extra_files(self, new: Golden) -> dict[str, bytes]:
        files, fixture, download = {}, new.fixture, self.sources.download
        if images := new.provenance.preprocessing:
            is_case = self.spec.case is not None
            files[PREVIEW_FILE] = draw_preview(
                fixture.inputs[min(images)], fixture.predictions, is_case
            )
        if download and self.spec.store_graph:
            files[DOWNLOAD_FILE] = download.pointer
        return {name: content for name, content in files.items() if content}


def _salvaged_changes(folder: Path, now: Provenance) -> tuple[EnvironmentChange, ...]:
    """Returns the library versions that changed, as far as a damaged fixture.json still shows."""
    libraries = now.environment["libraries"]
    then = {name: version for name, version in salvaged_versions(folder) if name in libraries}
    return tuple(
        environment_changes({"libraries": {**libraries, **then}}, {"libraries": libraries})
    )


def _size_warnings(folder: Path, graphs_before: Collection[Path]) -> Sequence[Cause]:
    """Returns warnings for a fixture's large files. A graph in `graphs_before` is not counted."""
    with open_stored(folder) as stored:
        assert stored.record is not None
        files = [folder / file for file in stored.record.files]
        if stored.record.shared_graph and stored.graph_file not in graphs_before:
            files.append(stored.graph_file)
        return size_warnings(files)
