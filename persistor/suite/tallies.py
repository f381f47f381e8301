"""Adds up the uses of ops in fixtures, in a model and in the catalogue, all in the same way."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable

from persistor.errors import ModelError
from persistor.execution.intermediates import fetch_live
from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.interface import value_outputs
from persistor.graphdef.nodes import data_inputs, needed_nodes, nodes_by_name, source_node
from persistor.graphdef.order import origin
from persistor.graphdef.tensorflow import GraphDef
from persistor.suite.catalogue import cases_of
from persistor.suite.coverage import Traits
from persistor.suite.observed_edges import observed_edges
from persistor.suite.uses import Use, uses_in

_WORD = re.compile(r"[A-Za-z_]\w*")
_NOT_FINITE = ("inf", "nan")


class Tally:
    def __init__(self, *, exact_values: bool) -> None:
        """Without `exact_values`, an attribute's numbers count only as its default or another."""
        self.ops: dict[str, Traits] = defaultdict(Traits)
        self._exact_values = exact_values

    def add_piece(self, piece: Subgraph, *, run: bool) -> None:
        """With `run`, the graph is run to learn the operands that are not stored."""
        graph, values = piece.graph, dict(piece.inputs)
        nodes = needed_nodes(graph, piece.outputs, piece.inputs)
        if run:
            by_name = nodes_by_name(graph)
            edges = {edge for node in nodes for edge in data_inputs(node) if edge not in values}
            computed = [
                edge
                for edge in sorted(edges)
                if origin(edge, by_name).op != "Const"
                if edge in value_outputs(by_name[source_node(edge)], graph)
            ]
            with contextlib.suppress(ModelError):  # Its ops and attributes still count.
                values |= fetch_live(graph, piece.inputs, computed)[0]
        fed = [node for node in graph.node if node.name in piece.inputs and not node.input]
        self._add(list(uses_in(graph, [*fed, *nodes], piece.outputs, values)))

    def add_catalogue(self, ops: Iterable[str]) -> None:
        """An edge kind is wanted where a case is meant to hold it, and it can be seen there."""
        for op in ops:
            for case in cases_of(op):
                graph = GraphDef.FromString(case.graph())
                uses = uses_in(graph, graph.node, case.outputs, case.inputs())
                meant = {edge.label for edge in case.edges}
                self._add([use for use in uses if use.op == op], meant)

    def _add(self, uses: list[Use], edges: set[str] | None = None) -> None:
        for op in {use.op for use in uses}:
            self.ops[op].fixtures += 1
        for use in uses:
            traits = self.ops[use.op]
            traits.dtypes.update([use.dtype] if use.dtype else [])
            traits.attributes.update(filter(None, (self._value(use, k) for k in use.attributes)))
            seen = {edge.label for edge in observed_edges(use)}
            traits.edges |= seen if edges is None else seen & edges

    def _value(self, use: Use, key: str) -> str | None:
        text = use.attributes[key]
        if self._exact_values or (_WORD.fullmatch(text) and text not in _NOT_FINITE):
            return f"{key}={text}"
        if key not in use.defaults:
            return None
        return f"{key}={'default' if text == use.defaults[key] else 'other'}"
