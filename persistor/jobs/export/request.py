"""What `export` asks of a worker."""

from dataclasses import dataclass

from persistor.downloads.stored_models import StoredModel
from persistor.exports.destination import Destination
from persistor.jobs.options import JobOptions
from persistor.results import Result


@dataclass(frozen=True)
class OnnxRequest:
    name: str
    stored: StoredModel
    destination: Destination
    options: JobOptions

    def perform(self) -> Result:
        from persistor.jobs.export.worker import export_onnx

        return export_onnx(self)


@dataclass(frozen=True)
class GraphRequest:
    name: str
    stored: StoredModel
    destination: Destination
    options: JobOptions
    layout: str
    is_prepared: bool
    """Whether to write the graph that a runtime gets, and not the stored one."""

    def perform(self) -> Result:
        from persistor.jobs.export.graphs import export_with_graph

        return export_with_graph(self)
