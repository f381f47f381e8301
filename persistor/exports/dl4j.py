"""A fixture as text with a graph of its own, which is all that Deeplearning4j's tests read."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from persistor.fixtures.fixture import Fixture
from persistor.fixtures.folders import files_in
from persistor.fixtures.ownership import BLANK_SEAL
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import Store

_SEAL_FILE = "exported.txt"
_KEYS_OF_OTHER_FORMS = ("case", "storage")
LAYOUT = re.compile(
    r"exported\.txt|frozen_model\.pb|tf_model\.txt|fixture\.json|dtypes"
    r"|.+\.(placeholder|prediction|prediction_inbw)\.(csv|shape|npy|json)"
)


def dl4j_files(fixture: Fixture, provenance: Provenance) -> dict[str, bytes]:
    """The files by path."""
    if provenance.recipe is not None:
        recipe = {k: v for k, v in provenance.recipe.items() if k not in _KEYS_OF_OTHER_FORMS}
        provenance = replace(provenance, recipe=recipe)
    with tempfile.TemporaryDirectory(prefix="persistor-") as scratch:
        folder = Store(Path(scratch, "store"), is_synced=False).put("test", fixture, provenance)
        files = {file: (folder / file).read_bytes() for file in files_in(folder)}
    return files | {_SEAL_FILE: BLANK_SEAL + b"\n"}
