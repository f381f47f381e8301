"""The state of each entry, as the status that `generate` would give it."""

from collections.abc import Sequence

from persistor.errors import PersistorError
from persistor.fixtures.store import Store
from persistor.goldens.digests import SourceFinder
from persistor.goldens.staleness import Freshness, assess, could_not_start
from persistor.manifest.recipe import Recipe
from persistor.results import Result, Results, Status

_FORECASTS = {
    Freshness.MISSING: (Status.CREATED, "missing"),
    Freshness.FOREIGN: (Status.ERROR, "foreign: persistor did not write its folder"),
    Freshness.STALE: (Status.UPDATED, "stale: {cause}"),
    Freshness.OTHER_TOLERANCE: (Status.UPDATED, "stale: the tolerance changed"),
    Freshness.CURRENT: (Status.UNCHANGED, "up to date"),
}


def list_entries(recipes: Sequence[Recipe], store: Store, fetch: bool) -> Results:
    finder = SourceFinder(fetch)
    for recipe in recipes:
        try:
            assessment = assess(recipe, finder.find(recipe), store)
        except (PersistorError, OSError) as error:
            result = could_not_start(recipe, error)
            yield Result(recipe.name, result.status, f"{result.status}: {result.message}")
            continue
        status, text = _FORECASTS[assessment.freshness]
        yield Result(recipe.name, status, text.format(cause=assessment.cause()))
