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
    """Whether constant data is turned into inputs, so that a converter cannot precompute it."""
    allow_rounding: bool = False
    """Whether a tensor outside its tolerance still passes if rounding explains the difference."""
    dynamic: bool = False
    """Whether unknown input dimensions stay unknown, instead of being fixed to the stored sizes."""
    all_ops: bool = False
    """Whether a search goes on past the first op at fault."""
