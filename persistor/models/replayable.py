"""Loads a stored fixture together with its graph, ready to be run again.

The graph decides the names and dtypes of the tensors, because a fixture's files may not.
"""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from persistor.downloads.cache import StoredModel
from persistor.errors import FixtureError, ModelError
from persistor.execution.intermediates import intermediate_names
from persistor.files import file_digest, shown
from persistor.fixtures.causes import Damaged, FileDamage
from persistor.fixtures.early import EarlyRead
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.layout import Role
from persistor.fixtures.record import Record
from persistor.fixtures.stored import (
    PublishedQuirks,
    StoredTensor,
    open_stored,
    went_through_double,
)
from persistor.graphdef.effects import check_reads_no_files, check_side_effects
from persistor.graphdef.graph import Graph
from persistor.graphdef.graph_files import read_graph
from persistor.graphdef.interface import numpy_dtype
from persistor.graphdef.state import state_pairs
from persistor.models.opening import open_model
from persistor.models.protocol import OpenOptions, open_options
from persistor.results import Cause
from persistor.tensors import Arrays, find_name, join_name, split_name
from persistor.user_code import load_object


@dataclass(frozen=True)
class Replayable:
    fixture: FixtureData
    """The stored tensors, with the names and dtypes that the graph gives them."""
    graph: Graph
    allowances: PublishedQuirks
    damage: Sequence[FileDamage]
    warnings: tuple[Cause, ...]


def load_replayable(
    model: StoredModel,
    *,
    trust: bool = False,
    intermediates: bool = True,
    early: EarlyRead | None = None,
) -> Replayable:
    """Reads a fixture and its graph.

    A fixture may come from a stranger, who also chose its inputs. So without `trust`, we reject a
    graph that has side effects or reads any file.
    """
    folder = model.folder
    with open_stored(folder) as opened:
        early = early if early and early.is_current else None
        stored = early.stored if early else opened
        behind = stored.record.provenance.behind if stored.record else {}
        if model.download:
            options = recorded_options(folder, stored.record, trust)
            graph = _downloaded(model.download, stored.tensors(), behind, options)
        else:
            graph = read_graph(stored.graph_file)[0]
        roles = tuple(Role) if intermediates else (Role.INPUT, Role.PREDICTION)
        # The default tolerance of a softmax or sigmoid depends on the size of its logits.
        logits = stored.record.provenance.logits.values() if stored.record else ()
        wanted = (t for t in stored.tensors() if t.role in roles or t.names[0] in logits)
        # The graph lacks a tensor behind a saturating end if only a sample of it was stored.
        tensors = (t for t in wanted if t.names[0] not in behind or _find(t, graph))
        arrays, through_double = _read(tensors, graph, early)
        fixture, damage = stored.with_values(arrays), stored.damage()
    if not fixture.predictions:
        raise FixtureError(
            f"{shown(folder)} has no .prediction files, so nothing can be compared. Generate or "
            "copy the fixture again."
        )
    if not trust:
        updates = [*fixture.state.values(), *state_pairs(graph).values()]
        fetched = [*fixture.predictions, *fixture.intermediates, *updates]
        check_side_effects(graph, fetched, fixture.inputs)
        check_reads_no_files(graph, fetched, fixture.inputs)
    allowances = PublishedQuirks(stored.record is None, through_double)
    if allowances.has_stray_intermediates and fixture.intermediates:
        defined = intermediate_names(graph, fixture.inputs, list(fixture.predictions), ["*"])
        kept = allowances.comparable(fixture.intermediates, [*defined, *fixture.predictions])
        fixture = replace(fixture, intermediates=kept)
    damaged = [Damaged(tuple(damage), "the fixture")] if damage else []
    warnings = (*damaged, *allowances.warnings(), *(stored.warnings() if intermediates else ()))
    return Replayable(fixture, graph, allowances, damage, warnings)


def _read(
    tensors: Iterable[StoredTensor], graph: Graph, early: EarlyRead | None
) -> tuple[Mapping[Role, Arrays], frozenset[str]]:
    """Returns the arrays by role and name, and the names of integer tensors saved as doubles."""
    arrays: dict[Role, dict[str, np.ndarray]] = {role: {} for role in Role}
    through_double = set()
    for tensor in tensors:
        if found := _find(tensor, graph):
            name, dtype = found
            values = early.read(tensor, dtype) if early else tensor.read(dtype)
            arrays[tensor.role][name] = values
            if not tensor.is_recorded and went_through_double(tensor.path, values):
                through_double.add(name)
        elif tensor.is_recorded or tensor.role is not Role.INTERMEDIATE:
            raise FixtureError(
                f"{shown(tensor.path)} is for the tensor '{tensor.names[0]}', which the graph does "
                "not have. Rename or remove the file."
            )
    return arrays, frozenset(through_double)


def _downloaded(
    path: Path, tensors: list[StoredTensor], behind: Collection[str], options: OpenOptions
) -> Graph:
    """Opens a downloaded model, and freezes the subgraph that the fixture's tensors need."""
    options = replace(options, project_folders=())
    with contextlib.closing(open_model(path, options)) as model:
        fed = [model.find_input(t.names[0]).name for t in tensors if t.role is Role.INPUT]
        fetched = [t for t in tensors if t.role is Role.PREDICTION or t.is_recorded]
        names = [t.names[0] for t in fetched if t.role is not Role.INPUT]
        outputs = [model.find_output(name) for name in names if name not in behind]
        outputs += [end.tensor for end in model.ends(fed, outputs) or () if end.tensor in behind]
        return model.freeze(fed, list(dict.fromkeys(outputs))).graph


def _find(tensor: StoredTensor, graph: Graph) -> tuple[str, np.dtype | None] | None:
    """Returns the name and dtype (None if unknown) that `tensor` has in `graph`; None if absent."""
    for name in tensor.names:
        wanted, index = split_name(name)
        if (node := find_name(wanted, graph.nodes)) is None:
            continue
        types = graph.output_types(graph.nodes[node])
        if types is None:
            return join_name(node, index), None
        if index < len(types) and (dtype := numpy_dtype(types[index])) is not None:
            return join_name(node, index), dtype
    return None


def recorded_options(folder: Path, record: Record | None, trust: bool) -> OpenOptions:
    """Returns the options with which a fixture's downloaded model was first opened."""
    if record is None or record.provenance.recipe is None:
        return OpenOptions(trust=trust)
    entry, digests = record.provenance.recipe, record.provenance.sources.get("model", {})

    def local_file(label: str) -> Path:
        """Finds the unchanged file `label` from a parent of `folder` or the working directory."""
        for base in (*folder.absolute().parents, Path.cwd()):
            if (base / label).is_file() and file_digest(base / label) == digests.get(label):
                return base / label
        raise ModelError(
            f"the fixture was made with {label}, which is missing or has changed. Run the command "
            "in the folder of the fixture's manifest, or use `persistor check`."
        )

    code = {key: text.rpartition(":") for key, text in entry.get("custom_objects", {}).items()}
    if code and not trust:
        raise ModelError(
            "the fixture's model has custom objects (`custom_objects`), and loading them runs "
            "Python code. Pass --trust if you trust the fixture."
        )
    objects = {key: load_object(local_file(file), name) for key, (file, _, name) in code.items()}
    return open_options(
        signature=entry.get("signature"),
        tags=entry.get("tags"),
        weights=local_file(entry["weights"]) if "weights" in entry else None,
        custom_objects=objects,
        trust=trust,
    )
