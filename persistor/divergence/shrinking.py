"""Removes the runs, outputs and ops that a failing example does not need.

Each step makes a *candidate*: a simpler copy of the best example so far. TensorFlow gives the
candidate's expected values, so a step need not keep the graph's meaning.

Invariant: the runtime fails on `best` in the same way as on the first example, and `best` has no
*hazard* that the first example lacked. A hazard is a value on which a correct runtime may differ
from TensorFlow: NaN, infinity, an empty tensor, or a value that lies on a step or in a tie.
"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from persistor.divergence.causes import FailureKind
from persistor.divergence.listing import normalised, plain_names
from persistor.divergence.trials import Example, Symptom, Trial, Trials
from persistor.errors import PersistorError
from persistor.execution.intermediates import record_intermediates
from persistor.execution.subgraphs import SOURCES, GraphCutter, Subgraph, source_for
from persistor.graphdef.editing import rename_nodes, renamed_edge, rewire
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import (
    TRIVIAL_OPS,
    attribute,
    constant_node,
    constant_shape,
    copy_of,
    data_inputs,
    make_node,
    op_definition,
    shape_of,
    shape_proto,
    source_node,
    unique_name,
)
from persistor.graphdef.tensorflow import NodeDef, tf
from persistor.tensors import Arrays, is_float, is_inexact, split_name

_Item = TypeVar("_Item")

_MOST_CANDIDATES = 400
# A crash costs a new worker, and a hang also costs the whole timeout.
_MOST_FAILURES = {FailureKind.CRASH: 30, FailureKind.HANG: 10}
_FEW_ENOUGH_NODES = 5
_STAND_IN = "Abs"
_CHANNELS_LAST = {b"NHWC": 4, b"NDHWC": 5}
# A simpler example must still be plainly wrong: by this share of its largest value, or else by
# half as much as before.
_PLAIN_ERROR = 0.01
# An output lies on a step if inputs that move by _NUDGE move the output by _JUMP of its size.
_NUDGE, _JUMP = 1e-5, 0.02


class Shrinker:
    def __init__(self, example: Example, trials: Trials, deadline: float = math.inf) -> None:
        self.best, self.trial = example, trials.run(example)
        self._trials, self._deadline, self._symptom = trials, deadline, Symptom.of(self.trial)
        self._outcomes: Counter[FailureKind | None] = Counter()
        self.is_resumed_late = time.time() > deadline
        """If true, only trials that have already run count: each new one might hang again."""

    def attempt(
        self, candidate: Example, *, keeps_error: bool = False, is_required: bool = False
    ) -> bool:
        """Makes `candidate` the best example if it fails in the same way. Returns whether it does.

        With `keeps_error`, a wrong shape must stay a wrong shape, and a large error large.
        `is_required` runs the candidate even after the limits on time and effort, unless the
        shrinker `is_resumed_late`.
        """
        if not self._fails(candidate, is_required):
            return False
        trial = self._trials.run(candidate)
        if keeps_error and not self._is_as_wrong(trial):
            return False
        if (hazards := _hazards(candidate)) and not hazards <= _hazards(self.best):
            return False
        self.best, self.trial = candidate, trial
        return True

    @property
    def is_exhausted(self) -> bool:
        is_over = (self._outcomes[kind] >= most for kind, most in _MOST_FAILURES.items())
        return self._outcomes.total() >= _MOST_CANDIDATES or any(is_over)

    def drop_runs(self) -> None:
        runs, failed = self.best.runs, self.trial.run
        is_enough = failed and self.attempt(self.best.with_runs([runs[failed]]))
        if failed and runs[failed + 1 :] and not is_enough:
            self.attempt(self.best.with_runs(runs[: failed + 1]))

        def drop(numbers: Collection[int]) -> bool:
            left = [run for number, run in enumerate(self.best.runs) if number not in numbers]
            return self.attempt(self.best.with_runs(left))

        _drop_in_chunks(lambda: range(len(self.best.runs)), drop)

    def drop_ops(self) -> None:
        """Removes ops, outputs and runs until no single one can go."""
        before = None
        while self.best is not before:
            before = self.best
            self._drop_outputs()
            _drop_in_chunks(lambda: _op_names(self.best), self._cut_out)
            for name in _op_names(self.best):
                self._attempt_any(_splices(self.best, name))
            while self._attempt_any(_shorter_lists(self.best)):
                pass
            self.drop_runs()

    def prefer_wrong_shape(self) -> None:
        """If the last op raises because its operand has a wrong shape, keeps only that fault.

        Otherwise one bug would have another example for each op that can follow it.
        """
        if not (failure := self.trial.failure) or failure.kind is not FailureKind.EXCEPTION:
            return
        earlier = _without(self.best, _op_names(self.best)[-1:])
        if earlier.outputs and not self._is_late(earlier):
            trial = self._trials.run(earlier)
            if math.inf in trial.errors.values():
                self.best, self.trial, self._symptom = earlier, trial, Symptom.of(trial)
                self.drop_ops()

    def use_stand_ins(self) -> None:
        """Replaces each op by Abs if the bug needs only some op in that place, or by Transpose.

        Two examples of one bug then have the same ops.
        """
        for name in _op_names(self.best):
            for candidate in _stand_ins(self.best, name):
                # If Neg passes in that place, the candidate only shows a bug of Abs.
                other = copy_of(candidate.graph.nodes[name])
                other.op = "Neg"
                if self._fails(with_replaced(candidate, [other])) and self.attempt(candidate):
                    self.drop_ops()
                    break
            if len(self.best.ops) > 1 and name in self.best.graph.nodes:
                self._attempt_any(_transposes(self.best, name))

    def fix_shapes(self) -> None:
        """Gives each input the shape of its values, where all the runs have one shape."""
        inputs, runs = self.best.inputs, self.best.runs
        fixed = [name for name in inputs if len({run[name].shape for run in runs}) == 1]
        nodes = (source_for(name, inputs[name], is_fed=True) for name in fixed)
        self.attempt(with_replaced(self.best, nodes))

    def merge_inputs(self) -> None:
        """Feeds one tensor to several inputs of a single op that has many."""
        while len(self.best.graph.nodes) > _FEW_ENOUGH_NODES and len(self.best.ops) == 1:
            if not self._attempt_any(_merges(self.best)):
                return

    def rename(self) -> None:
        """Gives the nodes short names, and the form in which `tf.raw_ops` would build them."""
        plain = replace(self.best, graph=normalised(self.best.graph))
        candidates = (_renamed(plain), plain, _renamed(self.best))
        any(self.attempt(candidate, is_required=True) for candidate in candidates)

    def is_right_alone(self) -> bool:
        """Returns whether the runtime gets each op right if that op is the whole graph."""
        if self.is_resumed_late:
            return False
        for name in _op_names(self.best):
            alone = _cut(self.best, lambda cutter: cutter.isolated([cutter.nodes[name]]))  # noqa: B023
            trial = self._trials.run(alone)
            if trial.failure or self._symptom.wrong_in(trial) or trial.beyond_rounding:
                return False
        return True

    def _is_late(self, candidate: Example) -> bool:
        return time.time() > self._deadline and not self._trials.has_run(candidate)

    def _fails(self, candidate: Example, is_required: bool = False) -> bool:
        is_late = self._is_late(candidate)
        if (is_late and self.is_resumed_late) if is_required else (is_late or self.is_exhausted):
            return False
        trial = self._trials.run(candidate)
        self._outcomes[trial.failure.kind if trial.failure else None] += 1
        return self._symptom.shows_in(trial)

    def _attempt_any(self, candidates: Iterable[Example]) -> bool:
        return not self.is_exhausted and any(map(self.attempt, candidates))

    def _is_as_wrong(self, trial: Trial) -> bool:
        old, new = (max(one.errors.values(), default=0.0) for one in (self.trial, trial))
        return math.isinf(old) == math.isinf(new) and new >= min(_PLAIN_ERROR, old / 2)

    def _drop_outputs(self) -> None:
        def keep(names: Sequence[str]) -> bool:
            return self.attempt(_pruned(replace(self.best, outputs=names)))

        def drop(names: Collection[str]) -> bool:
            return keep([name for name in self.best.outputs if name not in names])

        graph, wrong = self.best.graph, self._symptom.wrong_in(self.trial)
        if wrong and len(self.best.outputs) > 1:
            keep([min(wrong, key=lambda name: len(graph.upstream([name])))])
        _drop_in_chunks(lambda: self.best.outputs, drop)

    def _cut_out(self, names: Collection[str]) -> bool:
        if self.is_exhausted or not (candidate := _without(self.best, names)).outputs:
            return False
        return len(candidate.ops) < len(self.best.ops) and self.attempt(candidate)


def _drop_in_chunks(
    items: Callable[[], Sequence[_Item]], drop: Callable[[Collection[_Item]], bool]
) -> None:
    """Tries to `drop` halves of the `items`, then quarters, and so on. One item always stays."""
    length = (len(items()) + 1) // 2
    while length and len(left := items()) > 1:
        end = len(left)
        while end > 0:
            start = max(end - length, 0)
            if end - start < len(left) and drop(left[start:end]):
                left = items()
            end = min(start, len(left))
        length //= 2


def with_replaced(example: Example, nodes: Iterable[NodeDef]) -> Example:
    """Returns `example` with each of `nodes` in place of the node that has its name."""
    new = {node.name: node for node in nodes}
    return replace(example, graph=example.graph.with_nodes({**example.graph.nodes, **new}.values()))


def _pruned(example: Example) -> Example:
    graph = example.graph.prune(example.outputs)
    runs = [{name: v for name, v in run.items() if name in graph.nodes} for run in example.runs]
    return replace(example, graph=graph).with_runs(runs)


def _op_names(example: Example) -> list[str]:
    return [node.name for node in example.graph.ordered() if node.op not in SOURCES]


def _cut(example: Example, choose: Callable[[GraphCutter], Subgraph]) -> Example:
    """Cuts the same subgraph out of each run, and feeds it TensorFlow's values of that run."""
    wholes = (Subgraph(example.graph, inputs, example.outputs) for inputs in example.runs)
    parts = [choose(GraphCutter(whole, dynamic=True)) for whole in wholes]
    return Example.of(parts[0]).with_runs([part.inputs for part in parts])


