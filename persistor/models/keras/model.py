"""A Keras model behind the Model protocol."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from persistor.errors import ModelError, did_you_mean, listed
from persistor.graphs.canonical import canonical
from persistor.graphs.effects import is_random, refuse_untrusted
from persistor.graphs.files import MAX_GRAPH_BYTES, graph_bytes
from persistor.graphs.freeze_function import freeze_function
from persistor.graphs.interface import numpy_dtype
from persistor.graphs.naming import expose, legal_name
from persistor.graphs.nodes import with_function_bodies
from persistor.graphs.session import GRAPH_FAULTS, GraphRunner, session_config
from persistor.graphs.tensorflow import GraphDef, NodeDef, tf
from persistor.models.keras.libraries import library_of, refuse_other_backends
from persistor.models.keras.signature import state_variables
from persistor.models.keras.tracing import Trace, is_storable, trace
from persistor.models.keras.weights import named_variables
from persistor.models.protocol import FrozenGraph, OpenOptions, Run
from persistor.tensors import (
    Arrays,
    TensorSpec,
    as_array,
    find_name,
    join_name,
    matching,
    split_name,
)

from tensorflow.python.eager import context  # isort: skip  # noqa: TID251

_RESET = "Stateful recurrent layers start from their reset state."
_NOT_ON_CPU = "Keras cannot run this model on a CPU, so its repaired frozen graph gave the golden."


@dataclass
class _Part:
    """The part of a model that leads from some inputs to some outputs."""

    inputs: list[str]
    outputs: list[str]
    function: Any
    warnings: tuple[str, ...]
    frozen: FrozenGraph | None = None
    runner: GraphRunner | None = None
    """Set once Keras has failed to run it."""


class KerasModel:
    """Names are those of inputs and layers. `run` calls Keras's own graph on its live variables."""

    runs_frozen_graph = False

    def __init__(
        self,
        model: Any,
        label: str,
        options: OpenOptions,
        notes: tuple[str, ...] = (),
        warnings: tuple[str, ...] = (),
    ) -> None:
        library = library_of(model)
        assert library is not None
        refuse_other_backends(library)
        self.label = label
        self._model, self._library, self._options = model, library, options
        self._states = state_variables(model)
        self._notes = (*notes, _RESET) if self._states else notes
        self._warnings = warnings
        self._parts: dict[tuple[frozenset[str], frozenset[str]], _Part] = {}
        self._selections: dict[tuple[tuple[str, ...], ...], tuple[list[str], dict[str, str]]] = {}

    @functools.cached_property
    def _trace(self) -> Trace:
        return trace(self._model, self._library, self.label)

    def variables(self) -> list[tuple[str, tuple[int, ...], bool]]:
        """Each weight's name, its shape, and whether it is trainable."""
        trainable = {id(weight) for weight in self._model.trainable_weights}
        named = named_variables(self._model).items()
        return [(name, tuple(weight.shape), id(weight) in trainable) for name, weight in named]

    def own_outputs(self) -> list[str]:
        return [self.find_output(name) for name in self._trace.outputs]

    def find_input(self, name: str) -> TensorSpec:
        inputs = self._trace.inputs
        found = self._find(name)
        if found not in inputs:
            raise ModelError(
                f"no input '{name}' in {self.label}.{did_you_mean(name, inputs)} "
                f"Its inputs: {listed(inputs)}."
            )
        tensor = inputs[found]
        dtype = numpy_dtype(tensor.dtype)
        assert found is not None and dtype is not None
        return TensorSpec(found, dtype, None if tensor.shape.rank is None else tuple(tensor.shape))

    def find_output(self, name: str) -> str:
        tensors = self._trace.tensors
        found = self._find(name)
        if found is None:
            raise self._no_layer(name)
        if not is_storable(tensors[found]):
            raise ModelError(
                f"'{found}' of {self.label} is a {type(tensors[found]).__name__}, and a fixture "
                "holds dense arrays. Name another layer under `outputs`."
            )
        return found

    def open_inputs(self, outputs: Sequence[str], fed: Collection[str] = ()) -> list[TensorSpec]:
        return [self.find_input(name) for name in self._inputs_of(outputs) if name not in fed]

    def run(self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()) -> Run:
        key = (tuple(inputs), tuple(outputs), tuple(intermediates))
        if key not in self._selections:
            self._selections[key] = self._select(inputs, outputs, intermediates)
        recorded, left_out = self._selections[key]
        part = self._part(inputs, [*outputs, *recorded])
        values = self._compute(part, inputs)
        return Run(
            {name: values[name] for name in outputs},
            {name: values[name] for name in recorded},
            left_out,
            tuple(part.runner.repairs) if part.runner else (),
            (*self._notes, _NOT_ON_CPU) if part.runner else self._notes,
            (*self._warnings, *part.warnings),
        )

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        return self._frozen(self._part(fed, outputs))

    def close(self) -> None:
        functions = [part.function for part in self._parts.values()]
        for part in self._parts.values():
            if part.runner is not None:
                part.runner.close()
        if "_trace" in vars(self):
            functions.append(vars(self).pop("_trace").function)
        self._parts.clear()
        self._selections.clear()
        for function in functions:
            # Wrapping registered the bodies of loops once more, and nothing else takes that back.
            for body in function.graph.as_graph_def().library.function:
                context.remove_function(body.signature.name)

    def _find(self, name: str) -> str | None:
        tensors, aliases = self._trace.tensors, self._trace.aliases
        if name in aliases and name not in tensors:
            return aliases[name]
        node, index = split_name(name)
        known = find_name(node, tensors) or aliases.get(find_name(node, aliases) or "")
        found = known or legal_name(node)
        found = join_name(found, index) if index else found
        return found if found in tensors else None

    def _no_layer(self, name: str) -> ModelError:
        tensors = self._trace.tensors
        if layer := self._find(split_name(name)[0]):
            count = sum(split_name(known)[0] == layer for known in tensors)
            return ModelError(
                f"no tensor '{name}' in {self.label}: layer '{layer}' has {count} output(s), "
                "counted from 0."
            )
        return ModelError(
            f"no layer '{name}' in {self.label}.{did_you_mean(name, tensors)} "
            f"Its outputs: {listed(self._trace.outputs)}. Its layers: {listed(self._trace.calls)}."
        )

    def _ops_behind(self, names: Iterable[str]) -> set[Any]:
        pending = [self._trace.tensors[name].op for name in names]
        seen = set(pending)
        while pending:
            op = pending.pop()
            new = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - seen
            seen |= new
            pending += new
        return seen

    def _inputs_of(self, outputs: Iterable[str]) -> list[str]:
        ops = self._ops_behind(outputs)
        return [name for name, tensor in self._trace.inputs.items() if tensor.op in ops]

    def _select(
        self, fed: Collection[str], outputs: Sequence[str], globs: Sequence[str]
    ) -> tuple[list[str], dict[str, str]]:
        """The outputs of the layers on the way to `outputs` that match, and those left out."""
        if not globs:
            return [], {}
        tensors, calls = self._trace.tensors, self._trace.calls
        ops = self._ops_behind(outputs)
        # A layer that does nothing in inference hands on its input, so ops alone cannot place it.
        last = max(calls[n].finished if n in calls else float("inf") for n in outputs)
        used = {
            id(call)
            for name, call in calls.items()
            if call.finished <= last and _ops_of(tensors[name]) & ops
        }
        known = [name for name, call in calls.items() if id(call) in used]
        chosen: set[str] = set()
        for glob in globs:
            found = matching(glob, known) or [n for n in known if n == self._find(glob)]
            if not found and glob != "*":
                raise ModelError(
                    f"intermediates: '{glob}' matches no layer that the outputs are computed from."
                    f"{did_you_mean(glob, known)} Name any other layer under `outputs`."
                )
            chosen.update(found)
        left_out = {}
        for name in (name for name in known if name in chosen):
            if not is_storable(tensors[name]):
                left_out[name] = "not a dense tensor"
            elif tensors[name].op not in ops and not set(self._inputs_of([name])) <= set(fed):
                left_out[name] = "needs an input that the outputs do not"
        return [name for name in known if name in chosen and name not in left_out], left_out

    def _part(self, fed: Collection[str], outputs: Sequence[str]) -> _Part:
        key = (frozenset(fed), frozenset(outputs))
        if key not in self._parts:
            traced = self._trace
            wanted = sorted(set(outputs))
            if missing := [name for name in self._inputs_of(wanted) if name not in fed]:
                raise ModelError(f"{self.label} also needs a value for {listed(missing)}.")
            inputs = [name for name in traced.inputs if name in fed]
            function = traced.function.prune(
                [traced.inputs[name] for name in inputs], [traced.tensors[name] for name in wanted]
            )
            graph = function.graph.as_graph_def()
            if not self._options.trust:
                refuse_untrusted(graph, [tensor.name for tensor in function.outputs])
            self._parts[key] = _Part(
                inputs, wanted, function, self._training_warnings(graph, wanted)
            )
        return self._parts[key]

    def _training_warnings(self, graph: GraphDef, outputs: Sequence[str]) -> tuple[str, ...]:
        """One for each layer that overrides training=False, or is random in inference too."""
        ops = self._ops_behind(outputs)
        blamed: set[Any] = set()
        warnings = []
        for name, call in self._trace.calls.items():
            own = [op for op in call.training_ops if op not in blamed]
            nodes = with_function_bodies(graph, [op.node_def for op in own])
            if ops.intersection(own) and any(_is_training_op(node) for node in nodes):
                blamed.update(own)
                warnings.append(
                    f"layer '{split_name(name)[0]}' is hard-wired to training mode "
                    "(training=True), so the golden is not one of inference and may not repeat."
                )
        rest = with_function_bodies(graph, [op.node_def for op in ops - blamed])
        if random := sorted(node.name for node in rest if _draws_numbers(node)):
            warnings.append(
                f"the model draws random numbers even with training=False, as if hard-wired to "
                f"training mode ({listed(random, 3)}), so the golden may not repeat."
            )
        return tuple(dict.fromkeys(warnings))

    def _compute(self, part: _Part, inputs: Arrays) -> dict[str, np.ndarray]:
        fed = {name: inputs[name] for name in part.inputs}
        if part.runner is None:
            dtypes = [tensor.dtype for tensor in part.function.inputs]
            with contextlib.suppress(*GRAPH_FAULTS), self._reset_state(), _pinned_settings():
                results = part.function(*map(tf.constant, fed.values(), dtypes))
                return {
                    n: as_array(r.numpy(), n) for n, r in zip(part.outputs, results, strict=True)
                }
        # The runner either repairs the graph or explains what is wrong with it.
        runner = part.runner or GraphRunner(self._frozen(part).graph, [*fed, *part.outputs])
        try:
            values = runner.run(fed, part.outputs)
        except ModelError:
            runner.close()
            raise
        part.runner = runner
        return values

    def _frozen(self, part: _Part) -> FrozenGraph:
        if part.frozen is None:
            size = sum(v.shape.num_elements() * v.dtype.size for v in part.function.graph.variables)
            if size > MAX_GRAPH_BYTES:
                raise ModelError(
                    f"the weights of {self.label} take {size:,} bytes, and a frozen graph holds at "
                    "most 2 GiB. Make fixtures of its parts."
                )
            with self._reset_state():
                graph = freeze_function(part.function)
            inputs = dict(zip(part.inputs, (t.name for t in part.function.inputs), strict=False))
            outputs = dict(zip(part.outputs, (t.name for t in part.function.outputs), strict=True))
            graph = canonical(expose(graph, inputs, outputs), part.outputs, part.inputs)
            part.frozen = FrozenGraph(graph, graph_bytes(graph))
        return part.frozen

    @contextlib.contextmanager
    def _reset_state(self) -> Iterator[None]:
        """Zeroes the state of stateful layers, and gives a live model its own back afterwards."""
        with contextlib.ExitStack() as undo:
            for state in self._states:
                values = state.numpy()
                undo.callback(state.assign, values)
                state.assign(np.zeros_like(values))
            yield


@contextlib.contextmanager
def _pinned_settings() -> Iterator[None]:
    """Keeps Grappler off for this thread's calls, also in a process that is not persistor's."""
    eager = context.context()
    before = eager.function_call_options
    eager.function_call_options = context.FunctionCallOptions(config_proto=session_config())
    try:
        with tf.device("/cpu:0"):
            yield
    finally:
        eager.function_call_options = before


def _ops_of(value: Any) -> set[Any]:
    parts = tf.nest.flatten(value, expand_composites=True)
    return {part.op for part in parts if tf.is_symbolic_tensor(part)}


def _draws_numbers(node: NodeDef) -> bool:
    is_seeded = node.op.startswith(("StatelessRandom", "StatelessTruncatedNormal"))
    return is_seeded or (is_random(node) and node.op != "Empty")


def _is_training_op(node: NodeDef) -> bool:
    return _draws_numbers(node) or node.op.startswith("Assign")
