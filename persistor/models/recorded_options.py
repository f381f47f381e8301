"""How a fixture's downloaded model was opened, so that a replay opens it in the same way."""

from pathlib import Path

from persistor.errors import ModelError
from persistor.files import file_digest
from persistor.fixtures.record import Record
from persistor.models.protocol import OpenOptions
from persistor.user_code import load_object


def recorded_options(folder: Path, record: Record | None, trust: bool) -> OpenOptions:
    if record is None or record.provenance.recipe is None:
        return OpenOptions(trust=trust)
    entry, digests = record.provenance.recipe, record.provenance.sources.get("model", {})

    def local_file(label: str) -> Path:
        """A label is relative to the manifest, which lies above the fixture, or where we are."""
        for base in (*folder.absolute().parents, Path.cwd()):
            if (base / label).is_file() and file_digest(base / label) == digests.get(label):
                return base / label
        raise ModelError(
            f"the fixture was made with {label}, which is missing or has changed. Replay it from "
            "its manifest's folder, or use `persistor check`."
        )

    code = {key: spelt.rpartition(":") for key, spelt in entry.get("custom_objects", {}).items()}
    if code and not trust:
        raise ModelError("its model needs `custom_objects`, which run code. Pass --trust.")
    return OpenOptions(
        entry.get("signature"),
        tuple(entry["tags"]) if "tags" in entry else None,
        local_file(entry["weights"]) if "weights" in entry else None,
        {key: load_object(local_file(file), name) for key, (file, _, name) in code.items()},
        trust,
    )
