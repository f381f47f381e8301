"""Loads the graph that `--like` names, which is a model of any kind or a fixture."""

import contextlib
from pathlib import Path

from persistor.downloads.cache import find_stored_model
from persistor.execution.subgraphs import Subgraph
from persistor.fixtures.layout import DOWNLOAD_FILE, GRAPH_FILE
from persistor.fixtures.stored import graph_file
from persistor.goldens.opening import own_outputs
from persistor.graphdef.tensorflow import silenced_stderr
from persistor.models.opening import open_model
from persistor.models.protocol import open_options
from persistor.models.replayable import load_replayable

_MODEL_FILES = (GRAPH_FILE, DOWNLOAD_FILE)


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
