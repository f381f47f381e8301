"""Finds and hashes the files that a golden is made from. It does not load TensorFlow.

A record stores a SHA-256 for each file, under the file's *label*, in one of four groups:

- `model` and `inputs` hold the files that the entry names.
- `reached` holds the files that those refer to, such as weight shards.
- `opened` holds the files and folder listings that the model's code read when it last ran.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from persistor.downloads.cache import CachedModel, obtain
from persistor.errors import InputError, ModelError, PersistorError, listed
from persistor.files import Stamp, check_exists, file_digest, file_stamp, shown
from persistor.manifest.spec import (
    AudioInput,
    Builder,
    Download,
    FileInput,
    FileRef,
    FixtureSpec,
    GeneratedGraph,
    ImageInput,
)

MODEL, INPUTS, REACHED, OPENED = "model", "inputs", "reached", "opened"
ABSENT = "absent"
"""The digest of a file that the code looked for and did not find."""

# Only these files are hashed in a model's folder, which may also contain logs or goldens.
_MODEL_FILE = re.compile(
    r"saved_model\.pb(txt)?|checkpoint|(config|metadata)\.json"
    r"|.*\.(meta|index|weights\.h5|data-\d+-of-\d+|ckpt(-\d+)?)"
)
_MODEL_FOLDERS = ("variables", "assets")
_CHECKPOINT_PART = re.compile(r"\.(meta|index|data-\d+-of-\d+)$")
# A .meta file beside a file with such an ending comes from Unity, not from a checkpoint.
_WHOLE_MODELS = (".pb", ".pbtxt", ".h5", ".hdf5", ".keras", ".py")
_MOST_TEXT_BYTES = 2**28
_UNLISTED = re.compile(r"(^|/)(\.|__pycache__|site-packages/)")

Digests = Mapping[str, Mapping[str, str]]
"""The digest of each file, by its group and its label."""


@dataclass(frozen=True)
class HashedFile:
    path: Path
    digest: str
    stamp: Stamp | None = None
    """None for a folder listing, and for a file that is absent."""

    def is_unchanged(self) -> bool:
        return self.stamp is None or _hash_file(self.path).digest == self.digest

    def has_text_of(self, digest: str) -> bool:
        """Returns whether `digest` is the hash of this file, with either LF or CRLF line ends."""
        if digest == self.digest or self.stamp is None:
            return digest == self.digest
        if self.path.stat().st_size > _MOST_TEXT_BYTES or b"\0" in (data := self.path.read_bytes()):
            return False
        unix = data.replace(b"\r\n", b"\n")
        texts = (unix, unix.replace(b"\n", b"\r\n"))
        return any(hashlib.sha256(text).hexdigest() == digest for text in texts)


@dataclass(frozen=True)
class Sources:
    """The files that one golden is made from, with their current hashes."""

    model_path: Path | None
    """None for a builder and for a generated graph."""
    files: Mapping[str, Mapping[str, HashedFile]]
    download: CachedModel | None = None
    run: str = field(default="", compare=False)
    """An ID for this run of the command, so that no worker reuses an earlier run's model."""

    @property
    def digests(self) -> Digests:
        return {
            group: {label: file.digest for label, file in files.items()}
            for group, files in self.files.items()
        }

    def with_group(self, group: str, files: Mapping[str, HashedFile]) -> "Sources":
        return replace(self, files={**self.files, group: files})

    def is_edited(self, label: str, then: Digests) -> bool:
        """Returns whether the file `label` differs from its hash in `then`, ignoring line ends."""
        digests = {group: files[label] for group, files in then.items() if label in files}
        now = [files[label] for files in self.files.values() if label in files]
        return not (digests and now and all(map(now[0].has_text_of, digests.values())))

    def check_unchanged(self) -> None:
        """Raises ModelError if any of these files has changed since it was hashed."""
        files = (file for group in self.files.values() for file in group.values())
        _check_none_changed(file.path for file in files if not file.is_unchanged())


class SourceFinder:
    """Finds the files that entries name. Use one finder for each run of a command."""

    def __init__(self, fetch: bool) -> None:
        self._run = uuid.uuid4().hex
        # The cases of an entry share these files.
        self._entry_files = functools.cache(_entry_files)
        self._obtain = functools.cache(functools.partial(obtain, fetch=fetch))

    def find(self, spec: FixtureSpec) -> Sources:
        model, download = spec.model, None
        if isinstance(model, GeneratedGraph):
            return Sources(None, {MODEL: {}, INPUTS: {}})
        if isinstance(model, Download):
            download = self._obtain(model)
            model = FileRef(download.path, download.path.name)
        main = model.code.file if isinstance(model, Builder) else model
        weights = [spec.weights] if spec.weights else []
        code = [code.file for code in spec.custom_objects.values()]
        named, reached = self._entry_files(main, (*weights, *code), tuple(spec.depends))
        files = {MODEL: _hash_all(named), INPUTS: _hash_inputs(spec)}
        if reached is not None:
            files[REACHED] = _hash_all(reached)
        path = None if isinstance(model, Builder) else model.path
        return Sources(path, files, download, self._run)

    def find_available(self, spec: FixtureSpec) -> Sources:
        """Like `find`, but skips the model's files or the input files if any of them is missing."""
        files: dict[str, Mapping[str, HashedFile]] = {}
        with contextlib.suppress(PersistorError, OSError):
            files |= self.find(replace(spec, inputs=None)).files
            del files[INPUTS]
        with contextlib.suppress(PersistorError, OSError):
            files[INPUTS] = _hash_inputs(spec)
        return Sources(None, files)


