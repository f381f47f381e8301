"""What `reduce` asks of a worker."""

from dataclasses import dataclass
from pathlib import Path

from persistor.downloads.stored_models import StoredModel
from persistor.jobs.options import JobOptions
from persistor.results import Result, ResultKey
from persistor.runtimes.loading import RuntimeSpec


@dataclass(frozen=True)
class ReduceRequest:
    key: ResultKey
    stored: StoredModel
    runtime: RuntimeSpec
    out: Path
    options: JobOptions
    journal: Path

    def perform(self) -> Result:
        from persistor.jobs.reduce.worker import reduce_one

        return reduce_one(self)
