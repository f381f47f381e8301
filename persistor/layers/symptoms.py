"""Says what is wrong with a layer whose error neither rounding nor its range explains."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from persistor.layers import kernels, op_kinds
from persistor.layers.causes import LayerSymptom, SymptomKind
from persistor.layers.pairs import MOST_EXCESS, Sample, SourceValues, TensorPair
from persistor.layers.ranges import RELU6_TOP
from persistor.layers.source import SourceModel
from persistor.layers.target import TargetModel, mean_square

# An explanation must account for all but this share of the squared error, or leave only rounding.
_MOST_UNEXPLAINED = 0.03
# With fewer values than these, a curve or a line for each channel would fit by chance.
_FEWEST_FOR_CURVE, _FEWEST_FOR_LINE = 64, 5


@dataclass(frozen=True)
class _PairValues:
    """A pair's values in all samples, with a row for each place and a column for each channel."""

    actual: np.ndarray
    expected: np.ndarray
    variance: float
    """The variance that rounding is expected to add."""

    def is_explained_by(self, remainder: np.ndarray, error: np.ndarray) -> bool:
        allowed = max(_MOST_UNEXPLAINED * mean_square(error), MOST_EXCESS * self.variance)
        return mean_square(remainder) <= allowed


def layer_tensors(pair: TensorPair, source: SourceModel) -> list[str]:
    """Returns the source's tensors from the pair's inputs to the pair, in order, without copies."""
    if pair.source in pair.given or pair.source in source.inputs:
        return []
    steps = source.steps(pair.source, {*pair.given, *source.fed})
    return [name for name in steps if source.origin(name) == name]


def diagnose(
    pair: TensorPair, source: SourceModel, target: TargetModel, samples: Sequence[Sample]
) -> tuple[LayerSymptom, str | None]:
    """Returns the layer's symptom, and the source tensor to blame if that is not the main one."""
    shape = samples[0].shapes[pair.source]
    samples = [sample for sample in samples if sample.shapes[pair.source][-1:] == shape[-1:]]
    runs = [SourceValues(source, sample) for sample in samples]

    def rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([part.reshape(-1, *shape[-1:] or [1]) for part in arrays])

    expected = [run(pair.source, pair.given) for run in runs]
    values = _PairValues(
        rows([pair.in_file(sample) for sample in samples]),
        rows(list(map(pair.limited, expected, samples))),
        float(np.mean([target.rounding_variance(pair.chain, sample.file) for sample in samples])),
    )
    steps = layer_tensors(pair, source)
    if values.actual.shape != values.expected.shape:
        return SymptomKind.OTHER_VALUES.of(), None
    if (
        not (is_finite := np.isfinite(values.expected)).all()
        or not np.isfinite(values.actual).all()
    ):
        largest = float(np.abs(values.expected[is_finite]).max(initial=0))
        is_new = (is_finite & ~np.isfinite(values.actual)).any()
        return SymptomKind.NOT_FINITE.of(largest) if is_new else SymptomKind.OTHER_VALUES.of(), None
    if steps and any(given.tensor is pair.tensor for given in pair.given.values()):
        return SymptomKind.MISSING_OP.of(source.op(steps[-1])), steps[-1]
    is_input = source.origin(pair.source) in source.inputs
    if symptom := _clipping(values) or (_input_range if is_input else _linear_fault)(values):
        return symptom, None
    if not steps:
        return SymptomKind.EXTRA_OP.of(pair.tensor.op), None
    earlier = [*pair.given, *steps]
    for position in reversed(range(len(earlier))):
        inputs = [run(earlier[position], pair.given) for run in runs]
        is_alike = all(a.shape == b.shape for a, b in zip(inputs, expected, strict=True))
        if is_alike and _is_function_of(rows(inputs), values):
            if position == len(earlier) - 1 and not op_kinds.is_activation(source.op(steps[-1])):
                return SymptomKind.EXTRA_OP.of("an activation"), None
            return SymptomKind.OTHER_ACTIVATION.of(source.op(steps[-1])), steps[-1]
    return _by_ops(pair, [source.op(name) for name in steps], target), None


def _clipping(values: _PairValues) -> LayerSymptom | None:
    """Finds clipping by an op such as Clip. Limits of 0 and 6 are an activation's."""
    actual, expected = values.actual, values.expected
    low, high = float(actual.min()), float(actual.max())
    is_outside = (expected < low) | (expected > high)
    is_activation = np.isclose(high, RELU6_TOP, rtol=0.02) or not (expected > high).any()
    remainder = actual - np.clip(expected, low, high)
    if is_activation or low == high or not values.is_explained_by(remainder, actual - expected):
        return None
    needed = float(expected.min()), float(expected.max())
    return SymptomKind.CLIPPED.of(float(is_outside.mean()), low, high, *needed)


