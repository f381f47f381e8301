"""Pairs the tensors of a converted file with those of its source, by their values alone.

The search takes the file's tensors in order. It feeds the source with the file's values at the
pairs found so far, and runs the next few ops of the source. A *match* is a source tensor that then
equals the file's tensor within rounding. No earlier fault can spoil a match.

A tensor without a match is either wrong or has no counterpart, like a convolution before its folded
bias. The tensors that follow tell which. If they match once the tensor is fed to the source at some
place, then it belongs at that place and is wrong. If they match without it, it is left unpaired.
"""

import functools
import heapq
import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.errors import ModelError
from persistor.layers import op_kinds
from persistor.layers.pairs import Errors, Sample, SourceValues, TensorPair, total
from persistor.layers.source import SourceModel
from persistor.layers.target import TargetModel

Partners = Mapping[str, TensorPair]
"""The pair of each paired tensor of the file, by that tensor's name."""

# The number of source tensors and orders of axes that are tried as a tensor's match.
_MOST_CANDIDATES, _CANDIDATES_AFTER_MATCH = 96, 6
# No other candidate can do better than one with this relative error.
_EXACT = 1e-5
# A tensor is compared on as many samples as give it this many values.
_ENOUGH_VALUES = 128
# The number of places that are tried for a tensor that has no match.
_MOST_PLACES = 12
# How many of the file's following tensors may decide about a tensor that has no match.
_MOST_FOLLOWERS = 16
# After this many tensors that could not be placed, the file is too unlike its source for the
# costly trial of places to be worth its time.
_MOST_FAILED_TRIALS = 4
# Past this many comparisons, only matches are paired. That bounds the time for any two models.
_MOST_COMPARISONS, _COMPARISONS_PER_TENSOR = 10_000, 100
# A relative error this small leaves no room for a fault in the tensors before it.
_NEGLIGIBLE = 1e-3
# A tensor that loses more than this to rounding, or to clipping, would match almost anything.
_MOSTLY_NOISE, _MOSTLY_CLIPPED = 0.3, 0.9
# If the next layer is wrong too, only a tensor's likeness to the source's can place it.
_LEAST_CORRELATION = 0.7
# Beyond this rank there are too many transpositions to try them all.
_MOST_PERMUTED_AXES = 5


@dataclass(frozen=True)
class _Candidate:
    pair: TensorPair
    errors: Errors
    distance: int
    """How far the number of products on the source's side is from the number in the file."""

    @property
    def error(self) -> float:
        return self.errors.relative(self.errors.error)

    @property
    def is_match(self) -> bool:
        errors = self.errors
        is_vague = errors.relative(errors.rounding) > _MOSTLY_NOISE or self.error > _MOSTLY_CLIPPED
        return errors.is_explained and not (is_vague and errors.error)


def find_pairs(
    source: SourceModel, target: TargetModel, samples: Sequence[Sample], outputs: Mapping[str, str]
) -> list[TensorPair]:
    """Returns the pairs in the file's order. `outputs` maps file outputs to source outputs."""
    return _Search(source, target, samples, outputs).run()