def _without(example: Example, removed: Collection[str]) -> Example:
    """Feeds the values of the `removed` ops. An op that only they read becomes an output."""

    def edges(node: NodeDef) -> list[str]:
        return [edge for edge in node.input if source_node(edge) not in removed]

    def choose(cutter: GraphCutter) -> Subgraph:
        kept = [node for node in cutter.ops_behind(example.outputs) if node.name not in removed]
        outputs = [name for name in example.outputs if source_node(name) not in removed]
        reached = set(example.graph.upstream(outputs, edges))
        for node in reversed(kept):
            if node.name not in reached:
                outputs += cutter.outputs_of(node)
                reached.update(example.graph.upstream([node.name], edges))
        return cutter.subgraph({node.name for node in kept}, outputs)

    return _cut(example, choose)


def _dtype(graph: Graph, tensor: str) -> tf.DType | None:
    types = graph.output_types(graph.producer(tensor))
    return types[split_name(tensor)[1]] if types else None


def _used_outputs(example: Example, name: str) -> list[str]:
    edges = (edge for node in example.graph.consumers(name) for edge in data_inputs(node))
    return [t for t in dict.fromkeys([*example.outputs, *edges]) if source_node(t) == name]


def _rewired(example: Example, old: str, new: str) -> Example:
    proto = example.graph.copy()
    rewire(proto, {old: new})
    outputs = list(dict.fromkeys(new if name == old else name for name in example.outputs))
    return _pruned(replace(example, graph=Graph(proto), outputs=outputs))


