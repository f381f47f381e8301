"""Decides whether a stored golden is up to date, and which manifest it belongs to.

It only reads and hashes files, and does not load TensorFlow.
"""

import contextlib
import functools
import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from persistor.downloads.cache import NotDownloadedError
from persistor.errors import FixtureError, PersistorError, describe
from persistor.files import shown
from persistor.fixtures.causes import Damaged
from persistor.fixtures.layout import DOWNLOAD_FILE, find_fixtures
from persistor.fixtures.ownership import OverwriteError, owner_of
from persistor.fixtures.record import DamagedRecordError, Owner, Provenance, Record, read_record
from persistor.fixtures.store import Store
from persistor.fixtures.stored import read_verified
from persistor.goldens.causes import Changes, Freshness, MayBeStale, Stale
from persistor.goldens.diff import source_changes
from persistor.goldens.sources import (
    ABSENT,
    MODEL,
    OPENED,
    REACHED,
    SourceFinder,
    Sources,
    hash_labels,
    project_folder,
    runs_code,
)
from persistor.manifest.loading import Manifest, read_manifest, read_manifest_text
from persistor.manifest.spec import (
    Download,
    FixtureSpec,
    GeneratedGraph,
    ImageInput,
    upgraded_description,
)
from persistor.results import Cause, Raised, Result, ResultKey, Status

_EARLIER_RELEASE = Owner("generate")
_FILE_READING_OPS = (b"ReadFile", b"FromTextFile")


@dataclass(frozen=True)
class Assessment:
    """Whether one stored golden is up to date, and what has changed if it is not."""

    freshness: Freshness
    sources: Sources
    """The current files that the manifest entry or the golden's fixture.json refers to."""
    record: Record | None = None
    changes: Changes = field(default_factory=Changes)

    @property
    def earlier(self) -> Provenance | None:
        """How the golden was made, unless it is stale. A new run keeps its default ranges."""
        is_usable = self.freshness is not Freshness.STALE
        return self.record.provenance if self.record and is_usable else None

    def stored_record(self, folder: Path) -> Record:
        """Returns the record, or raises a FixtureError that says why there is none."""
        if self.record:
            return self.record
        if self.freshness is Freshness.MISSING:
            problem = f"the golden is missing from {shown(folder)}. Run `persistor generate`."
        elif self.freshness is Freshness.FOREIGN:
            problem = (
                f"{shown(folder)} has no fixture.json that persistor wrote. Test that folder with "
                "`persistor replay`, or replace it with `persistor generate --overwrite`."
            )
        else:
            problem = f"{self.changes.record_error} Restore the file, or run `persistor generate`."
        raise FixtureError(problem)


def assess(spec: FixtureSpec, sources: Sources, store: Store) -> Assessment:
    """Compares the stored golden with the spec, and with the files that `SourceFinder` found."""
    folder = store.folder(spec.name)
    try:
        record, damage = read_verified(folder)
    except DamagedRecordError as error:
        return Assessment(Freshness.STALE, sources, changes=Changes(record_error=str(error)))
    if record is None:
        return Assessment(Freshness.FOREIGN if owner_of(folder) else Freshness.MISSING, sources)
    sources = _with_recorded_files(spec, sources, record.provenance, store)
    changes = source_changes(record.provenance, Provenance(spec.describe(), sources.digests))
    tolerance_for = spec.tolerances(record.provenance.output_names)
    # The tolerance of a tensor behind an output follows from that output's tolerance.
    tensors = [tensor for tensor in record.tensors if tensor.name not in record.provenance.behind]
    pairs = [(t.tolerance, tolerance_for(t.name)) for t in tensors if t.tolerance]
    changed = [(then, now) for then, now in pairs if then != now]
    # Under `compare: shape`, the values were never tested for randomness.
    if any(then.reads_values != now.reads_values for then, now in changed):
        changes = replace(changes, entry_keys=(*changes.entry_keys, "compare"))
    if not changes.is_stale and _has_erased_drawing(spec, record):
        changes = replace(changes, entry_keys=("inputs",))
    if damage or changes.is_stale:
        return Assessment(Freshness.STALE, sources, record, replace(changes, damage=tuple(damage)))
    if _needs_one_run(spec, sources, record):
        return Assessment(Freshness.UNVERIFIED, sources, record)
    if record.provenance.ranges is None and not isinstance(spec.model, GeneratedGraph):
        return Assessment(Freshness.EARLIER_RELEASE, sources, record)
    return Assessment(Freshness.OTHER_TOLERANCE if changed else Freshness.CURRENT, sources, record)


