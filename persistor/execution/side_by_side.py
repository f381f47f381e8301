"""Runs many small graphs in one Session, since starting one costs more than such a graph does."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from persistor.errors import ModelError
from persistor.execution.session import GraphRunner
from persistor.execution.subgraphs import Subgraph
from persistor.graphdef.nodes import op_definition
from persistor.graphdef.tensorflow import GraphDef
from persistor.tensors import Arrays

Key = TypeVar("Key")


def run_side_by_side(pieces: Mapping[Key, Subgraph]) -> dict[Key, Arrays]:
    """The outputs of those that can share a graph. None, if any of them fails or needs a repair."""
    version = max((piece.graph.versions.producer for piece in pieces.values()), default=0)
    sharing = {key: piece for key, piece in pieces.items() if _can_share(piece.graph, version)}
    graph = GraphDef()
    feeds: dict[str, np.ndarray] = {}
    graph.versions.producer = version
    scopes = {key: f"graph{number}/" for number, key in enumerate(sharing)}
    for key, piece in sharing.items():
        _add_scoped(graph, piece.graph, scopes[key])
        feeds |= {scopes[key] + name: values for name, values in piece.inputs.items()}
    fetches = [scopes[key] + name for key, piece in sharing.items() for name in piece.outputs]
    if not fetches:
        return {}
    try:
        with GraphRunner(graph, [*feeds, *fetches]) as runner:
            values = runner.run(feeds, fetches)
    except ModelError:
        return {}
    if runner.repairs:
        return {}
    return {
        key: {name: values[scopes[key] + name] for name in piece.outputs}
        for key, piece in sharing.items()
    }


def _can_share(graph: GraphDef, version: int) -> bool:
    """Functions, loops' frames and resources have names that a scope does not keep apart."""
    definitions = (op_definition(node.op) for node in graph.node if node.op != "Placeholder")
    return (
        graph.versions.producer == version
        and not graph.library.function
        and all(op and not op.is_stateful and not op.name.endswith("Enter") for op in definitions)
    )


def _add_scoped(graph: GraphDef, part: GraphDef, scope: str) -> None:
    for original in part.node:
        node = graph.node.add()
        node.CopyFrom(original)
        node.name = scope + original.name
        node.input[:] = [
            f"^{scope}{edge[1:]}" if edge.startswith("^") else scope + edge
            for edge in original.input
        ]