def runs_code(spec: FixtureSpec) -> bool:
    return isinstance(spec.model, Builder) or bool(spec.custom_objects) or spec.trust


def project_folder(spec: FixtureSpec) -> Path:
    """Returns the manifest's folder, or the working directory if `spec` has no manifest."""
    return (spec.manifest.path.parent if spec.manifest else Path()).resolve()


def hash_labels(labels: Iterable[str], project: Path, golden: Path) -> dict[str, HashedFile]:
    """Hashes the files or globs in `labels`, relative to `project`. Globs skip `golden`."""
    hashed = {}
    for label in sorted(labels):
        path = project / Path(label).expanduser() if label.startswith("~/") else project / label
        is_listing = "*" in label and not path.exists()
        hashed[label] = _hash_listing(path, golden) if is_listing else _hash_file(path)
    return hashed


def opened_labels(
    files: Mapping[Path, Stamp | None],
    folders: Iterable[Path],
    patterns: Iterable[Path],
    project: Path,
    named: Sources,
) -> set[str]:
    """Returns a label for each file that was read, each listed folder, and each glob.

    `files` gives each file's stamp when it was read. A listing's label is a glob, as in `data/*`.
    """
    _check_none_changed(path for path, stamp in files.items() if file_stamp(path) != stamp)
    model = [file.path.resolve() for file in named.files[MODEL].values()]
    paths = [path for path in files if path.resolve() not in model]
    for folder in folders:
        if folder.is_relative_to(project) and "/." in f"/{_label(folder / '*', project)}":
            continue  # It is hidden, like .git.
        # Reports and other files come and go beside the code, so only the kinds it read count.
        has_code = folder == project or any(f.parent == folder and f.suffix == ".py" for f in model)
        endings = {path.suffix for path in paths if path.parent == folder and has_code} - {".py"}
        paths += [folder / f"*{ending}" for ending in endings or [""]]
    return {_label(path, project) for path in (*paths, *patterns)}


def _label(path: Path, project: Path) -> str:
    """Returns a portable name for `path`: relative to `project` or to `~` where possible."""
    home = Path.home()
    shared = next((p for p in (project, *project.parents) if path.is_relative_to(p)), None)
    if path.is_relative_to(home) and shared != project and shared in (home, *home.parents):
        return f"~/{path.relative_to(home).as_posix()}"
    if shared is None or (shared == shared.parent and shared != project):
        return path.as_posix()
    return Path(os.path.relpath(path, project)).as_posix()


def _entry_files(
    main: FileRef, others: Sequence[FileRef], depends: Sequence[FileRef]
) -> tuple[list[FileRef], list[FileRef] | None]:
    """Returns the files that an entry names, and those that they refer or link to.

    The second list may be empty, so that a link that is added to a folder later shows.
    """
    named = [part for file in (main, *others) for part in _model_files(file)]
    reached = [_beside(file, path) for file in named for path in _referred_files(file.path)]
    folders = [folder for folder in depends if folder.path.is_dir()]
    parts = (_below(main, main.path / name) for name in _MODEL_FOLDERS)
    for folder in [*folders, *(part for part in parts if part.path.is_dir())]:
        reached += [_below(folder, path) for path in _linked_files(folder.path)]
    named += [part for file in depends for part in _all_files(file, ModelError)]
    paths = {file.path for file in named}
    reached = [file for file in reached if file.path not in paths]
    return named, reached if reached or folders else None


def _check_none_changed(changed: Iterable[Path]) -> None:
    if names := [shown(path) for path in changed]:
        raise ModelError(
            f"{listed(names, 3)} changed during the run, so nothing was stored. Rerun the command."
        )


def _hash_file(path: Path) -> HashedFile:
    return _hash_version(path, file_stamp(path))


@functools.lru_cache(maxsize=2**16)
def _hash_version(path: Path, stamp: Stamp | None) -> HashedFile:
    if stamp is None or path.is_dir():
        return HashedFile(path, ABSENT if stamp is None else "folder")
    return HashedFile(path, file_digest(path), stamp)


