"""Names the ops at fault in a failed replay.

`diagnose` takes a failed result, and returns it with its divergences and an explanation. It never
changes the result's status. There are three cases: the runtime gave wrong values, the runtime gave
no values, or every op at fault is wanted and not only the first.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from persistor.compare import Tolerance, ToleranceFor, ToleranceOverride, compare_all
from persistor.divergence.causes import (
    FailureKind,
    Remark,
    RunFailure,
    RuntimeDoesNotStart,
    combined,
)
from persistor.divergence.ops import divergence_at
from persistor.divergence.search import (
    Culprit,
    OpsAlone,
    computed_inputs,
    computes,
    find_culprit,
    note,
)
from persistor.divergence.trials import ANY_SYMPTOM, Trials, unsorted_top_k
from persistor.errors import ModelError
from persistor.execution import NodeError
from persistor.execution.intermediates import fetch_live
from persistor.execution.subgraphs import (
    SOURCES,
    GraphCutter,
    Subgraph,
    run_on_tensorflow,
    source_for,
)
from persistor.fixtures.fixture import FixtureData, tolerance_of
from persistor.graphdef.editing import cut
from persistor.graphdef.effects import random_nodes
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import value_outputs
from persistor.graphdef.nodes import TRIVIAL_OPS, make_node, source_node
from persistor.graphdef.tensorflow import GraphDef, NodeDef, tf
from persistor.models.replayable import Replayable
from persistor.results import Cause, Crashed, Divergence, Result, Status
from persistor.tensors import TensorSpec

# With `--all-ops`, each graph gets at most this many searches for ops that fail only together.
_MOST_SEARCHES = 20
# A time, a process id or a temporary file makes the same error read differently on each run.
_NUMBERS_AND_PATHS = re.compile(r"\S*[\d/]\S*")


def search_tolerances(
    fixture: FixtureData, failed: Sequence[str], override: ToleranceOverride
) -> ToleranceFor:
    """Returns the tolerances for a search. Inner tensors inherit from the first failed output."""
    output = failed[0] if failed else next(iter(fixture.predictions))
    inherited = replace(tolerance_of(fixture, output, override), mismatch=0.0)
    if inherited.reads_values and not inherited.is_by_value:
        inherited = inherited.by_values()  # Only the output holds classes, masks or boxes.

    def tolerance_for(name: str) -> Tolerance:
        return tolerance_of(fixture, name, override) if name in fixture.tolerances else inherited

    return tolerance_for


def failed_tensors(result: Result) -> list[str]:
    return [tensor.name for tensor in result.tensors if tensor.has_fault]


def needs_search(result: Result, *, all_ops: bool) -> bool:
    gave_no_values = result.status in (Status.ERROR, Status.UNSUPPORTED)
    # An error without ops happened before the runtime got the graph.
    got_graph = bool(result.ops) or bool(result.find(Crashed))
    is_blamed = any(divergence.confirmed for divergence in result.faulty_ops)
    return result.has_fault or (gave_no_values and got_graph and (all_ops or not is_blamed))


def diagnose(
    result: Result,
    stored: Replayable,
    whole: Subgraph,
    trials: Trials,
    *,
    all_ops: bool,
    all_wrong_ops: bool,
) -> Result:
    """Returns `result` with the faulty ops and an explanation added.

    With `all_wrong_ops`, all ops are searched if the first does not explain the wrong values.
    """
    if result.has_fault:
        result = blame_wrong_values(result, stored, whole, trials)
        # There is a root cause unless substituting one single op fixes the whole graph.
        all_ops |= all_wrong_ops and bool(result.root_cause and result.first_faulty_op)
    elif needs_search(result, all_ops=False):
        result = _blame_failure(result, whole, trials)
        first = result.first_faulty_op
        # In these two cases every op would seem to fail.
        if result.root_cause in (RuntimeDoesNotStart(), note(Remark.EVERY_GRAPH_UNSUPPORTED)):
            return replace(result, searched_all_ops=all_ops)
        if all_ops and first and first.confirmed and first.node in whole.inputs:
            cause = combined(result.root_cause, note(Remark.INPUT_HIDES_OTHERS))
            return replace(result, root_cause=cause, searched_all_ops=True)
    return _with_every_op(result, whole, trials) if all_ops else result


def blame_wrong_values(
    result: Result,
    stored: Replayable,
    whole: Subgraph,
    trials: Trials,
    only_op: NodeDef | None = None,
) -> Result:
    """Checks that the runtime differs from TensorFlow, and then looks for the first op at fault.

    If the caller gives the graph's `only_op`, that op is blamed without a search.
    """
    try:
        values = whole.by_stored_name(run_on_tensorflow(whole))
    except ModelError:
        cause = note(Remark.TENSORFLOW_CANNOT_RUN, detail=tf.__version__)
        return suspect_output_op(result, stored.graph, cause)
    golden = stored.fixture.predictions
    today = compare_all(golden, stored.allowances.as_stored(golden, values), trials.tolerance_for)
    has_moved = not all(tensor.passed for tensor in today)
    trial = trials.run(whole)
    if trial.failure:
        cause = note(Remark.SECOND_RUN_FAILED, detail=trial.failure)
        return suspect_output_op(result, stored.graph, cause)
    if not trial.wrong and has_moved:
        cause = note(Remark.RUNTIME_AGREES_WITH_TENSORFLOW, detail=tf.__version__)
        return blame_from_intermediates(result, stored, trials.tolerance_for, cause)
    if not trial.wrong:
        cause = note(Remark.SECOND_RUN_PASSED, detail=tf.__version__)
        return suspect_output_op(result, stored.graph, cause)
    if only_op:
        culprit = Culprit(only_op, whole, only_op, confirmed=True)
    elif found := find_culprit(whole, trials):
        culprit = found
    else:
        return suspect_output_op(result, stored.graph, note(Remark.NO_SUBGRAPH_FAILS))
    unsorted = [] if only_op else list(unsorted_top_k(culprit.subgraph).values())
    if unsorted and len(culprit.subgraph.ops) > 1:
        # No op fails alone, and the ops after the TopK may rightly depend on its order.
        return replace(result, root_cause=note(Remark.UNSORTED_TOP_K, unsorted[:1]), faulty_ops=())
    moved = note(Remark.TENSORFLOW_DIFFERS_TOO, detail=tf.__version__) if has_moved else None
    return _blaming(result, culprit.as_divergence(trials), *culprit.notes, moved)


def blame_from_intermediates(
    result: Result, stored: Replayable, tolerance_for: ToleranceFor, cause: Cause | None
) -> Result:
    """Blames the first stored tensor that differs. Used when TensorFlow fails the golden too."""
    fixture, graph, failed = stored.fixture, stored.graph, failed_tensors(result)
    if random := random_nodes(graph, failed, fixture.inputs):
        return _blaming(result, divergence_at(random[0]), cause)
    position = {node.name: at for at, node in enumerate(graph.ordered(failed, fixture.inputs))}
    names = [name for name in fixture.intermediates if source_node(name) in position]
    names.sort(key=lambda name: position[source_node(name)])
    try:
        today = fetch_live(graph, fixture.inputs, names)[0]
    except ModelError:
        today = {}
    for tensor in compare_all({n: fixture.intermediates[n] for n in today}, today, tolerance_for):
        if not tensor.passed:
            return _blaming(result, divergence_at(graph.origin(tensor.name)), cause)
    return suspect_output_op(result, graph, cause, note(Remark.NO_INTERMEDIATE_DIFFERS))


def suspect_output_op(result: Result, graph: Graph, *causes: Cause | None) -> Result:
    """Returns `result` with the op of the first wrong output as an unconfirmed suspect."""
    node = graph.origin(failed_tensors(result)[0])
    return _blaming(result, divergence_at(node, confirmed=False), *causes)


def blame_without_search(
    result: Result, whole: Subgraph, error: BaseException | None = None, *, is_certain: bool
) -> Result:
    """Blames a run without values on the graph's only op, or on the op that `error` names."""
    ops = computing_ops(whole)
    if len(ops) == 1:
        return _blaming_failure(result, ops[0], confirmed=is_certain)
    name, op = (error.node, error.op) if isinstance(error, NodeError) else ("", "")
    named = [node for node in ops if node.name == name] or [node for node in ops if node.op == op]
    return _blaming_failure(result, named[0], confirmed=False) if named else result


