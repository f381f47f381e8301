"""Names the op behind an exception, a crash, or a refusal that names none."""

import re
from dataclasses import replace

import numpy as np

from persistor.divergence.describing import divergence_at
from persistor.divergence.findings import as_divergence
from persistor.divergence.search import search
from persistor.divergence.trials import Obstacle, Trials
from persistor.errors import ModelError
from persistor.execution.pieces import Piece, source_for
from persistor.graphdef.functions import make_node
from persistor.graphdef.nodes import PLUMBING, needed_nodes, with_function_bodies
from persistor.graphdef.slicing import graph_of
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.results import Result, Status
from persistor.runtimes.protocol import NodeError

_NAMED_BY_TENSORFLOW = re.compile(r"TensorFlow cannot run the graph at '(.*?)' \(")


def with_evident_op(result: Result, whole: Piece, error: BaseException | None = None) -> Result:
    """Names the graph's only op, or else suspects the one that the runtime's error names."""
    needed = needed_nodes(whole.graph, whole.outputs, whole.inputs)
    ops = [node for node in with_function_bodies(whole.graph, needed) if node.op not in PLUMBING]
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
        return replace(result, cause="no op can be tried, since TensorFlow cannot run the graph")

    def fails_alike(node: NodeDef, values: np.ndarray) -> bool:
        return trials.run(_handing_on(node, values, whole.graph)).message == trial.message

    plain = np.zeros((1, 2, 2, 1), np.float32)
    if fails_alike(source_for("input", plain, is_fed=True), plain):
        cause = "no op is at fault, since a graph that only hands its input on meets the same"
        return replace(result, cause=cause, first_divergence=None)
    for node in whole.graph.node:
        if node.name in whole.inputs and fails_alike(node, whole.inputs[node.name]):
            return _at(replace(result, cause="the input alone is enough"), node, confirmed=True)
    try:
        finding = search(whole, trials)
    except ModelError:
        finding = None
    if finding is None:
        return replace(result, cause="no part of the graph meets the same once it is cut out")
    return replace(result, first_divergence=as_divergence(finding, trials), cause=finding.note)


def _handing_on(placeholder: NodeDef, values: np.ndarray, like: GraphDef) -> Piece:
    kind = placeholder.attr["dtype"].type
    copy = make_node(f"{placeholder.name}/copy", "Identity", [placeholder.name], T=kind)
    return Piece(graph_of([placeholder, copy], like), {placeholder.name: values}, [copy.name])


def _at(result: Result, node: NodeDef, *, confirmed: bool) -> Result:
    message = result.message.partition("\n")[0]
    status = Status.UNSUPPORTED if result.status is Status.UNSUPPORTED else Status.ERROR
    divergence = replace(divergence_at(node), status=status, message=message, confirmed=confirmed)
    return replace(result, first_divergence=divergence)
