"""Unpacks one model from a tar or zip archive. It never writes outside the folder it is given."""

import contextlib
import hashlib
import json
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from persistor.atomic import replacing
from persistor.errors import ModelError, did_you_mean, listed
from persistor.files import file_digest

MAX_ARCHIVE_BYTES = 32 * 2**30
MAX_MEMBERS = 100_000

_INDEX = "index.json"
# These parts of a SavedModel may be, or may contain, a .pb file that is not a model.
_SAVED_MODEL_PARTS = (
    *("keras_metadata.pb", "tfhub_module.pb"),
    *("assets", "assets.extra", "debug", "variables"),
)
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)


_Opener = Callable[[], IO[bytes] | None]


def is_archive(file: Path) -> bool:
    with contextlib.suppress(*_ARCHIVE_ERRORS):
        return tarfile.is_tarfile(file) or (zipfile.is_zipfile(file) and file.suffix != ".keras")
    return True  # It is damaged, and `unpack` will report how.


def is_keras_archive(file: Path) -> bool:
    """Whether `file` is a zip archive in the .keras format, whatever its extension is."""
    with contextlib.suppress(*_ARCHIVE_ERRORS), zipfile.ZipFile(file) as zipped:
        return {"config.json", "metadata.json", "model.weights.h5"} <= set(zipped.namelist())
    return False


def unpack(archive: Path, member: str | None, into: Path) -> tuple[Path, str]:
    """Unpacks `member`, or else the archive's only model. Returns its path and its member name."""
    folder = into / hashlib.sha256((member or "").encode()).hexdigest()[:16]
    if (name := _already_unpacked(folder)) is None:
        try:
            with contextlib.ExitStack() as stack:
                files = _regular_files(archive, stack)
                name = _normalised(member) if member else _only_model(archive, files)
                new = stack.enter_context(replacing(folder, into))
                chosen = _select_members(archive, files, name)
                digests = {file: _extract(files[file], new / "files" / file) for file in chosen}
                (new / _INDEX).write_text(json.dumps({"member": name, "files": digests}))
        except _ARCHIVE_ERRORS as error:
            raise ModelError(
                f"{archive.name} is a truncated or damaged archive: {error}. Check its URL."
            ) from error
    return folder / "files" / name, name


def name_in_gzipped_tar(archive: Path, member: str) -> str | None:
    """Returns `member` as a .tar.gz names it, such as `./a.pb`. Returns None for other archives."""
    with contextlib.suppress(tarfile.ReadError), tarfile.open(archive, "r:gz") as tar:
        return next((i.name for i in tar if i.isfile() and _normalised(i.name) == member), None)
    return None


def _already_unpacked(folder: Path) -> str | None:
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        files = index["files"].items()
        is_whole = all(file_digest(folder / "files" / name) == digest for name, digest in files)
    except (OSError, ValueError, KeyError):
        return None
    return str(index["member"]) if is_whole else None


def _regular_files(archive: Path, stack: contextlib.ExitStack) -> dict[str, _Opener]:
    """Maps each file name in `archive` to a function that opens it. Skips links and devices."""
    files: dict[str, _Opener] = {}
    total = 0
    for count, (name, size, is_file, opener) in enumerate(_entries(archive, stack), 1):
        if is_file:
            files[_normalised(name)] = opener
            total += size
        if total > MAX_ARCHIVE_BYTES or count > MAX_MEMBERS:
            raise ModelError(
                f"{archive.name} unpacks to over {MAX_ARCHIVE_BYTES >> 30} GiB or "
                f"{MAX_MEMBERS:,} files. Unpack it yourself, and use the model's local path."
            )
    return files


def _entries(path: Path, stack: contextlib.ExitStack) -> Iterator[tuple[str, int, bool, _Opener]]:
    """Yields (name, size, whether it is a regular file, opener) for each member of an archive."""
    if tarfile.is_tarfile(path):
        for info in (tar := stack.enter_context(tarfile.open(path))):  # noqa: SIM115
            yield info.name, info.size, info.isfile(), partial(tar.extractfile, info)
    else:
        for item in (zipped := stack.enter_context(zipfile.ZipFile(path))).infolist():
            yield item.filename, item.file_size, not item.is_dir(), partial(zipped.open, item)


def _normalised(name: str) -> str:
    return str(PurePosixPath(name.replace("\\", "/")))


def _only_model(archive: Path, members: Collection[str]) -> str:
    paths = [PurePosixPath(member) for member in members]
    folders = {path.parent for path in paths if path.name == "saved_model.pb"}
    parts = {folder / part for folder in folders for part in _SAVED_MODEL_PARTS}
    graphs = [
        path
        for path in paths
        if path.suffix == ".pb"
        and path.name != "fingerprint.pb"
        and not path.name.startswith("._")
        and parts.isdisjoint([path, *path.parents])
    ]
    models = [str(path.parent if path.name == "saved_model.pb" else path) for path in graphs]
    if len(models) != 1:
        raise ModelError(
            f"{archive.name} holds {len(models)} .pb files, so the manifest must choose the model. "
            f"Set `member` to one of: {listed(models or map(str, paths))}."
        )
    return models[0]


def _select_members(archive: Path, members: Collection[str], name: str) -> list[str]:
    """Returns the file `name`, or else all the `members` that match `name/*` or `name.*`."""
    inside = [m for m in members if name == "." or m.startswith((f"{name}/", f"{name}."))]
    chosen = [name] if name in members else inside
    if not chosen:
        hint = did_you_mean(name, members) or f" It holds: {listed(members)}."
        raise ModelError(f"{archive.name} has no file '{name}'.{hint}")
    # tarfile's `data` filter does not cover zip archives, and needs Python 3.11.4.
    for member in chosen:
        if member.startswith("/") or ":" in member[:2] or ".." in member.split("/"):
            raise ModelError(
                f"{archive.name}: the member '{member}' would land outside the cache. "
                "Do not use this archive."
            )
    return chosen


def _extract(opener: _Opener, target: Path) -> str:
    target.parent.mkdir(parents=True, exist_ok=True)
    source = opener()
    assert source is not None, "only regular files are listed"
    with source, target.open("wb") as file:
        shutil.copyfileobj(source, file)
    return file_digest(target)
