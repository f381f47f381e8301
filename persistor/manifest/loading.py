"""Reads a whole manifest."""

from pathlib import Path

from persistor.errors import ManifestError
from persistor.files import shown
from persistor.manifest.document import MAX_BYTES, Node, manifest_text, parse_document
from persistor.manifest.entries import Defaults, read_defaults, read_entry
from persistor.manifest.matrix import MAX_ENTRIES, count_entries, expand
from persistor.manifest.names import refuse_clashes
from persistor.manifest.recipe import Recipe
from persistor.manifest.values import Fields


def load_manifest(path: Path) -> list[Recipe]:
    return parse_manifest(read_manifest_text(path), path)


def read_manifest_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return manifest_text(file.read(MAX_BYTES + 1), shown(path))
    except OSError as error:
        raise ManifestError(
            f"cannot read the manifest {shown(path)}: {error.strerror}. "
            "Name it with -m, or start one with `persistor add MODEL`."
        ) from error


def parse_manifest(text: str, path: Path) -> list[Recipe]:
    root = parse_document(text, shown(path))
    if root.is_null():
        raise root.fault("the manifest is empty. List entries under `models:`.")
    fields = Fields(root, "the manifest", ("defaults", "models"))
    defaults = fields.get("defaults", read_defaults) or Defaults()
    entries = entry_nodes(root)
    total = 0
    for entry in entries:
        total += count_entries(entry)
        if total > MAX_ENTRIES:
            raise entry.fault(
                f"this brings the manifest to {total:,} entries, and the limit is "
                f"{MAX_ENTRIES:,}. Shrink the matrix, or split the manifest."
            )
    base = path.absolute().parent
    recipes = [
        read_entry(node, chosen, defaults, base)
        for entry in entries
        for node, chosen in expand(entry)
    ]
    refuse_clashes(recipes)
    return recipes


def entry_nodes(root: Node) -> tuple[Node, ...]:
    if "models" not in root.content:
        raise root.fault("the manifest has no `models:`. List the entries under that key.")
    models = root.content["models"][1]
    if models.is_null():
        return ()
    if not isinstance(models.content, tuple):
        raise models.fault("models must be a list: start each entry with `- name:`.")
    return models.content
