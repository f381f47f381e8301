"""A model that is a GraphDef."""

from collections.abc import Collection, Sequence
from pathlib import Path

from persistor.errors import ModelError, did_you_mean, listed
from persistor.graphs.effects import refuse_untrusted
from persistor.graphs.files import graph_bytes, read_graph
from persistor.graphs.interface import input_specs, likely_outputs, tensor_spec
from persistor.graphs.intermediates import record_intermediates
from persistor.graphs.nodes import nodes_by_name, output_types
from persistor.graphs.session import GraphRunner
from persistor.graphs.tensorflow import GraphDef
from persistor.models.protocol import FrozenGraph, OpenOptions, Run
from persistor.tensors import Arrays, TensorSpec, find_name, join_name, split_name


class GraphModel:
    """Finds names in `graph` and runs what `freeze` gives: for a frozen graph, the graph itself."""

    runs_frozen_graph = True

    def __init__(
        self, graph: GraphDef, label: str, options: OpenOptions, data: bytes | None = None
    ) -> None:
        self.graph = graph
        self.label = label
        self.options = options
        self._data = data
        self._nodes = nodes_by_name(graph)
        self._runners: dict[tuple[frozenset[str], tuple[str, ...]], GraphRunner] = {}

    def own_outputs(self) -> list[str]:
        return likely_outputs(self.graph)

    def find_input(self, name: str) -> TensorSpec:
        node, index = self._find(name, "inputs")
        return tensor_spec(self.graph, self._nodes[node], index)

    def find_output(self, name: str) -> str:
        return join_name(*self._find(name, "likely outputs"))

    def open_inputs(self, outputs: Sequence[str], fed: Collection[str] = ()) -> list[TensorSpec]:
        return input_specs(self.graph, outputs, fed)

    def run(self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()) -> Run:
        runner = self._runner(inputs, outputs)
        predictions = runner.run(inputs, outputs)
        repairs = tuple(runner.repairs)
        if not intermediates:
            return Run(predictions, repairs=repairs)
        graph = self.freeze(inputs, outputs).graph
        recorded, left_out = record_intermediates(graph, inputs, outputs, intermediates)
        return Run(predictions, recorded, left_out, repairs)

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        if self._data is None:
            self._data = graph_bytes(self.graph)
        return FrozenGraph(self.graph, self._data)

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

    def _runner(self, fed: Collection[str], outputs: Sequence[str]) -> GraphRunner:
        key = (frozenset(fed), tuple(outputs))
        if key not in self._runners:
            graph = self.freeze(fed, outputs).graph
            if not self.options.trust:
                refuse_untrusted(graph, outputs, fed)
            self._runners[key] = GraphRunner(graph, [*fed, *outputs])
        return self._runners[key]

    def _find(self, name: str, kind: str) -> tuple[str, int]:
        wanted, index = split_name(name)
        node = find_name(wanted, self._nodes)
        if node is None:
            is_input = kind == "inputs"
            own = [s.name for s in input_specs(self.graph)] if is_input else self.own_outputs()
            bare = wanted.removeprefix("graph/")
            hint = did_you_mean(bare, own) or did_you_mean(bare, self._nodes)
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


def open_frozen_graph(path: Path, options: OpenOptions) -> GraphModel:
    graph, data = read_graph(path)
    return GraphModel(graph, path.name, options, data)