def _splices(example: Example, name: str) -> Iterator[Example]:
    """Yields copies in which the readers of an op read one of that op's inputs instead."""
    graph = example.graph
    for tensor in _used_outputs(example, name):
        for edge in dict.fromkeys(data_inputs(graph.nodes[name])):
            # Cutting the op out already puts a constant or an input in its place.
            is_computed = graph.producer(edge).op not in SOURCES
            is_shared = len(graph.consumers(source_node(edge))) > 1
            is_new = is_computed or (is_shared and tensor not in example.outputs)
            if is_new and _dtype(graph, edge) == _dtype(graph, tensor):
                yield _rewired(example, tensor, edge)


def _shorter_lists(example: Example) -> Iterator[Example]:
    """Yields copies in which an op such as ConcatV2 or AddN lacks one of three or more inputs."""
    for node in example.ops:
        definition = op_definition(node.op)
        counts = [argument.number_attr for argument in definition.input_arg] if definition else []
        if counts[:1] == ["N"] and counts.count("N") == 1 and node.attr["N"].i > 2:
            for position in range(node.attr["N"].i):
                shorter = copy_of(node)
                shorter.attr["N"].i -= 1
                del shorter.input[position]
                yield _pruned(with_replaced(example, [shorter]))


def _stand_ins(example: Example, name: str) -> Iterator[Example]:
    """Yields copies in which Abs replaces an op. Abs reads an input of that op, or a new input."""
    graph = example.graph
    if _used_outputs(example, name) != [name] or graph.nodes[name].op in (_STAND_IN, *TRIVIAL_OPS):
        return
    if (dtype := _dtype(graph, name)) is None:
        return
    for edge in dict.fromkeys(data_inputs(graph.nodes[name])):
        if _dtype(graph, edge) == dtype and graph.producer(edge).op != "Const":
            stand_in = make_node(name, _STAND_IN, [edge], T=dtype.as_datatype_enum)
            yield _pruned(with_replaced(example, [stand_in]))
    if name not in example.outputs:
        source = unique_name(f"{name}_input", graph.nodes)
        stand_in = make_node(name, _STAND_IN, [source], T=dtype.as_datatype_enum)
        yield from _from_new_input(example, [stand_in], None)


