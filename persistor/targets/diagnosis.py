"""Explains why a target's outputs are far from the goldens, from a sample of its runs."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from persistor.results import Cause
from persistor.runtimes.file_graph import Precision
from persistor.runtimes.interface import Session
from persistor.targets import hints
from persistor.targets.causes import FaultKind, OfOutput
from persistor.targets.faults import LEAST_SNR, find_fault, joined
from persistor.targets.plan import GoldenTensors, TargetPlan
from persistor.targets.running import PairedRun
from persistor.tensors import Arrays

LEAST_SNRS: Mapping[Precision | None, float] = {
    Precision.FLOAT32: 60.0,
    Precision.FLOAT16: 30.0,
    **dict.fromkeys((Precision.INT16, Precision.INT8_WEIGHTS, Precision.INT8, None), LEAST_SNR),
}
"""The lowest SNR in dB that rounding explains, for each precision of a file."""

# A smaller error may follow a pattern in a right file too. An 8-bit softmax stops at 255/256.
_HARMLESS_SNR = 40.0
# Each guess about the inputs runs the target again, on about this many samples.
_SAMPLES_TRIED = 16


def faults_of(
    cases: Sequence[Sequence[PairedRun]],
    snrs: Mapping[str, float],
    session: Session,
    plan: TargetPlan,
) -> Iterator[Cause]:
    """Yields what is wrong with the outputs in `snrs`. Yields nothing if they are only noisy."""
    runs, precision = [run for runs in cases for run in runs], session.precision
    least = LEAST_SNRS[precision]
    suspects = [name for name, snr in snrs.items() if snr < max(least, _HARMLESS_SNR)]
    if suspects and (fault := hints.input_fault(_first_samples(cases), session, plan)):
        yield fault
        return
    for name in suspects:
        pair = aligned(name, runs, plan)
        if found := pair and find_fault(*pair):
            yield OfOutput(name, found)
        elif snrs[name] < least:
            yield OfOutput(name, FaultKind.TOO_NOISY.of(snrs[name], least, precision))


def aligned(
    name: str, runs: Sequence[PairedRun], plan: TargetPlan
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the golden and actual values of all `runs`, unless their rows may be reordered."""
    own = plan.tolerance_for(name)
    has_boxes = (
        own.compare == "iou" and runs[0].golden[name].ndim < 4 and not own.option("threshold")
    )
    is_named = any(name in other.named_outputs for other in plan.tolerances.values())
    pairs = [(run.golden[name], run.actual[name]) for run in runs if name in run.golden]
    if (
        has_boxes
        or is_named
        or own.compare == "unordered"
        or any(g.shape != a.shape for g, a in pairs)
    ):
        return None
    golden, actual = (joined(side) for side in zip(*pairs, strict=True))
    return (golden, actual) if golden.size and object not in (golden.dtype, actual.dtype) else None


def _first_samples(cases: Sequence[Sequence[PairedRun]]) -> list[list[GoldenTensors]]:
    """Returns the first runs of the first cases, with a large batch cut short."""
    chosen: list[list[GoldenTensors]] = []
    count = 0
    for runs in cases:
        chosen.append([])
        for run in runs:
            golden = run.run.golden
            tensors = [*golden.feedable.values(), *golden.outputs.values()]
            sizes = {len(values) for values in tensors if values.ndim}
            size = sizes.pop() if len(sizes) == 1 else 1
            if size > _SAMPLES_TRIED:
                parts = map(_first_rows, (golden.inputs, golden.intermediates, golden.outputs))
                golden = GoldenTensors(*parts)
            chosen[-1].append(golden)
            if (count := count + size) >= _SAMPLES_TRIED:
                return chosen
    return chosen


def _first_rows(arrays: Arrays) -> Arrays:
    return {name: v[:_SAMPLES_TRIED] if v.ndim else v for name, v in arrays.items()}
