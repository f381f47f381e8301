"""Runs targets on their entries' goldens. Only a target that is TensorFlow's own loads it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

from persistor.errors import FixtureError, PersistorError, describe, listed
from persistor.fixtures.store import Store
from persistor.fixtures.stored import refuse_damage
from persistor.goldens.digests import SourceFinder, Sources
from persistor.goldens.staleness import assess, recipe_changes, source_changes
from persistor.jobs.options import JobOptions
from persistor.jobs.records import record_of
from persistor.jobs.targets.request import Case, TargetRequest, TargetResult, error_result
from persistor.jobs.targets.selection import Trial
from persistor.manifest.spec import FixtureSpec
from persistor.manifest.transitional import describe_recipe
from persistor.results import Result, ResultKey, Results, Status
from persistor.targets.engines.opening import needs_tensorflow, refuse_unusable_file
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Task

_REMEDY = "Run `persistor generate`."


@dataclass(frozen=True)
class _Goldens:
    """Those of a target's entry."""

    usable: Sequence[Case]
    errors: Sequence[Result]
    warnings: tuple[str, ...]


def run_targets(
    trials: Sequence[Trial],
    store: Store,
    options: JobOptions,
    *,
    checks_models: bool = False,
    proposes: bool = False,
) -> Results:
    """Where the same run `checks_models` against the goldens, a stale one gets only a warning."""
    finder = SourceFinder(options.fetch)
    by_name = {recipe.name: recipe for trial in trials for recipe in trial.recipes}

    @functools.cache
    def case_named(name: str) -> tuple[Case, tuple[str, ...]]:
        return _case(by_name[name], finder, store, may_be_stale=checks_models)

    goldens: dict[ResultKey, _Goldens] = {}
    heavy: list[Task] = []
    light: list[Task] = []
    for trial in trials:
        try:
            refuse_unusable_file(trial.target)
        except (PersistorError, OSError) as error:
            yield error_result(trial.key.name, trial.target, error, trial.target.place("model"))
            continue
        usable, errors = [], []
        warnings: list[str] = []
        for recipe in trial.recipes:
            try:
                case, doubts = case_named(recipe.name)
                usable.append(case)
                warnings += doubts
            except (PersistorError, OSError) as error:
                errors.append(error_result(recipe.name, trial.target, error, recipe.place()))
        goldens[trial.key] = _Goldens(usable, errors, tuple(dict.fromkeys(warnings)))
        if not usable:
            yield from _results(trial.key.result(Status.ERROR), goldens[trial.key])
            continue
        request = TargetRequest(trial.target, usable, options, proposes)
        is_heavy = options.execution.scheduler or needs_tensorflow(trial.target)
        (heavy if is_heavy else light).append(Task(trial.key, request, trial.target.place()))
    unburdened = replace(options.execution, loads_tensorflow=False)
    job = in_turn(run_tasks(light, unburdened), run_tasks(heavy, options.execution))
    with contextlib.closing(job):
        for result in job:
            yield from _results(result, goldens[result.key])


def in_turn(*jobs: Results) -> Results:
    """Unlike a chain, it closes the job that is at work when it is closed."""
    for job in jobs:
        yield from job


def _case(
    recipe: FixtureSpec, finder: SourceFinder, store: Store, *, may_be_stale: bool
) -> tuple[Case, tuple[str, ...]]:
    """With warnings for what is in doubt. The entry's own model need not be on this machine."""
    warnings = []
    try:
        sources = finder.find(recipe)
    except (PersistorError, OSError) as error:
        if recipe.has_cases:
            raise
        sources = Sources(None, {})
        warnings.append(f"the golden may be stale, which cannot be told: {describe(error)}")
    assessment, folder = assess(recipe, sources, store), store.folder(recipe.name)
    record = record_of(assessment, folder)
    refuse_damage("the golden", assessment.damage)
    changes = list(assessment.changes)
    if warnings:
        then = record.provenance
        changes = [
            *recipe_changes(then.recipe, describe_recipe(recipe)),
            *source_changes(then.sources, {**then.sources, **finder.digests_at_hand(recipe)}),
        ]
    if changes:
        stale = f"the golden is stale: {'; '.join(changes)}. {_REMEDY}"
        if warnings or not may_be_stale:
            raise FixtureError(stale)
        warnings.append(stale)
    return Case(recipe, folder, record), tuple(warnings)


def _results(found: Result, goldens: _Goldens) -> Iterator[Result]:
    """The cases', and then the entry's, which does not pass unless every case was judged."""
    cases = [*(found.cases if isinstance(found, TargetResult) else ()), *goldens.errors]
    whole = Result(**{field.name: getattr(found, field.name) for field in fields(Result)})
    whole = replace(whole, warnings=(*goldens.warnings, *whole.warnings))
    errors = [case for case in cases if case.status is Status.ERROR]
    faults = {error.message.replace(error.name, found.name) for error in errors}
    if not found.message and len(faults) == 1:  # One fault, in every case.
        yield replace(whole, status=Status.ERROR, message=faults.pop())
        return
    yield from cases
    if errors:
        names = listed(sorted(error.name.rpartition("/")[2] for error in errors))
        lacking = f"{len(errors):,} of its cases could not be judged: {names}."
        whole = replace(whole, status=Status.ERROR, message=f"{lacking}\n{whole.message}".strip())
    yield whole
