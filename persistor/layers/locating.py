"""Measures each layer of a converted file against its source, and names the first one at fault."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from persistor.errors import ModelError, PersistorError
from persistor.graphdef.interface import likely_outputs
from persistor.graphdef.nodes import source_node
from persistor.layers import op_kinds, ranges
from persistor.layers.causes import LayerComparison, LayerSymptom, SymptomKind
from persistor.layers.pairing import find_pairs
from persistor.layers.pairs import Errors, Sample, SourceValues, TensorPair, squared_error, total
from persistor.layers.source import SourceModel, source_graph
from persistor.layers.symptoms import diagnose, hidden_weights_fault, layer_tensors
from persistor.layers.target import TargetModel, mean_square
from persistor.manifest.spec import FixtureSpec
from persistor.results import Cause, LayerRow, Raised
from persistor.runtimes.interface import Session
from persistor.tensors import Arrays

FeedsFor = Callable[[Arrays], Sequence[Arrays]]
"""Turns inputs of the source model into the feeds for each run of the target that they need."""

_MOST_SAMPLES = 32
# The pairing keeps every tensor of its samples in memory, so a large model gets only one sample.
_MOST_PAIRING_SAMPLES, _MOST_PAIRING_VALUES = 8, 2**20
# A right file clips the odd sample that lies outside its calibration data. Clipping is a fault
# if it causes at least this error in over this share of the samples.
_CLIPPING_ERROR, _CLIPPED_SAMPLES = 0.03, 1 / 3
# Values that use less than this share of their range have lost about 4 of their bits.
_LEAST_USED = 1 / 12
# The part of a range that is unused does no harm while the rounding error stays below this.
_HARMLESS_ROUNDING = 0.005
# A layer that adds more than this error is at fault, even if its precision explains the error.
_MOST_ROUNDING = 0.5
# Ranges that fit badly are harmless if together they cause at most this share of the outputs'
# squared error, or this error. If they cause more, only a layer below the last share is harmless.
_HARMLESS_SHARE, _HARMLESS_ERROR, _NO_SHARE = 1 / 3, 0.01, 0.05


def compare_layers(
    spec: FixtureSpec,
    folder: Path,
    session: Session,
    samples: Iterable[Arrays],
    feeds_for: FeedsFor,
    outputs: Mapping[str, str],
    *,
    has_failed: bool,
) -> LayerComparison:
    """Compares the inner tensors of the target in `session` with those of the model of `spec`.

    `folder` holds a golden of `spec`. Each of `samples` has inputs for the source model, and only
    the first few are used. `outputs` maps the source's outputs to the names of the target's ports.
    """
    try:
        batches = iter(samples)
        if (first := next(batches, None)) is None or (file := session.file_graph()) is None:
            raise ModelError("the target's runtime does not show the tensors inside a model.")
        with source_graph(spec, folder, list(first), list(outputs)) as graph:
            ends = list(outputs) or likely_outputs(graph)
            with contextlib.closing(SourceModel(graph, first, ends)) as source:
                comparison = _LayerSearch(source, TargetModel(file), feeds_for, outputs)
                inputs = itertools.chain([first], batches)
                return LayerComparison(comparison.layers(inputs, has_failed=has_failed))
    except PersistorError as error:
        return LayerComparison(obstacle=Raised.of(error))


@dataclass
class _Meter:
    """What has been measured of one pair so far. Its size does not depend on the tensor's."""

    pair: TensorPair
    added: list[Errors] = field(default_factory=list)
    """For each sample, the errors when the source's ops get the file's own inputs."""
    whole: Errors = field(default_factory=Errors)
    """The error against the source model as it runs by itself."""
    low: float = math.inf
    high: float = -math.inf
    clipped: int = 0
    clipped_samples: int = 0
    size: int = 0

    def add(self, sample: Sample, expected: np.ndarray, own: np.ndarray, variance: float) -> None:
        actual = self.pair.in_file(sample)
        self.added.append(Errors.of(self.pair, sample, expected, variance))
        self.whole += Errors(mean_square(np.nan_to_num(own)) * own.size, squared_error(actual, own))
        self.size += expected.size
        if self.pair.tensor.levels and expected.shape == actual.shape:
            self.low = min(self.low, float(expected.min()), float(own.min()))
            self.high = max(self.high, float(expected.max()), float(own.max()))
            # Clipping that only an earlier layer's error causes is no fault of this range.
            if self.added[-1].error > self.added[-1].within_range:
                self.clipped += int(np.count_nonzero(self.pair.limited(own, sample) != own))
                self.clipped_samples += all(self._is_clipped(v, sample) for v in (expected, own))

    def _is_clipped(self, values: np.ndarray, sample: Sample) -> bool:
        lost = values - self.pair.limited(values, sample)
        return mean_square(lost) > _CLIPPING_ERROR**2 * mean_square(values)

    @property
    def limits(self) -> tuple[float, float]:
        levels = self.pair.tensor.levels
        return levels.limits if levels else (0.0, 0.0)

    @property
    def used(self) -> float:
        return ranges.used_share(self.limits, self.low, self.high)

    @property
    def is_cut_at_six(self) -> bool:
        """Whether the file's range is that of a ReLU6, which the source's values exceed."""
        return ranges.is_relu6(*self.limits) and self.high > 1.01 * ranges.RELU6_TOP

    @property
    def is_clipped(self) -> bool:
        return self.clipped_samples > _CLIPPED_SAMPLES * len(self.added)


