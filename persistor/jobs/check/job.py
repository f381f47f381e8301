"""Runs today's models on the stored inputs and compares. It writes nothing."""

from collections.abc import Sequence

from persistor.errors import PersistorError
from persistor.fixtures.store import Store
from persistor.goldens.digests import SourceFinder
from persistor.goldens.staleness import assess, could_not_start
from persistor.jobs.check.request import CheckRequest
from persistor.jobs.options import JobOptions
from persistor.jobs.records import record_of
from persistor.manifest.cases import entries_by_case
from persistor.manifest.recipe import Recipe
from persistor.results import Result, ResultKey, Results
from persistor.workers.lanes import run_in_lanes
from persistor.workers.tasks import Task


def check(recipes: Sequence[Recipe], store: Store, options: JobOptions) -> Results:
    finder = SourceFinder(options.fetch)
    steps = (_step(recipe, finder, store, options) for recipe in recipes)
    return run_in_lanes(steps, options.execution, entries_by_case(recipes))


def _step(recipe: Recipe, finder: SourceFinder, store: Store, options: JobOptions) -> Task | Result:
    try:
        sources = finder.find(recipe)
        assessment = assess(recipe, sources, store)
        record_of(assessment, store.folder(recipe.name))
    except (PersistorError, OSError) as error:
        return could_not_start(recipe, error)
    request = CheckRequest(recipe, sources, assessment, store, options)
    return Task(ResultKey(recipe.name), request, recipe.place())
