"""Looks inside an int8 file for mistakes that its outputs can hide, without loading TensorFlow.

Right conversions of one model differ by several dB, so an `snr` bound must leave that much room.
A mistake that costs less than that still shows in the file's ranges or weights.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.errors import PersistorError
from persistor.layers import op_kinds, ranges
from persistor.runtimes.file_graph import FileGraph, Levels, Precision
from persistor.runtimes.interface import Session
from persistor.targets.causes import Fault, FaultKind
from persistor.targets.feeding import first_calls, pair_inputs
from persistor.targets.plan import GoldenTensors, TargetPlan
from persistor.tensors import Arrays, is_float

_MOST_SAMPLES = 20
# Calibration on noise leaves ranges that new noise fills, and rarely exceeds. Noise that is fed to
# a right file exceeds some range nearly every time.
_LEAST_USED_BY_NOISE, _MOST_SATURATED_BY_NOISE = 0.7, 0.3
# Such a file is at fault if the real samples use less than this share of what the noise uses.
_LEAST_BESIDE_NOISE = 0.8
# In a few dimensions, noise comes near every real sample, and so is fair calibration data.
_FEWEST_INPUT_VALUES = 256


@dataclass(frozen=True)
class Signs:
    fault: Fault | None = None
    """A mistake that the file proves by itself."""
    suspicion: Fault | None = None
    """Something that is a mistake unless the source has it too. Only its layers can tell."""


def look_inside(runs: Iterable[GoldenTensors], session: Session, plan: TargetPlan) -> Signs:
    """Returns what the target's weights show, and its tensors on the first samples of `runs`."""
    if session.precision is not Precision.INT8 or (graph := session.file_graph()) is None:
        return Signs()
    suspicion = _coarse_weights(graph)
    # A first run starts from an empty state, so it says little about the ranges.
    if plan.has_state or not (tensors := _own_ranges(graph)):
        return Signs(suspicion=suspicion)
    try:
        calls = list(_single_calls(runs, session, plan))
        real = _measure(graph, tensors, calls)
        fault = _calibrated_on_noise(graph, real, calls)
    except PersistorError:
        return Signs(suspicion=suspicion)  # The file cannot run on single samples.
    if ranges.are_too_wide([use.used for use in real.values()], len(calls)):
        suspicion = FaultKind.RANGES_UNUSED.of()
    elif plan.source_ops and not any(map(op_kinds.is_clipping, plan.source_ops)):
        cut = (n for n, use in real.items() if use.saturated and ranges.is_relu6(*use.limits))
        suspicion = next(map(FaultKind.CUT_AT_SIX.of, cut), suspicion)
    return Signs(fault, suspicion)


def _coarse_weights(graph: FileGraph) -> Fault | None:
    """Finds a layer with few bits. A file in which most layers have few is a choice."""
    products = {n: op for n, op in graph.computed.items() if op_kinds.is_product(op.type)}
    counts = {
        name: max(weights, key=lambda found: found.values.size).few_levels()
        for name, op in products.items()
        if (weights := graph.weights_of(op))
    }
    coarse = {name: count for name, count in counts.items() if count}
    if not coarse or len(coarse) > len(counts) / 2:
        return None
    return FaultKind.COARSE_WEIGHTS.of(*next(iter(coarse.items())))


def _own_ranges(graph: FileGraph) -> dict[str, Levels]:
    """Returns the quantised tensors in order, without those that inherit or fix their range."""
    found: dict[str, Levels] = {}
    for name in (*graph.inputs.values(), *graph.computed):
        op, levels = graph.computed.get(name), graph.levels(name)
        if levels is None or levels.low.size > 1:
            continue
        if op is None or ranges.is_calibrated(levels, op.type, map(graph.levels, op.inputs)):
            found[name] = levels
    return found


def _single_calls(
    runs: Iterable[GoldenTensors], session: Session, plan: TargetPlan
) -> Iterator[Arrays]:
    """Yields the target's feeds for each of the first samples."""
    left = _MOST_SAMPLES
    for run in runs:
        for row in range(min(run.batch_size, left)):
            sample = run.rows(row, row + 1) if run.batch_size > 1 else run
            yield first_calls(sample, pair_inputs(sample, session, plan), session, plan)[0]
        if (left := left - run.batch_size) <= 0:
            return


@dataclass(frozen=True)
class _RangeUse:
    limits: tuple[float, float]
    used: float
    """The share of the range that the values span."""
    saturated: float
    """The share of the samples in which a value lies at a limit other than 0."""


def _measure(
    graph: FileGraph, tensors: dict[str, Levels], calls: Sequence[Arrays]
) -> dict[str, _RangeUse]:
    inner = [name for name in tensors if name in graph.computed]
    ends: dict[str, list[np.ndarray]] = {name: [] for name in tensors}
    for feeds in calls:
        arrays = {
            graph.inputs[port]: values for port, values in feeds.items() if port in graph.inputs
        }
        for name, values in (arrays | dict(graph.run(feeds, inner))).items():
            if name in tensors and values.size:
                ends[name].append(np.array([values.min(), values.max()]))
    found = {}
    for name, levels in ((name, tensors[name]) for name in ends if ends[name]):
        (low, high), step = levels.limits, float(levels.step.max())
        lows, highs = levels.real(np.stack(ends[name])).reshape(-1, 2).T
        at_limit = (lows < min(low + step / 2, -step)) | (highs > max(high - step / 2, step))
        used = ranges.used_share(levels.limits, float(lows.min()), float(highs.max()))
        found[name] = _RangeUse((low, high), min(used, 1.0), float(at_limit.mean()))
    return found


def _calibrated_on_noise(
    graph: FileGraph, real: dict[str, _RangeUse], calls: Sequence[Arrays]
) -> Fault | None:
    """Finds ranges that fit uniform noise, and that the real samples leave partly unused."""
    # The first range is the input's, and that of a ReLU6 is the same for any calibration data.
    inner = [name for name, use in list(real.items())[1:] if not ranges.is_relu6(*use.limits)]
    are_enough = len(inner) >= ranges.FEWEST_TENSORS and len(calls) >= ranges.FEWEST_SAMPLES
    if not are_enough or len(calls[0]) != 1:
        return None
    [(port, fed)] = calls[0].items()
    by_samples = statistics.mean(real[name].used for name in inner)
    if fed.size < _FEWEST_INPUT_VALUES or by_samples >= _LEAST_BESIDE_NOISE:
        return None
    random = np.random.default_rng(0)
    low, high = next(iter(real.values())).limits
    if fed.dtype in (np.int8, np.uint8):
        low, high = np.iinfo(fed.dtype).min, np.iinfo(fed.dtype).max + 1
    elif not is_float(fed.dtype):
        return None  # Ids have no range of their own.
    noise = [{port: random.uniform(low, high, fed.shape).astype(fed.dtype)} for _ in calls]
    uses = _measure(graph, {n: levels for n in inner if (levels := graph.levels(n))}, noise)
    by_noise = statistics.mean(use.used for use in uses.values())
    is_exceeded = max(use.saturated for use in uses.values()) > _MOST_SATURATED_BY_NOISE
    if is_exceeded or by_noise < max(_LEAST_USED_BY_NOISE, by_samples / _LEAST_BESIDE_NOISE):
        return None
    return FaultKind.CALIBRATED_ON_NOISE.of(by_noise, by_samples)
