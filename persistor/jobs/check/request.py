"""What `check` asks of a worker."""

from dataclasses import dataclass

from persistor.fixtures.store import Store
from persistor.goldens.digests import Sources
from persistor.goldens.staleness import Assessment
from persistor.jobs.options import JobOptions
from persistor.manifest.recipe import Recipe
from persistor.results import Result


@dataclass(frozen=True)
class CheckRequest:
    recipe: Recipe
    sources: Sources
    assessment: Assessment
    store: Store
    options: JobOptions

    def perform(self) -> Result:
        from persistor.jobs.check.worker import check_one

        return check_one(self)
