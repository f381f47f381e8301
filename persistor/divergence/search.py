"""Finds the first op that a runtime gets wrong, and a small subgraph that shows the failure.

The package's docstring defines *alone*, *in place*, *substitute* and *confirmed*. TensorFlow runs
the whole graph once, which gives the correct value of every tensor. The search then has 3 steps:

1. Each op runs alone. The ops that show the symptom of the whole graph are the suspects.
2. Each suspect runs in place. A runtime may treat an op differently depending on its neighbours
   (OpenCV infers a layout from them), so failing alone proves nothing. A suspect is *cleared* if
   the symptom is absent after it, or was already present before it.
3. If every suspect is cleared, several ops fail only together, as with a wrong fusion. The search
   bisects for the earliest wrong tensor, and then removes ops for as long as the subgraph fails.

Invariant: the subgraph of every finding fails on the runtime although all its inputs are correct.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from persistor.divergence.causes import FailureKind, Remark, RunFailure, SearchNote
from persistor.divergence.ops import divergence_at, inner_iterations
from persistor.divergence.trials import Symptom, Trials
from persistor.errors import ModelError
from persistor.execution.subgraphs import SOURCES, GraphCutter, Subgraph, source_for
from persistor.graphdef.nodes import TRIVIAL_OPS, data_inputs, source_node
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.results import Cause, Divergence, Status
from persistor.tensors import as_array

# A conversion has a high fixed cost, so this many ops run alone side by side in one graph.
_OPS_IN_A_BATCH = 48
# Each suspect costs several conversions of the graph up to it. With more, bisecting is cheaper.
_MOST_SUSPECTS = 8
_MOST_REMOVALS = 300
# Rounding that adds up has no small cause, so a long search for one would be wasted.
_MOST_REMOVALS_FOR_ROUNDING = 15


@dataclass(frozen=True)
class Culprit:
    """An op that the search blames for a failure, with a subgraph that shows the failure."""

    node: NodeDef
    subgraph: Subgraph
    """A small subgraph with the op, which fails on the runtime as the whole graph does."""
    outer: NodeDef
    """The node to replace with correct values: the op, its loop or call, or a constant's user."""
    notes: tuple[SearchNote, ...] = ()
    confirmed: bool = False

    def noting(self, note: SearchNote) -> "Culprit":
        return replace(self, notes=(*self.notes, note))

    def as_divergence(self, trials: Trials) -> Divergence:
        trial, status = trials.run(self.subgraph), Status.FAILED
        if trial.failure:
            is_unsupported = trial.failure.kind is FailureKind.UNSUPPORTED
            status = Status.UNSUPPORTED if is_unsupported else Status.ERROR
        confirmed = self.confirmed and note(Remark.CONSTANT_CANNOT_BE_FED) not in self.notes
        causes = tuple(filter(None, [trial.failure or trial.mismatch]))
        return replace(divergence_at(self.node, confirmed=confirmed), status=status, causes=causes)


def note(
    remark: Remark, nodes: Iterable[NodeDef] = (), detail: str | float | Cause = ""
) -> SearchNote:
    return SearchNote(remark, tuple((node.name, node.op) for node in nodes), detail)


def find_culprit(whole: Subgraph, trials: Trials) -> Culprit | None:
    """Returns the first faulty op in `whole`, or None if no subgraph fails in the same way."""
    try:
        return _FirstOpSearch(whole, trials).run()
    except ModelError:
        return None


