"""Finds the first op that a runtime gets wrong, and a small piece of the graph that shows it.

TensorFlow runs the whole graph once, which gives the right value of every tensor. Each op behind
the wrong outputs is then cut out and fed those values, so that it cannot inherit an error, and the
runtime runs the ops side by side in batches. The first that fails alone, with the symptom that the
whole graph showed, is the answer, unless the fault is in its body (`bodies`) or in a constant that
it reads. Where every op passes alone, the fault needs neighbours, as a wrong fusion does:
`shrinking` bisects for the earliest tensor that is wrong when everything behind it runs, and drops
ops from that piece for as long as it still fails.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from persistor.divergence.bodies import passes
from persistor.divergence.shrinking import smallest_failing
from persistor.divergence.trials import Symptom, Trials
from persistor.errors import listed
from persistor.execution.pieces import Piece, Reference
from persistor.graphdef.nodes import source_node
from persistor.graphdef.tensorflow import NodeDef

# A conversion has a high fixed cost, so this many ops are tried side by side in one graph.
_OPS_AT_ONCE = 48


@dataclass(frozen=True)
class Finding:
    node: NodeDef
    piece: Piece
    """It fails on the runtime as the whole graph does."""
    note: str = ""
    """What to know where it is not simply an op of the graph that fails alone."""


def search(whole: Piece, trials: Trials) -> Finding | None:
    """For a graph that fails on the runtime. None where no piece of it fails in the same way."""
    trial = trials.run(whole)
    symptom = Symptom.of(trial)
    return _Search(Reference(whole), trials, symptom).run(
        symptom.wrong_in(trial) or whole.outputs, whole.outputs
    )


class _Search:
    def __init__(self, reference: Reference, trials: Trials, symptom: Symptom) -> None:
        self._reference, self._trials, self._symptom = reference, trials, symptom
        self._ran_alone: set[str] = set()
        self._wrong_alone: set[str] = set()

    def run(self, failing: Sequence[str], outputs: Sequence[str]) -> Finding | None:
        reference = self._reference
        if alone := self._first_alone(reference.ops_behind(failing), reference.apart):
            return self._inside(alone.piece) or self._constant(alone.piece) or alone
        choices = [*([name] for name in failing[:3]), outputs]
        piece = smallest_failing(reference, self._trials, self._symptom, choices)
        if piece is None:
            return None
        return self._inside(piece) or self._before_refusal(piece) or self._in_context(piece)

    def _first_alone(
        self, ops: Sequence[NodeDef], apart: Callable[[Sequence[NodeDef]], Piece]
    ) -> Finding | None:
        """A batch that the runtime refuses is halved, until the op that it refuses is alone."""
        pending = _batches(ops)
        while pending:
            batch = pending.pop(0)
            trial = self._trials.run(piece := apart(batch))
            if len(batch) == 1 and self._symptom.shows_in(trial):
                return Finding(batch[0], piece)
            if not trial.refusal:
                self._ran_alone.update(node.name for node in batch)
                self._wrong_alone.update(source_node(n) for n in trial.faulty if n in trial.errors)
            if len(batch) > 1 and trial.refusal:
                pending[:0] = [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
            elif len(batch) > 1 and not self._symptom.refusal:
                wrong = set(map(source_node, self._symptom.wrong_in(trial)))
                pending[:0] = [[node] for node in batch if node.name in wrong]
        return None

    def _inside(self, piece: Piece) -> Finding | None:
        """An op that fails alone among those that no cut reaches."""
        hidden = {node.name for node in piece.ops if not self._reference.outputs_of(node)}
        if not hidden and not piece.graph.library.function:
            return None
        for one in passes(piece):
            ops = [node for node in one.ops if one.function or node.name in hidden]
            if found := self._first_alone(ops, one.apart):
                place = f"the function '{one.function}'" if one.function else "control flow"
                end = source_node(piece.outputs[0])
                return Finding(found.node, found.piece, f"the op is inside {place}, behind '{end}'")
        return None

    def _constant(self, piece: Piece) -> Finding | None:
        """The runtime may have misread a constant, so that the op's inputs were not right."""
        nodes = self._reference.nodes
        names = [node.name for node in piece.graph.node if node.op == "Const"]
        constants = [nodes[name] for name in names if name in nodes and nodes[name].op == "Const"]
        usable = list(filter(self._reference.outputs_of, constants))
        while usable and not self._symptom.refusal:
            found = self._first_alone(usable, self._reference.apart)
            if found is None or self._trials.misreading_matters(found.piece, piece):
                return found
            usable.remove(found.node)
        return None

    def _before_refusal(self, piece: Piece) -> Finding | None:
        """A wrong shape or index often makes a later op raise, which is then innocent."""
        for node in piece.ops if self._symptom.refusal else ():
            if node.name not in self._wrong_alone:
                continue
            alone = self._reference.apart([node])
            if self._trials.run(alone).wrong:
                return Finding(node, alone, "an op's wrong output makes a later one break down")
        return None

    def _in_context(self, piece: Piece) -> Finding:
        ops = [node for node in piece.ops if self._reference.outputs_of(node)]
        ops = [node for node in ops if node.op != "Identity"] or ops
        last = ops[-1] if ops else self._reference.nodes[source_node(piece.outputs[0])]
        untried = [node for node in ops if node.name not in self._ran_alone]
        if inexact := self._first_beyond_rounding(ops):
            node, share = inexact
            alone = f"alone the op is off by {share:.1e} of its largest value"
            alone += ", which is within tolerance"
        elif self._symptom.is_rounding:
            node, alone = last, "no op is off by more than rounding, which adds up"
        elif untried:
            node, alone = untried[-1], "the runtime does not run the op alone"
        else:
            node, alone = last, "the op passes alone"
        others = listed((f"'{n.name}' ({n.op})" for n in ops if n.name != node.name), 4)
        note = f"{alone}; it fails together with {others}" if len(ops) > 1 else ""
        return Finding(node, piece, note)

    def _first_beyond_rounding(self, ops: Sequence[NodeDef]) -> tuple[NodeDef, float] | None:
        """An op that passes alone may still make the error that later ops magnify."""
        runnable = [node for node in ops if node.name in self._ran_alone]
        for batch in () if self._symptom.refusal else _batches(runnable):
            trial = self._trials.run(self._reference.apart(batch), exactly=True)
            if name := next((name for name in trial.faulty if name in trial.errors), None):
                return self._reference.nodes[source_node(name)], trial.errors[name]
        return None


def _batches(ops: Sequence[NodeDef]) -> list[Sequence[NodeDef]]:
    return [ops[start : start + _OPS_AT_ONCE] for start in range(0, len(ops), _OPS_AT_ONCE)]
