"""What SavedModels and checkpoints share: a graph whose weights lie in files beside it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace

from persistor.errors import listed
from persistor.graphdef.canonical import canonical
from persistor.graphdef.file_reads import file_warnings
from persistor.graphdef.serialising import graph_bytes
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.models.freezing.dropout import switch_off_dropout
from persistor.models.freezing.restoring import Restoration, embed_assets, restore
from persistor.models.freezing.session import embed_state, feedable, stateful_nodes
from persistor.models.graph import GraphModel
from persistor.models.protocol import Computed, FrozenGraph, OpenOptions
from persistor.tensors import Arrays


class RestoredModel(GraphModel, ABC):
    """Freezes the part of the graph that is asked for, and runs that."""

    def __init__(self, graph: GraphDef, label: str, options: OpenOptions) -> None:
        super().__init__(graph, label, options)
        self._start_up_warnings: list[str] = []
        self._frozen: dict[tuple[frozenset[str], ...], tuple[FrozenGraph, tuple[str, ...]]] = {}

    @abstractmethod
    def restoration(self, holders: Sequence[NodeDef]) -> Restoration:
        """How these variables and tables get their contents."""

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        computed = super().run(inputs, outputs, intermediates)
        notes = (*self._frozen_with_notes(inputs, outputs)[1], *computed.notes)
        return replace(
            computed, notes=notes, warnings=(*self._start_up_warnings, *computed.warnings)
        )

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        return self._frozen_with_notes(fed, outputs)[0]

    def close(self) -> None:
        super().close()
        self._frozen.clear()

    def _frozen_with_notes(
        self, fed: Collection[str], outputs: Sequence[str]
    ) -> tuple[FrozenGraph, tuple[str, ...]]:
        key = (frozenset(fed), frozenset(outputs))
        if key not in self._frozen:
            graph = self._self_contained(fed, outputs)
            bypassed: list[str] = []
            if self.built_to_train:
                graph, bypassed = switch_off_dropout(graph, fed)
            graph = canonical(graph, outputs, fed)
            note = f"dropout in the training graph was switched off ({listed(bypassed)})."
            self._frozen[key] = FrozenGraph(graph, graph_bytes(graph)), (note,) if bypassed else ()
        return self._frozen[key]

    def _self_contained(self, fed: Collection[str], outputs: Sequence[str]) -> GraphDef:
        graph = feedable(self.graph, fed, outputs)
        holders = stateful_nodes(graph)
        plan = self.restoration(holders)
        state = restore(self.graph, holders, plan, self.options.trust)
        if holders:
            self._start_up_warnings = file_warnings(self.graph, plan.init_ops, plan.assets)
        graph = embed_state(graph, state, self.weights)
        embed_assets(graph, plan.assets)
        return graph