class OpsAlone:
    """Runs each op of a graph in isolation, on correct inputs, to see which show `symptom`."""

    def __init__(self, cutter: GraphCutter, trials: Trials, symptom: Symptom) -> None:
        self._cutter, self._trials, self._symptom = cutter, trials, symptom
        self.gave_values: set[str] = set()
        self.gave_wrong_values: set[str] = set()

    def failing(self, ops: Sequence[NodeDef]) -> Iterator[Culprit]:
        return self._failing(ops, self._cutter.isolated)

    def failing_inside(self, suspect: Culprit) -> Iterator[Culprit]:
        """Yields the ops in the loops, branches and functions of `suspect` that fail alone."""
        seen = set()
        for iteration in inner_iterations(suspect.subgraph, self._cutter):
            function = iteration.function
            remark = Remark.INSIDE_FUNCTION if function else Remark.INSIDE_CONTROL_FLOW
            where = note(remark, [suspect.outer], function)
            ops = [node for node in iteration.ops if (function, node.name) not in seen]
            for found in self._failing(ops, iteration.isolated):
                seen.add((function, found.node.name))
                yield replace(found, outer=suspect.outer, notes=(where,))

    def misread_constant(self, suspect: Culprit) -> Culprit | None:
        """Returns a constant input of `suspect` that the runtime reads wrongly, or None."""
        subgraph, nodes = suspect.subgraph, self._cutter.graph.nodes
        if self._trials.run(subgraph).failure:
            return None
        names = [node.name for node in subgraph.graph if node.op == "Const"]
        constants = [nodes[name] for name in names if name in nodes and nodes[name].op == "Const"]
        for found in self.failing(list(filter(self._cutter.outputs_of, constants))):
            # A converter may change a constant harmlessly. LiteRT makes a threshold of -inf finite.
            effect = self._trials.finish_on_tensorflow(found.subgraph, subgraph)
            if not self._symptom.wrong_in(effect):
                continue
            fed = self._trials.run(_with_constant_fed(subgraph, found.node))
            if fed.failure:
                notes = (note(Remark.CONSTANT_CANNOT_BE_FED),)
                return replace(found, outer=suspect.outer, notes=notes)
            if not self._symptom.wrong_in(fed):
                return replace(found, outer=suspect.outer)
        return None

    def inexact(self, ops: Sequence[NodeDef]) -> Iterator[tuple[NodeDef, float]]:
        """Yields (op, relative error) for each op whose error is more than rounding explains."""
        for batch in _batches([node for node in ops if node.name in self.gave_values]):
            trial = self._trials.run(self._cutter.isolated(batch), exact=True)
            for name in (name for name in trial.beyond_rounding if name in trial.errors):
                yield self._cutter.graph.producer(name), trial.errors[name]

    def _failing(
        self, ops: Sequence[NodeDef], isolated: Callable[[Sequence[NodeDef]], Subgraph]
    ) -> Iterator[Culprit]:
        """Yields the `ops` that fail in isolation. Runs them in batches, and splits failed ones."""
        pending = _batches(ops)
        while pending:
            batch = pending.pop(0)
            trial = self._trials.run(subgraph := isolated(batch))
            if not trial.failure:
                self.gave_values.update(node.name for node in batch)
                wrong = (name for name in trial.beyond_rounding if name in trial.errors)
                self.gave_wrong_values.update(map(source_node, wrong))
            if len(batch) == 1:
                if self._symptom.shows_in(trial):
                    yield Culprit(batch[0], subgraph, batch[0])
            elif trial.failure:
                pending[:0] = _split(batch, trial.failure)
            elif not self._symptom.failure:
                names = set(map(source_node, self._symptom.wrong_in(trial)))
                pending[:0] = [[node] for node in batch if node.name in names]


def _batches(ops: Sequence[NodeDef]) -> list[Sequence[NodeDef]]:
    return [ops[start : start + _OPS_IN_A_BATCH] for start in range(0, len(ops), _OPS_IN_A_BATCH)]


def _split(batch: Sequence[NodeDef], failure: RunFailure) -> list[Sequence[NodeDef]]:
    """Splits `batch` so that each unsupported op is alone, or in half if `failure` names none."""
    unsupported = failure.unsupported_ops
    named: list[Sequence[NodeDef]] = [[node] for node in batch if node.op in unsupported]
    if not named:
        return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
    return [*_batches([node for node in batch if node.op not in unsupported]), *named]


