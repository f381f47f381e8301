"""Tries each op alone on TensorFlow's values, so that it cannot inherit an error."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from persistor.divergence.bodies import passes
from persistor.divergence.findings import Finding
from persistor.divergence.trials import Refusal, Symptom, Trials
from persistor.execution.pieces import Piece, Reference, source_for
from persistor.graphdef.nodes import source_node
from persistor.graphdef.slicing import graph_of
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import as_array

# A conversion has a high fixed cost, so this many ops are tried side by side in one graph.
_OPS_AT_ONCE = 48

Apart = Callable[[Sequence[NodeDef]], Piece]


class Alone:
    """Looks for a symptom in the single ops of one graph."""

    def __init__(self, reference: Reference, trials: Trials, symptom: Symptom) -> None:
        self._reference, self._trials, self._symptom = reference, trials, symptom
        self.ran: set[str] = set()
        """The ops that gave values so far."""
        self.wrong: set[str] = set()
        """Those of them whose values were wrong."""

    def failing(self, ops: Sequence[NodeDef]) -> Iterator[Finding]:
        return self._failing(ops, self._reference.apart)

    def inside(self, outer: Finding) -> Iterator[Finding]:
        """The ops that fail alone among those of a piece that no cut reaches."""
        piece, seen = outer.piece, set()
        hidden = {node.name for node in piece.ops if not self._reference.outputs_of(node)}
        for one in passes(piece) if hidden or piece.graph.library.function else ():
            place = f"the function '{one.function}'" if one.function else "control flow"
            note = f"the op is inside {place}, behind '{outer.outlet.name}'"
            ops = [node for node in one.ops if one.function or node.name in hidden]
            ops = [node for node in ops if (one.function, node.name) not in seen]
            for found in self._failing(ops, one.apart):
                seen.add((one.function, found.node.name))
                yield replace(found, outlet=outer.outlet, note=note)

    def misread_constant(self, reader: Finding) -> Finding | None:
        """A constant that the runtime gets wrong, so that the op's inputs were not right."""
        piece, nodes = reader.piece, self._reference.nodes
        if self._trials.run(piece).refusal:
            return None
        names = [node.name for node in piece.graph.node if node.op == "Const"]
        constants = [nodes[name] for name in names if name in nodes and nodes[name].op == "Const"]
        for found in self.failing(list(filter(self._reference.outputs_of, constants))):
            # A converter may change one harmlessly, as LiteRT makes a threshold of -inf finite.
            if not self._symptom.wrong_in(self._trials.carried(found.piece, piece)):
                continue
            fed = self._trials.run(_fed(piece, found.node))
            if fed.refusal:
                note = "the runtime takes it only as a constant, so mending it was not tried"
                return replace(found, outlet=reader.outlet, note=note, can_be_mended=False)
            if not self._symptom.wrong_in(fed):
                return replace(found, outlet=reader.outlet)
        return None

    def beyond_rounding(self, ops: Sequence[NodeDef]) -> Iterator[tuple[NodeDef, float]]:
        """The ops that are off at all, each by what share of its largest value."""
        for batch in _batches([node for node in ops if node.name in self.ran]):
            trial = self._trials.run(self._reference.apart(batch), exactly=True)
            for name in (name for name in trial.faulty if name in trial.errors):
                yield self._reference.nodes[source_node(name)], trial.errors[name]

    def _failing(self, ops: Sequence[NodeDef], apart: Apart) -> Iterator[Finding]:
        pending = _batches(ops)
        while pending:
            batch = pending.pop(0)
            trial = self._trials.run(piece := apart(batch))
            if not trial.refusal:
                self.ran.update(node.name for node in batch)
                self.wrong.update(source_node(n) for n in trial.faulty if n in trial.errors)
            if len(batch) == 1:
                if self._symptom.shows_in(trial):
                    yield Finding(batch[0], piece, batch[0])
            elif trial.refusal:
                pending[:0] = _parts(batch, trial.refusal)
            elif not self._symptom.refusal:
                wrong = set(map(source_node, self._symptom.wrong_in(trial)))
                pending[:0] = [[node] for node in batch if node.name in wrong]


def _batches(ops: Sequence[NodeDef]) -> list[Sequence[NodeDef]]:
    return [ops[start : start + _OPS_AT_ONCE] for start in range(0, len(ops), _OPS_AT_ONCE)]


def _parts(batch: Sequence[NodeDef], refusal: Refusal) -> list[Sequence[NodeDef]]:
    """The ops that a refusal names each go alone. If it names none, the batch is halved."""
    named: list[Sequence[NodeDef]] = [[node] for node in batch if node.op in refusal.ops]
    if not named:
        return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
    return [*_batches([node for node in batch if node.op not in refusal.ops]), *named]


def _fed(piece: Piece, constant: NodeDef) -> Piece:
    """The piece with a constant's values as an input, which the runtime need not read."""
    values = as_array(tf.make_ndarray(constant.attr["value"].tensor), constant.name)
    placeholder = source_for(constant.name, values, is_fed=True)
    nodes = (placeholder if node.name == constant.name else node for node in piece.graph.node)
    inputs = {**piece.inputs, constant.name: values}
    return Piece(graph_of(nodes, piece.graph), inputs, piece.outputs)
