"""Finds the model of a stored fixture: its own graph, or the download that it points to."""

from dataclasses import dataclass
from pathlib import Path

from persistor.downloads.cache import NotDownloadedError, obtain, read_pointer
from persistor.errors import FixtureError, PersistorError, describe
from persistor.files import shown
from persistor.fixtures.layout import DOWNLOAD_FILE, GRAPH_FILE
from persistor.fixtures.shared_graphs import graph_file
from persistor.results import Result, ResultKey, Status


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    download: Path | None = None
    """The model in the cache, where the folder has tf_model.txt in place of a graph."""


def find_model(key: ResultKey, folder: Path, fetch: bool) -> StoredModel | Result:
    """The fixture's model, or a result that says why it cannot be run."""
    if (folder / GRAPH_FILE).exists():
        return StoredModel(folder)
    try:
        if not (folder / DOWNLOAD_FILE).exists():
            return _with_shared_graph(key, folder)
        return StoredModel(folder, obtain(read_pointer(folder / DOWNLOAD_FILE), fetch).path)
    except (PersistorError, OSError) as error:
        status = Status.SKIPPED if isinstance(error, NotDownloadedError) else Status.ERROR
        return key.result(status, describe(error))


def _with_shared_graph(key: ResultKey, folder: Path) -> StoredModel | Result:
    if (graph := graph_file(folder)).name == GRAPH_FILE:
        return key.result(Status.SKIPPED, f"it stores no {GRAPH_FILE}, so there is no graph.")
    if not graph.exists():
        raise FixtureError(
            f"its graph {shown(graph)} is missing. The cases of an entry share it, so copy the "
            "entry's whole folder, or run `persistor generate`."
        )
    return StoredModel(folder)