def computing_ops(whole: Subgraph) -> list[NodeDef]:
    nodes = whole.graph.executed(whole.outputs, whole.inputs)
    return [node for node in nodes if node.op not in TRIVIAL_OPS]


def simplest_graphs(like: Graph | None = None) -> tuple[Subgraph, Subgraph]:
    """Returns two graphs: one with a single Identity op, and one whose output is its input."""
    values = np.zeros((1, 2, 2, 1), np.float32)
    like = like or Graph(GraphDef(versions=tf.Graph().graph_def_versions))
    identity = _identity_graph(source_for("input", values, is_fed=True), values, like)
    return identity, Subgraph(identity.graph.prune(["input"]), identity.inputs, ["input"])


def fails_on_every_graph(whole: Subgraph, trials: Trials) -> bool:
    """Returns whether the runtime fails on trivial graphs with the same error as on `whole`."""

    def error(subgraph: Subgraph) -> tuple[RunFailure, str] | None:
        failure = trials.run(subgraph).failure
        return (failure, _NUMBERS_AND_PATHS.sub("", failure.text)) if failure else None

    return all(error(simple) == error(whole) for simple in simplest_graphs(whole.graph))


def rejected_input(whole: Subgraph, trials: Trials) -> Culprit | None:
    """Returns the first input whose dtype or shape alone makes the runtime fail, or None."""
    if _fails_alike(simplest_graphs(whole.graph)[0], whole, trials):
        return None  # The runtime may simply lack Identity.
    for node in (node for node in whole.graph if node.name in whole.inputs):
        subgraph = _identity_graph(node, whole.inputs[node.name], whole.graph)
        if _fails_alike(subgraph, whole, trials):
            return Culprit(node, subgraph, node, (note(Remark.INPUT_REJECTED),), confirmed=True)
    return None


