"""A frozen graph, whose lookup tables may still wait for an init op that the file holds."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.errors import listed
from persistor.graphdef.functions import inline_calls
from persistor.graphdef.nodes import all_nodes, needed_nodes
from persistor.graphdef.serialising import read_graph
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.models.freezing.restoring import Restoration, vocabularies
from persistor.models.freezing.session import stateful_nodes, table_fillers
from persistor.models.freezing.tables import INITIALISERS
from persistor.models.freezing.variables import VARIABLES
from persistor.models.graph import GraphModel
from persistor.models.protocol import Computed, FrozenGraph, OpenOptions
from persistor.models.restored import RestoredModel
from persistor.tensors import Arrays


def open_frozen_graph(path: Path, options: OpenOptions) -> GraphModel:
    graph, data = read_graph(path)
    return open_graph(graph, path.name, options, data, path.parent)


def open_graph(
    graph: GraphDef,
    label: str,
    options: OpenOptions,
    data: bytes | None = None,
    folder: Path = Path(),
) -> GraphModel:
    """`data` is the graph's file, and `folder` is where its vocabularies are looked for."""
    if any(node.op.startswith(INITIALISERS) for node in all_nodes(graph)):
        return _GraphWithTables(graph, _Initialised(graph, label, options, folder), data)
    return GraphModel(graph, label, options, data)


class _Initialised(RestoredModel):
    """The graph after its tables' initialisers have run."""

    def __init__(self, graph: GraphDef, label: str, options: OpenOptions, folder: Path) -> None:
        super().__init__(inline_calls(graph), label, options)
        self._folder = folder

    def restoration(self, holders: Sequence[NodeDef]) -> Restoration:
        fillers = table_fillers(self.graph, holders)
        files = vocabularies(self.graph, fillers, self._folder)
        return Restoration(self._folder, init_ops=fillers, assets=files)

    def waiting_tables(self, fed: Collection[str], outputs: Sequence[str]) -> list[NodeDef]:
        """The tables behind `outputs` whose initialisers would not run, if it is frozen."""
        running = needed_nodes(self.graph, outputs, fed)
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
    """Stores tables that fill themselves where the outputs need that, and else the file itself."""

    def __init__(self, graph: GraphDef, initialised: _Initialised, data: bytes | None) -> None:
        super().__init__(graph, initialised.label, initialised.options, data)
        self._initialised = initialised

    def run(
        self, inputs: Arrays, outputs: Sequence[str], intermediates: Sequence[str] = ()
    ) -> Computed:
        computed = super().run(inputs, outputs, intermediates)
        plan = self._initialised.restoration(self._initialised.waiting_tables(inputs, outputs))
        if not plan.assets:
            return computed
        files = listed(file.name for file in plan.assets.values())
        warning = (
            f"the graph fills its tables from {files}, outside the model. "
            "A change there is noticed only if it is listed under `depends`."
        )
        return replace(computed, warnings=(*computed.warnings, warning))

    def freeze(self, fed: Collection[str], outputs: Sequence[str]) -> FrozenGraph:
        if self._initialised.waiting_tables(fed, outputs):
            return self._initialised.freeze(fed, outputs)
        return super().freeze(fed, outputs)

    def close(self) -> None:
        super().close()
        self._initialised.close()
