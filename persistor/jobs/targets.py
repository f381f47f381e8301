"""Selects targets and runs them on their entries' goldens, for `check` and `calibrate`.

TensorFlow is loaded only to compare layers, and for a target that is itself a TensorFlow model.
"""

import fnmatch
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from persistor.compare.tolerance import NO_OVERRIDE
from persistor.errors import InputError, PersistorError, UsageError, did_you_mean, listed
from persistor.files import check_exists, shown
from persistor.fixtures.store import Store
from persistor.goldens.freshness import TargetGolden, golden_for_target
from persistor.goldens.sources import SourceFinder
from persistor.jobs import JobOptions
from persistor.jobs.check import check
from persistor.layers.causes import LayerComparison
from persistor.manifest.loading import FailedEntry, Manifest
from persistor.manifest.spec import TARGET_RUNTIMES, FileRef, FixtureSpec, TargetSpec
from persistor.results import Cause, Raised, Result, ResultKey, Results, Status
from persistor.runtimes.model_files import TENSORFLOW, check_model_file, runtime_for_file
from persistor.runtimes.registry import fetch_runtimes
from persistor.targets import causes
from persistor.targets.judging import (
    Request,
    TargetResults,
    as_broken,
    compare_target_layers,
    judge_target,
)
from persistor.targets.plan import StoredCase, runtime_of
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task


@dataclass(frozen=True)
class TargetChoice:
    """The command line's `--target`, `--model`, `--no-targets` and `--layers`."""

    patterns: Sequence[str] = ()
    model: Path | None = None
    skips_targets: bool = False
    layers: bool | None = None

    @property
    def skips_own_models(self) -> bool:
        return bool(self.patterns or self.model)


@dataclass(frozen=True)
class SelectedTarget:
    """A converted model to test, with the fixtures of the manifest entry that it belongs to."""

    entry: str
    target: TargetSpec
    specs: Sequence[FixtureSpec]
    error: InputError | None = None
    """Why the entry's cases could not be listed. `specs` is then empty."""

    @property
    def key(self) -> ResultKey:
        return ResultKey(self.entry, target=self.target.name)


def select_targets(
    manifest: Manifest, choice: TargetChoice, *, fetch: bool = False
) -> list[SelectedTarget]:
    """Returns the targets that `choice` selects.

    Raises UsageError if a name matches nothing, or if a target's runtime is not installed.
    """
    if choice.skips_targets:
        if choice.skips_own_models:
            raise UsageError("--no-targets conflicts with --target and --model. Leave one out.")
        return []
    entries: dict[str, list[FixtureSpec]] = defaultdict(list)
    for spec in manifest.specs:
        entries[spec.entry].append(spec)
    failed = {entry.name: entry for entry in manifest.failed}

    def selected(name: str, target: TargetSpec) -> SelectedTarget:
        error = failed[name].error if name in failed else None
        return SelectedTarget(name, target, entries.get(name, ()), error)

    owners: dict[str, FixtureSpec | FailedEntry] = {n: s[0] for n, s in entries.items()}
    owners |= failed
    found = [selected(name, target) for name, owner in owners.items() for target in owner.targets]
    if choice.patterns:
        names = _matching_names([item.target.name for item in found], choice.patterns)
        found = [item for item in found if item.target.name in names]
    if choice.model:
        if len(owners) != 1:
            raise UsageError(
                f"--model is for one entry. Pass one of these names: {listed(owners)}."
            )
        chosen = [item.target for item in found if choice.patterns]
        found = [selected(next(iter(owners)), _target_for_file(choice.model, chosen))]
    for item in found:
        _check_installed(item.target, fetch=fetch)
    return found


