"""What `generate` asks of a worker."""

from dataclasses import dataclass

from persistor.fixtures.store import Store
from persistor.goldens.digests import Sources
from persistor.goldens.staleness import Assessment
from persistor.jobs.options import JobOptions
from persistor.manifest.recipe import Recipe
from persistor.results import Result


@dataclass(frozen=True)
class GenerateRequest:
    recipe: Recipe
    sources: Sources
    assessment: Assessment
    store: Store
    options: JobOptions
    accept: bool
    alone: bool = False
    """Whether a ready-made graph runs without its companions."""

    def perform(self) -> Result:
        from persistor.jobs.generate.worker import generate_one

        return generate_one(self)
