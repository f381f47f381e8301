"""The frozen graph of whatever `--like` names: a model of any kind, or a fixture."""

import contextlib
from pathlib import Path

from persistor.downloads.cache import find_model
from persistor.errors import FixtureError
from persistor.execution.subgraphs import Subgraph
from persistor.files import shown
from persistor.fixtures.layout import DOWNLOAD_FILE, GRAPH_FILE
from persistor.fixtures.stored import graph_file
from persistor.goldens.opening import own_outputs
from persistor.graphdef.tensorflow import silenced_stderr
from persistor.models.opening import open_model
from persistor.models.protocol import OpenOptions
from persistor.models.replayable import load_replayable
from persistor.results import Result, ResultKey

_MODEL_FILES = (GRAPH_FILE, DOWNLOAD_FILE)


def graph_of_model(path: Path, *, trust: bool) -> Subgraph:
    """Only a fixture's comes with inputs."""
    if graph_file(path) != path / GRAPH_FILE or any((path / f).is_file() for f in _MODEL_FILES):
        stored = find_model(ResultKey(shown(path)), path, fetch=False)
        if isinstance(stored, Result):
            raise FixtureError(f"{stored.name}: {stored.message}")
        found = load_replayable(stored, trust=trust, intermediates=False)
        return Subgraph(found.graph, found.fixture.inputs, list(found.fixture.predictions))
    with silenced_stderr(), contextlib.closing(open_model(path, OpenOptions(trust=trust))) as model:
        outputs = own_outputs(model)
        fed = [spec.name for spec in model.open_inputs(outputs) if not spec.has_default]
        return Subgraph(model.freeze(fed, outputs).graph, {}, outputs)