def _transposes(example: Example, name: str) -> Iterator[Example]:
    """Yields a copy in which an image op is replaced by a Transpose that converters put around it.

    That is the Transpose before the op if the op gives an output, and else the one after the op.
    """
    graph, node = example.graph, example.graph.nodes[name]
    rank = _CHANNELS_LAST.get(attribute(node, "data_format").s, 0)
    if not rank or "strides" not in node.attr or _used_outputs(example, name) != [name]:
        return
    first, last = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]
    is_output, index = name in example.outputs, tf.int32.as_datatype_enum
    perm = constant_node(unique_name("perm", graph.nodes), first if is_output else last, index)
    source = node.input[0] if is_output else unique_name(f"{name}_input", graph.nodes)
    types = {"T": node.attr["T"].type, "Tperm": index}
    nodes = [make_node(name, "Transpose", [source, perm.name], **types), perm]
    if is_output:
        yield _pruned(with_replaced(example, nodes))
    else:
        yield from _from_new_input(example, nodes, first)


def _from_new_input(
    example: Example, nodes: Sequence[NodeDef], order: Sequence[int] | None
) -> Iterator[Example]:
    """Yields a copy in which `nodes[0]` replaces an op, and reads that op's values as an input.

    `order` transposes those values.
    """
    name, source = nodes[0].name, nodes[0].input[0]
    if name not in (cut := _without(example, [name])).inputs:
        return
    placeholder = copy_of(cut.graph.nodes[name])
    placeholder.name = source
    if order and (shape := shape_of(placeholder.attr["shape"].shape)):
        placeholder.attr["shape"].shape.CopyFrom(shape_proto(tuple(shape[n] for n in order)))
    runs = [dict(run) for run in cut.runs]
    for run in runs:
        run[source] = run.pop(name).transpose(order).copy() if order else run.pop(name)
    replaced = with_replaced(cut, [placeholder, *nodes])
    yield _pruned(replace(replaced, outputs=example.outputs).with_runs(runs))


def _merges(example: Example) -> Iterator[Example]:
    """Yields copies in which one input or constant replaces another of its dtype and shape."""
    kinds = {}
    for node in (node for node in example.graph if node.op in SOURCES):
        shape = constant_shape(node) if node.op == "Const" else example.inputs[node.name].shape
        kinds[node.name] = (node.op, node.attr["dtype"].type, shape)
    for removed, kept in itertools.permutations(kinds, 2):
        if kinds[removed] == kinds[kept]:
            yield _rewired(example, removed, kept)


def _renamed(example: Example) -> Example:
    names, proto = plain_names(example.graph), example.graph.copy()
    rename_nodes(proto.node, names)
    runs = [{names[name]: values for name, values in run.items()} for run in example.runs]
    outputs = [renamed_edge(name, names) for name in example.outputs]
    return replace(example, graph=Graph(proto), outputs=outputs).with_runs(runs)


def _hazards(example: Example) -> set[str]:
    try:
        inner = [record_intermediates(example.graph, r, example.outputs)[0] for r in example.runs]
        nudged = (_nudged(run, sign) for sign in (0, 1, -1) for run in example.runs)
        outputs = example.with_runs(list(nudged)).on_tensorflow()
    except PersistorError:
        return {"error"}
    arrays = [values for run in (*inner, *example.runs, *outputs) for values in run.values()]
    pairs = zip(outputs[: len(inner)] * 2, outputs[len(inner) :], strict=True)
    found = {
        "not finite": any(is_inexact(v.dtype) and not np.isfinite(v).all() for v in arrays),
        "empty": any(values.ndim > 1 and not values.size for values in arrays)
        or any(not values.size for run in outputs for values in run.values()),
        "step": any(_jumps(old[name], new[name]) for old, new in pairs for name in old),
    }
    return {name for name, is_present in found.items() if is_present}


def _nudged(inputs: Arrays, sign: int) -> Arrays:
    """Moves each float by a little more than a runtime's rounding would, in a random direction."""
    random, moved = np.random.default_rng(0), dict(inputs)
    for name, values in inputs.items():
        if sign and is_float(values.dtype):
            shift = sign * _NUDGE * random.uniform(-1, 1, values.shape)
            with np.errstate(all="ignore"):
                moved[name] = np.asarray(values + shift * (np.abs(values) + _NUDGE), values.dtype)
    return moved


def _jumps(old: np.ndarray, new: np.ndarray) -> bool:
    if old.shape != new.shape or not is_inexact(old.dtype):
        return not np.array_equal(old, new)
    old, new = old.astype(complex), new.astype(complex)
    largest = np.abs(old).max(initial=0, where=np.isfinite(old))
    return not np.allclose(old, new, 0, _JUMP * largest + _NUDGE, equal_nan=True)
