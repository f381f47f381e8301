"""Implements the `Model` protocol for a Keras model: runs it, and freezes it into a graph."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from persistor.errors import ModelError, did_you_mean, listed
from persistor.execution.session import GraphRunner, session_config
from persistor.graphdef.effects import READERS, check_side_effects, is_random, lasting_ops
from persistor.graphdef.graph import Graph
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.outlines import Weights
from persistor.graphdef.saturation import End
from persistor.graphdef.state import state_pairs
from persistor.graphdef.tensorflow import (
    GRAPH_ERRORS,
    NodeDef,
    function_calls_with,
    tf,
    unregister_function,
)
from persistor.models.causes import KerasEvent, KerasRemark
from persistor.models.function import ConcreteFunction, freeze_function, table_content
from persistor.models.graph import FileAccess
from persistor.models.keras.files import named_variables
from persistor.models.keras.libraries import check_usable, file_settings, library_of
from persistor.models.keras.signature import recurrent_states
from persistor.models.keras.tracing import KerasTrace, is_storable, trace
from persistor.models.keras_internals import LiveModel, Nested, Weight
from persistor.models.protocol import Computed, FrozenGraph, OpenOptions, OptionalInput
from persistor.results import Cause
from persistor.tensors import Arrays, TensorSpec, as_array, matching, split_name

_Restore = Callable[[], object]
"""Puts back the values that a variable or a table had when they were saved."""


class _LiveVariables:
    """Borrows a model's changing variables from its owner, who gets their values back on `release`.

    The `recurrent` states start from zeros, as after Keras's `reset_state`. Any other variable, or
    lookup table, starts from the value that it had. Its name is that of its node in a trace.
    """

    def __init__(self, recurrent: Sequence[Weight]) -> None:
        self._recurrent = recurrent
        self._named: dict[str, int] = {}
        self._savers: dict[int, Callable[[], _Restore]] = {}
        self._restarts: dict[int, _Restore] = {}
        self._give_back = contextlib.ExitStack()

    def borrow(self, function: ConcreteFunction, names: Collection[str]) -> None:
        """Takes over the recurrent states, and the captures of `function` in `names`."""
        for state in (state for state in self._recurrent if id(state.handle) not in self._savers):
            self._take(id(state.handle), functools.partial(_saved_variable, state))
            state.assign(np.zeros_like(state.numpy()))
            self._restarts[id(state.handle)] = _saved_variable(state)
        variables = {id(variable.handle): variable for variable in function.graph.variables}
        for handle, placeholder in function.graph.captures:
            if (name := placeholder.op.name) in names:
                key = self._named[name] = id(handle)
                if key in variables:
                    self._take(key, functools.partial(_saved_variable, variables[key]))
                else:
                    self._take(key, functools.partial(_saved_table, name, handle))

    def _take(self, key: int, save: Callable[[], _Restore]) -> None:
        if key not in self._savers:
            self._restarts[key], self._savers[key] = self._give_back.callback(save()), save

    def reset(self, names: Iterable[str] | None = None) -> None:
        """Sets the named variables, or else all of them, to the values that they start from."""
        for key in self._restarts if names is None else map(self._named.__getitem__, names):
            self._restarts[key]()

    @contextlib.contextmanager
    def as_opened(self) -> Iterator[None]:
        """Resets the variables inside the `with` block only."""
        with contextlib.ExitStack() as undo:
            for save in self._savers.values():
                undo.callback(save())
            self.reset()
            yield

    def release(self) -> None:
        self._give_back.close()
        self._named, self._savers, self._restarts = {}, {}, {}


def _saved_variable(variable: Weight) -> _Restore:
    return functools.partial(variable.assign, variable.numpy())


def _saved_table(name: str, handle: tf.Tensor) -> _Restore:
    keys, values = table_content(name, handle)
    return lambda: tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)


@dataclass
class _PrunedModel:
    """The subgraph that computes some of a model's outputs from some of its inputs."""

    inputs: list[str]
    outputs: list[str]
    function: ConcreteFunction
    warnings: tuple[Cause, ...]
    reads_files: bool
    prune: Callable[[], ConcreteFunction]
    """Makes `function` again, with random ops that start from their seeds."""
    lasting_ops: list[NodeDef]
    state: Collection[str]
    """The names of the variables that a run leaves for the next one."""
    scratch: Collection[str]
    """The names of the other variables that a run changes, such as random seeds."""
    has_run: bool = False
    frozen: FrozenGraph | None = None
    runner: GraphRunner | None = None
    """The runner for the frozen graph. It is None unless Keras has failed to run `function`."""