def _input_range(values: _PairValues) -> LayerSymptom | None:
    actual, expected = (side.astype(np.float64) for side in (values.actual, values.expected))
    factor = float(_slope(expected - expected.mean(), actual - actual.mean()))
    offset = float(actual.mean() - factor * expected.mean())
    if not values.is_explained_by(actual - factor * expected - offset, actual - expected):
        return None
    is_noise = offset**2 < MOST_EXCESS * values.variance
    return SymptomKind.INPUT_RANGE.of(factor, 0.0 if is_noise else offset)


def _linear_fault(values: _PairValues) -> LayerSymptom | None:
    """Finds a wrong scale or bias, among the values that no activation or range has cut off."""
    actual, expected = values.actual, values.expected
    is_free = np.ones(actual.shape, bool)
    for side in (actual, expected):
        is_free &= (side > side.min()) & (side < side.max())
    if is_free.sum() < _FEWEST_FOR_LINE:
        return None
    x, y = (np.where(is_free, side, 0).astype(np.float64) for side in (expected, actual))
    error = (y - x)[is_free]
    if mean_square(error) <= MOST_EXCESS * values.variance:
        return None
    factor = _slope(x, y)
    if values.is_explained_by((y - factor * x)[is_free], error):
        return SymptomKind.WRONG_SCALE.of(float(factor))
    counts = is_free.sum(axis=0)
    if is_free.sum() < _FEWEST_FOR_LINE * np.count_nonzero(counts):
        return None
    x, y = (np.where(is_free, side - side.sum(axis=0) / counts.clip(1), 0) for side in (x, y))
    explanations = {
        SymptomKind.OTHER_BIAS.of(): x,
        SymptomKind.WRONG_SCALE.of(float(_slope(x, y))): _slope(x, y) * x,
        SymptomKind.OTHER_CHANNEL_SCALES.of(): _slope(x, y, axis=0) * x,
    }
    fitting = (
        s for s, fit in explanations.items() if values.is_explained_by((y - fit)[is_free], error)
    )
    # If the channels hardly vary between the samples, a shift of each would explain any fault.
    varies = not values.is_explained_by(x[is_free], error)
    return next(fitting, None) if varies else None


def _slope(x: np.ndarray, y: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.asarray((x * y).sum(axis) / np.maximum((x * x).sum(axis), np.finfo(float).tiny))


def _is_function_of(inputs: np.ndarray, values: _PairValues) -> bool:
    """Returns whether the file's values lie on one curve over `inputs`."""
    if inputs.size < _FEWEST_FOR_CURVE or np.ptp(values.actual) == 0:
        return False
    curve = values.actual.ravel()[np.argsort(inputs, axis=None)]
    # A value's distance from the middle of its neighbours has 1.5 times its own variance.
    roughness = (curve[1:-1] - (curve[2:] + curve[:-2]) / 2) / np.sqrt(1.5)
    return values.is_explained_by(roughness, values.actual - values.expected)


def _by_ops(pair: TensorPair, source_ops: Sequence[str], target: TargetModel) -> LayerSymptom:
    tensors = [target.tensors[name] for name in pair.chain]
    for own in filter(op_kinds.is_pooling, source_ops):
        for other in filter(op_kinds.is_pooling, (tensor.op for tensor in tensors)):
            if op_kinds.is_maximum(own) != op_kinds.is_maximum(other):
                return SymptomKind.OTHER_OP.of(own, other)
    weights = [tensor.weights[0] for tensor in tensors if tensor.weights]
    if not weights:
        return SymptomKind.OTHER_VALUES.of()
    return kernels.weights_symptom(max(weights, key=lambda found: found.values.size))


def hidden_weights_fault(
    pair: TensorPair, source: SourceModel, target: TargetModel
) -> tuple[LayerSymptom | None, str | None]:
    """Finds wrong weights in quantised layers whose result is within rounding of the source's.

    Returns the symptom, and the source tensor to blame.
    """
    steps = layer_tensors(pair, source)

    def has_own_weights(name: str) -> bool:
        """Returns False if the op before this product may have been folded into its weights."""
        [parent] = source.parents[name]
        while (parent := source.origin(parent)) in steps and "Pad" in source.op(parent):
            parent = source.parents[parent][0]
        op = source.op(parent)
        return parent not in steps or op_kinds.is_activation(op) or op_kinds.is_pooling(op)

    known = {
        name: kernel
        for name in steps
        if (kernel := source.kernel(name)) is not None and has_own_weights(name)
    }
    for tensor in (target.tensors[name] for name in pair.chain):
        if op_kinds.is_product(tensor.op) and tensor.weights:
            weights = tensor.weights[0]
            variance = float(target.weight_variance(weights).mean())
            if weights.scale is not None and (name := kernels.changed(weights, known, variance)):
                return kernels.weights_symptom(weights), name
    return None, None
