"""A model that is a GraphDef."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from persistor.errors import ModelError, did_you_mean, listed
from persistor.execution.intermediates import fetch_live, intermediate_names
from persistor.execution.session import GraphRunner
from persistor.graphdef.effects import leaves_state, random_nodes, refuse_untrusted
from persistor.graphdef.graph import as_graph
from persistor.graphdef.interface import input_specs, likely_outputs, tensor_spec
from persistor.graphdef.nodes import nodes_by_name, output_types
from persistor.graphdef.outlines import Weights
from persistor.graphdef.serialising import graph_bytes
from persistor.graphdef.tensorflow import GraphDef
from persistor.models.freezing.training_mode import TrainingMode, switches, training_mode
from persistor.models.graph_faults import explain
from persistor.models.protocol import Computed, FrozenGraph, OpenOptions
from persistor.tensors import Arrays, TensorSpec, find_name, join_name, split_name


class GraphModel:
    """Finds names in `graph` and runs what `freeze` gives: for a frozen graph, the graph itself."""

    runs_frozen_graph = True
    built_to_train = False
    has_moved_on = False

    def __init__(
        self, graph: GraphDef, label: str, options: OpenOptions, data: bytes | None = None
    ) -> None:
        self.graph = as_graph(graph)
        self.label = label
        self.options = options
        self.weights = Weights() if options.outline else None
        self._data = data
        self._whole: FrozenGraph | None = None
        self._nodes = nodes_by_name(graph)
        self._runners: dict[tuple[frozenset[str], tuple[str, ...]], GraphRunner] = {}
        self._open_inputs: dict[Hashable, list[TensorSpec]] = {}
        self._modes: dict[Hashable, TrainingMode | None] = {}

    def own_outputs(self) -> list[str]:
        return likely_outputs(self.graph)

    def find_input(self, name: str) -> TensorSpec:
        node, index = self._find(name, is_input=True)
        return tensor_spec(self.graph, self._nodes[node], index)

    def find_output(self, name: str) -> str:
        return join_name(*self._find(name, is_input=False))

    def open_inputs(self, outputs: Sequence[str], fed: Collection[str] = ()) -> list[TensorSpec]:
        if (key := (frozenset(fed), tuple(outputs))) not in self._open_inputs:
            self._open_inputs[key] = input_specs(self.graph, outputs, fed)
        return list(self._open_inputs[key])

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        runner = self._runner(inputs, outputs)
        try:
            computed = Computed(runner.run(inputs, outputs), repairs=tuple(runner.repairs))
        except ModelError as error:
            graph = self.freeze(inputs, outputs).graph
            raise ModelError(explain(str(error), graph, inputs, outputs, self.label)) from error
        if intermediates:
            computed = self._with_intermediates(computed, inputs, outputs, intermediates)
        if mode := self._training_mode(inputs, outputs):
            return replace(
                computed, notes=(mode.finding,), warnings=(f"{mode.finding} {mode.remedy}",)
            )
        return computed

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        if self._whole is None:
            self._whole = FrozenGraph(self.graph, self._data or graph_bytes(self.graph))
        return self._whole

    def close(self) -> None:
        self._whole = None
        if self.weights:
            self.weights.release()
        while self._runners:
            self._runners.popitem()[1].close()

    def _runner(self, fed: Collection[str], outputs: Sequence[str]) -> GraphRunner:
        key = (frozenset(fed), tuple(outputs))
        if key not in self._runners:
            graph = self.freeze(fed, outputs).graph
            if not self.options.trust:
                refuse_untrusted(graph, outputs, fed)
            if unfed := [s.name for s in self.open_inputs(outputs, fed) if not s.has_default]:
                raise ModelError(
                    f"the outputs of {self.label} also need {listed(unfed)}. "
                    "Give a value for each under `inputs`."
                )
            self.has_moved_on |= leaves_state(graph, outputs, fed)
            self._runners[key] = GraphRunner(graph, [*fed, *outputs])
        return self._runners[key]

    def _with_intermediates(
        self, computed: Computed, inputs: Arrays, outputs: Sequence[str], globs: Sequence[str]
    ) -> Computed:
        graph = self.freeze(inputs, outputs).graph
        names = intermediate_names(graph, inputs, outputs, globs)
        # Another run would draw other numbers, so a random graph's predictions come from this one.
        redrawn = outputs if random_nodes(graph, outputs, inputs) else ()
        values, left_out = fetch_live(graph, inputs, list(dict.fromkeys([*names, *redrawn])))
        predictions = {**computed.predictions, **{n: values[n] for n in redrawn if n in values}}
        recorded = {name: values[name] for name in names if name in values}
        return replace(computed, predictions=predictions, intermediates=recorded, left_out=left_out)

    def _training_mode(self, inputs: Arrays, outputs: Sequence[str]) -> TrainingMode | None:
        known = switches(inputs)
        key = (tuple(outputs), frozenset((name, repr(value)) for name, value in known.items()))
        if key not in self._modes:
            graph = self.freeze(inputs, outputs).graph
            self._modes[key] = training_mode(
                graph, known, outputs, distrust_noise=self.built_to_train
            )
        return self._modes[key]

    def _own_inputs(self) -> list[str]:
        return [spec.name for spec in input_specs(self.graph)]

    def _find(self, name: str, *, is_input: bool) -> tuple[str, int]:
        wanted, index = split_name(name)
        node = find_name(wanted, self._nodes)
        if node is None:
            kind = "inputs" if is_input else "likely outputs"
            own = self._own_inputs() if is_input else self.own_outputs()
            bare = wanted.removeprefix("graph/")
            scoped = [known for known in self._nodes if known.endswith(f"/{bare}")]
            hint = f" Did you mean '{scoped[0]}'?" if len(scoped) == 1 else did_you_mean(bare, own)
            hint = hint or did_you_mean(bare, self._nodes)
            raise ModelError(
                f"no tensor '{name}' in {self.label}.{hint} Its {kind}: {listed(own)}. "
                f"`persistor inspect {self.label}` lists them."
            )
        types = output_types(self._nodes[node], self.graph)
        if types is not None and index >= len(types):
            raise ModelError(
                f"no tensor '{name}' in {self.label}: '{node}' ({self._nodes[node].op}) has "
                f"{len(types)} output(s), counted from 0."
            )
        return node, index
