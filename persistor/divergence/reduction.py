"""Cuts a fixture that fails on a runtime down to a small example that fails in the same way."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

from persistor.compare import Tolerance, ToleranceFor, compare_all
from persistor.divergence.causes import Remark, RunFailure, SearchNote
from persistor.divergence.diagnosis import computing_ops, fails_on_every_graph, rejected_input
from persistor.divergence.ops import with_constants_fed
from persistor.divergence.search import Culprit, find_culprit, note
from persistor.divergence.shrinking import Shrinker
from persistor.divergence.smaller_tensors import shrink_tensors
from persistor.divergence.trials import Example, Trial, Trials, with_open_order
from persistor.divergence.verdict import Replay
from persistor.errors import FixtureError
from persistor.execution.subgraphs import has_unknown_size
from persistor.fixtures.fixture import FixtureData, Run
from persistor.graphdef.nodes import attribute, shape_of
from persistor.results import Divergence, ResultKey, Status, TensorResult
from persistor.tensors import is_inexact

# These notes list the ops that the search kept, some of which may be spliced out afterwards.
_OUTDATED_BY_SHRINKING = (Remark.PASSES_ALONE, Remark.DOES_NOT_RUN_ALONE)


@dataclass(frozen=True)
class Reduction:
    example: Example
    """The graph as the runtime gets it, with the inputs of each run."""
    fixture: FixtureData
    """The same example, with TensorFlow's outputs as the expected values."""
    trial: Trial
    """How the runtime fails on the example."""
    nodes_before: int
    is_right_alone: bool = False
    """Whether there are several ops, and the runtime gets each of them right by itself."""
    divergence: Divergence | None = None
    """The op at fault, under its name in the original graph."""
    notes: tuple[SearchNote, ...] = ()
    rounded: tuple[TensorResult, ...] = ()
    """The original fixture's tensor results if it fails only by rounding. Otherwise empty."""
    warnings: tuple[SearchNote, ...] = ()

    @property
    def failure(self) -> RunFailure | None:
        """None if the runtime gives wrong values."""
        return self.trial.failure


def reduce_fixture(
    replay: Replay,
    key: ResultKey,
    journal: Path | None = None,
    *,
    deadline: float = math.inf,
    ops_only: bool = False,
    names_op: bool = False,
    prefers_shape: bool = False,
) -> Reduction:
    """Returns a small example that fails like `replay`. Raises FixtureError if nothing fails.

    After `deadline`, a value of `time.time()`, the best example so far is returned. `ops_only`
    keeps the tensors as they are, which is enough to tell bugs apart. `names_op` first searches for
    the op at fault, as `replay` does, which takes more conversions. `prefers_shape` replaces an
    exception with the wrong shape that causes it.
    """
    whole = _whole(replay)
    whole.on_tensorflow()  # Every step needs TensorFlow's values, so raise its error first.
    trials = Trials(replay.backend, _tolerances(replay, Trial()), journal)
    trial = trials.run(whole)
    failure = trial.failure if time.time() < deadline else None  # Another trial might hang.
    if failure and not failure.unsupported_ops and fails_on_every_graph(whole, trials):
        raise FixtureError(
            f"{key.runtime} fails in the same way on a graph with a single Identity op, so there "
            f"is nothing to reduce. Check the runtime's setup. {failure.text}".rstrip()
        )
    rounded = () if trial.failure else _check_wrong_values(replay, key, trial)
    trials.tolerance_for = _tolerances(replay, trial)
    shrinker, culprit = Shrinker(whole, trials, deadline), None
    shrinker.drop_runs()
    if names_op and not shrinker.best.later and (culprit := _culprit(shrinker.best, trials)):
        shrinker = Shrinker(Example.of(culprit.subgraph), trials, deadline)
    shrinker.drop_ops()
    if prefers_shape:
        shrinker.prefer_wrong_shape()
    names = {node.name for node in shrinker.best.graph.all_nodes}
    culprit = culprit if culprit and culprit.node.name in names else None
    if ops_only:
        shrinker.use_stand_ins()
    else:
        shrinker.fix_shapes()
        shrink_tensors(shrinker)
        shrinker.drop_ops()  # An op such as Reshape may have become needless.
        shrinker.merge_inputs()
    warnings = [] if shrinker.is_resumed_late else _feed_constants(shrinker)
    if not ops_only:
        shrinker.rename()
    fixture = _as_fixture(shrinker.best, trials.tolerance_for)
    if replay.options.dynamic and _needs_dynamic(shrinker.best):
        warnings.append(note(Remark.NEEDS_DYNAMIC))
    again = shrinker.best.on_tensorflow()[0]
    if not all(t.passed for t in compare_all(fixture.predictions, again, trials.tolerance_for)):
        warnings.append(note(Remark.VALUES_VARY))
    notes = culprit.notes if culprit else ()
    return Reduction(
        shrinker.best,
        fixture,
        shrinker.trial,
        len(replay.stored.graph.nodes),
        len(computing_ops(shrinker.best)) > 1 and not ops_only and shrinker.is_right_alone(),
        culprit.as_divergence(trials) if culprit else None,
        tuple(one for one in notes if one.remark not in _OUTDATED_BY_SHRINKING),
        rounded,
        tuple(warnings),
    )


