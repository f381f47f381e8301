"""Computes the runs of a golden. This runs in a worker.

`Player` runs an open model several times in order, with its state carried. `record_runs` decides
how many runs there are, and which default ranges they use.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from persistor.compare.tolerance import EXACT, Tolerance
from persistor.errors import InputError, ModelError
from persistor.execution.session import GraphRunner
from persistor.fixtures.fixture import FixtureData, Run, all_outputs
from persistor.fixtures.record import Behind, Provenance
from persistor.goldens.behind import is_large, sampled
from persistor.goldens.diff import Golden, GoldenDiff
from persistor.goldens.feeds import Feeds, errors_at
from persistor.graphdef.effects import is_random, lasting_ops
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.graph import Graph
from persistor.graphdef.index_inputs import lookups
from persistor.graphdef.saturation import End, find_ends
from persistor.inputs.fitting import fits
from persistor.inputs.ranges import FIRST_RANGE, RANGES, rule_in_range
from persistor.manifest.spec import RandomInput
from persistor.models.protocol import Computed, Model
from persistor.tensors import Arrays, dtype_name, is_inexact, shape_text

_Rules = Mapping[str, RandomInput]

_RUNS_IF_LARGE, _RUNS_IF_SMALL, _RUNS_FOR_MORE_SAMPLES = 4, 8, 16
_MOST_SMALL_VALUES, _FEW_OUTPUT_VALUES = 2**14, 4
_MOST_BYTES_OF_LATER_RUNS = 2**31
# Another CPU moves each layer's float32 values by a few last bits, which is about this much.
_NUDGE = 1e-6


class Player:
    """Computes the runs of a golden: the outputs, intermediates, and tensors behind the ends.

    `saturating` lists the outputs to look behind. See `graphdef.saturation` for the term *end*.
    """

    def __init__(
        self,
        model: Model,
        feeds: Feeds,
        outputs: Sequence[str],
        intermediates: Sequence[str],
        saturating: Sequence[str],
    ) -> None:
        self.model, self.feeds, self.outputs = model, feeds, outputs
        self._globs = intermediates
        self._inlined: GraphRunner | None = None
        ends = model.ends(feeds.first, saturating) if saturating else []
        self.fetched = list(dict.fromkeys([*outputs, *(end.tensor for end in ends or ())]))
        """The tensors that the model itself is asked for."""
        self._ends = self._ends_inside_functions(saturating) if ends is None else ends
        self.first = Computed({})
        """All that the model reported for run 0 of the last `play`."""
        self.behind: dict[str, Behind] = {}
        """The intermediates of the last `play` that feed an end."""
        self.sources: dict[str, End] = {}
        """The end that each tensor in `behind` was taken from."""
        self._sampled: set[str] = set()

    def play(self, inputs: Iterable[Arrays]) -> Iterator[Run]:
        """Resets the model, and yields a run for each item of `inputs`."""
        self.model.reset()
        if self._inlined:
            self._inlined.reset()
        state: Arrays = {}
        for number, given in enumerate(inputs):
            fed = {**given, **state}
            computed, hidden = self._compute(fed, number)
            if number == 0:
                self._note_first(computed, hidden)
            kept = {
                n: v for n, v in computed.intermediates.items() if n in self.first.intermediates
            }
            for name, end in self.sources.items():
                values = hidden[end.tensor]
                kept[name] = sampled(values, end.axis) if name in self._sampled else values
            state = self._next_state(computed.predictions)
            yield Run(fed, computed.predictions, kept)

    def _ends_inside_functions(self, outputs: Sequence[str]) -> list[End]:
        """Finds ends that the model cannot fetch, and prepares a copy of the graph that can."""
        fed = self.feeds.first
        graph = inline_calls(self.model.freeze(fed, self.outputs).graph)
        ends = find_ends(graph, {name: name for name in outputs}, fed) or []
        if ends:
            self._inlined = GraphRunner(graph, [*fed, *self.outputs, *(e.tensor for e in ends)])
        return ends

    def _compute(self, fed: Arrays, number: int) -> tuple[Computed, Arrays]:
        """Returns the result of one run, and the values of the tensors that feed the ends."""
        try:
            computed = self.model.run(fed, self.fetched, self._globs)
        except ModelError as error:
            if number:
                raise ModelError(f"run {number}: {error}") from error
            raise
        hidden = computed.predictions
        if self._inlined:
            hidden = self._inlined.run(fed, [end.tensor for end in self._ends])
        predictions = {name: computed.predictions[name] for name in self.outputs}
        return replace(computed, predictions=predictions), hidden

    def _note_first(self, computed: Computed, hidden: Arrays) -> None:
        self.first, self.behind, self.sources, self._sampled = computed, {}, {}, set()
        for number, end in enumerate(self._ends):
            if end.tensor in computed.intermediates:
                continue
            # Each output gets a copy of its own, because each has its own tolerance.
            name, axis, stem = end.tensor, end.axis, end.tensor.replace(":", "_")
            if is_large(hidden[name]):
                name, axis = f"{stem}/sample_{number}", None if axis is None else -1
                self._sampled.add(name)
            elif name in self.behind or name in self.outputs:
                name = f"{stem}/copy_{number}"
            self.behind[name], self.sources[name] = Behind(end.output, end.op, axis), end

    def _next_state(self, predictions: Arrays) -> Arrays:
        state = {name: predictions[output] for name, output in self.feeds.state.items()}
        for name, values in state.items():
            spec = self.model.find_input(name)
            if values.dtype != spec.dtype or not fits(values.shape, spec):
                with errors_at(self.feeds.place("state")):
                    raise InputError(
                        f"the output '{self.feeds.state[name]}' is {dtype_name(values.dtype)} "
                        f"{shape_text(values.shape)}, so it cannot feed the input '{name}', which "
                        f"is {dtype_name(spec.dtype)} {shape_text(spec.shape)}. Correct the pair "
                        "under `state`."
                    )
        return state


def record_runs(
    player: Player, graph: Graph, compared: Mapping[str, Tolerance], earlier: Provenance | None
) -> tuple[list[Run], tuple[str, ...]]:
    """Computes every run of a golden. Returns the runs, and the names of their default ranges.

    `compared` has the tolerance of each output whose values count. `earlier` is the provenance of
    a golden of the same entry and model, whose ranges are then kept.
    """
    feeds = player.feeds
    has_state = bool(feeds.state) or player.model.has_state(feeds.first, player.fetched)
    wants_several = has_state or bool(feeds.ranged and compared)
    # The search tries the model many times, so no op may remember a run in spite of a reset.
    if feeds.ranged and all(map(is_random, lasting_ops(graph, player.outputs, feeds.first))):
        search = _RangeSearch(player, graph, compared, has_state)
        return search.record(_run_count(feeds, search.sample, has_state, wants_several), earlier)
    played = player.play(feeds.of_run(run, {}) for run in itertools.count())
    count = _run_count(feeds, first := next(played), has_state, wants_several)
    return [first, *itertools.islice(played, count - 1)], (FIRST_RANGE,) if feeds.ranged else ()


def _run_count(feeds: Feeds, sample: Run, has_state: bool, wants_several: bool) -> int:
    """Returns the number of runs. Raises if so many runs like `sample` take too many bytes."""
    changing = (sample.inputs[name] for name in (*feeds.per_run, *feeds.drawn, *feeds.state))
    size = sum(values.nbytes for values in (*changing, *all_outputs(sample).values()))
    most = 1 + _MOST_BYTES_OF_LATER_RUNS // max(size, 1)
    if feeds.runs and feeds.runs > most:
        with errors_at(feeds.place("runs")):
            raise InputError(
                f"{feeds.runs:,} runs of {size:,} bytes each would exceed the limit of "
                f"{_MOST_BYTES_OF_LATER_RUNS // 2**30} GiB for one golden. Use at most {most:,} "
                "runs, or store fewer or smaller tensors."
            )
    if feeds.runs or not wants_several:
        return feeds.runs or 1
    inputs, outputs = (sum(v.size for v in p.values()) for p in (sample.inputs, sample.predictions))
    if inputs + outputs > _MOST_SMALL_VALUES:
        return min(_RUNS_IF_LARGE, most)
    needs_samples = has_state or outputs < _FEW_OUTPUT_VALUES
    return min(_RUNS_FOR_MORE_SAMPLES if needs_samples else _RUNS_IF_SMALL, most)


class _RangeSearch:
    """Records runs on the default ranges in turn, and leaves out each range that is bad.

    A range is bad if the model refuses it, gives NaN or infinity, or amplifies rounding so much
    that a right model on another CPU would fail, under the default tolerance or the entry's own.
    The *base* is the first range that runs with the fewest values that are NaN or infinite. Their
    count need not be 0, since masked logits are always infinite.
    """

    def __init__(
        self, player: Player, graph: Graph, compared: Mapping[str, Tolerance], has_state: bool
    ) -> None:
        self._player, self._feeds = player, player.feeds
        self._compared, self._has_state = compared, has_state
        shapes = {name: values.shape for name, values in self._feeds.first.items()}
        ids = {
            name: range(max(use.ids.start for use in uses), min(use.ids.stop for use in uses))
            for name, uses in lookups(graph, shapes, player.outputs).items()
        }
        ids = {name: valid for name, valid in ids.items() if valid}
        self._rules = {
            name: {t.name: rule_in_range(name, t, shapes[t.name], ids) for t in self._feeds.ranged}
            for name in RANGES
        }
        self._base, self.sample = self._find_base()
        self._allowed = _not_finite(self.sample)

    def record(self, count: int, earlier: Provenance | None) -> tuple[list[Run], tuple[str, ...]]:
        required: Sequence[str] = () if earlier is None else earlier.ranges or [FIRST_RANGE]
        names = [name for name in RANGES if name in required or not (earlier and earlier.ranges)]
        rules_of = functools.cache(self._rules_for)
        while True:
            usable = (name for name in names if name in required or rules_of(name))
            cycle = list(itertools.islice(usable, count))
            if not cycle:
                required = cycle = [self._base]
            used = list(itertools.islice(itertools.cycle(cycle), count))
            suspects: list[str | None] = [None if name in required else name for name in used]
            # With state, a run may also go wrong because of the runs before it.
            for run in range(1, count) if self._has_state else ():
                suspects[run] = suspects[run] or suspects[run - 1]
            rules = [rules_of(name) or self._rules[name] for name in used]
            if isinstance(found := self._try(rules, suspects), list):
                return found, tuple(cycle)
            names.remove(found)

    def _try(self, rules: Sequence[_Rules], suspects: Sequence[str | None]) -> list[Run] | str:
        """Returns one run for each of `rules`, or else the range in `suspects` of a bad run."""
        runs: list[Run] = []
        try:
            for run in self._player.play(itertools.starmap(self._feeds.of_run, enumerate(rules))):
                if (suspect := suspects[len(runs)]) and _not_finite(run) > self._allowed:
                    return suspect
                runs.append(run)
        except (ModelError, InputError):
            if suspect := suspects[len(runs)]:
                return suspect
            raise
        # The first range stays, since a model may amplify rounding in every range.
        optional = [None if name == suspects[0] else name for name in suspects]
        unsteady = self._unsteady(runs[:_RUNS_FOR_MORE_SAMPLES], rules) if any(optional) else []
        return next(filter(None, (optional[run] for run in unsteady)), runs)

    def _find_base(self) -> tuple[str, Run]:
        found: dict[str, Run] = {}
        errors = []
        for name, rules in self._rules.items():
            try:
                found[name] = self._run_alone(rules)
            except (ModelError, InputError) as error:
                errors.append(error)
                continue
            if not _not_finite(found[name]):
                break
        if not found:
            raise errors[0]
        return min(found.items(), key=lambda item: _not_finite(item[1]))

    def _rules_for(self, name: str) -> _Rules | None:
        """Returns the rules of the range `name`. An input that cannot take it keeps the base's.

        Returns None if there are several inputs, and the model takes none of them in this range.
        """
        wanted, base = self._rules[name], self._rules[self._base]
        if len(wanted) == 1 or wanted == base or self._accepts(wanted):
            return wanted
        rules = base
        for tensor, rule in wanted.items():
            if self._accepts(tried := {**rules, tensor: rule}):
                rules = tried
        return None if rules == base else rules

    def _accepts(self, rules: _Rules) -> bool:
        try:
            return _not_finite(self._run_alone(rules)) <= self._allowed
        except (ModelError, InputError):
            return False

    def _run_alone(self, rules: _Rules) -> Run:
        return next(self._player.play([self._feeds.of_run(0, rules)]))

    def _unsteady(self, runs: Sequence[Run], rules: Sequence[_Rules]) -> list[int]:
        """Returns the runs that would fail `check` after a tiny change to their float inputs."""
        floats = [
            name
            for name in rules[0]
            if is_inexact(runs[0].inputs[name].dtype)
            and all(run[name].distribution != "integers" for run in rules)
        ]
        if not floats:
            return []
        old = self._golden(runs)
        try:
            new = self._golden(list(self._player.play(_nudged(r.inputs, floats) for r in runs)))
        except ModelError:  # The model checks its inputs, and one was just inside its limits.
            return []
        diffs = [GoldenDiff(old, new)]
        # An atol may fit only small values. Whoever asks for exact values stays on one machine.
        if written := {
            name: Tolerance(own.rtol, own.atol, own.mismatch)
            for name, own in self._compared.items()
            if own.is_by_value and own.has_bounds and own.fixed_bounds() != EXACT.fixed_bounds()
        }:
            fixture = replace(new.fixture, tolerances=written)
            diffs.append(GoldenDiff(old, replace(new, fixture=fixture)))
        results = (t for diff in diffs for run in diff.by_run for t in run)
        return sorted({tensor.run or 0 for tensor in results if not tensor.passed})

    def _golden(self, runs: Sequence[Run]) -> Golden:
        behind = self._player.behind
        first, *later = (
            Run(
                {},
                {name: run.predictions[name] for name in self._compared},
                {name: values for name, values in run.intermediates.items() if name in behind},
            )
            for run in runs
        )
        return Golden(FixtureData(**vars(first), later_runs=later), Provenance(behind=behind))


def _not_finite(run: Run) -> int:
    floats = (values for values in run.predictions.values() if is_inexact(values.dtype))
    return sum(int(np.count_nonzero(~np.isfinite(values))) for values in floats)


def _nudged(inputs: Arrays, names: Iterable[str]) -> Arrays:
    nudged = dict(inputs)
    for name in names:
        signs = np.random.default_rng(0).choice([-1, 1], inputs[name].shape)
        nudged[name] = np.asarray(inputs[name] * (1 + _NUDGE * signs)).astype(inputs[name].dtype)
    return nudged