def _with_recorded_files(
    spec: FixtureSpec, sources: Sources, then: Provenance, store: Store
) -> Sources:
    """Returns `sources` with current hashes added for the files that only `then` lists."""
    if OPENED in then.sources:
        opened = hash_labels(then.sources[OPENED], project_folder(spec), store.root.resolve())
        sources = sources.with_group(OPENED, opened)
    if REACHED in then.sources and MODEL in sources.files:
        # An earlier release kept a builder's imported modules in this group.
        found = sources.files.get(REACHED, {})
        modules = [f for f in then.sources[REACHED] if f.endswith(".py") and f not in found]
        hashed = hash_labels(modules, project_folder(spec), store.root)
        sources = sources.with_group(REACHED, {**found, **hashed})
    files = sources.files.get(MODEL, {})
    if isinstance(spec.model, Download) and len(files) == len(then.sources.get(MODEL, {})) == 1:
        # The name of a downloaded file comes from the cache, so only its content counts.
        [label], [file] = then.sources[MODEL], files.values()
        sources = sources.with_group(MODEL, {label: file})
    return sources


def _has_erased_drawing(spec: FixtureSpec, record: Record) -> bool:
    """Returns whether an old release erased an input image by dropping its alpha channel."""
    if record.owner != _EARLIER_RELEASE or not record.provenance.preprocessing:
        return False
    from persistor.inputs.pictures import needs_background  # Pillow is slow to import.

    rules = [rule for rule in (spec.inputs or {}).values() if isinstance(rule, ImageInput)]
    return any(needs_background(file.path) for rule in rules for file in rule.files)


def _needs_one_run(spec: FixtureSpec, sources: Sources, record: Record) -> bool:
    """Returns whether `record` is from an old release, and updating it needs a model run."""
    then = record.provenance
    if runs_code(spec) and OPENED not in then.sources:
        return True
    if REACHED in sources.files and REACHED not in then.sources:
        return True
    if record.owner != _EARLIER_RELEASE:
        return False
    if DOWNLOAD_FILE in record.files:  # It holds the URL too, so the graph must take its place.
        return has_private_text(then)
    path = sources.model_path
    return bool(path and path.suffix in (".pb", ".pbtxt") and _has_file_reading_op(path))


def has_private_text(provenance: Provenance) -> bool:
    """Returns whether an earlier release stored a possible secret in the recipe."""
    return upgraded_description(provenance.recipe or {}) != (provenance.recipe or {})


def _has_file_reading_op(graph: Path) -> bool:
    if not graph.is_file():
        return False
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(data.find(op) >= 0 for op in _FILE_READING_OPS)


def could_not_start(spec: FixtureSpec, error: PersistorError | OSError) -> Result:
    """Returns an error result for `spec`, or a skip if its model is only not downloaded."""
    key = ResultKey(spec.name)
    if isinstance(error, NotDownloadedError):
        return key.result(Status.SKIPPED, Raised.of(error))
    return key.error(error, spec.place())


@dataclass(frozen=True)
class TargetGolden:
    record: Record
    problem: Cause | None
    """Why the golden must not be used, such as being stale or damaged. None if it is usable."""
    warnings: tuple[Cause, ...] = ()
    is_unverified: bool = False
    """True if fixture.json cannot show staleness. The original model must then be checked."""


def golden_for_target(spec: FixtureSpec, finder: SourceFinder, store: Store) -> TargetGolden:
    """Checks a stored golden, even without its model. Raises FixtureError if it has no record."""
    warnings: tuple[Cause, ...] = ()
    try:
        sources = finder.find(spec)
    except (PersistorError, OSError) as error:
        sources, warnings = finder.find_available(spec), (MayBeStale(describe(error)),)
    found = assess(spec, sources, store)
    record, changes = found.stored_record(store.folder(spec.name)), found.changes
    if changes.damage:
        return TargetGolden(record, Damaged(changes.damage, "the golden"))
    if MODEL not in sources.files:  # Then the files that it opens are likely to be missing too.
        opened = found.sources.digests.get(OPENED, {})
        edited = tuple(label for label in changes.model_files if opened.get(label) != ABSENT)
        changes = replace(changes, model_files=tuple(f for f in edited if "*" not in f))
    is_unverified = found.freshness is Freshness.UNVERIFIED and not warnings
    return TargetGolden(
        record, Stale(changes) if changes.is_stale else None, warnings, is_unverified
    )