class KerasModel:
    """A `Model` that runs a Keras model. Its tensors are named after its inputs and layers."""

    runs_frozen_graph = False

    def __init__(
        self,
        model: LiveModel,
        label: str,
        options: OpenOptions,
        notes: tuple[Cause, ...] = (),
        warnings: tuple[Cause, ...] = (),
        is_file: bool = False,
    ) -> None:
        library = library_of(model)
        assert library is not None
        check_usable(library)
        self.label = label
        self._model, self._library, self._options = model, library, options
        states = recurrent_states(model)
        self._live = _LiveVariables(states)
        self._notes = (*notes, KerasRemark(KerasEvent.STATE_WAS_RESET)) if states else notes
        self._warnings = warnings
        self._is_file = is_file
        self._file_access = FileAccess(options)
        self._weights = Weights() if options.outline else None
        self._traces: dict[frozenset[str], KerasTrace] = {}
        self._parts: dict[tuple[frozenset[str], frozenset[str]], _PrunedModel] = {}
        self._selections: dict[tuple[tuple[str, ...], ...], tuple[list[str], dict[str, str]]] = {}

    @property
    def _trace(self) -> KerasTrace:
        return self._trace_without(())

    def _trace_without(self, left_out: Collection[str]) -> KerasTrace:
        """Returns the cached trace of the model with None for the optional inputs in `left_out`."""
        key = frozenset(left_out)
        if key not in self._traces:
            # A live model was made under its owner's settings, and is called under them.
            with file_settings(self._library) if self._is_file else contextlib.nullcontext():
                self._traces[key] = trace(
                    self._model, self._library, self.label, self._options.batch, key
                )
        return self._traces[key]

    def _trace_for(self, fed: Collection[str], outputs: Sequence[str]) -> KerasTrace:
        outputs = self._visible(outputs)
        unfed = [name for name in self._trace.inputs_of(outputs) if name not in fed]
        if missing := [name for name in unfed if not self._is_optional_for(name, outputs)]:
            raise ModelError(
                f"{self.label} also needs a value for {listed(missing)}. Add that to the inputs."
            )
        traced = self._trace_without(unfed)
        if not _has_outputs(traced, outputs):
            raise ModelError(
                f"{self.label} also needs a value for one of {listed(unfed)}. Add one to the "
                "inputs."
            )
        return traced

    def _visible(self, outputs: Sequence[str]) -> list[str]:
        """Returns `outputs` without the tensors inside layers, which only one trace knows."""
        return [n for n in outputs if not any(n in one.hidden for one in self._traces.values())]

    def _is_optional_for(self, name: str, outputs: Sequence[str]) -> bool:
        if name not in self._trace.placeholders.optional:
            return name in self._trace.placeholders.row_lengths
        try:
            return _has_outputs(self._trace_without([name]), outputs)
        except ModelError:  # The input is declared optional, but a layer does not take None.
            return False

    def variables(self) -> list[tuple[str, tuple[int, ...], bool]]:
        """Returns each weight's name, its shape, and whether it is trainable."""
        trainable = {id(weight) for weight in self._model.trainable_weights}
        named = named_variables(self._model).items()
        return [(name, tuple(weight.shape), id(weight) in trainable) for name, weight in named]

    def own_outputs(self) -> list[str]:
        return [self._storable(name) for name in self._trace.outputs]

    def find_input(self, name: str) -> TensorSpec:
        inputs = self._trace.inputs
        found = self._trace.find(name)
        if found is None or found not in inputs:
            raise ModelError(
                f"no input '{name}' in {self.label}.{did_you_mean(name, inputs)} "
                f"Its inputs: {listed(inputs)}."
            )
        tensor = inputs[found]
        dtype = numpy_dtype(tensor.dtype)
        assert dtype is not None
        return TensorSpec(found, dtype, None if tensor.shape.rank is None else tuple(tensor.shape))

    def find_output(self, name: str) -> str:
        key = name.removesuffix(":0")
        # Where two keys give one tensor, each keeps its own name.
        is_own = key in self._trace.outputs and key not in self._trace.inputs
        found = (None if is_own else self._trace.output_keys.get(key)) or self._trace.find(name)
        if found is None:
            raise self._no_layer(name)
        return self._storable(found)

    def open_inputs(self, outputs: Sequence[str], fed: Collection[str] = ()) -> list[TensorSpec]:
        specs, outputs = [], self._visible(outputs)
        for name in (name for name in self._trace.inputs_of(outputs) if name not in fed):
            spec = self.find_input(name)
            if self._is_optional_for(name, outputs):
                kind = OptionalInput if name in self._trace.placeholders.optional else TensorSpec
                spec = kind(name, spec.dtype, spec.shape, has_default=True)
            specs.append(spec)
        return specs

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        key = (tuple(inputs), tuple(outputs), tuple(intermediates))
        if key not in self._selections:
            self._selections[key] = _select_intermediates(
                self._trace_for(inputs, outputs), inputs, self._visible(outputs), intermediates
            )
        recorded, left_out = self._selections[key]
        part = self._part(inputs, [*outputs, *recorded])
        if part.reads_files:  # A path may be in a variable, so the frozen graph is checked.
            self._file_access.check_graph(self._frozen(part).graph, part.outputs, part.inputs)
        values = self._compute(part, inputs)
        return Computed(
            {name: values[name] for name in outputs},
            {name: values[name] for name in recorded},
            left_out,
            tuple(part.runner.repairs) if part.runner else (),
            (*self._notes, KerasRemark(KerasEvent.GOLDEN_FROM_FROZEN_GRAPH))
            if part.runner
            else self._notes,
            (*self._file_access.warnings, *self._warnings, *part.warnings),
            files=self._file_access.files,
        )

    def ends(self, fed: Collection[str], outputs: Sequence[str]) -> list[End] | None:
        return self._trace_for(fed, outputs).ends(outputs)

    def has_state(self, fed: Collection[str], outputs: Sequence[str]) -> bool:
        part = self._part(fed, outputs)
        return bool(part.state and self._frozen(part).state)

    def reset(self) -> bool:
        self._live.reset()
        used = [part for part in self._parts.values() if part.has_run]
        for part in used:
            if part.runner:
                part.runner.reset()
            elif part.lasting_ops:
                part.function = part.prune()
        return all(is_random(node) for part in used for node in part.lasting_ops)

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        return self._frozen(self._part(fed, outputs))

    def close(self) -> None:
        self._live.release()
        functions = [part.function for part in self._parts.values()]
        for part in self._parts.values():
            if part.runner is not None:
                part.runner.close()
        functions += [traced.function for traced in self._traces.values()]
        self._traces.clear()
        self._parts.clear()
        self._selections.clear()
        if self._weights:
            self._weights.release()
        for function in functions:
            # wrap_function registers the bodies of loops again, and never unregisters them.
            for body in function.graph.as_graph_def().library.function:
                unregister_function(body.signature.name)

    def _storable(self, name: str) -> str:
        if not is_storable(tensor := self._trace.tensors[name]):
            raise ModelError(
                f"the output '{name}' of {self.label} is a {type(tensor).__name__}, but a fixture "
                "holds dense arrays only. Choose another layer in the entry's `outputs`."
            )
        return name

    def _no_layer(self, name: str) -> ModelError:
        tensors = self._trace.tensors
        if layer := self._trace.find(split_name(name)[0]):
            count = sum(split_name(known)[0] == layer for known in tensors)
            return ModelError(
                f"no tensor '{name}' in {self.label}: layer '{layer}' has {count} output(s), "
                "counted from 0. Use a lower number after the colon."
            )
        return ModelError(
            f"no layer '{name}' in {self.label}.{did_you_mean(name, tensors)} "
            f"Its outputs: {listed(self._trace.outputs)}. Its layers: {listed(self._trace.calls)}."
        )

    def _part(self, fed: Collection[str], outputs: Sequence[str]) -> _PrunedModel:
        key = (frozenset(fed), frozenset(outputs))
        if key not in self._parts:
            wanted = sorted(set(outputs))
            traced = self._trace_for(fed, wanted)
            inputs = [name for name in traced.inputs if name in fed]
            feeds = [traced.inputs[name] for name in inputs]
            fetches = [*(traced.tensors[name] for name in wanted), *traced.updates(wanted)]
            prune = functools.partial(traced.function.prune, feeds, fetches)
            function = prune()
            graph = Graph(function.graph.as_graph_def())
            results = [tensor.name for tensor in function.outputs]
            if not self._options.trust:
                check_side_effects(graph, results)
            self._live.borrow(traced.function, traced.written)
            state = traced.state(wanted)
            self._parts[key] = _PrunedModel(
                inputs,
                wanted,
                function,
                _training_warnings(traced, graph, wanted),
                any(node.op in READERS for node in graph.all_nodes),
                prune,
                lasting_ops(graph, results),
                state,
                [name for name in traced.written if name in graph.nodes and name not in state],
            )
        return self._parts[key]

    def _compute(self, part: _PrunedModel, inputs: Arrays) -> dict[str, np.ndarray]:
        fed = {name: inputs[name] for name in part.inputs}
        part.has_run = True
        if part.runner is None:
            dtypes = [tensor.dtype for tensor in part.function.inputs]
            with (
                contextlib.suppress(*GRAPH_ERRORS),
                function_calls_with(session_config()),  # A caller's process may have Grappler on.
                tf.device("/cpu:0"),
            ):
                results = part.function(*map(tf.constant, fed.values(), dtypes))
                self._live.reset(part.scratch)  # The frozen graph does not carry these either.
                named = zip(part.outputs, results, strict=False)
                return {name: as_array(result.numpy(), name) for name, result in named}
        # The runner either repairs the graph or explains what is wrong with it.
        runner = part.runner or GraphRunner(self._frozen(part).graph, [*fed, *part.outputs])
        try:
            values = runner.run(fed, part.outputs)
        except ModelError:
            runner.close()
            raise
        part.runner = runner
        return values

    def _frozen(self, part: _PrunedModel) -> FrozenGraph:
        if part.frozen is None:
            inputs = dict(zip(part.inputs, (t.name for t in part.function.inputs), strict=False))
            outputs = dict(zip(part.outputs, (t.name for t in part.function.outputs), strict=False))
            with self._live.as_opened():
                graph = freeze_function(part.function, inputs, outputs, self._weights)
            part.frozen = FrozenGraph(graph, graph.to_bytes(), state_pairs(graph))
        return part.frozen


