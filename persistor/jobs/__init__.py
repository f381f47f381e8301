"""The work behind each command, with one module for each.

A job yields `Result` values. It decides what it can in the command's own process, and gives the
rest to workers as `Task` values. A function that runs in a worker imports the modules that load
TensorFlow only when it is called. `add`, `coverage`, `embed`, `inspect` and `suite --like` load
TensorFlow in the command's own process.
"""

from dataclasses import dataclass, field

from persistor.divergence import ReplayOptions
from persistor.workers.tasks import Execution


@dataclass(frozen=True)
class JobOptions(ReplayOptions):
    execution: Execution = field(default_factory=Execution)
    fetch: bool = False