def _matching_names(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
            known = f"The targets are {listed(dict.fromkeys(names))}."
            remedy = known if names else "Add a target under `targets` in a manifest entry."
            raise UsageError(
                f"'{pattern}' matches no target.{did_you_mean(pattern, names)} {remedy}"
            )
        chosen.update(found)
    return chosen


def _target_for_file(path: Path, chosen: Sequence[TargetSpec]) -> TargetSpec:
    """Returns the `chosen` target with `path` as its model, or a new target if none was chosen."""
    if not Path(f"{path}.index").exists():  # A checkpoint is named by its prefix.
        check_exists(path, UsageError)
    if len(chosen) > 1:
        names = listed(target.name for target in chosen)
        raise UsageError(f"--model is for one target, but --target matches {names}. Select one.")
    file = FileRef(path.absolute(), shown(path))
    return replace(chosen[0], model=file, more_files=()) if chosen else TargetSpec(file.label, file)


def _built_in_runtime(target: TargetSpec) -> str | None:
    if target.runtime is None and target.model:
        return runtime_for_file(target.model.path)
    return next((name for name in TARGET_RUNTIMES if name == target.runtime), None)


def _check_installed(target: TargetSpec, *, fetch: bool) -> None:
    try:
        if name := _built_in_runtime(target):
            fetch_runtimes([name] if fetch else [])
            runtime_of(target)
    except UsageError as error:
        if not target.place():
            raise
        message = f"{target.place()}: target '{target.name}': {error} Or pass --no-targets."
        raise type(error)(message) from error


def check_with_targets(
    manifest: Manifest, choice: TargetChoice, store: Store, options: JobOptions
) -> tuple[Results, list[ResultKey]]:
    """Returns a generator of the results of `persistor check`, and the keys of those results."""
    targets = select_targets(manifest, choice, fetch=options.fetch)
    own = Manifest([]) if choice.skips_own_models else manifest

    def job() -> Results:
        yield from check([*own.failed, *own.specs], store, options)
        yield from run_targets(targets, store, options, layers=choice.layers)

    by_entry: dict[str, list[ResultKey]] = defaultdict(list)
    for member in own.members:
        entry = member.entry if isinstance(member, FixtureSpec) else member.name
        by_entry[entry].append(ResultKey(member.name))
    for item in targets:
        cases = [item.key._replace(name=spec.name) for spec in item.specs if spec.case]
        by_entry[item.entry] += [*cases, item.key]
    return job(), [key for keys in by_entry.values() for key in keys]


def run_targets(
    targets: Sequence[SelectedTarget],
    store: Store,
    options: JobOptions,
    *,
    proposes: bool = False,
    layers: bool | None = None,
) -> Results:
    """Runs each target on its goldens. With `proposes`, the results suggest thresholds instead."""
    specs = {spec.name: spec for item in targets for spec in item.specs}
    goldens = _find_goldens(list(specs.values()), store, options)
    request = Request(options.tolerance, options.evidence, proposes, layers)
    # The first round adds the tasks that compare layers, which the second round then runs.
    later: list[Step] = []
    for loads_tensorflow in (False, True):
        steps = (
            step
            for item in targets
            if (_built_in_runtime(item.target) == TENSORFLOW) == loads_tensorflow
            for step in _steps(item, goldens, store, request, later)
        )
        execution = replace(options.execution, loads_tensorflow=loads_tensorflow)
        yield from run_tasks(itertools.chain(list(later), steps), execution)


def _find_goldens(
    specs: Sequence[FixtureSpec], store: Store, options: JobOptions
) -> dict[str, TargetGolden | Cause]:
    """Returns each fixture's golden, or the reason why no target may be compared with it."""
    goldens: dict[str, TargetGolden | Cause] = {}
    finder, unverified = SourceFinder(options.fetch), []
    for spec in specs:
        try:
            golden = golden_for_target(spec, finder, store)
        except (PersistorError, OSError) as error:
            goldens[spec.name] = Raised.of(error)
            continue
        goldens[spec.name] = golden.problem or golden
        if golden.is_unverified and not golden.problem:
            unverified.append(spec)
    # An earlier release did not record all the files that a model reads. Only running the model
    # can show whether such a golden is stale. --rtol and --atol must not loosen that check.
    for result in check(unverified, store, replace(options, tolerance=NO_OVERRIDE)):
        if result.status is not Status.PASSED:
            goldens[result.name] = causes.OldGoldenFails()
    return goldens


def _steps(
    item: SelectedTarget,
    goldens: Mapping[str, TargetGolden | Cause],
    store: Store,
    request: Request,
    later: list[Step],
) -> Iterator[Step]:
    target = item.target
    try:
        if item.error:
            raise item.error
        for file in target.files:
            check_model_file(file.path, target.runtime, target.signature)
    except (PersistorError, OSError) as error:
        yield item.key.error(error, target.place("model"))
        return
    cases, errors, warnings = [], [], list[Cause]()
    # If no golden was generated at all, the first case's error says enough.
    for spec in item.specs if store.folder(item.entry).exists() else item.specs[:1]:
        if isinstance(golden := goldens[spec.name], Cause):
            result = item.key._replace(name=spec.name).result(Status.ERROR, golden)
            errors.append(replace(result, place=spec.place()))
        else:
            cases.append(StoredCase(spec, store.folder(spec.name), golden.record))
            warnings += [warning for warning in golden.warnings if warning not in warnings]

    def finish(found: TargetResults | Result) -> Iterator[Result]:
        found = TargetResults(found) if isinstance(found, Result) else found
        *results, entry = _results(found, errors, warnings)
        yield from results
        if found.layer_outputs is None or entry.status is Status.ERROR:
            yield entry
            return
        failed = {result.name for result in results if result.status is Status.FAILED}
        failed_first = sorted(cases, key=lambda case: case.spec.name not in failed)
        has_failed = entry.status is Status.FAILED
        work = partial(compare_target_layers, target, failed_first, found.layer_outputs, has_failed)
        then = partial(_with_layers, entry, found.suspicion, is_asked=bool(request.layers))
        later.append(Task(item.key, work, target.place(), item.entry, then=then))

    if cases:
        work = partial(judge_target, target, cases, request)
        yield Task(item.key, work, target.place(), then=finish)
    else:
        yield from finish(item.key.result(Status.ERROR))


def _with_layers(
    entry: Result,
    suspicion: causes.Fault | None,
    found: LayerComparison | Result,
    *,
    is_asked: bool,
) -> list[Result]:
    """Adds the comparison of layers to `entry`.

    A faulty layer withdraws a proposed threshold, and fails a file that passed under `suspicion`.
    """
    if isinstance(found, Result):
        found = LayerComparison(obstacle=found.causes[0])
    found = replace(found, lists_all=is_asked)
    proposed, refused = entry.find(causes.Thresholds), entry.find(causes.NoThreshold)
    if suspicion and not found.layers:
        unsettled = replace(entry, status=Status.ERROR, causes=(causes.Unsettled(suspicion),))
        return [found.added_to(unsettled)]
    if suspicion and not (proposed or found.fault or is_asked):
        return [entry]
    if proposed and not (found.fault and proposed.keys):
        # The message must stay YAML, so the table becomes a comment in it.
        shown = found.added_to(entry)
        table = shown.causes[-1] if is_asked or found.obstacle else None
        return [replace(shown, causes=(replace(proposed, layers=table),))]
    if found.fault and (suspicion or proposed or (refused and refused.is_broken is None)):
        entry = as_broken(entry)
    kept = (c for c in entry.causes if not (found.fault and isinstance(c, causes.TryCalibrate)))
    return [found.added_to(replace(entry, causes=tuple(kept)))]


def _results(
    found: TargetResults, errors: Sequence[Result], warnings: Sequence[Cause]
) -> Iterator[Result]:
    """Yields a target's result for each case, and then its result over all the cases."""
    entry = replace(found.entry, warnings=(*warnings, *found.entry.warnings))
    cases = [*found.cases, *errors]
    errors = [case for case in cases if case.status is Status.ERROR]
    if errors and not entry.causes and all(error.causes == errors[0].causes for error in errors):
        # Every case has the same error, so it is reported once.
        yield replace(entry, causes=errors[0].causes, place=errors[0].place)
        return
    yield from cases
    if errors:
        not_judged = causes.CasesNotJudged(tuple(sorted(e.name.rpartition("/")[2] for e in errors)))
        entry = replace(entry, status=Status.ERROR, causes=(not_judged, *entry.causes))
    yield entry
