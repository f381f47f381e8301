"""Explains why a target's outputs are far from the goldens, from a sample of its runs."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from persistor.compare import boxes
from persistor.manifest.spec import RandomInput, ValueInput
from persistor.results import Cause
from persistor.runtimes.file_graph import Precision
from persistor.runtimes.interface import Session
from persistor.targets import hints
from persistor.targets.causes import Adaptation, AdaptationKind, FaultKind, OfOutput, TensorAdapted
from persistor.targets.faults import LEAST_SNR, find_fault, joined
from persistor.targets.plan import GoldenTensors, StoredCase, TargetPlan
from persistor.targets.running import PairedRun
from persistor.tensors import STRING

QUANTISED = (Precision.INT16, Precision.INT8_WEIGHTS, Precision.INT8)
LEAST_SNRS: Mapping[Precision | None, float] = {
    Precision.FLOAT32: 60.0,
    Precision.FLOAT16: 30.0,
    **dict.fromkeys((*QUANTISED, None), LEAST_SNR),
}
"""The lowest SNR in dB that rounding explains, for each precision of a file."""

# A smaller error may follow a pattern in a right file too. An 8-bit softmax stops at 255/256.
_HARMLESS_SNR = 40.0
# Each guess about the inputs runs the target again, on about this many samples.
_SAMPLES_TRIED = 16
# A wrong guess about the inputs could put this many classes right by luck.
_LUCKY_CLASSES = 4


def faults_of(
    cases: Sequence[Sequence[PairedRun]],
    snrs: Mapping[str, float | None],
    session: Session,
    plan: TargetPlan,
) -> Iterator[Cause]:
    """Yields what is wrong with the outputs in `snrs`. Yields nothing if they are only noisy.

    An output that is not a signal, such as a mask, has the SNR None.
    """
    runs, least = [run for runs in cases for run in runs], LEAST_SNRS[session.precision]
    signals = {n: s for n, s in snrs.items() if s is not None and s < max(least, _HARMLESS_SNR)}
    others = (aligned(name, runs, plan) for name, snr in snrs.items() if snr is None)
    differs = any(not pair or np.sum(pair[0] != pair[1]) > _LUCKY_CLASSES for pair in others)
    if (signals or differs) and (fault := hints.input_fault(_first_samples(cases), session, plan)):
        yield fault
        return
    kinds = set()
    for name, snr in signals.items():
        pair = aligned(name, runs, plan)
        found = pair and find_fault(*pair)
        if not found and snr < least:
            found = FaultKind.TOO_NOISY.of(math.floor(snr * 10) / 10, least)
        if found:
            kinds.add(found.kind)
            yield OfOutput(name, found)
    if kinds & {FaultKind.TOO_NOISY, FaultKind.LOST_SAMPLE}:
        yield from dict.fromkeys(_clipped_inputs(runs))


def _clipped_inputs(runs: Sequence[PairedRun]) -> Iterator[Cause]:
    for note in (note for run in runs for note in run.adaptations):
        if isinstance(note, TensorAdapted):
            for step in note.steps:
                if isinstance(step, Adaptation) and step.kind is AdaptationKind.CLIPPED:
                    yield FaultKind.CLIPPED_INPUT.of(note.name, *step.facts)


def has_random_inputs(case: StoredCase, precision: Precision | None) -> bool:
    """Returns whether the inputs of `case` were drawn, and so cannot judge a quantised file.

    A rule that the user wrote is trusted if the runtime does not tell its precision.
    """
    if case.spec.inputs is None or case.record.provenance.ranges:
        return True
    kinds = {type(rule) for rule in case.spec.inputs.values()} - {ValueInput}
    return precision is not None and kinds == {RandomInput}


def aligned(
    name: str, runs: Sequence[PairedRun], plan: TargetPlan
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the golden and actual values of all `runs`, unless their rows may be reordered."""
    own = plan.tolerance_for(name)
    pairs = [(run.golden[name], run.actual[name]) for run in runs if name in run.golden]
    if (
        own.compare == "unordered"
        or any(name in other.named_outputs for other in plan.tolerances.values())
        or any(golden.shape != actual.shape for golden, actual in pairs)
        or not any(golden.size for golden, _ in pairs)
        or (own.compare == "iou" and boxes.holds_boxes(pairs[0][0], own))
    ):
        return None
    golden, actual = (joined(side) for side in zip(*pairs, strict=True))
    return None if STRING in (golden.dtype, actual.dtype) else (golden, actual)


def _first_samples(cases: Sequence[Sequence[PairedRun]]) -> list[list[GoldenTensors]]:
    """Returns the first runs of the first cases, with a large batch cut short."""
    chosen: list[list[GoldenTensors]] = []
    count = 0
    for runs in cases:
        chosen.append([])
        for run in runs:
            golden, size = run.run.golden, run.run.golden.batch_size
            chosen[-1].append(golden.rows(0, _SAMPLES_TRIED) if size > _SAMPLES_TRIED else golden)
            if (count := count + size) >= _SAMPLES_TRIED:
                return chosen
    return chosen