def _hash_listing(pattern: Path, golden: Path) -> HashedFile:
    start = next(folder for folder in pattern.parents if "*" not in str(folder))
    paths = sorted(start.glob(pattern.relative_to(start).as_posix().replace("[", "[[]")))
    if not start.is_relative_to(golden):
        paths = [path for path in paths if not path.is_relative_to(golden)]
    found = (path.relative_to(start).as_posix() for path in paths)
    names = [name for name in found if not _UNLISTED.search(name) or pattern.name.startswith(".")]
    return HashedFile(pattern, hashlib.sha256(os.fsencode("\n".join(names))).hexdigest())


def _hash_inputs(spec: FixtureSpec) -> dict[str, HashedFile]:
    files: list[FileRef] = []
    for _, rule in sorted((spec.inputs or {}).items()):
        if isinstance(rule, ImageInput | AudioInput):
            files += rule.files
        elif isinstance(rule, FileInput):
            files.append(rule.file)
    return _hash_all([part for file in files for part in _all_files(file, InputError)])


def _hash_all(files: Sequence[FileRef]) -> dict[str, HashedFile]:
    hashed: dict[str, HashedFile] = {}
    for file in dict.fromkeys(files):
        label = file.label
        while label in hashed:  # Two absolute paths may end in the same name.
            label += "'"
        hashed[label] = _hash_file(file.path)
    return dict(sorted(hashed.items()))


def _parent(file: FileRef) -> FileRef:
    return FileRef(file.path.parent, Path(file.label).parent.as_posix())


def _below(folder: FileRef, path: Path) -> FileRef:
    return FileRef(path, (Path(folder.label) / path.relative_to(folder.path)).as_posix())


def _beside(file: FileRef, path: Path) -> FileRef:
    is_near = path.is_relative_to(file.path.parent)
    return _below(_parent(file), path) if is_near else FileRef(path, path.name)


def _all_files(source: FileRef, error: type[PersistorError]) -> list[FileRef]:
    check_exists(source.path, error)
    if not source.path.is_dir():
        return [source]
    found = (path for path in sorted(source.path.rglob("*")) if path.is_file())
    return [_below(source, path) for path in found if "__pycache__" not in path.parts]


def _model_files(source: FileRef) -> list[FileRef]:
    """Returns the files of a model, which may be one file, a folder or a checkpoint's prefix."""
    path = source.path
    if path.name == "checkpoint" and path.is_file():
        return _model_files(_parent(source))
    if not path.is_dir():
        parts = [_below(_parent(source), part) for part in _checkpoint_files(path)]
        return parts or _all_files(source, ModelError)
    files = []
    for child in (_below(source, child) for child in sorted(path.iterdir())):
        if child.path.name in _MODEL_FOLDERS:
            files += _all_files(child, ModelError)
        elif child.path.name.isdigit() and child.path.is_dir():
            files += _model_files(child)
        elif _MODEL_FILE.fullmatch(child.path.name) and child.path.is_file():
            files.append(child)
    return files


def _checkpoint_files(path: Path) -> list[Path]:
    prefix = _CHECKPOINT_PART.sub("", path.name)
    has_graph = path.with_name(f"{prefix}.meta").is_file() and path.suffix not in _WHOLE_MODELS
    if (prefix == path.name and path.exists() and not has_graph) or not path.parent.is_dir():
        return []
    parts = [p for p in sorted(path.parent.iterdir()) if _CHECKPOINT_PART.search(p.name)]
    own = [part for part in parts if _CHECKPOINT_PART.sub("", part.name) == prefix]
    if own and not any(part.suffix == ".meta" for part in own):
        own += [part for part in parts if part.suffix == ".meta"]  # Another step's graph is used.
    # A checkpoint from before TensorFlow 0.12 keeps its weights in a file named like the prefix.
    if own and (weights := path.with_name(prefix)).is_file():
        own.append(weights)
    return own


def _referred_files(file: Path) -> list[Path]:
    """Returns the shards that a Keras weight map lists, or the vocabularies of a checkpoint."""
    if file.name == "config.json" and (shards := file.with_name("model.weights.json")).is_file():
        return [shards, *_referred_files(shards)]
    if file.name.endswith(".weights.json"):
        # If the map is invalid, opening the model will say so.
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            items = json.loads(file.read_bytes())["weight_map"].values()
            names = {name for item in items for name in ([item] if isinstance(item, str) else item)}
            return [path for name in sorted(names) if (path := file.parent / name).is_file()]
    if file.suffix == ".meta" and b"FromTextFile" in (graph := file.read_bytes()):
        beside = sorted([*file.parent.glob("*"), *file.parent.glob("assets/*")])
        return [path for path in beside if path.is_file() and os.fsencode(path.name) in graph]
    return []


def _linked_files(folder: Path) -> Iterator[Path]:
    """Yields the files that `rglob` misses, because they are behind a link to another folder."""
    direct, seen = set(folder.rglob("*")), set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        is_new = os.path.realpath(parent) not in seen
        seen.add(os.path.realpath(parent))
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"}) if is_new else []
        paths = (Path(parent, name) for name in sorted(names) if is_new)
        yield from (path for path in paths if path not in direct and path.is_file())