def unreduced(replay: Replay, failure: RunFailure | None = None) -> Reduction:
    """Returns the whole fixture in the form that a bug report needs. The runtime does not run."""
    whole = _whole(replay)
    fixture = _as_fixture(whole, _tolerances(replay, Trial()))
    return Reduction(whole, fixture, Trial(failure), len(replay.stored.graph.nodes))


def _whole(replay: Replay) -> Example:
    """Returns all the runs. Each gets TensorFlow's state, so it does not depend on the others."""
    runs = map(replay.alone, range(len(replay.stored.fixture.runs)))
    return Example.of(replay.subgraph).with_runs([run.subgraph.inputs for run in runs])


def _tolerances(replay: Replay, trial: Trial) -> ToleranceFor:
    """Returns tolerances for tensors that may have other shapes and values than the fixture's."""
    golden, failed = replay.stored.fixture.predictions, trial.beyond_rounding or trial.wrong
    # The tolerance of an integer output is often 0, which no float before that output would meet.
    floats = [
        name for name in failed or golden if name in golden and is_inexact(golden[name].dtype)
    ]
    stored, default = replay.search_tolerances(floats), replay.options.tolerance.over(Tolerance())
    return lambda name: replace(stored(name), context=None) if floats or name in golden else default


def _as_fixture(example: Example, tolerance_for: ToleranceFor) -> FixtureData:
    first, *later = map(Run, example.runs, example.on_tensorflow())
    tolerance_for = with_open_order(example, tolerance_for)
    return FixtureData(
        first.inputs,
        first.predictions,
        graph=example.graph.to_bytes(),
        tolerances={name: tolerance_for(name) for name in example.outputs},
        later_runs=later,
    )


def _check_wrong_values(replay: Replay, key: ResultKey, trial: Trial) -> tuple[TensorResult, ...]:
    """Returns the tensor results if only rounding differs, or else ().

    Raises FixtureError if the runtime is not to blame for any wrong value.
    """
    result = replay.judge(key)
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
        drift = ", or small errors add up in the state" if replay.stored.fixture.state else ""
        raise FixtureError(
            f"{key.runtime} agrees with TensorFlow, so there is nothing to reduce. The golden "
            f"differs from both{drift}. Run `persistor replay --runtime tensorflow` to see how."
        )
    return result.tensors if result.rounding else ()


def _culprit(whole: Example, trials: Trials) -> Culprit | None:
    failure = trials.run(whole).failure
    rejected = rejected_input(whole, trials) if failure and not failure.unsupported_ops else None
    return rejected or find_culprit(whole, trials)


def _feed_constants(shrinker: Shrinker) -> list[SearchNote]:
    """Turns constant data into inputs, as `replay` will. Warns if that hides the bug."""
    best = shrinker.best
    fed = with_constants_fed(best)
    lifted = best.with_runs([{**fed.inputs, **inputs} for inputs in best.runs])
    if len(fed.inputs) == len(best.inputs) or shrinker.attempt(
        replace(lifted, graph=fed.graph), is_required=True
    ):
        return []
    return [note(Remark.NEEDS_NO_LIFT)]


def _needs_dynamic(example: Example) -> bool:
    """Returns whether `replay` would fix a dimension that is unknown in `example`."""
    declared = (attribute(example.graph.nodes[name], "shape").shape for name in example.inputs)
    shapes = {tuple(values.shape for values in inputs.values()) for inputs in example.runs}
    return len(shapes) == 1 and any(map(has_unknown_size, map(shape_of, declared)))
