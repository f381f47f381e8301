"""`persistor coverage`: compares a folder of fixtures with the suite or a model.

`graph_of_model` loads the model that `--like` names, here and for `suite` and `fuzz`.
"""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from persistor.downloads.cache import find_stored_model
from persistor.errors import PersistorError
from persistor.execution.subgraphs import Subgraph
from persistor.files import shown
from persistor.fixtures.layout import DOWNLOAD_FILE, GRAPH_FILE
from persistor.fixtures.stored import graph_file
from persistor.goldens.opening import own_outputs
from persistor.graphdef.nodes import TRIVIAL_OPS
from persistor.graphdef.tensorflow import silenced_stderr
from persistor.models.opening import open_model
from persistor.models.protocol import open_options
from persistor.models.replayable import load_replayable
from persistor.results import Raised
from persistor.suite.catalogue import known_ops, op_names
from persistor.suite.coverage import Coverage, OpCoverage, Traits
from persistor.suite.usage import Tally

_MODEL_FILES = (GRAPH_FILE, DOWNLOAD_FILE)


def measure_coverage(
    fixtures: Mapping[str, Path], like: Path | None, *, fetch: bool, trust: bool
) -> Coverage:
    """Measures how much of the model `like`, or else of the op suite, the fixtures cover."""
    wanted, uncatalogued = (
        _model_traits(like, trust) if like else (_catalogue_traits(op_names()), [])
    )
    found, unread = Tally(exact_values=like is not None), {}
    for name, folder in fixtures.items():
        try:
            stored = load_replayable(
                find_stored_model(folder, fetch), trust=trust, intermediates=False
            )
            inputs, outputs = stored.fixture.inputs, list(stored.fixture.predictions)
            found.add_subgraph(Subgraph(stored.graph, inputs, outputs), run=True)
        except (PersistorError, OSError) as error:
            unread[name] = Raised.of(error)
    return Coverage(
        model=shown(like) if like else None,
        fixtures=len(fixtures) - len(unread),
        ops={op: OpCoverage(found.ops.get(op, Traits()), wanted[op]) for op in sorted(wanted)},
        other_ops=sorted(found.ops.keys() - wanted.keys() - TRIVIAL_OPS),
        uncatalogued_ops=uncatalogued,
        unread=unread,
    )


def _catalogue_traits(ops: Iterable[str]) -> dict[str, Traits]:
    tally = Tally(exact_values=False)
    tally.add_catalogue(ops)
    return dict(tally.ops)


def _model_traits(model: Path, trust: bool) -> tuple[dict[str, Traits], list[str]]:
    """Returns what fixtures should cover for each op of a model, and the ops that the suite lacks.

    The dtypes and attributes come from the model. The edge cases come from the op suite.
    """
    tally = Tally(exact_values=True)
    tally.add_subgraph(graph_of_model(model, trust=trust), run=False)
    wanted = {op: traits for op, traits in tally.ops.items() if op not in TRIVIAL_OPS}
    known, others = known_ops(wanted)
    catalogued = _catalogue_traits(known)
    for op, traits in wanted.items():
        traits.aspects["edges"] = catalogued.get(op, Traits()).aspects["edges"]
    return wanted, others


def graph_of_model(path: Path, *, trust: bool) -> Subgraph:
    """Returns the graph and its outputs. The inputs have values only if `path` is a fixture."""
    if graph_file(path) != path / GRAPH_FILE or any((path / f).is_file() for f in _MODEL_FILES):
        stored = find_stored_model(path, fetch=False)
        found = load_replayable(stored, trust=trust, intermediates=False)
        return Subgraph(found.graph, found.fixture.inputs, list(found.fixture.predictions))
    with (
        silenced_stderr(),
        contextlib.closing(open_model(path, open_options(trust=trust))) as model,
    ):
        outputs = own_outputs(model)
        fed = [spec.name for spec in model.open_inputs(outputs) if not spec.has_default]
        return Subgraph(model.freeze(fed, outputs).graph, {}, outputs)