def _with_constant_fed(subgraph: Subgraph, constant: NodeDef) -> Subgraph:
    values = as_array(tf.make_ndarray(constant.attr["value"].tensor), constant.name)
    placeholder = source_for(constant.name, values, is_fed=True)
    nodes = (placeholder if node.name == constant.name else node for node in subgraph.graph)
    inputs = {**subgraph.inputs, constant.name: values}
    return Subgraph(subgraph.graph.with_nodes(nodes), inputs, subgraph.outputs)


def computes(subgraph: Subgraph) -> bool:
    """Returns whether a subgraph has any op besides constants, placeholders and identities."""
    return any(node.op not in TRIVIAL_OPS for node in subgraph.graph)


def computed_inputs(cutter: GraphCutter, node: NodeDef) -> list[str]:
    """Returns the inputs of `node` that other ops compute. A loop's exit has the loop's inputs."""
    graph = cutter.graph

    def can_cut(edge: str) -> bool:
        return edge in cutter.outputs_of(graph.producer(edge))

    inseparable = graph.upstream(
        [node.name], lambda n: [e for e in data_inputs(n) if not can_cut(e)]
    )
    edges = {edge for name in inseparable for edge in data_inputs(graph.nodes[name])}
    return sorted(e for e in edges if can_cut(e) and graph.origin(e).op not in TRIVIAL_OPS)


