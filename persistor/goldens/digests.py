"""Finds and hashes the files that an entry is made from, without TensorFlow."""

import contextlib
import functools
import hashlib
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from persistor.downloads.cache import Cached, obtain
from persistor.errors import InputError, ModelError, PersistorError, listed
from persistor.files import Stamp, file_digest, file_stamp, refuse_missing, shown
from persistor.goldens.reached import linked_files, reached_from
from persistor.manifest.recipe import (
    AudioInput,
    Builder,
    Download,
    FileInput,
    FileRef,
    ImageInput,
    ReadyMade,
    Recipe,
    SuiteSelection,
)

# A model's folder may also hold logs, or the goldens themselves.
_MODEL_FILE = re.compile(
    r"saved_model\.pb(txt)?|checkpoint|(config|metadata)\.json"
    r"|.*\.(meta|index|weights\.h5|data-\d+-of-\d+|ckpt(-\d+)?)"
)
_MODEL_FOLDERS = ("variables", "assets")
_CHECKPOINT_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")
# Unity puts a .meta beside each.
_WHOLE_MODELS = (".pb", ".pbtxt", ".h5", ".hdf5", ".keras", ".py")
REACHED = "reached"
_MOST_TEXT_BYTES = 2**28

Digests = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class HashedFile:
    path: Path
    digest: str
    stamp: Stamp | None

    def is_as_hashed(self) -> bool:
        now = file_stamp(self.path)
        return now == self.stamp or (now is not None and file_digest(self.path) == self.digest)

    def had_digest(self, digest: str | None) -> bool:
        """Whether that is the digest of this file, or of its text with other line ends."""
        if digest is None or digest == self.digest:
            return digest is not None
        if self.path.stat().st_size > _MOST_TEXT_BYTES or b"\0" in (data := self.path.read_bytes()):
            return False
        unix = data.replace(b"\r\n", b"\n")
        spellings = (unix, unix.replace(b"\n", b"\r\n"))
        return any(hashlib.sha256(text).hexdigest() == digest for text in spellings)


@dataclass(frozen=True)
class Sources:
    model_path: Path | None
    """None for a builder, and for a case of the suite."""
    files: Mapping[str, Mapping[str, HashedFile]]
    """By label, under `model`, `inputs` and, for those that the model's lead to, `reached`."""
    download: Cached | None = None
    run: str = field(default="", compare=False)
    """Tells one run from the next, since a cluster's worker may hold a model from the last."""

    @property
    def digests(self) -> Digests:
        return {
            group: {label: file.digest for label, file in files.items()}
            for group, files in self.files.items()
        }

    def changed_files(self, then: Digests) -> dict[str, set[str]]:
        """The labels of the `model`'s and the `inputs`' files that differ beyond line ends."""
        changed = {}
        for group in ("model", "inputs", REACHED):
            old, new = then.get(group, {}), self.files.get(group, {})
            changed[group] = {
                label
                for label in {*old, *new}
                if label not in new or not new[label].had_digest(old.get(label))
            }
        reached = changed.pop(REACHED) if REACHED in then else set()
        return {"model": changed["model"] | reached, "inputs": changed["inputs"]}

    def refuse_replaced(self) -> None:
        """Refuses values that may not come from the files as they were hashed."""
        files = (file for group in self.files.values() for file in group.values())
        if replaced := [shown(file.path) for file in files if not file.is_as_hashed()]:
            raise ModelError(
                f"{listed(replaced, 3)} changed during the run, so nothing was stored. Run again."
            )


class SourceFinder:
    """For one run, in which each file is hashed once however many entries use it."""

    def __init__(self, fetch: bool) -> None:
        self._run = uuid.uuid4().hex
        self._hashed = functools.cache(_hashed)
        self._reached = functools.cache(lambda path, _stamp: reached_from(path))
        self._obtain = functools.cache(functools.partial(obtain, fetch=fetch))

    def find(self, recipe: Recipe) -> Sources:
        if recipe.has_cases:
            raise InputError(recipe.fault or "the entry has cases, which are taken one by one.")
        model, download = recipe.model, None
        if isinstance(model, ReadyMade | SuiteSelection):
            return Sources(None, {"model": {}, "inputs": {}})
        if isinstance(model, Download):
            download = self._obtain(model)
            model = FileRef(download.path, download.path.name)
        main = model.code.file if isinstance(model, Builder) else model
        weights = [recipe.weights] if recipe.weights else []
        code = [code.file for code in recipe.custom_objects.values()]
        model_files = [part for file in (main, *weights, *code) for part in _model_files(file)]
        reached = [
            _beside(file, path)
            for file in model_files
            for path in self._reached(file.path, file_stamp(file.path))
        ]
        folders = [folder for folder in recipe.depends if folder.path.is_dir()]
        parts = (_below(main, main.path / name) for name in _MODEL_FOLDERS)
        for folder in [*folders, *(part for part in parts if part.path.is_dir())]:
            reached += [_below(folder, path) for path in linked_files(folder.path)]
        model_files += [part for file in recipe.depends for part in _all_files(file, ModelError)]
        files = {"model": self._by_label(model_files), "inputs": self._inputs(recipe)}
        named = {file.path for file in model_files}
        reached = [file for file in reached if file.path not in named]
        if reached or folders:  # Even if empty, so that a link that is added later shows.
            files[REACHED] = self._by_label(reached)
        path = None if isinstance(model, Builder) else model.path
        return Sources(path, files, download, self._run)

    def digests_at_hand(self, recipe: Recipe) -> Digests:
        """Where `find` fails: the model's or the inputs', if all of those are on this machine."""
        found: dict[str, Mapping[str, str]] = {}
        with contextlib.suppress(PersistorError, OSError):
            found |= self.find(replace(recipe, inputs=None)).digests
            del found["inputs"]
        with contextlib.suppress(PersistorError, OSError):
            found["inputs"] = {label: file.digest for label, file in self._inputs(recipe).items()}
        return found

    def _inputs(self, recipe: Recipe) -> dict[str, HashedFile]:
        files = _input_files(recipe)
        return self._by_label([part for file in files for part in _all_files(file, InputError)])

    def _by_label(self, files: list[FileRef]) -> dict[str, HashedFile]:
        hashed: dict[str, HashedFile] = {}
        for file in dict.fromkeys(files):
            label = file.label
            while label in hashed:  # Two absolute paths may end in one name.
                label += "'"
            hashed[label] = self._hashed(file.path, file_stamp(file.path))
        return dict(sorted(hashed.items()))


def _hashed(path: Path, stamp: Stamp | None) -> HashedFile:
    return HashedFile(path, file_digest(path), stamp)


def _beside(file: FileRef, path: Path) -> FileRef:
    if not path.is_relative_to(file.path.parent):
        return FileRef(path, path.name)
    return _below(FileRef(file.path.parent, Path(file.label).parent.as_posix()), path)


def _input_files(recipe: Recipe) -> Iterator[FileRef]:
    for _, source in sorted((recipe.inputs or {}).items()):
        if isinstance(source, ImageInput | AudioInput):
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
            if child.path.name in _MODEL_FOLDERS:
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
