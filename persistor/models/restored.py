"""Models whose variables or tables must get their values before the graph can run.

`RestoredModel` is the base class. This module has two of its kinds: checkpoints, and frozen graphs
whose lookup tables still need their init op. The third kind is in `saved_model`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from persistor.errors import ModelError
from persistor.graphdef.canonical import canonical
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.graph import Graph
from persistor.graphdef.nodes import source_node
from persistor.graphdef.state import state_pairs
from persistor.graphdef.tensorflow import NodeDef
from persistor.graphdef.variables import VARIABLES, state_variables, written_variables
from persistor.models.causes import DropoutSwitchedOff, OtherCheckpointUsed
from persistor.models.forward_pass import predictions
from persistor.models.freezing import INITIALISERS, unreached_writers, with_next_state
from persistor.models.graph import GraphModel
from persistor.models.protocol import Computed, FrozenGraph, OpenOptions
from persistor.models.restoring import (
    RestorePlan,
    embed_assets,
    embed_state,
    feedable,
    restore,
    stateful_nodes,
    table_fillers,
    vocabularies,
)
from persistor.models.saved_files import (
    check_weight_files,
    local_initialisers,
    read_meta_graph,
    recorded_latest,
    saver_of,
)
from persistor.models.training_mode import switch_off_dropout
from persistor.results import Cause
from persistor.tensors import Arrays


class RestoredModel(GraphModel, ABC):
    """A model that restores its variables and tables, and freezes them, before it runs."""

    def __init__(self, graph: Graph, label: str, options: OpenOptions) -> None:
        super().__init__(graph, label, options)
        self._frozen: dict[tuple[frozenset[str], ...], tuple[FrozenGraph, tuple[Cause, ...]]] = {}

    @abstractmethod
    def restore_plan(self, stateful: Sequence[NodeDef]) -> RestorePlan:
        """Returns the plan for restoring the variables and lookup tables in `stateful`."""

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        computed = super().run(inputs, outputs, intermediates)
        notes = (*self._frozen_with_notes(inputs, outputs)[1], *computed.notes)
        return replace(computed, notes=notes)

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        return self._frozen_with_notes(fed, outputs)[0]

    def close(self) -> None:
        super().close()
        self._frozen.clear()

    def _frozen_with_notes(
        self, fed: Collection[str], outputs: Sequence[str]
    ) -> tuple[FrozenGraph, tuple[Cause, ...]]:
        key = (frozenset(fed), frozenset(outputs))
        if key not in self._frozen:
            variables, updates = self._state(outputs, fed)
            graph = self._self_contained(fed, [*outputs, *updates])
            bypassed: list[str] = []
            if self.built_to_train:
                graph, bypassed = switch_off_dropout(graph, fed)
            graph = with_next_state(graph, variables, [*outputs, *updates])
            state = state_pairs(graph)
            graph = canonical(graph, outputs, [*fed, *state, *state.values()])
            notes = (DropoutSwitchedOff(tuple(bypassed)),) if bypassed else ()
            self._frozen[key] = FrozenGraph(graph, graph.to_bytes(), state), notes
        return self._frozen[key]

    def _whole_call(self) -> list[str]:
        """Returns the tensors that every call of the model computes, whichever the user wants."""
        return []

    def _state(self, outputs: Sequence[str], fed: Collection[str]) -> tuple[list[str], list[str]]:
        """Returns the state variables behind `outputs`, and their updates that `outputs` omit."""
        running = self.graph.needed([*outputs, *self._whole_call()], fed)
        names = (node.name for node in stateful_nodes(running))
        written = written_variables(self.graph, running, names)
        state = state_variables(self.graph, written, outputs, fed)
        return list(state), unreached_writers(self.graph, state, outputs, fed)

    def _with_updates(self, outputs: Sequence[str], fed: Collection[str]) -> list[str]:
        return [*outputs, *self._state(outputs, fed)[1]]

    def _self_contained(self, fed: Collection[str], outputs: Sequence[str]) -> Graph:
        graph = feedable(self.graph, fed, outputs)
        stateful = stateful_nodes(graph)
        plan = self.restore_plan(stateful)
        if stateful:
            fed = [*plan.assets, *filter(None, [plan.filename])]
            self.file_access.check_graph(self.graph, plan.steps, fed)
        state = restore(self.graph, stateful, plan, self.options.trust)
        proto = embed_state(graph, state, self.weights).proto
        embed_assets(proto, plan.assets)
        return Graph(proto)

    def _vocabularies(self, fillers: Sequence[str], folder: Path) -> dict[str, Path]:
        files = vocabularies(self.graph, fillers, folder)
        self.file_access.check_files(files.values())
        return files


class Checkpoint(RestoredModel):
    """A `tf.train.Saver` checkpoint, which is also what an Estimator's folder holds."""

    built_to_train = True

    def __init__(self, path: Path, prefix: Path, options: OpenOptions) -> None:
        """Opens the checkpoint `prefix`, which was found from the `path` that the user gave."""
        self._meta = read_meta_graph(prefix)
        check_weight_files(prefix)
        super().__init__(inline_calls(Graph(self._meta.graph_def)), prefix.name, options)
        self._prefix = prefix
        recorded = PureWindowsPath((path.is_dir() and recorded_latest(path)) or prefix.name).name
        if recorded != prefix.name:
            self.warnings = (OtherCheckpointUsed(recorded, prefix.name),)

    def own_outputs(self) -> list[str]:
        return predictions(self._meta, self.graph)

    def restore_plan(self, stateful: Sequence[NodeDef]) -> RestorePlan:
        saver = saver_of(self._meta)
        if stateful and not saver.restore_op_name:
            raise ModelError(
                f"the graph of {self.label} was exported without a Saver, so nothing restores its "
                "variables. Use the .meta file that `Saver.save` writes."
            )
        # We avoid the graph's own init op, because it would also start the input pipelines.
        fillers = table_fillers(self.graph, stateful)
        names = {node.name for node in stateful}
        local = local_initialisers(self._meta).items()
        return RestorePlan(
            self._prefix,
            source_node(saver.restore_op_name),
            source_node(saver.filename_tensor_name),
            [*fillers, *(source_node(op) for name, op in local if source_node(name) in names)],
            self._vocabularies(fillers, self._prefix.parent),
        )


