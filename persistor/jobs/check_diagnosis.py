"""Finds out why `check` failed: rounding, or the op that changed. This runs in a worker."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from google.protobuf.message import DecodeError

from persistor.compare import compare_all
from persistor.compare.causes import FailedTensors
from persistor.divergence.changed_model import model_divergence
from persistor.divergence.verdict import with_harmless_marked
from persistor.errors import PersistorError
from persistor.execution.session import GraphRunner
from persistor.execution.subgraphs import Subgraph
from persistor.fixtures.fixture import FixtureData, all_outputs
from persistor.goldens.causes import TooLargeToDiagnose
from persistor.goldens.diff import GoldenDiff
from persistor.goldens.runs import Player
from persistor.graphdef.effects import check_reads_no_files, check_side_effects
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import source_node
from persistor.graphdef.outlines import external_weight_bytes, with_weights
from persistor.graphdef.state import state_pairs
from persistor.graphdef.tensorflow import GraphDef
from persistor.results import Divergence, Result, Status
from persistor.tensors import Arrays

# Looking for rounding needs the weights in float64, and a graph holds at most 2 GiB.
_MOST_BYTES_TO_DIAGNOSE, _MOST_BYTES_ON_REQUEST = 2**29, 2**30
# Unless rounding is allowed, the result is a failure whatever the other runs show.
_MOST_RUNS_JUDGED = 16


def diagnose(result: Result, player: Player, diff: GoldenDiff, *, allow_rounding: bool) -> Result:
    """Returns the failed `result` with rounding marked, or with the op at fault in the first run
    that rounding does not explain. `player` has computed the new side of `diff`."""
    failed = [run for run, found in enumerate(diff.by_run) if not all(t.passed for t in found)]
    if not failed:  # Only a bound over all the runs failed.
        return result
    layers = () if player.model.runs_frozen_graph else player.first.intermediates
    fetched = list(dict.fromkeys([*player.fetched, *layers]))
    outline = player.model.freeze(player.feeds.first, fetched).graph
    size = external_weight_bytes(outline)
    if size > (_MOST_BYTES_ON_REQUEST if allow_rounding else _MOST_BYTES_TO_DIAGNOSE):
        return replace(result, causes=(*result.causes, TooLargeToDiagnose(size)))
    graph = with_weights(outline)
    failed = failed if allow_rounding else failed[:_MOST_RUNS_JUDGED]
    verdicts = []
    for run, inputs in zip(range(failed[-1] + 1), _inputs(graph, diff), strict=False):
        if run in failed:
            judged = _with_rounding_marked(result, graph, inputs, diff, run, allow_rounding)
            if judged.has_fault:
                op = _changed_op(graph, player, diff, run)
                return replace(judged, faulty_ops=(replace(op, is_first=True),) if op else ())
            verdicts.append(judged)
    return next((judged for judged in verdicts if judged.status is Status.FAILED), verdicts[0])


def _inputs(graph: Graph, diff: GoldenDiff) -> Iterator[Arrays]:
    """Yields the stored inputs of each run, with the state that `graph` has before that run."""
    runs, state = [old.inputs for old, _ in diff.runs], list(state_pairs(graph).values())
    with GraphRunner(graph, [*runs[0], *state]) as runner:
        for inputs in runs:
            yield {**inputs, **runner.carried}
            if state:
                runner.run(inputs, state)


def _with_rounding_marked(
    result: Result, graph: Graph, inputs: Arrays, diff: GoldenDiff, run: int, allow_rounding: bool
) -> Result:
    """Returns `result` with the tensors and causes of one run."""
    old, new = map(all_outputs, diff.runs[run])
    # The graph has a tensor behind an output under its new name, and a sample not at all.
    absent = {n for n, now in diff.behind.items() if now != n or source_node(n) not in graph.nodes}
    both = [name for name in old if name in new and name not in absent]
    shown = {tensor.name for tensor in result.tensors}
    tensors = tuple(tensor for tensor in diff.by_run[run] if tensor.name in shown)
    judged = with_harmless_marked(
        replace(result, tensors=tensors),
        Subgraph(graph, inputs, both),
        old,
        new,
        diff.tolerances[run],
        allow_rounding=allow_rounding,
    )
    others = (cause for cause in judged.causes if not isinstance(cause, FailedTensors))
    return replace(judged, causes=(*diff.failure_causes(judged.tensors), *others))


def _changed_op(graph: Graph, player: Player, diff: GoldenDiff, failed: int) -> Divergence | None:
    """Returns the first op of `graph` that differs from the golden's, up to the run `failed`.

    A change may reach the state in an earlier run than it reaches an output.
    """
    stored, run = diff.old.fixture, failed
    hidden = [*state_pairs(graph).values(), *(end.tensor for end in player.sources.values())]
    old_values: Arrays = {}
    with contextlib.suppress(PersistorError, DecodeError):  # The search works without them.
        run, old_values = _first_hidden_change(graph, hidden, diff, failed)
    old = diff.runs[run][0]
    inputs = next(itertools.islice(_inputs(graph, diff), run, None))
    kept = {name: values for name, values in old.intermediates.items() if name not in diff.behind}
    golden = FixtureData(inputs, old.predictions, {**old_values, **kept}, stored.graph)
    return model_divergence(golden, graph, diff.tolerances[run])


def _first_hidden_change(
    graph: Graph, hidden: Sequence[str], diff: GoldenDiff, failed: int
) -> tuple[int, Arrays]:
    """Returns the first run in which a `hidden` tensor differs between the golden's graph and
    `graph`, or else `failed`. Also returns the values that the golden's graph gives in that run."""
    old_graph = Graph(GraphDef.FromString(diff.old.fixture.graph or b""))
    names = [n for n in hidden if all(source_node(n) in g.nodes for g in (graph, old_graph))]
    if not names:
        return failed, {}
    fed = diff.old.fixture.inputs
    running = [*names, *state_pairs(old_graph).values()]
    check_side_effects(old_graph, running, fed)
    check_reads_no_files(old_graph, running, fed)
    with GraphRunner(old_graph, [*fed, *names]) as old, GraphRunner(graph, [*fed, *names]) as new:
        for run in range(0 if state_pairs(graph) else failed, failed + 1):
            then, now = (runner.run(diff.runs[run][0].inputs, names) for runner in (old, new))
            if not all(t.passed for t in compare_all(then, now, diff.tolerances[run])):
                break
    return run, then
