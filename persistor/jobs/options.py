"""What the command line tells every job."""

from dataclasses import dataclass, field

from persistor.compare.tolerance import NO_OVERRIDE, ToleranceOverride
from persistor.workers.tasks import Execution


@dataclass(frozen=True)
class JobOptions:
    execution: Execution = field(default_factory=Execution)
    tolerance: ToleranceOverride = NO_OVERRIDE
    fetch: bool = False
    evidence: bool = False
    """Whether failed tensors get histograms and pictures."""
    trust: bool = False
    lift: bool = True
    """Whether a runtime gets constant data as inputs, which its converter cannot fold away."""
    allow_rounding: bool = False
    """Whether a tensor passes where rounding explains its failure."""
    dynamic: bool = False
    """Whether a runtime gets the inputs' unknown dimensions as unknown."""
    all_ops: bool = False
    """Whether a search goes on past the first op at fault."""
