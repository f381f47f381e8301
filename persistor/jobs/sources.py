"""Finds and hashes the files that an entry is made from, without TensorFlow."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from persistor.errors import InputError, ModelError, PersistorError
from persistor.files import file_digest, refuse_missing
from persistor.manifest.recipe import Builder, Download, FileInput, FileRef, ImageInput, Recipe
from persistor.models.downloads import Cached, obtain

# A model's folder may also hold logs, or the goldens themselves.
_MODEL_FILE = re.compile(
    r"saved_model\.pb(txt)?|checkpoint|(config|metadata)\.json"
    r"|.*\.(meta|index|weights\.h5|data-\d+-of-\d+|ckpt(-\d+)?)"
)
_CHECKPOINT_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")
# Unity puts a .meta beside each.
_WHOLE_MODELS = (".pb", ".pbtxt", ".h5", ".hdf5", ".keras", ".py")


@dataclass(frozen=True)
class Sources:
    model_path: Path | None
    """None for a builder."""
    digests: Mapping[str, Mapping[str, str]]
    download: Cached | None = None


class SourceFinder:
    """For one run, in which each file is hashed once however many entries use it."""

    def __init__(self, fetch: bool) -> None:
        self._digest = functools.cache(file_digest)
        self._obtain = functools.cache(functools.partial(obtain, fetch=fetch))

    def find(self, recipe: Recipe) -> Sources:
        model, download = recipe.model, None
        if isinstance(model, Download):
            download = self._obtain(model)
            model = FileRef(download.path, download.path.name)
        main = model.code.file if isinstance(model, Builder) else model
        weights = [recipe.weights] if recipe.weights else []
        code = [code.file for code in recipe.custom_objects.values()]
        model_files = [part for file in (main, *weights, *code) for part in _model_files(file)]
        model_files += [part for file in recipe.depends for part in _all_files(file, ModelError)]
        input_files = [
            part for file in _input_files(recipe) for part in _all_files(file, InputError)
        ]
        digests = {"model": self._digests(model_files), "inputs": self._digests(input_files)}
        return Sources(None if isinstance(model, Builder) else model.path, digests, download)

    def _digests(self, files: list[FileRef]) -> dict[str, str]:
        digests: dict[str, str] = {}
        for file in dict.fromkeys(files):
            label = file.label
            while label in digests:  # Two absolute paths may end in one name.
                label += "'"
            digests[label] = self._digest(file.path)
        return dict(sorted(digests.items()))


def _input_files(recipe: Recipe) -> Iterator[FileRef]:
    for _, source in sorted((recipe.inputs or {}).items()):
        if isinstance(source, ImageInput):
            yield from source.files
        elif isinstance(source, FileInput):
            yield source.file


def _below(folder: FileRef, path: Path) -> FileRef:
    return FileRef(path, (Path(folder.label) / path.relative_to(folder.path)).as_posix())


def _all_files(source: FileRef, error: type[PersistorError]) -> list[FileRef]:
    refuse_missing(source.path, error)
    if not source.path.is_dir():
        return [source]
    found = (path for path in sorted(source.path.rglob("*")) if path.is_file())
    return [_below(source, path) for path in found if "__pycache__" not in path.parts]


def _model_files(source: FileRef) -> list[FileRef]:
    path = source.path
    if path.is_dir():
        files = []
        for child in (_below(source, child) for child in sorted(path.iterdir())):
            if child.path.name in ("variables", "assets"):
                files += _all_files(child, ModelError)
            elif child.path.name.isdigit() and child.path.is_dir():
                files += _model_files(child)
            elif _MODEL_FILE.fullmatch(child.path.name) and child.path.is_file():
                files.append(child)
        return files
    if path.name == "checkpoint" and path.is_file():
        return _model_files(FileRef(path.parent, Path(source.label).parent.as_posix()))
    prefix = _CHECKPOINT_PART.sub("", path.name)
    # A checkpoint from before TensorFlow 0.12 keeps its weights in a file named as the prefix.
    has_graph = path.with_name(f"{prefix}.meta").is_file() and path.suffix not in _WHOLE_MODELS
    if (prefix != path.name or not path.exists() or has_graph) and path.parent.is_dir():
        folder = FileRef(path.parent, Path(source.label).parent.as_posix())
        parts = [p for p in sorted(path.parent.iterdir()) if _CHECKPOINT_PART.search(p.name)]
        own = [p for p in parts if _CHECKPOINT_PART.sub("", p.name) == prefix]
        if own and not any(part.suffix == ".meta" for part in own):
            own += [
                part for part in parts if part.suffix == ".meta"
            ]  # Another step's graph serves.
        if own and (old_style := path.with_name(prefix)).is_file():
            own.append(old_style)
        if own:
            return [_below(folder, part) for part in own]
    return _all_files(source, ModelError)
