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
