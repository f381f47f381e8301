"""Finds the first op that a runtime gets wrong, and a small piece of the graph that shows it.

TensorFlow runs the whole graph once, which gives the right value of every tensor. The suspects are
the ops that fail `alone` on those values, with the symptom that the whole graph showed, or else an
op in their bodies or a constant that they read. Each in turn is put to the test `in_place`: it is
cleared if the fault is not there after it, or was there before it, and confirmed if mending its
output mends the result. Where none is left, the fault needs neighbours, as a wrong fusion does:
`shrinking` bisects for the earliest wrong tensor that spoils the result, and drops ops from the
piece behind it for as long as that still fails.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from persistor.divergence.alone import Alone
from persistor.divergence.findings import Finding
from persistor.divergence.in_place import InPlace, computed_inputs
from persistor.divergence.shrinking import earliest_failing, smallest_failing
from persistor.divergence.trials import Symptom, Trials
from persistor.errors import listed
from persistor.execution.pieces import SOURCES, Piece, Reference
from persistor.graphdef.nodes import PLUMBING, data_inputs, nodes_by_name, source_node
from persistor.graphdef.tensorflow import NodeDef

# Each costs conversions of the graph up to it. Past this many, bisecting is cheaper.
_MOST_SUSPECTS = 8
_UNMENDED = "mending its output does not mend the result"


def search(whole: Piece, trials: Trials) -> Finding | None:
    """For a graph that fails on the runtime. None where no piece of it fails in the same way."""
    return _Search(whole, trials).run()


class _Search:
    def __init__(self, whole: Piece, trials: Trials) -> None:
        trial = trials.run(whole)
        self._whole, self._trials, self._symptom = whole, trials, Symptom.of(trial)
        self._reference = Reference(whole, dynamic=True)
        self._alone = Alone(self._reference, trials, self._symptom)
        self._in_place = InPlace(whole, self._reference, trials, self._symptom)
        self._failing = self._symptom.wrong_in(trial) or whole.outputs
        self._ops = self._reference.ops_behind(self._failing)
        self._cleared: list[NodeDef] = []

    def run(self) -> Finding | None:
        doubtful = None
        for suspect in itertools.islice(self._alone.failing(self._ops), _MOST_SUSPECTS):
            starts_here = self._starts_at(suspect.outlet)
            if starts_here is False:
                self._cleared.append(suspect.outlet)
                continue
            finding = self._put_to_mending(self._refined(suspect))
            if starts_here or finding.confirmed:
                return finding
            doubtful = doubtful or finding
        together = self._with_neighbours()
        return together if together and together.confirmed else doubtful or together

    def _starts_at(self, node: NodeDef) -> bool | None:
        """Whether the fault is there after an op and not before. None where that cannot be run."""
        if [op.name for op in self._whole.ops if op.op not in PLUMBING] == [node.name]:
            return True
        after = self._in_place.spoil(self._reference.outputs_of(node))
        if after is False or self._in_place.spoil(computed_inputs(self._reference, node)):
            return False
        return after

    def _refined(self, suspect: Finding) -> Finding:
        inner = next(self._alone.inside(suspect), None)
        others = {node.op for node in suspect.piece.ops} - PLUMBING - {suspect.node.op}
        note = f"it stands for what it cannot be cut from: {listed(sorted(others))}"
        whole = suspect.noting(note) if others else suspect
        return inner or self._alone.misread_constant(suspect) or whole

    def _put_to_mending(self, finding: Finding) -> Finding:
        outlet = finding.outlet.name
        if self._in_place.is_mended_by([outlet]):
            return replace(finding, confirmed=True)
        innocent = {outlet, *(node.name for node in self._cleared)}
        others = list(self._alone.failing([op for op in self._ops if op.name not in innocent]))
        # The rest of the graph starts at the op's readers, which a runtime may only then get wrong.
        cleared = [node.name for node in self._cleared]
        if not self._in_place.is_mended_by([outlet, *cleared, *(o.node.name for o in others)]):
            return finding.noting(_UNMENDED)
        # Each exit of a loop brings the whole loop with it. A reader has only the op's name, fed.
        name = finding.node.name
        apart = [o.node for o in others if all(op.name != name for op in o.piece.ops)]
        note = f"to mend the result, also mend what fails alone after it: {_named(apart)}"
        return replace(finding.noting(note if apart else ""), confirmed=True)

    def _with_neighbours(self) -> Finding | None:
        reference = self._reference
        choices = [*([name] for name in self._failing[:3]), self._whole.outputs]
        outputs = next((names for names in choices if self._fails(reference.cone(names))), None)
        if outputs is None:
            return None
        outputs = earliest_failing(reference, self._fail_and_spoil, outputs)
        piece = smallest_failing(reference, self._fails, outputs, self._symptom.is_rounding)
        if wrong := self._before_refusal(piece):
            return wrong
        suspects = list(self._suspects_in(piece))
        for suspect in suspects[-_MOST_SUSPECTS:]:
            if self._starts_at(suspect.outlet) is not False:
                return self._put_to_mending(suspect)
        return suspects[-1].noting("the fault does not start there when the graph is cut after it")

    def _fail_and_spoil(self, tensors: Sequence[str]) -> bool | None:
        """One within its tolerance may spoil the result too, but is no end for a failing piece."""
        trial = self._trials.run(self._reference.cone(tensors))
        if self._symptom.shows_in(trial):
            return self._in_place.spoil(tensors) is not False
        return None if trial.refusal else False

    def _fails(self, piece: Piece) -> bool:
        """A piece that starts at a cleared op would show what that does alone, not the fault."""
        nodes = nodes_by_name(piece.graph)
        for node in self._cleared:
            if node.name in nodes and computed_inputs(self._reference, node):
                sources = [nodes[source_node(edge)] for edge in data_inputs(nodes[node.name])]
                if sources and all(source.op in SOURCES for source in sources):
                    return False
        return self._symptom.shows_in(self._trials.run(piece))

    def _before_refusal(self, piece: Piece) -> Finding | None:
        """A wrong shape or index often makes a later op raise, which is then innocent."""
        reference = self._reference
        for node in piece.ops if self._symptom.refusal else ():
            if node.name not in self._alone.wrong:
                continue
            alone, cone = reference.apart([node]), reference.cone(reference.outputs_of(node))
            if self._trials.run(alone).wrong and self._trials.run(cone).wrong:
                note = "an op's wrong output makes a later one break down"
                if self._in_place.is_mended_by([node.name]):
                    return Finding(node, alone, node, note, confirmed=True)
                return Finding(node, alone, node, note).noting(_UNMENDED)
        return None

    def _suspects_in(self, piece: Piece) -> Iterator[Finding]:
        """Those of a piece that no smaller one replaces, the likeliest first."""
        ops = [node for node in piece.ops if self._reference.outputs_of(node)]
        ops = [node for node in ops if node.op != "Identity"] or ops
        last = ops[-1] if ops else self._reference.nodes[source_node(piece.outputs[0])]

        def blaming(node: NodeDef, alone: str) -> Finding:
            others = _named([other for other in ops if other.name != node.name])
            return Finding(node, piece, node, f"{alone}; it fails together with {others}")

        if len(ops) < 2:
            yield self._refined(Finding(last, piece, last))
            return
        yield from itertools.islice(self._alone.inside(Finding(last, piece, last)), 1)
        # An op that passes alone may still make the error that later ops magnify.
        inexact = () if self._symptom.refusal else self._alone.beyond_rounding(ops)
        for node, share in inexact:
            if node not in self._cleared:
                off = f"alone the op is off by {share:.1e} of its largest value"
                yield blaming(node, f"{off}, which is within tolerance")
        if self._symptom.is_rounding:
            yield blaming(last, "no op is off by more than rounding, which adds up")
            return
        untried = [node for node in ops if node.name not in self._alone.ran]
        if untried:
            yield blaming(untried[-1], "the runtime does not run the op alone")
        if last not in untried:
            yield blaming(last, "the op passes alone")


def _named(nodes: list[NodeDef]) -> str:
    return listed((f"'{node.name}' ({node.op})" for node in nodes), 4)
