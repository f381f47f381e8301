"""Runs a target on every run of one golden, and pairs what it returns with the golden's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from persistor.results import Cause
from persistor.runtimes.interface import Port, Session
from persistor.targets import hints
from persistor.targets.causes import AdaptationKind, TensorAdapted
from persistor.targets.feeding import check_all_fed, pair_inputs, run_target
from persistor.targets.outputs import TargetRun
from persistor.targets.pairing import port_finder
from persistor.targets.plan import GoldenTensors, TargetError, TargetPlan, read_golden
from persistor.tensors import Arrays


class UnpairedError(TargetError):
    def __init__(self, cause: Cause) -> None:
        super().__init__(
            "the golden's tensors cannot be paired with the target's. Pair the tensors under the "
            "target's key `names` in the manifest."
        )
        self.cause = cause


@dataclass(frozen=True)
class PairedRun:
    """One run's golden outputs and the target's adapted outputs, under the golden's names."""

    golden: Arrays
    actual: Arrays
    ports: Mapping[str, Port]
    run: TargetRun
    adaptations: Sequence[Cause]


def read_runs(folder: Path, session: Session, plan: TargetPlan) -> list[GoldenTensors]:
    """Reads the tensors that the target needs from the golden in `folder`, without the graph."""

    def is_fed(name: str) -> bool:
        if session.inputs is None or name in plan.left_out:
            return name in plan.inputs
        return port_finder(session.inputs)(plan.target_name(name)) is not None

    return read_golden(folder, plan, is_fed)


def run_case(runs: Sequence[GoldenTensors], session: Session, plan: TargetPlan) -> list[PairedRun]:
    """Raises TargetError if the target's inputs or outputs do not fit the golden's."""
    if (inputs := pair_inputs(runs[0], session, plan)).undecided:
        raise UnpairedError(hints.explain_unpaired_inputs(inputs, runs[0], session, plan))
    check_all_fed(runs[0], inputs, plan)
    notes = inputs.other_order(plan.source_inputs, "input")
    if plan.left_out:
        notes.append(AdaptationKind.LEFT_OUT.of(*plan.left_out))
    if unread := [name for name, own in plan.tolerances.items() if not own.reads_values]:
        notes.append(AdaptationKind.SHAPE_ONLY.of(*unread))
    return [_pair_outputs(run, notes) for run in run_target(runs, inputs, session, plan)]


def _pair_outputs(run: TargetRun, notes: Sequence[Cause]) -> PairedRun:
    if (outputs := run.pair_outputs()).undecided:
        raise UnpairedError(hints.explain_unpaired_outputs(outputs, run))
    golden = {name: values for name, values in run.golden.outputs.items() if name in outputs.pairs}
    actual, adaptations = {}, list(run.adaptations)
    for name in golden:
        actual[name], steps = run.adapted(name, outputs.pairs[name])
        if steps := [*outputs.steps(name, run.plan), *steps]:
            adaptations.append(TensorAdapted(name, False, tuple(steps)))
    adaptations += outputs.other_order(run.plan.source_outputs, "output")
    return PairedRun(golden, actual, outputs.pairs, run, [*adaptations, *notes])
