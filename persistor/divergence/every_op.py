"""Finds every op of a graph that a runtime gets wrong, raises on or refuses.

The suspects are those that fail alone. Each, in the graph's order, then runs in place, with the ops
found so far mended, so that no fault hides the next. What still fails between and after them needs
neighbours, and is left to `search`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from persistor.divergence.alone import Alone
from persistor.divergence.describing import divergence_at
from persistor.divergence.findings import Finding, as_divergence
from persistor.divergence.in_place import computed_inputs, computes, fails_only_alone
from persistor.divergence.search import search
from persistor.divergence.trials import ANY_FAULT, Obstacle, Trials
from persistor.errors import ModelError
from persistor.execution.pieces import Piece, Reference
from persistor.graphdef.nodes import all_nodes, source_node
from persistor.graphdef.tensorflow import NodeDef
from persistor.results import Divergence, Result, Status

MOST_SEARCHES = 20


def with_every_op(result: Result, whole: Piece, trials: Trials) -> Result:
    """The result of a replay that did not pass, with its `divergences`."""
    found, doubt = _surveyed(whole, trials)
    first = result.first_divergence
    if first and (first.confirmed or not found) and first.node not in {d.node for d in found}:
        found.insert(0, first)
    found += _only_declared(result, whole, {divergence.op for divergence in found})
    first = next((d for d in found if first and d.node == first.node), first)
    lacking = {d.op for d in found if d.status is Status.UNSUPPORTED}
    return replace(
        result,
        divergences=tuple(found),
        first_divergence=first or next(iter(found), None),
        unsupported_ops=tuple(sorted({*result.unsupported_ops, *lacking})),
        cause="; ".join(filter(None, [result.cause, doubt])),
    )


def _surveyed(whole: Piece, trials: Trials) -> tuple[list[Divergence], str]:
    """The ops at fault in the graph's order, and why they may not be all."""
    untried = "the list of ops is not complete, since TensorFlow gives no values to try them on"
    refusal = trials.run(whole).refusal
    if refusal and refusal.obstacle is Obstacle.INVALID_PIECE:
        return [], untried
    try:
        findings, is_mended = _Survey(whole, trials).run()
    except ModelError:
        return [], untried
    found = [as_divergence(finding, trials) for finding in findings]
    if is_mended:
        return found, ""
    doubt = "the list of ops is not complete, since mending them all does not mend the result"
    return [replace(d, confirmed=False) if d.status is Status.FAILED else d for d in found], doubt


def _only_declared(result: Result, whole: Piece, found: set[str]) -> Iterator[Divergence]:
    """The first node of each type that the runtime says it lacks, and no piece showed."""
    for op in sorted(set(result.unsupported_ops) - found):
        if node := next((node for node in all_nodes(whole.graph) if node.op == op), None):
            status, message = Status.UNSUPPORTED, result.message
            yield replace(divergence_at(node), status=status, message=message, confirmed=False)


class _Survey:
    def __init__(self, whole: Piece, trials: Trials) -> None:
        self._whole, self._trials = whole, trials
        self._reference = Reference(whole, dynamic=True)
        self._alone = Alone(self._reference, trials, ANY_FAULT)
        self._position = {node.name: at for at, node in enumerate(self._reference.order)}
        self._found: list[Finding] = []
        self._mended: set[str] = set()
        self._searches_left = MOST_SEARCHES

    def run(self) -> tuple[list[Finding], bool]:
        ops = self._reference.ops_behind(self._whole.outputs)
        for suspect in sorted(self._alone.failing(ops), key=self._place):
            self._try_in_place(suspect)
        is_mended = self._mend_up_to(self._whole.outputs, are_results=True)
        return sorted(self._found, key=self._place), is_mended

    def _try_in_place(self, suspect: Finding) -> None:
        reference = self._reference
        inputs = computed_inputs(reference, suspect.node)
        outputs = reference.outputs_of(suspect.node)
        has_right_inputs = self._mend_up_to(inputs)
        if not ANY_FAULT.shows_in(self._trials.run(reference.cone(outputs, self._mended))):
            return
        # Right after a mended op it stands alone again, so that op is put back for a second look.
        others = self._mended - set(map(source_node, inputs))
        is_innocent = others != self._mended and fails_only_alone(
            reference.cone(inputs, others), reference.cone(outputs, others), self._trials
        )
        self._mended.add(suspect.node.name)
        for finding in [] if is_innocent else self._culprits(suspect):
            self._add(replace(finding, confirmed=has_right_inputs))

    def _mend_up_to(self, tensors: Sequence[str], *, are_results: bool = False) -> bool:
        """Finds and mends what spoils these tensors. Gives whether they are right in the end."""
        while computes(piece := self._reference.cone(tensors, self._mended)):
            trial = self._trials.run(piece)
            if not (ANY_FAULT.shows_in(trial) or (are_results and trial.retyped)):
                break
            finding = self._searched(piece)
            if finding is None or finding.outlet.name in self._mended:
                return False
            self._mended.add(finding.outlet.name)
            self._add(finding)
        return True

    def _searched(self, piece: Piece) -> Finding | None:
        self._searches_left -= 1
        try:
            return search(piece, self._trials) if self._searches_left >= 0 else None
        except ModelError:
            return None

    def _culprits(self, suspect: Finding) -> list[Finding]:
        inner = [*self._alone.inside(suspect)]
        inner += _refused(suspect, self._trials, [found.node for found in inner])
        return inner or [self._alone.misread_constant(suspect) or suspect]

    def _add(self, finding: Finding) -> None:
        # A loop comes with each of its exits, and a function with each call.
        if not any(_is_same(finding.node, found.node) for found in self._found):
            self._found.append(finding)

    def _place(self, finding: Finding) -> int:
        return self._position.get(finding.outlet.name, 0)


def _refused(suspect: Finding, trials: Trials, known: Sequence[NodeDef]) -> Iterator[Finding]:
    """The ops that the runtime says it lacks, be they a loop's own or on a branch not taken."""
    refusal = trials.run(suspect.piece).refusal
    lacking = set(refusal.ops if refusal else ()) - {node.op for node in known}
    for node in all_nodes(suspect.piece.graph):
        if node.op in lacking and node.op not in ("Const", "Placeholder"):
            yield replace(suspect, node=node)


def _is_same(one: NodeDef, other: NodeDef) -> bool:
    return (one.name, one.op, one.attr) == (other.name, other.op, other.attr)
