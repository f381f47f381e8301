"""A stored fixture together with its graph, which is the authority on names and dtypes."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from persistor.atomic import reading
from persistor.errors import FixtureError, listed
from persistor.files import shown
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.layout import GRAPH_FILE, Role
from persistor.fixtures.record import read_record
from persistor.fixtures.stored import (
    StoredTensor,
    assemble,
    damage,
    skipped_warnings,
    stored_tensors,
)
from persistor.graphdef.effects import refuse_untrusted
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.nodes import nodes_by_name, output_types
from persistor.graphdef.serialising import read_graph
from persistor.graphdef.tensorflow import GraphDef, NodeDef
from persistor.models.opening import open_model
from persistor.models.protocol import OpenOptions
from persistor.models.recorded_options import recorded_options
from persistor.tensors import Arrays, find_name, join_name, split_name


@dataclass(frozen=True)
class Case:
    fixture: Fixture
    """Under the graph's own names, in the graph's own dtypes."""
    graph: GraphDef
    is_published: bool
    """Made by another tool: its floats are rounded, and its intermediates of uncertain origin."""
    damage: tuple[str, ...] = ()
    through_double: frozenset[str] = frozenset()
    """Published 64-bit integers that were printed as doubles, and so kept only 53 bits."""
    skipped: tuple[str, ...] = ()
    """Warnings about stored tensors that were not read."""

    def warnings(self) -> tuple[str, ...]:
        damaged = f"the fixture is damaged: {listed(self.damage, 3)}."
        rounded = (
            f"the integers of {listed(sorted(self.through_double), 3)} were stored as doubles, "
            "so only their first 53 bits are compared."
        )
        return (
            *[damaged] * bool(self.damage),
            *[rounded] * bool(self.through_double),
            *self.skipped,
        )

    def as_stored(self, golden: Arrays, actual: Arrays) -> Arrays:
        """`actual`, with each integer that prints as the golden's double taken as the golden's."""
        matched = dict(actual)
        for name in self.through_double & golden.keys() & actual.keys():
            stored, values = golden[name], actual[name]
            if (stored.dtype, stored.shape) == (values.dtype, values.shape):
                with np.errstate(invalid="ignore"):
                    printed = values.astype(np.float64).astype(values.dtype)
                matched[name] = np.where(printed == stored, stored, values)
        return matched


def load_case(
    folder: Path, model: Path | None = None, *, trust: bool = False, intermediates: bool = True
) -> Case:
    """`model` is the downloaded model of a fixture that has tf_model.txt in place of a graph."""
    with reading(folder):
        record = read_record(folder)
        tensors = stored_tensors(folder, record)
        if model:
            graph = _downloaded(model, tensors, recorded_options(folder, record, trust))
        else:
            graph = read_graph(folder / GRAPH_FILE)[0]
        nodes = nodes_by_name(graph)
        arrays: dict[Role, dict[str, np.ndarray]] = {role: {} for role in Role}
        through_double = set()
        for tensor in tensors:
            is_intermediate = tensor.role is Role.INTERMEDIATE
            if is_intermediate and (not intermediates or tensor.is_skipped()):
                continue
            if found := _find(tensor, graph, nodes):
                values = arrays[tensor.role][found[0]] = tensor.read(found[1])
                if _went_through_double(tensor, values):
                    through_double.add(found[0])
            elif tensor.is_recorded or not is_intermediate:
                raise FixtureError(
                    f"{shown(tensor.path)} is for '{tensor.names[0]}', which the graph does not "
                    "have. Rename or remove the file."
                )
        fixture = assemble(folder, record, arrays)
        faults = tuple(damage(folder, record)) if record else ()
    if not fixture.predictions:
        raise FixtureError(f"{shown(folder)} has no .prediction files, so nothing can be compared.")
    if not trust:
        refuse_untrusted(graph, [*fixture.predictions, *fixture.intermediates], fixture.inputs)
    skipped = skipped_warnings(tensors) if intermediates else ()
    return Case(fixture, graph, record is None, faults, frozenset(through_double), skipped)


def _went_through_double(tensor: StoredTensor, values: np.ndarray) -> bool:
    if tensor.is_recorded or values.dtype not in (np.int64, np.uint64):
        return False
    return bool(np.any(np.abs(values / 2**53) >= 1)) and b"." in tensor.path.read_bytes()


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
