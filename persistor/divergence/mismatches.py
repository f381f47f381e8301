"""Names the first divergence behind a replay that failed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.compare import Tolerance, ToleranceOverride, compare_all, compare_tensor
from persistor.divergence.blame import lacks_culprit
from persistor.divergence.describing import divergence_at
from persistor.divergence.every_op import with_every_op
from persistor.divergence.findings import as_divergence
from persistor.divergence.open_order import open_order_cause, unsorted_top_k
from persistor.divergence.refusals import NO_OP_AT_FAULT, located_refusal
from persistor.divergence.search import search
from persistor.divergence.trials import Trials
from persistor.errors import ModelError
from persistor.execution.intermediates import fetch_live
from persistor.execution.pieces import Piece, on_tensorflow
from persistor.fixtures.fixture import Fixture, tolerance_of
from persistor.graphdef.effects import random_nodes
from persistor.graphdef.nodes import nodes_by_name, source_node
from persistor.graphdef.order import graph_order, origin
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.models.replayable import Replayable
from persistor.results import Result
from persistor.runtimes.backend import Backend

_ONLY_THE_LAST = "the op named is only the one that gives the wrong output"


def tolerances(
    fixture: Fixture, failed: Sequence[str], override: ToleranceOverride
) -> Callable[[str], Tolerance]:
    """A tensor without a tolerance of its own has that of the failed output, for every value."""
    inherited = replace(tolerance_of(fixture, failed[0], override), mismatch=0.0)
    if inherited.reads_values and not inherited.is_by_value:
        inherited = inherited.by_values()  # Classes, masks and boxes are the output's alone.

    def tolerance_for(name: str) -> Tolerance:
        has_own = name in fixture.tolerances
        return tolerance_of(fixture, name, override) if has_own else inherited

    return tolerance_for


def unsearched(result: Result, graph: GraphDef, reason: str) -> Result:
    """For want of better, names the op at which the failure was seen."""
    node = origin(_failed(result)[0], nodes_by_name(graph))
    return _at(result, node, f"{reason}, so {_ONLY_THE_LAST}", confirmed=False)


def diagnosed(
    result: Result,
    replayable: Replayable,
    whole: Piece,
    backend: Backend,
    override: ToleranceOverride,
    journal: Path | None = None,
    *,
    all_ops: bool = False,
    all_wrong_ops: bool = False,
) -> Result:
    """A result that did not pass, with the first op at fault and perhaps with all."""
    fixture = replayable.fixture
    tolerance_for = tolerances(fixture, _failed(result) or list(fixture.predictions), override)
    trials = Trials(backend, tolerance_for, journal)
    if result.has_fault:
        result = _located(result, replayable, whole, trials, override)
        # There is a cause wherever it is less simple than one op whose mending mends the result.
        all_ops |= all_wrong_ops and bool(result.cause and result.first_divergence)
    elif lacks_culprit(result):
        result = located_refusal(result, whole, trials)
        first = result.first_divergence
        # In these two cases any op would seem to fail.
        if all_ops and result.cause == NO_OP_AT_FAULT:
            return replace(result, divergences=())
        if all_ops and first and first.confirmed and first.node in whole.inputs:
            cause = f"{result.cause}; the list of ops is not complete, since that hides the rest"
            return replace(result, divergences=(first,), cause=cause)
    return with_every_op(result, whole, trials) if all_ops else result


def _located(
    result: Result,
    replayable: Replayable,
    whole: Piece,
    trials: Trials,
    override: ToleranceOverride,
) -> Result:
    tolerance_for = trials.tolerance_for
    today = f"TensorFlow {tf.__version__}"
    try:
        values = on_tensorflow(whole)
    except ModelError:
        return unsearched(result, replayable.graph, f"{today} cannot run the graph")
    now = replayable.allowances.as_stored(
        replayable.fixture.predictions, whole.by_stored_name(values)
    )
    has_moved = not all(
        v.passed for v in compare_all(replayable.fixture.predictions, now, tolerance_for)
    )
    moved = f"{today} does not give the golden either" if has_moved else ""
    trial = trials.run(whole)
    if trial.refusal:
        return unsearched(
            result, replayable.graph, f"a second run gave no values ({trial.refusal})"
        )
    if not trial.wrong and has_moved:
        return located_in_golden(
            result, replayable, override, f"{moved}, and the runtime agrees with it"
        )
    if not trial.wrong:
        return unsearched(result, replayable.graph, f"a second run was within tolerance of {today}")
    try:
        finding = search(whole, trials)
    except ModelError:
        finding = None
    if finding is None:
        return unsearched(result, replayable.graph, "no part of the graph fails once it is cut out")
    if len(finding.piece.ops) > 1 and (unsorted := unsorted_top_k(finding.piece)):
        # No op fails alone, and those after this one may rightly depend on its order.
        node = next(iter(unsorted.values()))
        return replace(result, cause=open_order_cause(node), first_divergence=None)
    cause = "; ".join(filter(None, [finding.note, moved]))
    return replace(result, first_divergence=as_divergence(finding, trials), cause=cause)


def located_in_golden(
    result: Result, replayable: Replayable, override: ToleranceOverride, note: str
) -> Result:
    """Where TensorFlow itself parts from the golden, only the stored tensors can tell the op."""
    fixture, failed = replayable.fixture, _failed(result)
    tolerance_for, note = tolerances(fixture, failed, override), note.rstrip(".")
    if random := random_nodes(replayable.graph, failed, fixture.inputs):
        return _at(result, random[0], note)
    order = {node.name: node for node in graph_order(replayable.graph, failed, fixture.inputs)}
    position = {name: number for number, name in enumerate(order)}
    stored = [name for name in fixture.intermediates if source_node(name) in order]
    stored.sort(key=lambda name: position[source_node(name)])
    try:
        now = fetch_live(replayable.graph, fixture.inputs, stored)[0]
    except ModelError:
        now = {}
    for name, values in now.items():
        if not compare_tensor(
            name, fixture.intermediates[name], values, tolerance_for(name)
        ).passed:
            return _at(result, origin(name, nodes_by_name(replayable.graph)), note)
    reason = "; ".join(filter(None, [note, "no stored intermediate differs"]))
    return unsearched(result, replayable.graph, reason)


def _failed(result: Result) -> list[str]:
    return [tensor.name for tensor in result.tensors if tensor.has_fault]


def _at(result: Result, node: NodeDef, cause: str, confirmed: bool | None = None) -> Result:
    divergence = replace(divergence_at(node), confirmed=confirmed)
    return replace(result, first_divergence=divergence, cause=cause)