def _fails_alike(one: Subgraph, other: Subgraph, trials: Trials) -> bool:
    """Returns whether the runtime fails on `one` and `other` with exactly the same error."""
    first, second = trials.run(one).failure, trials.run(other).failure
    return first is not None and second is not None and (first, first.text) == (second, second.text)


def _identity_graph(placeholder: NodeDef, values: np.ndarray, like: Graph) -> Subgraph:
    dtype = placeholder.attr["dtype"].type
    copy = make_node(f"{placeholder.name}/copy", "Identity", [placeholder.name], T=dtype)
    return Subgraph(like.with_nodes([placeholder, copy]), {placeholder.name: values}, [copy.name])


def _blame_failure(result: Result, whole: Subgraph, trials: Trials) -> Result:
    """Searches for the op behind an exception, a crash or an `unsupported` that names no op.

    An op that the runtime's error named stays the suspect unless the search finds a better one.
    """
    failure = trials.run(whole).failure
    if failure is None:
        return replace(result, root_cause=note(Remark.SECOND_RUN_GAVE_VALUES))
    if failure.kind is FailureKind.INVALID_SUBGRAPH:
        failure = trials.failure(whole)
        return _suspect_earliest(result, whole, trials, failure) if failure else result
    if fails_on_every_graph(whole, trials):
        if result.status is Status.UNSUPPORTED:
            return replace(result, root_cause=note(Remark.EVERY_GRAPH_UNSUPPORTED), faulty_ops=())
        return replace(result, root_cause=RuntimeDoesNotStart(), faulty_ops=(), ops=())
    if culprit := rejected_input(whole, trials):
        return _blaming_failure(result, culprit.node, *culprit.notes, confirmed=True)
    if len(ops := computing_ops(whole)) == 1:
        return _blaming_failure(result, ops[0], confirmed=True)
    if culprit := find_culprit(whole, trials):
        return _blaming(result, culprit.as_divergence(trials), *culprit.notes)
    return _suspect_earliest(result, whole, trials, failure)


