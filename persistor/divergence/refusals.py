"""Names the op behind an exception, a crash, or a refusal that names none."""

import re
from dataclasses import replace

import numpy as np

from persistor.divergence.describing import divergence_at
from persistor.divergence.findings import Finding, as_divergence
from persistor.divergence.search import search
from persistor.divergence.trials import Obstacle, Refusal, Trials
from persistor.errors import ModelError
from persistor.execution.pieces import SOURCES, Piece, source_for
from persistor.graphdef.functions import make_node
from persistor.graphdef.interface import value_outputs
from persistor.graphdef.nodes import (
    PLUMBING,
    control_inputs,
    needed_nodes,
    nodes_by_name,
    with_function_bodies,
)
from persistor.graphdef.order import graph_order
from persistor.graphdef.slicing import graph_of, prune
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.results import Result, Status
from persistor.runtimes.protocol import NodeError

_NAMED_BY_TENSORFLOW = re.compile(r"TensorFlow cannot run the graph at '(.*?)' \(")
NO_OP_AT_FAULT = "no op is at fault, since a graph that only hands its input on meets the same"


def with_evident_op(result: Result, whole: Piece, error: BaseException | None = None) -> Result:
    """Names the graph's only op, or else suspects the one that the runtime's error names."""
    ops = _computing_ops(whole)
    if len(ops) == 1:
        return _at(result, ops[0], confirmed=True)
    name, op = (error.node, error.op) if isinstance(error, NodeError) else ("", "")
    if found := _NAMED_BY_TENSORFLOW.match(result.message):
        name = found[1]
    named = [node for node in ops if node.name == name] or [node for node in ops if node.op == op]
    return _at(result, named[0], confirmed=False) if named else result


def located_refusal(result: Result, whole: Piece, trials: Trials) -> Result:
    """Keeps what the runtime itself named, as a suspicion, unless the search does better."""
    trial = trials.run(whole)
    if trial.refusal is None:
        return replace(result, cause="no op can be tried, since a second run gave values")
    if trial.refusal.obstacle is Obstacle.INVALID_PIECE:
        refusal = trials.refusal(whole)
        return _suspecting_earliest(result, whole, trials, refusal) if refusal else result
    if refuses_any_graph(whole, trials):
        result = replace(result, cause=NO_OP_AT_FAULT, first_divergence=None)
        # Without its ops, no rule of `--expect` excuses an importer that is simply broken.
        return replace(result, ops=(), typed_ops=()) if result.status is Status.ERROR else result
    if finding := refused_input(whole, trials):
        return _at(replace(result, cause=finding.note), finding.node, confirmed=True)
    if len(ops := _computing_ops(whole)) == 1:
        return _at(result, ops[0], confirmed=True)
    try:
        finding = search(whole, trials)
    except ModelError:
        finding = None
    if finding is None:
        return _suspecting_earliest(result, whole, trials, trial.refusal)
    return replace(result, first_divergence=as_divergence(finding, trials), cause=finding.note)


def refuses_any_graph(whole: Piece, trials: Trials) -> bool:
    """Whether what stops `whole` also stops the plainest graph, as with a broken command."""
    plain = _plain(whole)
    bare = Piece(prune(plain.graph, list(plain.inputs)), plain.inputs, list(plain.inputs))
    message = trials.run(whole).message
    return all(trials.run(piece).message == message for piece in (plain, bare))


def refused_input(whole: Piece, trials: Trials) -> Finding | None:
    """The first placeholder whose dtype or shape is enough to meet what stops `whole`."""
    message = trials.run(whole).message
    if trials.run(_plain(whole)).message == message:
        return None  # It may lack Identity.
    for node in (node for node in whole.graph.node if node.name in whole.inputs):
        piece = _handing_on(node, whole.inputs[node.name], whole.graph)
        if trials.run(piece).message == message:
            return Finding(node, piece, node, "the input alone is enough", confirmed=True)
    return None


def _plain(like: Piece) -> Piece:
    values = np.zeros((1, 2, 2, 1), np.float32)
    return _handing_on(source_for("input", values, is_fed=True), values, like.graph)


def _computing_ops(whole: Piece) -> list[NodeDef]:
    needed = needed_nodes(whole.graph, whole.outputs, whole.inputs)
    return [node for node in with_function_bodies(whole.graph, needed) if node.op not in PLUMBING]


def _suspecting_earliest(result: Result, whole: Piece, trials: Trials, refusal: Refusal) -> Result:
    """Bisects for where the graph must end to meet the fault, with nothing before that cut away.

    This reaches what has no values to cut at, such as an assertion and its control edges.
    """
    graph, found = whole.graph, None
    suspects = [node for node in graph_order(graph, whole.outputs) if node.op not in SOURCES]
    suspects = [node for node in suspects if value_outputs(node, graph)]
    while suspects:
        middle = suspects.pop((len(suspects) - 1) // 2)
        ends = value_outputs(middle, graph)[:1]
        part = prune(graph, ends)
        behind = nodes_by_name(part)
        fed = {name: values for name, values in whole.inputs.items() if name in behind}
        met = trials.refusal(Piece(part, fed, ends))
        if met == refusal:
            found, suspects = middle, [node for node in suspects if node.name in behind]
        elif met is None:
            suspects = [node for node in suspects if node.name not in behind]
    if found is None:
        return replace(result, cause="no part of the graph meets the same once it is cut out")
    edge = ", which has a control input" if control_inputs(found) else ""
    cause = f"no op could be mended, but the fault appears once the graph reaches this one{edge}"
    return _at(replace(result, cause=cause), found, confirmed=False)


def _handing_on(placeholder: NodeDef, values: np.ndarray, like: GraphDef) -> Piece:
    kind = placeholder.attr["dtype"].type
    copy = make_node(f"{placeholder.name}/copy", "Identity", [placeholder.name], T=kind)
    return Piece(graph_of([placeholder, copy], like), {placeholder.name: values}, [copy.name])


def _at(result: Result, node: NodeDef, *, confirmed: bool) -> Result:
    message = result.message.partition("\n")[0]
    status = Status.UNSUPPORTED if result.status is Status.UNSUPPORTED else Status.ERROR
    divergence = replace(divergence_at(node), status=status, message=message, confirmed=confirmed)
    return replace(result, first_divergence=divergence)
