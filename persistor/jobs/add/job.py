"""Appends an entry for a model to the manifest, once it is known to run."""

import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from persistor.errors import UsageError
from persistor.files import shown
from persistor.fixtures.sizes import LARGE_FILE_BYTES
from persistor.goldens.digests import SourceFinder
from persistor.goldens.recipes import open_recipe
from persistor.jobs.add.guessing import working_keys
from persistor.jobs.add.rules import Entry
from persistor.manifest.editing import block, save_manifest, with_entry
from persistor.manifest.entries import name_problem
from persistor.manifest.loading import parse_entries, read_manifest_text

_NAMELESS = ("model", "frozen", "frozen_model", "frozen_inference_graph", "saved_model", "export")


def add_entry(manifest: Path, model: Path, name: str | None, options: Mapping[str, object]) -> str:
    """Appends the entry, and gives its text. `options` are further keys of the entry."""
    text = read_manifest_text(manifest) if manifest.exists() else ""
    keys = {
        key: relative_path(value, manifest) if isinstance(value, Path) else value
        for key, value in options.items()
        if value or (key == "tags" and value is not None)  # No tags at all name a graph too.
    }

    def recipes_with(entry: Entry) -> list:
        return parse_entries(with_entry(text, entry, shown(manifest)), manifest)

    if name and (fault := name_problem(name)):
        raise UsageError(f"--name '{name}' {fault}. Choose one like `vision/classifier`.")
    entry = {"name": name or uuid.uuid4().hex, "model": relative_path(model, manifest), **keys}
    manifest.parent.mkdir(parents=True, exist_ok=True)  # The model's path leads through it.
    *others, added = recipes_with(entry)
    recipe = added.shared
    entry["name"] = name or _free_name(model, others)
    sources = SourceFinder(fetch=False).find(recipe)
    if sum(file.path.stat().st_size for file in sources.files["model"].values()) > LARGE_FILE_BYTES:
        recipe = replace(recipe, store_graph=False)  # It may be too large to freeze.
    with open_recipe(recipe, sources) as opened:
        entry |= working_keys(opened, entry, manifest)
    recipes_with(entry)
    save_manifest(manifest, with_entry(text, entry, shown(manifest)))
    return "\n".join(block(entry))


def relative_path(path: Path, manifest: Path) -> str:
    return Path(os.path.relpath(path.absolute(), manifest.absolute().parent.resolve())).as_posix()


def _free_name(model: Path, others: Sequence) -> str:
    path = model.resolve()
    stem = path.name if path.is_dir() else path.stem
    stem = path.parent.name if stem in _NAMELESS and path.parent != Path.cwd() else stem
    stem = re.sub(r"[^\w.-]+", "_", stem).strip("._")[:100] or "model"
    taken = {recipe.name.casefold().partition("/")[0] for recipe in others}
    names = (f"{stem}_{number}" if number > 1 else stem for number in range(1, len(taken) + 2))
    return next(name for name in names if name.casefold() not in taken)
