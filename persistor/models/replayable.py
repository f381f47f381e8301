"""A stored fixture together with its graph, which is the authority on names and dtypes."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from persistor.downloads.stored_models import StoredModel
from persistor.errors import FixtureError
from persistor.execution.intermediates import intermediate_names
from persistor.files import shown
from persistor.fixtures.early import EarlyRead
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.layout import Role
from persistor.fixtures.published import Allowances, went_through_double
from persistor.fixtures.stored import StoredTensor, damage_text, open_stored
from persistor.graphdef.effects import refuse_untrusted
from persistor.graphdef.graph import Graph, as_graph
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.nodes import nodes_by_name, output_types
from persistor.graphdef.serialising import read_graph
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.models.opening import open_model
from persistor.models.protocol import OpenOptions
from persistor.models.recorded_options import recorded_options
from persistor.tensors import Arrays, find_name, join_name, split_name


@dataclass(frozen=True)
class Replayable:
    fixture: Fixture
    """Under the graph's own names, in the graph's own dtypes."""
    graph: Graph
    allowances: Allowances
    damage: Sequence[str]
    warnings: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "graph", as_graph(self.graph))


def load_replayable(
    model: StoredModel,
    *,
    trust: bool = False,
    intermediates: bool = True,
    early: EarlyRead | None = None,
) -> Replayable:
    folder = model.folder
    with open_stored(folder) as opened:
        early = early if early and early.is_current else None
        stored = early.stored if early else opened
        if model.download:
            options = recorded_options(folder, stored.record, trust)
            graph = _downloaded(model.download, stored.tensors(), options)
        else:
            graph = read_graph(stored.graph_file)[0]
        roles = tuple(Role) if intermediates else (Role.INPUT, Role.PREDICTION)
        arrays, through_double = _read(stored.tensors(roles), graph, early)
        fixture, damage = stored.with_values(arrays), stored.damage()
    if not fixture.predictions:
        raise FixtureError(f"{shown(folder)} has no .prediction files, so nothing can be compared.")
    if not trust:
        refuse_untrusted(graph, [*fixture.predictions, *fixture.intermediates], fixture.inputs)
    allowances = Allowances(stored.record is None, through_double)
    if allowances.has_stray_intermediates and fixture.intermediates:
        defined = intermediate_names(graph, fixture.inputs, list(fixture.predictions), ["*"])
        kept = allowances.comparable(fixture.intermediates, [*defined, *fixture.predictions])
        fixture = replace(fixture, intermediates=kept)
    damaged = [f"{damage_text('the fixture', damage)}."] if damage else []
    warnings = (*damaged, *allowances.warnings(), *(stored.warnings() if intermediates else ()))
    return Replayable(fixture, graph, allowances, damage, warnings)


def _read(
    tensors: Iterable[StoredTensor], graph: GraphDef, early: EarlyRead | None
) -> tuple[Mapping[Role, Arrays], frozenset[str]]:
    """The values by the graph's names, and the tensors whose integers were printed as doubles."""
    nodes = nodes_by_name(graph)
    arrays: dict[Role, dict[str, np.ndarray]] = {role: {} for role in Role}
    through_double = set()
    for tensor in tensors:
        if found := _find(tensor, graph, nodes):
            name, dtype = found
            values = early.read(tensor, dtype) if early else tensor.read(dtype)
            arrays[tensor.role][name] = values
            if not tensor.is_recorded and went_through_double(tensor.path, values):
                through_double.add(name)
        elif tensor.is_recorded or tensor.role is not Role.INTERMEDIATE:
            raise FixtureError(
                f"{shown(tensor.path)} is for '{tensor.names[0]}', which the graph does not "
                "have. Rename or remove the file."
            )
    return arrays, frozenset(through_double)


def _downloaded(path: Path, tensors: list[StoredTensor], options: OpenOptions) -> GraphDef:
    with contextlib.closing(open_model(path, options)) as model:
        fed = [model.find_input(t.names[0]).name for t in tensors if t.role is Role.INPUT]
        fetched = [t for t in tensors if t.role is Role.PREDICTION or t.is_recorded]
        outputs = [model.find_output(t.names[0]) for t in fetched if t.role is not Role.INPUT]
        return model.freeze(fed, list(dict.fromkeys(outputs))).graph


def _find(
    tensor: StoredTensor, graph: GraphDef, nodes: dict[str, NodeDef]
) -> tuple[str, np.dtype | None] | None:
    """The tensor's name and dtype in the graph. The dtype of an unknown op's output is None."""
    for name in tensor.names:
        wanted, index = split_name(name)
        if (node := find_name(wanted, nodes)) is None:
            continue
        types = output_types(nodes[node], graph)
        if types is None:
            return join_name(node, index), None
        if index < len(types) and (dtype := numpy_dtype(types[index])) is not None:
            return join_name(node, index), dtype
    return None
