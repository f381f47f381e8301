"""Cuts a fixture that fails on a runtime down to a small fixture that fails in the same way."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from persistor.compare import compare_all
from persistor.divergence.causes import Remark, RunFailure, SearchNote
from persistor.divergence.diagnosis import fails_on_every_graph, rejected_input
from persistor.divergence.ops import with_constants_fed
from persistor.divergence.search import Culprit, find_culprit, note
from persistor.divergence.trials import Symptom, Trial, Trials, with_open_order
from persistor.divergence.verdict import Replay
from persistor.errors import FixtureError
from persistor.execution.subgraphs import SOURCES, Subgraph, run_on_tensorflow
from persistor.fixtures.fixture import FixtureData
from persistor.graphdef.editing import rewire
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import data_inputs
from persistor.graphdef.tensorflow import tf
from persistor.results import Divergence, ResultKey, Status, TensorResult
from persistor.runtimes.preparing import prepare

_MOST_MERGES = 100
_FEW_ENOUGH_NODES = 5


@dataclass(frozen=True)
class Reduction:
    fixture: FixtureData
    """The reduced fixture: a small graph, with TensorFlow's outputs as the expected values."""
    node_count: int
    culprit: Culprit
    divergence: Divergence
    failure: RunFailure | None
    """None if the runtime gives wrong values."""
    rounded: tuple[TensorResult, ...]
    """The original fixture's tensor results if it fails only by rounding. Otherwise empty."""
    warnings: tuple[SearchNote, ...]


def reduce_fixture(replay: Replay, key: ResultKey, journal: Path) -> Reduction:
    """Returns a small fixture that fails like `replay`. Raises FixtureError if there is none."""
    whole = replay.subgraph
    run_on_tensorflow(whole)  # Subgraphs need TensorFlow's values, so raise its error first.
    trial = Trials(replay.backend, replay.search_tolerances([]), journal).run(whole)
    rounded = () if trial.failure else _check_wrong_values(replay, key, trial)
    tolerance_for = replay.search_tolerances(trial.beyond_rounding or trial.wrong)
    trials = Trials(replay.backend, tolerance_for, journal)
    culprit = _culprit(whole, trials, key)
    symptom = Symptom.of(trials.run(culprit.subgraph) if trial.failure else trial)

    def fails(subgraph: Subgraph) -> bool:
        return symptom.shows_in(trials.run(subgraph))

    small, warnings = _with_inputs_merged(culprit.subgraph, fails), []
    if len((fed := with_constants_fed(small)).inputs) > len(small.inputs):
        if fails(fed):
            small = fed
        else:
            warnings.append(note(Remark.NEEDS_NO_LIFT))
    if replay.options.dynamic and not fails(prepare(small.graph, small.inputs, small.outputs)):
        warnings.append(note(Remark.NEEDS_DYNAMIC))
    values = run_on_tensorflow(small)
    if not all(t.passed for t in compare_all(values, run_on_tensorflow(small), tolerance_for)):
        warnings.append(note(Remark.VALUES_VARY))
    stored_tolerance = with_open_order(small, tolerance_for)
    tolerances = {name: stored_tolerance(name) for name in values}
    return Reduction(
        FixtureData(small.inputs, values, graph=small.graph.to_bytes(), tolerances=tolerances),
        len(small.graph.nodes),
        culprit,
        culprit.as_divergence(trials),
        trials.run(small).failure if symptom.failure else None,
        rounded,
        tuple(warnings),
    )


def _check_wrong_values(replay: Replay, key: ResultKey, trial: Trial) -> tuple[TensorResult, ...]:
    """Returns the tensor results if only rounding differs, or else ().

    Raises FixtureError if the runtime is not to blame for any wrong value.
    """
    result, _ = replay.verdict(key)
    if result.status is Status.PASSED:
        how = " apart from rounding" if result.rounding else ""
        raise FixtureError(
            f"the fixture passes on {key.runtime}{how}, so there is nothing to reduce."
        )
    if result.open_order:
        raise FixtureError(
            "there is nothing to reduce: only the order of the values differs, and a TopK with "
            "sorted=False may give any order. Set `compare: unordered` for its outputs."
        )
    if not trial.wrong:
        raise FixtureError(
            f"{key.runtime} agrees with TensorFlow, so there is nothing to reduce. The golden "
            "differs from both. Run `persistor replay --runtime tensorflow` to see how."
        )
    return result.tensors if result.rounding else ()


def _culprit(whole: Subgraph, trials: Trials, key: ResultKey) -> Culprit:
    failure, culprit = trials.run(whole).failure, None
    if failure and not failure.unsupported_ops:
        if fails_on_every_graph(whole, trials):
            raise FixtureError(
                f"{key.runtime} fails in the same way on a graph with a single Identity op, so "
                f"there is nothing to reduce. Check the runtime's setup. {failure.text}".rstrip()
            )
        culprit = rejected_input(whole, trials)
    if culprit := culprit or find_culprit(whole, trials):
        return culprit
    raise FixtureError(
        f"no smaller part of the graph fails on {key.runtime}. "
        "Attach the whole fixture to your bug report."
    )


def _with_inputs_merged(subgraph: Subgraph, fails: Callable[[Subgraph], bool]) -> Subgraph:
    """Shrinks a one-op subgraph by feeding one tensor to several inputs, while it still `fails`."""
    budget = iter(range(_MOST_MERGES))
    while len(subgraph.graph.nodes) > _FEW_ENOUGH_NODES and len(subgraph.ops) == 1:
        tried = (merged for merged, _ in zip(_merges(subgraph), budget, strict=False))
        if (smaller := next(filter(fails, tried), None)) is None:
            break
        subgraph = smaller
    return subgraph


def _merges(subgraph: Subgraph) -> Iterator[Subgraph]:
    """Yields copies of a one-op subgraph in which one input replaces another of the same type."""
    used, kinds = set(data_inputs(subgraph.ops[0])), {}
    for node in (node for node in subgraph.graph if node.op in SOURCES and node.name in used):
        if (values := subgraph.inputs.get(node.name)) is None:
            values = tf.make_ndarray(node.attr["value"].tensor)
        kinds[node.name] = (node.op, values.dtype, values.shape)
    for removed, kept in itertools.permutations(kinds, 2):
        if kinds[removed] == kinds[kept]:
            proto = subgraph.graph.copy()
            rewire(proto, {removed: kept})
            inputs = {name: values for name, values in subgraph.inputs.items() if name != removed}
            yield Subgraph(Graph(proto).prune(subgraph.outputs), inputs, subgraph.outputs)
