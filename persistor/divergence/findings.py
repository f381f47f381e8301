"""What a search comes up with, and how a result tells it."""

from dataclasses import dataclass, replace

from persistor.divergence.describing import divergence_at
from persistor.divergence.trials import Obstacle, Trials
from persistor.execution.pieces import Piece
from persistor.graphdef.tensorflow import NodeDef
from persistor.results import Divergence, Status


@dataclass(frozen=True)
class Finding:
    node: NodeDef
    piece: Piece
    """It fails on the runtime as the whole graph does."""
    outlet: NodeDef
    """Where the fault can be seen and mended: the op, or the loop, call or reader around it."""
    note: str = ""
    """What to know where it is not simply an op of the graph that fails alone."""
    confirmed: bool = False
    can_be_mended: bool = True

    def noting(self, note: str) -> "Finding":
        return replace(self, note="; ".join(filter(None, [self.note, note])))


def as_divergence(finding: Finding, trials: Trials) -> Divergence:
    trial, status = trials.run(finding.piece), Status.FAILED
    if trial.refusal:
        status = (
            Status.UNSUPPORTED if trial.refusal.obstacle is Obstacle.UNSUPPORTED else Status.ERROR
        )
    return replace(
        divergence_at(finding.node),
        status=status,
        message=trial.message,
        confirmed=finding.confirmed and finding.can_be_mended,
    )
