"""Puts an op to the test where it stands.

A runtime may treat an op by its neighbours, as OpenCV infers a layout from them, so what an op does
alone proves nothing about the graph. Here the runtime runs the graph up to the op, and TensorFlow
runs the rest on what that gave; and the runtime runs the rest on what TensorFlow gave.
"""

from collections.abc import Collection, Sequence

from persistor.divergence.trials import ANY_FAULT, Symptom, Trials
from persistor.execution.pieces import Piece, Reference
from persistor.graphdef.nodes import PLUMBING, data_inputs, source_node
from persistor.graphdef.order import origin
from persistor.graphdef.slicing import cut
from persistor.graphdef.tensorflow import NodeDef
from persistor.graphdef.walks import reachable
from persistor.tensors import TensorSpec


class InPlace:
    def __init__(
        self, whole: Piece, reference: Reference, trials: Trials, symptom: Symptom
    ) -> None:
        self._whole, self._reference, self._trials = whole, reference, trials
        self._symptom = symptom

    def spoil(self, tensors: Sequence[str]) -> bool | None:
        """Whether the fault is there by the time that the runtime has computed these tensors.

        None where it refuses the graph that ends at them, for another reason.
        """
        if not tensors:
            return False
        trial = self._trials.run(cone := self._reference.cone(tensors))
        if trial.refusal:
            return self._symptom.shows_in(trial) or None
        if self._symptom.refusal:
            return False
        if not self._symptom.dtypes.isdisjoint(trial.retyped.values()):
            return True
        carried = self._trials.carried(cone, self._whole)
        return None if carried.refusal else bool(self._symptom.wrong_in(carried))

    def is_mended_by(self, nodes: Collection[str]) -> bool:
        """Whether the fault is gone once these nodes give TensorFlow's values."""
        rest = self._reference.cone(self._whole.outputs, nodes)
        if not computes(rest):
            return True
        trial = self._trials.run(rest)
        if self._symptom.refusal:
            return not self._symptom.shows_in(trial)
        return not trial.refusal and not self._symptom.wrong_in(trial)


def fails_only_alone(before: Piece, after: Piece, trials: Trials) -> bool:
    """Whether the op that ends `after` is right in place on values that it gets wrong alone.

    The values are those that the runtime gives for `before`, so these need not be right.
    """
    given, actual = trials.values(before), trials.values(after)
    if given is None or actual is None:
        return False
    arrays = {**after.inputs, **given}
    specs = [TensorSpec(name, values.dtype, values.shape) for name, values in arrays.items()]
    graph, names = cut(after.graph, specs, after.outputs)
    alone = Piece(graph, {own: arrays[name] for name, own in names.items()}, after.outputs)
    fails = ANY_FAULT.shows_in
    return fails(trials.run(alone)) and not fails(trials.judge(alone, actual))


def computes(piece: Piece) -> bool:
    return any(node.op not in PLUMBING for node in piece.graph.node)


def computed_inputs(reference: Reference, node: NodeDef) -> list[str]:
    """The tensors that other ops give to this one, or to the loop that it ends."""
    nodes = reference.nodes

    def is_cut(edge: str) -> bool:
        return edge in reference.outputs_of(nodes[source_node(edge)])

    def uncut(name: str) -> list[str]:
        return [source_node(edge) for edge in data_inputs(nodes[name]) if not is_cut(edge)]

    edges = {edge for name in reachable([node.name], uncut) for edge in data_inputs(nodes[name])}
    return sorted(e for e in edges if is_cut(e) and origin(e, nodes).op not in PLUMBING)
