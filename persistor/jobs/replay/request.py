"""What `replay` asks of a worker."""

from dataclasses import dataclass
from pathlib import Path

from persistor.downloads.stored_models import StoredModel
from persistor.fixtures.early import EarlyRead
from persistor.jobs.options import JobOptions
from persistor.results import Result, ResultKey, Status
from persistor.runtimes.loading import RuntimeSpec


@dataclass(frozen=True)
class ReplayRequest:
    """One fixture on one runtime. A mismatch's first divergence is left to a LocateRequest."""

    key: ResultKey
    stored: StoredModel
    runtime: RuntimeSpec
    options: JobOptions
    early: EarlyRead | None = None

    def perform(self) -> Result:
        from persistor.jobs.replay.worker import replay_one

        return replay_one(self)


@dataclass(frozen=True)
class LocateRequest:
    failed: Result
    replay: ReplayRequest
    journal: Path

    def perform(self) -> Result:
        from persistor.jobs.replay.worker import locate

        return locate(self)


@dataclass(frozen=True)
class OpsRequest:
    """Asks which ops a fixture computes with. Nothing is run."""

    key: ResultKey
    stored: StoredModel
    trust: bool

    def perform(self) -> Result:
        from persistor.jobs.replay.worker import with_stored_ops

        return with_stored_ops(self.key.result(Status.PASSED), self.stored, self.trust)
