from dataclasses import dataclass, field

from persistor.divergence import ReplayOptions
from persistor.workers.tasks import Execution


@dataclass(frozen=True)
class JobOptions(ReplayOptions):
    execution: Execution = field(default_factory=Execution)
    fetch: bool = False