def _has_outputs(traced: KerasTrace, outputs: Sequence[str]) -> bool:
    return all(is_storable(traced.tensors.get(name)) for name in outputs)


def _select_intermediates(
    traced: KerasTrace, fed: Collection[str], outputs: Sequence[str], globs: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """Returns the layers to record for `globs`, and the reason for each match that is left out."""
    if not globs:
        return [], {}
    tensors, calls = traced.tensors, traced.calls
    ops = traced.upstream_ops(outputs)
    # A layer such as Dropout adds no op in inference, so the order of calls is needed as well.
    last = max(calls[n].finished if n in calls else float("inf") for n in outputs)
    used = {
        id(call)
        for name, call in calls.items()
        if call.finished <= last and _ops_of(tensors[name]) & ops
    }
    known = [name for name, call in calls.items() if id(call) in used]
    chosen: set[str] = set()
    for glob in globs:
        found = matching(glob, known) or [n for n in known if n == traced.find(glob)]
        if not found and glob != "*":
            raise ModelError(
                f"intermediates: '{glob}' matches no layer that the outputs are computed "
                f"from.{did_you_mean(glob, known)} To store another layer, add it to the entry's "
                "`outputs`."
            )
        chosen.update(found)
    left_out = {}
    for name in (name for name in known if name in chosen):
        if not is_storable(tensors[name]):
            left_out[name] = "not a dense tensor"
        elif tensors[name].op not in ops and not set(traced.inputs_of([name])) <= set(fed):
            left_out[name] = "needs an input that the outputs do not"
    return [name for name in known if name in chosen and name not in left_out], left_out


def _ops_of(value: Nested) -> set[tf.Operation]:
    parts = tf.nest.flatten(value, expand_composites=True)
    return {part.op for part in parts if tf.is_symbolic_tensor(part)}


def _training_warnings(
    traced: KerasTrace, graph: Graph, outputs: Sequence[str]
) -> tuple[Cause, ...]:
    """Returns a warning for each layer that overrides training=False, and for random ops."""
    ops = traced.upstream_ops(outputs)
    reported: set[tf.Operation] = set()
    warnings: list[Cause] = []
    for name, call in traced.calls.items():
        own = [op for op in call.training_ops if op not in reported]
        nodes = graph.with_function_bodies([op.node_def for op in own])
        if ops.intersection(own) and any(_is_training_op(node) for node in nodes):
            reported.update(own)
            warnings.append(KerasRemark(KerasEvent.LAYER_IN_TRAINING_MODE, (split_name(name)[0],)))
    rest = graph.with_function_bodies([op.node_def for op in ops - reported])
    if random := sorted(node.name for node in rest if _is_random(node)):
        warnings.append(KerasRemark(KerasEvent.RANDOM_IN_INFERENCE, tuple(random)))
    return tuple(dict.fromkeys(warnings))


def _is_random(node: NodeDef) -> bool:
    is_seeded = node.op.startswith(("StatelessRandom", "StatelessTruncatedNormal"))
    return is_seeded or (is_random(node) and node.op != "Empty")


def _is_training_op(node: NodeDef) -> bool:
    return _is_random(node) or node.op.startswith("Assign")