class _Search:
    def __init__(
        self,
        source: SourceModel,
        target: TargetModel,
        samples: Sequence[Sample],
        outputs: Mapping[str, str],
    ) -> None:
        self._source, self._target, self._samples = source, target, samples
        self._order = {name: place for place, name in enumerate(target.tensors)}
        real = (name for name, tensor in target.tensors.items() if not tensor.is_unscaled)
        self._names = dict.fromkeys(n for n in real if all(n in s.file.arrays for s in samples))
        self._outputs = {n: s for n, s in outputs.items() if n in self._names and self._fit(n, s)}
        self._pairs: list[TensorPair] = []
        self._partners: dict[str, TensorPair] = {}
        self._by_source: dict[str, TensorPair] = {}
        self._failed_trials = 0
        self._comparisons_left = _MOST_COMPARISONS + _COMPARISONS_PER_TENSOR * len(self._names)
        self._recomputed = functools.lru_cache(maxsize=2)(self._start_from)

    def run(self) -> list[TensorPair]:
        for name in self._names:
            match = self._match(name, self._partners)
            for pair in [match.pair] if match else self._place(name):
                self._pairs.append(pair)
                self._partners[pair.tensor.name] = self._by_source[pair.source] = pair
        return [*self._pairs, *self._missing_ends()]

    def _match(self, name: str, partners: Partners) -> _Candidate | None:
        best = None
        # Several ops in a row may all be within rounding, so the search goes a little further.
        remaining, candidates = _MOST_CANDIDATES, self._candidates(name, partners)
        while remaining and (found := next(candidates, None)):
            remaining -= 1
            if found.is_match and (best is None or found.error < best.error):
                best, remaining = found, 0 if found.error < _EXACT else _CANDIDATES_AFTER_MATCH
            elif best and found.error < best.error / 2 and self._activates(found.pair, best.pair):
                # A range that starts at 0 acts like a ReLU, so a quantised tensor also matches the
                # input of an activation. The activation's result is its real partner.
                return None
        return best

    def _activates(self, pair: TensorPair, earlier: TensorPair) -> bool:
        is_next = self._source.parents[pair.source] == [earlier.source]
        return is_next and op_kinds.is_activation(self._source.op(pair.source))

    def _place(self, name: str) -> list[TensorPair]:
        """Returns the pairs to add for a tensor without a match. There may be none."""
        followers = self._followers(name) if self._comparisons_left > 0 else []
        unpaired = self._follow(followers, self._partners)
        if min(unpaired, default=math.inf) < _NEGLIGIBLE:
            return []
        own = list(itertools.islice(self._candidates(name, self._partners), _MOST_CANDIDATES))
        trials = []
        if self._failed_trials < _MOST_FAILED_TRIALS and self._comparisons_left > 0:
            places = self._places_for(own)
            if self._awaits_bias(name) and any(map(math.isfinite, unpaired[:1])):
                # The tensor most likely has no counterpart, so only its likeliest place is tried.
                places = sorted(own, key=lambda candidate: candidate.error)[:1]
            trials = [*self._skipped_ops(name), *(candidate.pair for candidate in places)]
        if best := self._best_trial(name, trials, followers, unpaired):
            match = best.tensor.name != name and self._match(name, self._with(best))
            return [best, match.pair] if match else [best]
        if name in self._outputs:
            return self._at_output(name, self._partners)
        if any(map(math.isfinite, unpaired)) or self._awaits_bias(name):
            return []
        self._failed_trials += 1
        return self._by_likeness(name, own) if followers else []

    def _places_for(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        """Returns the candidates that are worth a trial, the likeliest first."""
        places = []
        for tensor, group in itertools.groupby(candidates, lambda found: found.pair.source):
            if self._source.origin(tensor) == tensor:
                # If the values are all wrong, the errors cannot tell the order of the axes.
                layouts = list(group)
                closest = min(layouts, key=lambda found: found.error)
                places.append([closest] if closest.error < _MOSTLY_NOISE else layouts[:2])
        nearest = sorted(places, key=lambda layouts: layouts[0].distance)[:_MOST_PLACES]
        # The result of a ReLU also fits before the ReLU, so a later place comes first.
        place = self._source.place
        return sorted(itertools.chain(*nearest), key=lambda c: (c.distance, -place(c.pair.source)))

    def _best_trial(
        self,
        name: str,
        trials: Sequence[TensorPair],
        followers: Sequence[str],
        unpaired: Sequence[float],
    ) -> TensorPair | None:
        """Returns the trial pair with which `name` and its followers match best, if any helps."""
        best, errors = None, [math.inf, *unpaired]
        for trial in trials:
            is_own = trial.tensor.name == name
            found = self._follow(
                followers if is_own else [name, *followers], self._with(trial), trial
            )
            found = [math.inf, *found] if is_own else found
            if _is_better(found, errors):
                best, errors = trial, found
        return best

    def _follow(
        self, names: Sequence[str], partners: Partners, trial: TensorPair | None = None
    ) -> list[float]:
        """Pairs `names` on trial. Returns each one's error, which is infinite without a match."""
        errors, partners = [], ChainMap({}, dict(partners))
        products = 0
        for name in names:
            match = self._match(name, partners)
            is_telling = match and not (trial and self._only_copies(match.pair, trial))
            errors.append(
                match.errors.relative(match.errors.within_range)
                if match and is_telling
                else math.inf
            )
            products += self._ends_product(name)
            if match:
                partners[name] = match.pair
            # An activation would match at many places. A product matches at only one.
            is_settled = math.isfinite(errors[-1]) and (
                products or (errors[-1] < _NEGLIGIBLE and not trial)
            )
            if is_settled or (trial and products > 2):
                break
        return errors

    def _only_copies(self, pair: TensorPair, trial: TensorPair) -> bool:
        """Returns whether `pair` would match at any place of `trial`, because it is only a copy."""
        origin, output = self._source.origin, self._outputs.get(pair.tensor.name)
        is_at_its_output = output is not None and origin(output) == origin(trial.source)
        return origin(pair.source) == origin(trial.source) and not is_at_its_output

    def _ends_product(self, name: str) -> bool:
        """Returns whether `name` is the real-valued result of a convolution or matrix product."""
        tensors = self._target.tensors
        is_rescaled = any(tensors[parent].is_unscaled for parent in tensors[name].parents)
        return is_rescaled or op_kinds.is_product(tensors[name].op)

    def _followers(self, name: str) -> list[str]:
        """Returns the first few tensors of the file that are computed from `name`, in order."""
        found: list[str] = []
        pending, seen = [(self._order[name], name)], {name}
        while pending and len(found) <= _MOST_FOLLOWERS:
            nearest = heapq.heappop(pending)[1]
            found += [nearest] if nearest in self._names else []
            for child in set(self._target.children[nearest]) - seen:
                seen.add(child)
                heapq.heappush(pending, (self._order[child], child))
        return found[1:]

    def _skipped_ops(self, name: str) -> Iterator[TensorPair]:
        """Yields trial pairs that move an input of `name` past ops that the file may lack."""
        source, size = self._source, self._size
        for parent in self._inputs_of(name, self._partners)[1].values():
            near = itertools.takewhile(lambda item: not item[1], source.after([parent.source]))
            for later, _ in itertools.islice(near, 1, _MOST_PLACES):
                if size(later) == size(parent.source) and source.origin(later) == later:
                    yield self._moved(parent, later)

    def _moved(self, pair: TensorPair, later: str) -> TensorPair:
        """Returns `pair` with its file tensor unchanged, but paired with a later source tensor."""
        given = self._given(later, {pair.source: pair})
        return replace(pair, source=later, given=given, chain=(pair.tensor.name,))

    def _missing_ends(self) -> Iterator[TensorPair]:
        """Yields a pair for each output of the file that stops short of the source's output."""
        origin = self._source.origin
        for name, output in self._outputs.items():
            pair = self._partners.get(name)
            if pair is None or origin(pair.source) == origin(output):
                continue
            if any(later == output for later, _ in self._source.after([pair.source])):
                yield self._moved(pair, origin(output))

    def _at_output(self, name: str, partners: Partners) -> list[TensorPair]:
        found = self._compare(name, self._outputs[name], *self._inputs_of(name, partners))
        return [min(found, key=lambda item: item[1].error)[0]] if found else []

    def _awaits_bias(self, name: str) -> bool:
        readers = [self._target.tensors[child] for child in self._target.children[name]]
        return (
            len(readers) == 1 and op_kinds.is_addition(readers[0].op) and bool(readers[0].weights)
        )

    def _by_likeness(self, name: str, candidates: Sequence[_Candidate]) -> list[TensorPair]:
        """Pairs a layer with weights with the nearby source tensor that it correlates with best."""
        chain, inputs = self._inputs_of(name, self._partners)
        if not any(self._target.tensors[link].weights for link in chain):
            return []
        recomputed, sample = self._recomputed(frozenset(inputs.values()))[0], self._samples[0]

        def correlation(pair: TensorPair) -> float:
            both = pair.in_file(sample).ravel(), recomputed(pair.source, pair.given).ravel()
            with np.errstate(all="ignore"):
                return float(np.nan_to_num(np.corrcoef(*both)[0, 1])) if both[0].size > 2 else 0.0

        near = (c.pair for c in candidates if not c.distance and math.isfinite(c.error))
        best = max(near, key=correlation, default=None)
        return [best] if best and correlation(best) >= _LEAST_CORRELATION else []

    def _candidates(self, name: str, partners: Partners) -> Iterator[_Candidate]:
        """Compares the file's tensor `name` with each nearby source tensor of its size."""
        chain, inputs = self._inputs_of(name, partners)
        products = sum(op_kinds.is_product(self._target.tensors[link].op) for link in chain)
        hides_ops = any(op_kinds.is_opaque(self._target.tensors[link].op) for link in chain)
        starts = [max(inputs, key=self._source.place)] if inputs else self._source.inputs
        near = itertools.takewhile(
            lambda item: hides_ops or item[1] <= products + 1, self._source.after(starts)
        )
        free = ((s, far) for s, far in near if s in inputs or s not in self._by_source)
        fitting = ((tensor, far) for tensor, far in free if self._fit(name, tensor))
        for tensor, far in fitting:
            for pair, errors in self._compare(name, tensor, chain, inputs):
                yield _Candidate(pair, errors, abs(far - products))

    def _compare(
        self, name: str, tensor: str, chain: tuple[str, ...], inputs: Mapping[str, TensorPair]
    ) -> list[tuple[TensorPair, Errors]]:
        """Compares the file's `name` with the source's `tensor`, in each likely order of axes."""
        given, size = self._given(tensor, inputs), self._size(tensor)[0]
        samples = self._samples[: math.ceil(_ENOUGH_VALUES / size)]
        runs = self._recomputed(frozenset(inputs.values()))[: len(samples)]
        self._comparisons_left -= 1
        try:
            expected = [run(tensor, given) for run in runs]
        except ModelError:  # The file's values may be invalid here, as an index out of range is.
            return []
        variances = [self._target.rounding_variance(chain, sample.file) for sample in samples]
        layouts = _layouts(samples[0].file.arrays[name].shape, samples[0].shapes[tensor])
        pairs = (
            TensorPair(self._target.tensors[name], tensor, axes, given, chain) for axes in layouts
        )
        return [
            (pair, total(map(functools.partial(Errors.of, pair), samples, expected, variances)))
            for pair in pairs
        ]

    def _inputs_of(
        self, name: str, partners: Partners
    ) -> tuple[tuple[str, ...], dict[str, TensorPair]]:
        """Returns the unpaired tensors up to `name`, and the pairs they read by source tensor."""
        chain = self._target.unpaired_before(name, partners)
        read = (parent for link in chain for parent in self._target.tensors[link].parents)
        return tuple(chain), {partners[n].source: partners[n] for n in read if n in partners}

    def _given(self, tensor: str, inputs: Mapping[str, TensorPair]) -> dict[str, TensorPair]:
        """Returns the pairs that the source's `tensor` is computed from. `inputs` come first."""
        if tensor in inputs:
            return {tensor: inputs[tensor]}
        fed, pairs = self._samples[0].inputs, ChainMap(dict(inputs), self._by_source)
        steps = [] if tensor in fed else self._source.steps(tensor, {*pairs, *fed})
        read = (name for step in steps for name in self._source.reads(step))
        return {name: pairs[name] for name in read if name in pairs}

    def _start_from(self, _: frozenset[TensorPair]) -> list[SourceValues]:
        return [SourceValues(self._source, sample) for sample in self._samples]

    def _with(self, trial: TensorPair) -> Partners:
        return {**self._partners, trial.tensor.name: trial}

    def _size(self, tensor: str) -> list[int]:
        return [math.prod(sample.shapes[tensor]) for sample in self._samples]

    def _fit(self, name: str, tensor: str) -> bool:
        sizes = [sample.file.arrays[name].size for sample in self._samples]
        return tensor in self._source.dtypes and sizes == self._size(tensor)


def _is_better(errors: Sequence[float], others: Sequence[float]) -> bool:
    """Returns whether, at the first place where the two differ clearly, `errors` is the smaller."""
    for error, other in itertools.zip_longest(errors, others, fillvalue=math.inf):
        if max(error, other) > max(2 * min(error, other), _NEGLIGIBLE / 100):
            return error < other
    return False


def _layouts(shape: tuple[int, ...], wanted: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Returns the transpositions that may turn an array of `shape` into one of `wanted` shape."""
    same = tuple(range(len(shape)))
    channels_last = (*same[:1], *same[2:], *same[1:2])
    others = itertools.permutations(same) if len(shape) <= _MOST_PERMUTED_AXES else ()
    long = [size for size in wanted if size != 1]
    fitting = [
        axes
        for axes in (same, channels_last, *others)
        if [shape[axis] for axis in axes if shape[axis] != 1] == long
    ]
    # Transpositions that move only axes of size 1 give the same order of values.
    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
    for axes in (*fitting, same) if fitting else (same, channels_last):
        distinct.setdefault(tuple(axis for axis in axes if shape[axis] != 1), axes)
    return list(distinct.values())