class SharedFolder:
    """Keeps one manifest from changing the goldens of another manifest in the same folder.

    A record names its manifest, and `Store` lets only that manifest write. But a record of an
    earlier release names none, a manifest may be renamed, and an entry may move to another
    manifest. To allow writes in those cases, this class looks at the manifests near the folder.
    """

    def __init__(self, path: Path, manifest: Manifest, store: Store) -> None:
        self._path, self._manifest, self._store = path.resolve(), manifest, store
        self._entries_of = functools.cache(_entries_of)

    def store_for(self, spec: FixtureSpec, found: Assessment) -> Store:
        """Returns the store for writing `spec`. Raises if another manifest owns the golden."""
        store, record = self._store, found.record
        if store.overwrite or record is None or record.owner == store.owner:
            return store
        other = self._other_that_lists(spec.name)
        if record.owner != _EARLIER_RELEASE:
            return replace(store, overwrite=not other and self._took_over_from(record.owner, spec))
        # If the entry and its tolerances are the same, both manifests want the same golden.
        differs = found.changes.entry_keys or _has_other_bounds(spec, record)
        if other and (differs or (found.changes.is_stale and other.parent != self._path.parent)):
            raise OverwriteError(
                f"{shown(other)} also has an entry '{spec.name}', and the stored golden may be "
                "from that manifest. Rename one entry, or pass --overwrite to replace the golden."
            )
        return store

    def unlisted(self, below: Path) -> Iterator[str]:
        """Yields the goldens under `below` that no manifest seems to list. See `may_prune`."""
        names = set(self._manifest.names)
        # A mistyped glob, or a disk that is not mounted, must not cost an entry all its cases.
        unknown = {entry.name for entry in self._manifest.failed}
        for folder in find_fixtures(below):
            name = folder.relative_to(self._store.root).as_posix()
            if name in names or name.rpartition("/")[0] in unknown:
                continue
            record = _readable_record(folder)
            # A copy under another name belongs to the user who made it.
            if record is None or (record.provenance.recipe or {}).get("name") != name:
                continue
            owner = record.owner
            is_own = owner == self._store.owner
            is_orphan = owner.command == "generate" and self._find(owner) in (None, self._path)
            if (is_own or is_orphan) and not self._other_that_lists(name):
                yield name

    def may_prune(self, name: str) -> bool:
        """Returns whether the unlisted golden `name` is surely this manifest's to remove."""
        return self._store.overwrite or owner_of(self._store.root / name) == self._store.owner

    def _took_over_from(self, owner: Owner, spec: FixtureSpec) -> bool:
        """Returns whether `spec` moved here from the manifest `owner`, or `owner` was renamed."""
        if (path := self._find(owner)) is None:
            return owner in self._earlier_owners
        return path == self._path or not self._lists(path, spec.name)

    def _find(self, owner: Owner) -> Path | None:
        """Returns the manifest that `manifest_owner` named `owner`, if that file still exists."""
        name, root = owner.manifest or "", self._store.root.resolve()
        folders = [root] if name.startswith("./") else [root.parent, self._path.parent.parent]
        return next((path.resolve() for f in folders if (path := f / name).is_file()), None)

    @functools.cached_property
    def _earlier_owners(self) -> set[Owner]:
        """The manifests recorded in goldens whose name and model match an entry in `_manifest`."""
        owners = set()
        for spec in self._manifest.specs:
            record = _readable_record(self._store.root / spec.name)
            if record and record.owner.manifest:
                stored = upgraded_description(record.provenance.recipe or {}).get("model")
                if _without_folders(stored) == _without_folders(spec.describe()["model"]):
                    owners.add(record.owner)
        return owners

    def _other_that_lists(self, name: str) -> Path | None:
        return next((path for path in self._others if self._lists(path, name)), None)

    @functools.cached_property
    def _others(self) -> list[Path]:
        """The other manifests beside this one, beside the goldens, or a few folders below them."""
        above = self._store.root.resolve().parent
        paths = [*self._path.parent.glob("*.y*ml"), *above.glob("*.y*ml")]
        own = self._path.relative_to(above).parts[:-1] if above in self._path.parents else ()
        for depth in {1, len(own) or 1}:
            below = above.glob("*/" * depth + "*.y*ml")
            paths += [path for path in below if not (path.parent / "golden").is_dir()]
        return sorted({path.resolve() for path in paths} - {self._path})

    def _lists(self, path: Path, name: str) -> bool:
        entries = self._entries_of(path)
        return any(part in entries for part in (name, *map(str, PurePosixPath(name).parents)))


def _has_other_bounds(spec: FixtureSpec, record: Record) -> bool:
    """Returns whether the entry's tolerances differ from those that an earlier release stored."""
    tolerance_for = spec.tolerances(record.provenance.output_names)
    pairs = ((t.tolerance, tolerance_for(t.name)) for t in record.tensors if t.tolerance)
    # That release wrote its default rtol and atol into the record.
    return any(
        then != replace(now, rtol=now.fixed_bounds()[0], atol=now.fixed_bounds()[1])
        for then, now in pairs
    )


def _entries_of(path: Path) -> set[str]:
    try:
        return set(read_manifest(path).names)
    except (PersistorError, OSError):
        # It may be a manifest with a typo, whose goldens must stay too.
        with contextlib.suppress(PersistorError):
            if re.search(r"\bmodels:", text := read_manifest_text(path)):
                return set(re.findall(r"\bname: *['\"]?([\w.-]+)", text))
    return set()


def _without_folders(model: object) -> object:
    """Returns a model's file name, which stays the same when its manifest moves."""
    path = model.get("builder", model) if isinstance(model, dict) else model
    return Path(path).name if isinstance(path, str) else path


def _readable_record(folder: Path) -> Record | None:
    try:
        return read_record(folder)
    except FixtureError:
        return None