class _LayerSearch:
    def __init__(
        self,
        source: SourceModel,
        target: TargetModel,
        feeds_for: FeedsFor,
        outputs: Mapping[str, str],
    ) -> None:
        self._source, self._target, self._feeds_for = source, target, feeds_for
        self._outputs = {target.outputs[port]: name for name, port in outputs.items()}

    def layers(self, batches: Iterable[Arrays], *, has_failed: bool) -> tuple[LayerRow, ...]:
        parts = itertools.chain.from_iterable(map(self._split, batches))
        inputs = list(itertools.islice(parts, _MOST_SAMPLES))
        probes = self._pairing_samples(inputs)
        meters = self._measure(inputs, probes)
        first = next((meter for meter in meters if not total(meter.added).is_explained), None)
        if first and first.added[0].is_explained:
            # The first sample hides this difference, so it may also have misled the pairing.
            excess = [errors.within_range - errors.rounding for errors in first.added]
            inputs.insert(0, inputs.pop(int(np.argmax(excess))))
            probes = self._pairing_samples(inputs)
            meters = self._measure(inputs, probes)
        meters = [meter for meter in meters if meter.size]
        rows = self._judge(meters, probes)
        harmless = self._harmless_ranges(rows, meters, inputs)
        # If nothing else explains a failure, even a fault with little effect is worth naming.
        if not has_failed or any(row.fault for pair, row in rows.items() if pair not in harmless):
            rows |= {pair: replace(rows[pair], fault=None) for pair in harmless}
        return tuple(row for pair, row in rows.items() if row.fault or self._is_layer(pair, row))

    def _split(self, batch: Arrays) -> Iterator[Arrays]:
        """Cuts a batch into the smallest parts that both models can take."""
        count = max((len(values) for values in batch.values() if values.ndim > 1), default=0)
        rowwise = [name for name, values in batch.items() if values.shape[:1] == (count,)]

        def part(start: int, rows: int) -> Arrays:
            chosen = np.minimum(np.arange(start, start + rows), count - 1)
            return {n: values[chosen] if n in rowwise else values for n, values in batch.items()}

        rows = 0
        if rowwise and all(map(self._source.has_free_batch, rowwise)):
            with contextlib.suppress(PersistorError):
                # A target with a fixed batch size gets the one row repeated to that size.
                one, fed = part(0, 1), self._feeds_for(part(0, 1))[0].values()
                sizes = [one[name].size for name in rowwise]
                repeats = (len(v) for v in fed if v.ndim > 1 and v.size // len(v) in sizes)
                rows = next(repeats, 1)
        yield from (part(start, rows) for start in range(0, count, rows)) if rows else [batch]

    def _sample(self, inputs: Arrays, tensors: Iterable[str] = ()) -> tuple[Sample, Arrays]:
        """Runs both models. Also returns the source's own values of `tensors`."""
        own, shapes = self._source.run(inputs, tensors)
        return Sample(inputs, shapes, self._target.run(self._feeds_for(inputs))), own

    def _pairing_samples(self, inputs: Sequence[Arrays]) -> list[Sample]:
        first = self._sample(inputs[0])[0]
        size = sum(values.size for values in first.file.arrays.values())
        count = min(_MOST_PAIRING_SAMPLES, _MOST_PAIRING_VALUES // max(size, 1))
        return [first, *(self._sample(later)[0] for later in inputs[1:count])]

    def _measure(self, inputs: Sequence[Arrays], probes: Sequence[Sample]) -> list[_Meter]:
        pairs = find_pairs(self._source, self._target, probes, self._outputs)
        meters = [_Meter(pair) for pair in pairs]
        for fed in inputs:
            sample, own = self._sample(fed, (pair.source for pair in pairs))
            for meter, pair in zip(meters, pairs, strict=True):
                try:
                    if pair.fits(sample):
                        expected = SourceValues(self._source, sample)(pair.source, pair.given)
                        variance = self._target.rounding_variance(pair.chain, sample.file)
                        meter.add(sample, expected, own[pair.source].astype(np.float32), variance)
                        continue
                except ModelError:
                    pass
                meter.added.append(Errors())
        return meters

    def _judge(
        self, meters: Sequence[_Meter], probes: Sequence[Sample]
    ) -> dict[TensorPair, LayerRow]:
        least_used = ranges.LEAST_USED_BY_INPUT if self._are_too_wide(meters) else _LEAST_USED
        rows: dict[TensorPair, LayerRow] = {}
        for meter in meters:
            pair, errors = meter.pair, total(meter.added)
            facts = (*meter.limits, meter.low, meter.high)
            is_coarse = errors.relative(errors.error) > _HARMLESS_ROUNDING
            symptom, blamed, rounding = None, None, errors.rounding
            if not errors.is_explained:
                symptom, blamed = diagnose(pair, self._source, self._target, probes)
            elif meter.is_cut_at_six:
                blamed = self._source.origin(pair.source)
                symptom = SymptomKind.OTHER_ACTIVATION.of(self._source.op(blamed))
            elif meter.is_clipped:
                symptom = SymptomKind.CLIPPED.of(meter.clipped / meter.size, *facts)
            elif self._has_own_range(pair) and 0 < meter.used < least_used and is_coarse:
                symptom = SymptomKind.RANGE_UNUSED.of(meter.used, *facts)
                rounding *= meter.used**2
            elif self._drowns_values(pair, errors):
                symptom = SymptomKind.TOO_COARSE.of(pair.tensor.precision)
            else:
                symptom, blamed = hidden_weights_fault(pair, self._source, self._target)
                rounding += max(errors.error - errors.within_range, 0)  # A few clipped outliers.
            node = blamed or self._main_tensor(pair)
            rows[pair] = LayerRow(
                source_node(node),
                self._source.op(node),
                pair.source,
                pair.tensor.name,
                pair.tensor.op,
                pair.tensor.precision,
                meter.whole.relative(meter.whole.error),
                errors.relative(errors.error),
                errors.relative(rounding),
                symptom,
            )
            if symptom and symptom.kind is SymptomKind.OTHER_BIAS:
                for parent, stale in _stale_scales(pair):
                    rows[parent] = replace(rows[parent], fault=rows[parent].fault or stale)
        return rows

    def _are_too_wide(self, meters: Sequence[_Meter]) -> bool:
        used = [meter.used for meter in meters if self._has_own_range(meter.pair)]
        return bool(used) and ranges.are_too_wide(used, len(meters[0].added))

    def _harmless_ranges(
        self,
        rows: Mapping[TensorPair, LayerRow],
        meters: Sequence[_Meter],
        inputs: Sequence[Arrays],
    ) -> list[TensorPair]:
        """Returns the layers whose range fits badly, but whose error hardly reaches the outputs.

        A right file may clip values that the next ReLU or pooling would drop anyway.
        """
        read = {given for meter in meters for given in meter.pair.given.values()}
        ends = [meter for meter in meters if meter.pair not in read]
        errors = np.array([end.whole.error for end in ends])
        tiny = _HARMLESS_ERROR**2 * np.array([end.whole.signal for end in ends])
        stale = {parent for meter in meters for parent, _ in _stale_scales(meter.pair)}
        effects: dict[TensorPair, np.ndarray] = {}
        for meter in () if self._are_too_wide(meters) else meters:
            fault = rows[meter.pair].fault
            if self._may_be_harmless(meter, fault) and meter.pair not in stale:
                effects[meter.pair] = self._effects(meter.pair, ends, inputs)
                if not np.all(sum(effects.values()) <= np.maximum(_HARMLESS_SHARE * errors, tiny)):
                    return [p for p, own in effects.items() if all(own <= _NO_SHARE * errors)]
            elif fault:
                break
        return list(effects)

    def _may_be_harmless(self, meter: _Meter, fault: Cause | None) -> bool:
        if not (isinstance(fault, LayerSymptom) and total(meter.added).is_explained):
            return False
        if fault.kind is not SymptomKind.CLIPPED:
            return fault.kind in (SymptomKind.RANGE_UNUSED, SymptomKind.TOO_COARSE)
        # A tensor's own range clips often only if the calibration data was unlike the samples.
        # Some ops, such as Select, force the range of their result on their inputs.
        readers = (self._target.tensors[n] for n in self._target.children[meter.pair.tensor.name])
        return any(reader.levels and reader.levels.limits == meter.limits for reader in readers)

    def _effects(
        self, pair: TensorPair, ends: Sequence[_Meter], inputs: Sequence[Arrays]
    ) -> np.ndarray:
        """Returns the squared error that this layer alone causes at each of `ends`."""
        effects = np.zeros(len(ends))
        for sample in (self._sample(fed)[0] for fed in inputs):
            if pair.fits(sample):
                before, after = (SourceValues(self._source, sample) for _ in range(2))
                for number, end in enumerate(meter.pair.source for meter in ends):
                    own = before(end, pair.given)
                    changed = after(end, {**pair.given, pair.source: pair})
                    is_alike = changed.shape == own.shape
                    effects[number] += squared_error(changed, own) if is_alike else math.inf
        return effects

    def _drowns_values(self, pair: TensorPair, errors: Errors) -> bool:
        # The probability of a rare class may rightly be rounded to zero.
        is_probability = op_kinds.has_fixed_range(self._source.op(self._main_tensor(pair)))
        return errors.relative(errors.within_range) > _MOST_ROUNDING and not is_probability

    def _has_own_range(self, pair: TensorPair) -> bool:
        tensor = pair.tensor
        earlier = (self._target.tensors[parent].levels for parent in tensor.parents)
        return tensor.levels is not None and ranges.is_calibrated(tensor.levels, tensor.op, earlier)

    def _is_layer(self, pair: TensorPair, row: LayerRow) -> bool:
        """Returns False for a tensor that only copies an earlier one, such as a transposition."""
        is_input = not pair.tensor.parents
        return is_input or bool(layer_tensors(pair, self._source)) or row.added_error > 1e-6

    def _main_tensor(self, pair: TensorPair) -> str:
        """Returns the source tensor whose node a user would call this pair's layer."""
        while not (steps := layer_tensors(pair, self._source)):
            if not pair.given:
                return self._source.origin(pair.source)
            pair = pair.given[max(pair.given, key=self._source.place)]
        for is_main in (op_kinds.is_product, op_kinds.is_pooling, lambda op: "Pad" not in op):
            if found := [name for name in steps if is_main(self._source.op(name))]:
                return found[0]
        return steps[0]


def _stale_scales(pair: TensorPair) -> Iterator[tuple[TensorPair, LayerSymptom]]:
    """Yields the input of a quantised layer, if its scale is not the one that the bias assumes.

    The runtime takes the bias's scale to be the input's scale times the weights' scale. So a wrong
    scale on one layer's result shows as a wrong bias in the next layer.
    """
    scales = [found.scale for found in pair.tensor.weights if found.scale is not None]
    for parent in pair.given.values():
        if (levels := parent.tensor.levels) and len(scales) == 2 and scales[1].all():
            factor = float(levels.step.mean() * scales[0].mean() / scales[1].mean())
            if not math.isclose(factor, 1, rel_tol=0.02):
                yield parent, SymptomKind.STALE_SCALE.of(factor)