def _suspect_earliest(
    result: Result, whole: Subgraph, trials: Trials, failure: RunFailure
) -> Result:
    """Bisects for the earliest op at which the graph can end and still fail in the same way.

    Nothing before that op is cut away. So this also reaches ops that have no values to feed, such
    as an assertion behind a control edge.
    """
    graph, found = whole.graph, None
    candidates = [node for node in graph.ordered(whole.outputs) if node.op not in SOURCES]
    candidates = [node for node in candidates if value_outputs(node, graph)]
    while candidates:
        middle = candidates.pop((len(candidates) - 1) // 2)
        outputs = value_outputs(middle, graph)[:1]
        start = graph.prune(outputs)
        fed = {name: values for name, values in whole.inputs.items() if name in start.nodes}
        outcome = trials.failure(Subgraph(start, fed, outputs))
        if outcome == failure:
            found, candidates = middle, [node for node in candidates if node.name in start.nodes]
        elif outcome is None:
            candidates = [node for node in candidates if node.name not in start.nodes]
    if found is None:
        return replace(result, root_cause=note(Remark.FAILURE_NOT_REPRODUCED))
    return _blaming_failure(result, found, note(Remark.EARLIEST_TO_FAIL), confirmed=False)


def _blaming(result: Result, divergence: Divergence, *causes: Cause | None) -> Result:
    return replace(result, faulty_ops=(divergence,), root_cause=combined(*causes))


def _blaming_failure(result: Result, node: NodeDef, *causes: Cause, confirmed: bool) -> Result:
    """Returns `result` with `node` blamed for the result's error."""
    divergence = divergence_at(node, confirmed=confirmed)
    return _blaming(
        result, replace(divergence, status=result.status, causes=result.causes), *causes
    )


def _with_every_op(result: Result, whole: Subgraph, trials: Trials) -> Result:
    found, doubt = _every_op(whole, trials)
    if first := result.first_faulty_op:
        if (first.confirmed or not found) and first.node not in {one.node for one in found}:
            found.insert(0, first)
        found = [replace(one, is_first=one.node == first.node) for one in found]
    # The runtime called these op types unsupported, but no trial showed it.
    for op in sorted(set(result.unsupported_op_types) - {one.op for one in found}):
        node = next((node for node in whole.graph.all_nodes if node.op == op), None)
        declared = divergence_at(node, confirmed=False) if node else Divergence("", op)
        found.append(replace(declared, status=Status.UNSUPPORTED, causes=result.causes))
    cause = combined(result.root_cause, doubt)
    return replace(result, faulty_ops=tuple(found), root_cause=cause, searched_all_ops=True)


def _every_op(whole: Subgraph, trials: Trials) -> tuple[list[Divergence], Cause | None]:
    """Returns (the faulty ops in graph order, why that list is incomplete or None)."""
    if trials.run(whole).failure == RunFailure(FailureKind.INVALID_SUBGRAPH):
        return [], note(Remark.NO_VALUES_TO_TRY)
    try:
        culprits, is_complete = _EveryOpSearch(whole, trials).run()
    except ModelError:
        return [], note(Remark.NO_VALUES_TO_TRY)
    found = [culprit.as_divergence(trials) for culprit in culprits]
    if is_complete:
        return found, None
    found = [replace(d, confirmed=False) if d.status is Status.FAILED else d for d in found]
    return found, note(Remark.FAILS_AFTER_SUBSTITUTING_ALL)


class _EveryOpSearch:
    """Finds every op that the runtime gets wrong, raises on or does not support.

    The suspects are the ops that fail alone. Each runs in place, in the graph's order. Failures
    between and after the suspects need several ops together, and are left to `find_culprit`.

    Invariant: every op at fault before the current suspect has been substituted. So the suspect's
    inputs are correct, and one bug cannot hide the next.
    """

    def __init__(self, whole: Subgraph, trials: Trials) -> None:
        self._whole, self._trials = whole, trials
        self._cutter = GraphCutter(whole, dynamic=True)
        self._alone = OpsAlone(self._cutter, trials, ANY_SYMPTOM)
        self._found: list[Culprit] = []
        self._substituted: set[str] = set()
        self._searches_left = _MOST_SEARCHES

    def run(self) -> tuple[list[Culprit], bool]:
        """Returns (the faulty ops, whether the graph passes with correct values in their place)."""
        position = {node.name: at for at, node in enumerate(self._cutter.order)}

        def in_order(culprits: Iterator[Culprit]) -> list[Culprit]:
            return sorted(culprits, key=lambda culprit: position.get(culprit.outer.name, 0))

        for suspect in in_order(self._alone.failing(self._cutter.ops_behind(self._whole.outputs))):
            self._try_in_place(suspect)
        is_complete = self._substitute_before(self._whole.outputs, check_dtypes=True)
        return in_order(iter(self._found)), is_complete

    def _try_in_place(self, suspect: Culprit) -> None:
        cutter = self._cutter
        inputs, outputs = computed_inputs(cutter, suspect.node), cutter.outputs_of(suspect.node)
        has_correct_inputs = self._substitute_before(inputs)
        if not ANY_SYMPTOM.shows_in(self._trials.run(cutter.computing(outputs, self._substituted))):
            return
        # An op right after a substituted op runs alone in effect. So that op is put back.
        others = self._substituted - set(map(source_node, inputs))
        is_innocent = others != self._substituted and self._fails_only_alone(
            cutter.computing(inputs, others), cutter.computing(outputs, others)
        )
        self._substituted.add(suspect.node.name)
        for culprit in [] if is_innocent else self._narrowed(suspect):
            self._add(replace(culprit, confirmed=has_correct_inputs))

    def _fails_only_alone(self, before: Subgraph, after: Subgraph) -> bool:
        """Returns whether the last op of `after` fails in isolation, but is correct in the graph.

        In both runs, the op gets the runtime's own outputs for `before`, which may be wrong.
        """
        given, actual = self._trials.values(before), self._trials.values(after)
        if given is None or actual is None:
            return False
        arrays = {**after.inputs, **given}
        specs = [TensorSpec(name, values.dtype, values.shape) for name, values in arrays.items()]
        graph, names = cut(after.graph, specs, after.outputs)
        alone = Subgraph(graph, {own: arrays[name] for name, own in names.items()}, after.outputs)
        fails = ANY_SYMPTOM.shows_in
        return fails(self._trials.run(alone)) and not fails(self._trials.compare(alone, actual))

    def _substitute_before(self, tensors: Sequence[str], *, check_dtypes: bool = False) -> bool:
        """Replaces each op that makes `tensors` wrong with correct values. Returns success."""
        while computes(subgraph := self._cutter.computing(tensors, self._substituted)):
            trial = self._trials.run(subgraph)
            if not (ANY_SYMPTOM.shows_in(trial) or (check_dtypes and trial.wrong_dtypes)):
                break
            self._searches_left -= 1
            culprit = find_culprit(subgraph, self._trials) if self._searches_left >= 0 else None
            if culprit is None or culprit.outer.name in self._substituted:
                return False
            self._substituted.add(culprit.outer.name)
            self._add(culprit)
        return True

    def _narrowed(self, suspect: Culprit) -> list[Culprit]:
        """Narrows `suspect` to an inner op or a misread constant, if one is at fault."""
        inner = list(self._alone.failing_inside(suspect))
        # An unsupported op may also be one of a loop's own, or on a branch that is not taken.
        failure = self._trials.run(suspect.subgraph).failure
        unsupported = set(failure.unsupported_ops if failure else ())
        unsupported -= {*SOURCES, *(culprit.node.op for culprit in inner)}
        nodes = suspect.subgraph.graph.all_nodes
        inner += [replace(suspect, node=node) for node in nodes if node.op in unsupported]
        return inner or [self._alone.misread_constant(suspect) or suspect]

    def _add(self, culprit: Culprit) -> None:
        # An op in a loop is found again for each exit, and an op in a function for each call.
        known = [(found.node.name, found.node.op, found.node.attr) for found in self._found]
        if (culprit.node.name, culprit.node.op, culprit.node.attr) not in known:
            self._found.append(culprit)