def open_graph(
    graph: Graph, label: str, options: OpenOptions, data: bytes | None = None
) -> GraphModel:
    """Opens a frozen graph. `data` is the bytes of the graph's file, or None without a file."""
    if any(node.op.startswith(INITIALISERS) for node in graph.all_nodes):
        return _GraphWithTables(graph, label, options, data)
    return GraphModel(graph, label, options, data)


class _InitialisedGraph(RestoredModel):
    """A frozen graph whose tables get their contents from its own initialiser ops."""

    def restore_plan(self, stateful: Sequence[NodeDef]) -> RestorePlan:
        fillers = table_fillers(self.graph, stateful)
        folder = self.options.folder or Path()
        return RestorePlan(folder, init_ops=fillers, assets=self._vocabularies(fillers, folder))

    def unfilled_tables(self, fed: Collection[str], outputs: Sequence[str]) -> list[NodeDef]:
        """Returns the tables that `outputs` use but whose initialisers would not run."""
        running = self.graph.needed(outputs, fed)
        if any(node.op in VARIABLES for node in running):
            return []
        names = {node.name for node in running}
        return [
            table
            for table in stateful_nodes(self.graph)
            if table.name in names and (fillers := table_fillers(self.graph, [table]))
            if names.isdisjoint(fillers)
        ]


class _GraphWithTables(GraphModel):
    """A frozen graph with lookup tables. A table is filled only if the outputs need that."""

    def __init__(self, graph: Graph, label: str, options: OpenOptions, data: bytes | None) -> None:
        super().__init__(graph, label, options, data)
        self._initialised = _InitialisedGraph(inline_calls(graph), label, options)
        self.file_access = self._initialised.file_access

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        if self._initialised.unfilled_tables(fed, outputs):
            return self._initialised.freeze(fed, outputs)
        return super().freeze(fed, outputs)

    def close(self) -> None:
        super().close()
        self._initialised.close()
