"""Decides how many runs a golden has, and which default ranges they use. This runs in a worker."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from persistor.compare import Tolerance
from persistor.errors import InputError, ModelError
from persistor.fixtures.fixture import FixtureData, Run, all_outputs
from persistor.fixtures.record import Provenance
from persistor.goldens.diff import Golden, GoldenDiff
from persistor.goldens.feeds import errors_at
from persistor.goldens.playing import Player
from persistor.graphdef.effects import is_random, lasting_ops
from persistor.graphdef.graph import Graph
from persistor.graphdef.index_inputs import lookups
from persistor.inputs.ranges import FIRST_RANGE, RANGES, rule_in_range
from persistor.manifest.spec import RandomInput
from persistor.tensors import Arrays, is_inexact

_Rules = Mapping[str, RandomInput]
_Trial = list[Run] | ModelError | InputError

_RUNS_IF_LARGE, _RUNS_IF_SMALL, _RUNS_FOR_MORE_SAMPLES = 4, 8, 16
_MOST_SMALL_VALUES, _FEW_OUTPUT_VALUES = 2**14, 4
_MOST_BYTES_OF_LATER_RUNS = 2**31
# Another CPU moves each layer's float32 values by a few last bits, which is about this much.
_NUDGE = 1e-6


def record_runs(
    player: Player, graph: Graph, compared: Sequence[str], earlier: Provenance | None
) -> tuple[list[Run], tuple[str, ...]]:
    """Computes every run of a golden. Returns the runs, and the names of their default ranges.

    `compared` lists the outputs whose values count. `earlier` is the provenance of a golden of the
    same entry and model, whose ranges are then kept.
    """
    feeds = player.feeds
    has_state = bool(feeds.state) or player.model.has_state(feeds.first, player.fetched)
    ranges: Mapping[str, _Rules] = {}
    if feeds.ranged:
        ranges = _RangeSearch(player, graph, compared, has_state).choose(earlier)
    cycle = itertools.cycle(list(ranges.values()) or [{}])
    played = player.play(itertools.starmap(feeds.of_run, enumerate(cycle)))
    first = next(played)
    changing = (first.inputs[name] for name in (*feeds.per_run, *feeds.drawn, *feeds.state))
    size = sum(values.nbytes for values in (*changing, *all_outputs(first).values()))
    most = 1 + _MOST_BYTES_OF_LATER_RUNS // max(size, 1)
    wants_several = has_state or bool(ranges and compared)
    count = feeds.runs or min(_default_count(first, has_state) if wants_several else 1, most)
    if count > most:
        with errors_at(feeds.place("runs")):
            raise InputError(
                f"{count:,} runs of {size:,} bytes each would exceed the limit of "
                f"{_MOST_BYTES_OF_LATER_RUNS // 2**30} GiB for one golden. Use at most {most:,} "
                "runs, or store fewer or smaller tensors."
            )
    return [first, *itertools.islice(played, count - 1)], tuple(ranges)[:count]


def _default_count(first: Run, has_state: bool) -> int:
    inputs, outputs = (sum(v.size for v in p.values()) for p in (first.inputs, first.predictions))
    if inputs + outputs > _MOST_SMALL_VALUES:
        return _RUNS_IF_LARGE
    return _RUNS_FOR_MORE_SAMPLES if has_state or outputs < _FEW_OUTPUT_VALUES else _RUNS_IF_SMALL


class _RangeSearch:
    """Tries the default ranges on a model, and leaves out those that make a bad golden.

    A range is bad if the model refuses it, gives NaN or infinity, or amplifies rounding so much
    that a right model on another CPU would fail.
    """

    def __init__(
        self, player: Player, graph: Graph, compared: Sequence[str], has_state: bool
    ) -> None:
        self._player, self._feeds = player, player.feeds
        self._graph, self._compared, self._has_state = graph, compared, has_state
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
        self._last: tuple[Sequence[_Rules], _Trial] = (), []

    def choose(self, earlier: Provenance | None) -> dict[str, _Rules]:
        """Returns the rules of the ranges to use, by name. Run k uses item k, and starts over."""
        lasting = lasting_ops(self._graph, self._player.outputs, self._feeds.first)
        if not all(map(is_random, lasting)):  # A trial could leave state that no reset clears.
            return {FIRST_RANGE: self._rules[FIRST_RANGE]}
        base, allowed, first = self._best_range()
        wanted = self._feeds.runs or _default_count(first, self._has_state)
        required = [base] if earlier is None else earlier.ranges or [FIRST_RANGE]
        kept: dict[str, _Rules] = {}
        for name in required if earlier and earlier.ranges else RANGES:
            if len(kept) == wanted or name not in RANGES:
                break
            rules = self._usable(name, list(kept.values()), self._rules[base], allowed)
            if name in required or (rules and self._is_steady([*kept.values(), rules])):
                kept[name] = rules or self._rules[name]
        return kept

    def _best_range(self) -> tuple[str, float, Run]:
        """Returns the first range with the fewest values that are not finite, their count, and a
        run in that range. Some models always give a few, such as masked logits."""
        counts = {}
        for name, rules in self._rules.items():
            counts[name] = self._bad_values([rules])
            if not counts[name]:
                break
        best = min(counts, key=counts.__getitem__)
        if isinstance(trial := self._trial([self._rules[best]]), Exception):
            raise trial
        return best, counts[best], trial[0]

    def _usable(
        self, name: str, kept: Sequence[_Rules], base: _Rules, allowed: float
    ) -> _Rules | None:
        """Returns the rules of the range `name`. An input that cannot take it keeps `base`."""
        wanted, rules = self._rules[name], base
        if self._bad_values([*kept, wanted]) <= allowed:
            return wanted
        for tensor in wanted if len(wanted) > 1 else ():
            tried = {**rules, tensor: wanted[tensor]}
            if self._bad_values([*kept, tried]) <= allowed:
                rules = tried
        return None if rules == base else rules

    def _bad_values(self, cycle: Sequence[_Rules]) -> float:
        """Returns the largest count of NaN and infinite outputs in a run; infinity if refused."""
        if isinstance(trial := self._trial(cycle), Exception):
            return math.inf
        return max(
            sum(
                np.count_nonzero(~np.isfinite(values))
                for values in run.predictions.values()
                if is_inexact(values.dtype)
            )
            for run in trial
        )

    def _is_steady(self, cycle: Sequence[_Rules]) -> bool:
        """Returns whether the runs would pass `check` after a tiny change to their float inputs."""
        trial = self._trial(cycle)
        assert not isinstance(trial, Exception), "the range is usable"
        floats = [
            name
            for name, rule in cycle[-1].items()
            if rule.distribution != "integers" and is_inexact(trial[0].inputs[name].dtype)
        ]
        if not floats:
            return True
        nudged = self._play(_nudged(run.inputs, floats) for run in trial)
        if isinstance(nudged, Exception):
            return False
        old, new = map(self._golden, (trial, nudged))
        return not GoldenDiff(old, new).failures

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
        tolerances = dict.fromkeys(self._compared, Tolerance())
        fixture = FixtureData(**vars(first), tolerances=tolerances, later_runs=later)
        return Golden(fixture, Provenance(behind=behind))

    def _trial(self, cycle: Sequence[_Rules]) -> _Trial:
        """Returns the runs that show how the last item of `cycle` does, or the model's error."""
        numbers: Iterable[int] = [len(cycle) - 1]
        if self._has_state:  # Earlier runs matter, and so does what this run does to later ones.
            numbers = range(2 * len(cycle))
        if cycle != self._last[0]:
            inputs = (self._feeds.of_run(k, cycle[k % len(cycle)]) for k in numbers)
            self._last = cycle, self._play(inputs)
        return self._last[1]

    def _play(self, inputs: Iterable[Arrays]) -> _Trial:
        try:
            return list(self._player.play(inputs))
        except (ModelError, InputError) as error:
            return error


def _nudged(inputs: Arrays, names: Iterable[str]) -> Arrays:
    nudged = dict(inputs)
    for name in names:
        signs = np.random.default_rng(0).choice([-1, 1], inputs[name].shape)
        nudged[name] = np.asarray(inputs[name] * (1 + _NUDGE * signs)).astype(inputs[name].dtype)
    return nudged
