"""What `split` asks of a worker."""

from dataclasses import dataclass

from persistor.downloads.stored_models import StoredModel
from persistor.fixtures.store import Store
from persistor.jobs.options import JobOptions
from persistor.results import Result, ResultKey


@dataclass(frozen=True)
class SplitRequest:
    key: ResultKey
    stored: StoredModel
    store: Store
    overwrite: bool
    options: JobOptions

    def perform(self) -> Result:
        from persistor.jobs.split.worker import split_one

        return split_one(self)