class _FirstOpSearch:
    def __init__(self, whole: Subgraph, trials: Trials) -> None:
        trial = trials.run(whole)
        self._whole, self._trials, self._symptom = whole, trials, Symptom.of(trial)
        self._cutter = GraphCutter(whole, dynamic=True)
        self._alone = OpsAlone(self._cutter, trials, self._symptom)
        self._failing_outputs = self._symptom.wrong_in(trial) or whole.outputs
        self._ops = self._cutter.ops_behind(self._failing_outputs)
        self._cleared: list[NodeDef] = []

    def run(self) -> Culprit | None:
        undecided = None
        for suspect in itertools.islice(self._alone.failing(self._ops), _MOST_SUSPECTS):
            starts_here = self._starts_at(suspect.outer)
            if starts_here is False:
                self._cleared.append(suspect.outer)
                continue
            culprit = self._try_to_confirm(self._narrowed(suspect))
            if starts_here or culprit.confirmed:
                return culprit
            undecided = undecided or culprit
        together = self._failing_together()
        return together if together and together.confirmed else undecided or together

    def _starts_at(self, node: NodeDef) -> bool | None:
        """Returns whether the failure appears after `node` but not before, or None if unknown."""
        if [op.name for op in self._whole.ops if op.op not in TRIVIAL_OPS] == [node.name]:
            return True
        after = self._is_present_at(self._cutter.outputs_of(node))
        if after is False or self._is_present_at(computed_inputs(self._cutter, node)):
            return False
        return after

    def _is_present_at(self, tensors: Sequence[str]) -> bool | None:
        """Returns whether the runtime's values for `tensors` are enough to cause the failure.

        The runtime runs the graph up to `tensors`, and TensorFlow runs the rest. Returns None if
        the runtime fails on that first part for some other reason.
        """
        if not tensors:
            return False
        trial = self._trials.run(start := self._cutter.computing(tensors))
        if trial.failure:
            return self._symptom.shows_in(trial) or None
        if self._symptom.failure:
            return False
        if not self._symptom.dtypes.isdisjoint(trial.wrong_dtypes.values()):
            return True
        finished = self._trials.finish_on_tensorflow(start, self._whole)
        return None if finished.failure else bool(self._symptom.wrong_in(finished))

    def _passes_without(self, substituted: Collection[str]) -> bool:
        """Returns whether the failure goes away when TensorFlow's values replace these nodes."""
        rest = self._cutter.computing(self._whole.outputs, substituted)
        if not computes(rest):
            return True
        trial = self._trials.run(rest)
        if self._symptom.failure:
            return not self._symptom.shows_in(trial)
        return not trial.failure and not self._symptom.wrong_in(trial)

    def _narrowed(self, suspect: Culprit) -> Culprit:
        """Returns a faulty op inside `suspect`, or a constant that it misreads, or `suspect`."""
        inner = next(self._alone.failing_inside(suspect), None)
        if found := inner or self._alone.misread_constant(suspect):
            return found
        others = [op for op in suspect.subgraph.ops if op.op not in {*TRIVIAL_OPS, suspect.node.op}]
        return suspect.noting(note(Remark.NOT_ISOLATED, others)) if others else suspect

    def _try_to_confirm(self, suspect: Culprit) -> Culprit:
        """Marks `suspect` as confirmed if the graph passes with correct values in its place.

        If that is not enough, every other op that fails in isolation is replaced too.
        """
        outer = suspect.outer.name
        if self._passes_without([outer]):
            return replace(suspect, confirmed=True)
        # Cleared ops are substituted too. Once they read a fed tensor, they fail as they do alone.
        skipped = {outer, *(node.name for node in self._cleared)}
        others = list(self._alone.failing([op for op in self._ops if op.name not in skipped]))
        if not self._passes_without([*skipped, *(other.node.name for other in others)]):
            return suspect.noting(note(Remark.SUBSTITUTION_DOES_NOT_HELP))
        # Every exit of a loop brings the whole loop with it, so it may only repeat this failure.
        name = suspect.node.name
        separate = [o.node for o in others if all(op.name != name for op in o.subgraph.ops)]
        confirmed = replace(suspect, confirmed=True)
        return (
            confirmed.noting(note(Remark.LATER_OPS_FAIL_TOO, separate)) if separate else confirmed
        )

    def _failing_together(self) -> Culprit | None:
        """Returns the op to blame when several ops fail only together, as in a wrong fusion."""
        choices = [*([name] for name in self._failing_outputs[:3]), self._whole.outputs]
        outputs = next((one for one in choices if self._fails(self._cutter.computing(one))), None)
        if outputs is None:
            return None
        subgraph = self._smallest_failing(self._earliest_failing(outputs))
        if wrong := self._wrong_op_before_failure(subgraph):
            return wrong
        suspects = list(self._suspects_in(subgraph))
        for suspect in suspects[-_MOST_SUSPECTS:]:
            if self._starts_at(suspect.outer) is not False:
                return self._try_to_confirm(suspect)
        return suspects[-1].noting(note(Remark.PASSES_IN_PLACE))

    def _fails(self, subgraph: Subgraph) -> bool:
        """Returns whether `subgraph` fails like the whole graph.

        Returns False if it feeds an op that is known to fail only when its inputs are fed.
        """
        graph = subgraph.graph
        for node in self._cleared:
            if node.name in graph.nodes and computed_inputs(self._cutter, node):
                sources = [graph.producer(edge) for edge in data_inputs(graph.nodes[node.name])]
                if sources and all(source.op in SOURCES for source in sources):
                    return False
        return self._symptom.shows_in(self._trials.run(subgraph))

    def _earliest_failing(self, outputs: Sequence[str]) -> Sequence[str]:
        """Bisects for the earliest tensors that are wrong themselves and also cause the symptom.

        Invariant: `outputs` are such tensors, and any earlier ones belong to `candidates`. Each
        trial fetches one op's outputs only, since fetching more would stop the runtime's fusions.
        """
        cutter = self._cutter
        candidates = cutter.ops_behind(outputs)
        while candidates:
            tensors = cutter.outputs_of(candidates.pop((len(candidates) - 1) // 2))
            before = {node.name for node in cutter.ops_behind(tensors)}
            trial = self._trials.run(cutter.computing(tensors))
            shows = self._symptom.shows_in(trial)
            if shows and self._is_present_at(tensors) is not False:
                outputs = tensors
                candidates = [node for node in candidates if node.name in before]
            elif shows or not trial.failure:
                candidates = [node for node in candidates if node.name not in before]
        return outputs

    def _smallest_failing(self, outputs: Sequence[str]) -> Subgraph:
        """Shrinks the subgraph that computes `outputs`, by feeding the values of removed ops.

        It takes the 1, 2, 4, ... ops nearest to the outputs until they fail. It then tries to
        remove runs of ops, farthest first, and halves the length of a run down to one.
        Invariant: `best` fails, and `members` are its ops.
        """
        cutter = self._cutter
        ops = {node.name for node in cutter.ops_behind(outputs)}
        members, size = [name for name in cutter.graph.upstream(outputs) if name in ops], 1
        while size < len(members) and not self._fails(cutter.subgraph(members[:size], outputs)):
            size *= 2
        members = members[:size]
        best, length = cutter.subgraph(members, outputs), max(len(members) // 2, 1)
        budget = _MOST_REMOVALS_FOR_ROUNDING if self._symptom.is_rounding else _MOST_REMOVALS
        while length and budget:
            count = end = len(members)
            while end > 0 and budget:
                start, budget = max(end - length, 0), budget - 1
                fewer = members[:start] + members[end:]
                if self._fails(smaller := cutter.subgraph(fewer, outputs)):
                    left = {node.name for node in smaller.ops}
                    best, members = smaller, [name for name in fewer if name in left]
                end = min(start, len(members))
            if length > 1 or len(members) == count:
                length //= 2
        return best

    def _wrong_op_before_failure(self, subgraph: Subgraph) -> Culprit | None:
        """Returns an op whose wrong output, such as a shape, makes a later op raise, or None."""
        cutter = self._cutter
        for node in subgraph.ops if self._symptom.failure else ():
            if node.name not in self._alone.gave_wrong_values:
                continue
            alone, in_place = cutter.isolated([node]), cutter.computing(cutter.outputs_of(node))
            if self._trials.run(alone).wrong and self._trials.run(in_place).wrong:
                culprit = Culprit(node, alone, node, (note(Remark.BREAKS_LATER_OP),))
                if self._passes_without([node.name]):
                    return replace(culprit, confirmed=True)
                return culprit.noting(note(Remark.SUBSTITUTION_DOES_NOT_HELP))
        return None

    def _suspects_in(self, subgraph: Subgraph) -> Iterator[Culprit]:
        """Yields the ops to blame in a minimal failing `subgraph`, the most likely first."""
        ops = [node for node in subgraph.ops if self._cutter.outputs_of(node)]
        ops = [node for node in ops if node.op != "Identity"] or ops
        last = ops[-1] if ops else self._cutter.graph.producer(subgraph.outputs[0])

        def blaming(node: NodeDef, remark: Remark, error: float = 0.0) -> Culprit:
            others = [other for other in ops if other.name != node.name]
            return Culprit(node, subgraph, node, (note(remark, others, error),))

        if len(ops) < 2:
            yield self._narrowed(Culprit(last, subgraph, last))
            return
        yield from itertools.islice(self._alone.failing_inside(Culprit(last, subgraph, last)), 1)
        # An op that is within tolerance may still make the error that later ops amplify.
        for node, error in () if self._symptom.failure else self._alone.inexact(ops):
            if node not in self._cleared:
                yield blaming(node, Remark.ERROR_IS_AMPLIFIED, error)
        if self._symptom.is_rounding:
            yield blaming(last, Remark.ROUNDING_ADDS_UP)
            return
        untried = [node for node in ops if node.name not in self._alone.gave_values]
        if untried:
            yield blaming(untried[-1], Remark.DOES_NOT_RUN_ALONE)
        if last not in untried:
            yield blaming(last, Remark.PASSES_ALONE)
