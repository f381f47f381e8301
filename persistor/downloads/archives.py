"""Takes one model out of a tar or zip archive, and never writes outside its own folder."""

import contextlib
import functools
import hashlib
import json
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from persistor.atomic import replacing
from persistor.errors import ModelError, did_you_mean, listed
from persistor.files import file_digest

MAX_ARCHIVE_BYTES = 32 * 2**30
MAX_MEMBERS = 100_000

_INDEX = "index.json"
# What lies beside saved_model.pb and may be, or hold, a .pb file that is no model.
_SAVED_MODEL_PARTS = (
    *("keras_metadata.pb", "tfhub_module.pb"),
    *("assets", "assets.extra", "debug", "variables"),
)
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


def is_archive(file: Path) -> bool:
    with contextlib.suppress(*_DAMAGE):
        return tarfile.is_tarfile(file) or (zipfile.is_zipfile(file) and file.suffix != ".keras")
    return True  # Unpacking will say what is wrong with it.


def is_keras_archive(file: Path) -> bool:
    """Whether it is a .keras file, whatever it is called."""
    with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(file) as zipped:
        return {"config.json", "metadata.json", "model.weights.h5"} <= set(zipped.namelist())
    return False


def unpack(archive: Path, member: str | None, into: Path) -> tuple[Path, str]:
    """The unpacked member and its name. Without a member it is the only graph or SavedModel."""
    folder = into / hashlib.sha256((member or "").encode()).hexdigest()[:16]
    if (name := _already_unpacked(folder)) is None:
        try:
            with _members(archive) as members, replacing(folder, into) as new:
                name = _tidy(member) if member else _only_model(archive, members)
                digests = {
                    m.name: _extract(m, new / "files") for m in _chosen(archive, members, name)
                }
                (new / _INDEX).write_text(json.dumps({"member": name, "files": digests}))
        except _DAMAGE as error:
            raise ModelError(
                f"{archive.name} is a truncated or damaged archive: {error}."
            ) from error
    return folder / "files" / name, name


def spelling_in_gzipped_tar(archive: Path, member: str) -> str | None:
    """A file's name as the archive has it, `./` included. None for any other kind of archive."""
    with contextlib.suppress(tarfile.ReadError), tarfile.open(archive, "r:gz") as tar:
        return next((i.name for i in tar if i.isfile() and _tidy(i.name) == member), None)
    return None


def _already_unpacked(folder: Path) -> str | None:
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        files = index["files"].items()
        is_whole = all(file_digest(folder / "files" / name) == digest for name, digest in files)
    except (OSError, ValueError, KeyError):
        return None
    return index["member"] if is_whole else None


@contextlib.contextmanager
def _members(archive: Path) -> Iterator[list[_Member]]:
    """The regular files. Links and devices are never unpacked."""
    with contextlib.ExitStack() as stack:
        members, total = [], 0
        for count, member in enumerate(_listing(archive, stack), 1):
            total += member.size if member else 0
            if total > MAX_ARCHIVE_BYTES or count > MAX_MEMBERS:
                raise ModelError(
                    f"{archive.name} unpacks to over {MAX_ARCHIVE_BYTES >> 30} GiB or "
                    f"{MAX_MEMBERS:,} files. Unpack the model yourself and name its path."
                )
            members += [member] if member else []
        yield members


def _listing(archive: Path, stack: contextlib.ExitStack) -> Iterator[_Member | None]:
    """Each entry as it is read, so that a limit stops the reading. None is not a regular file."""
    if tarfile.is_tarfile(archive):
        tar = stack.enter_context(tarfile.open(archive))  # noqa: SIM115
        for info in tar:
            opener = functools.partial(tar.extractfile, info)
            yield _Member(_tidy(info.name), info.size, opener) if info.isfile() else None
    else:
        zipped = stack.enter_context(zipfile.ZipFile(archive))
        for item in zipped.infolist():
            unzip = functools.partial(zipped.open, item)
            yield None if item.is_dir() else _Member(_tidy(item.filename), item.file_size, unzip)


def _tidy(name: str) -> str:
    return str(PurePosixPath(name.replace("\\", "/")))


def _only_model(archive: Path, members: list[_Member]) -> str:
    paths = [PurePosixPath(member.name) for member in members]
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
            f"{archive.name} holds {len(models)} .pb files. "
            f"Set `member` to one of: {listed(models or map(str, paths))}."
        )
    return models[0]


def _chosen(archive: Path, members: list[_Member], name: str) -> list[_Member]:
    """The file of that name, or all files in the folder or with the checkpoint prefix."""
    chosen = [member for member in members if member.name == name] or [
        member
        for member in members
        if name == "." or member.name.startswith((f"{name}/", f"{name}."))
    ]
    if not chosen:
        names = [member.name for member in members]
        hint = did_you_mean(name, names) or f" It holds: {listed(names)}."
        raise ModelError(f"{archive.name} has no file '{name}'.{hint}")
    # tarfile's `data` filter would not serve zip archives, and Python has it only from 3.11.4.
    for member in chosen:
        if member.name.startswith("/") or ":" in member.name[:2] or ".." in member.name.split("/"):
            raise ModelError(
                f"{archive.name}: the member '{member.name}' would land outside the cache. "
                "Do not use this archive."
            )
    return chosen


def _extract(member: _Member, into: Path) -> str:
    target = into / member.name
    target.parent.mkdir(parents=True, exist_ok=True)
    source = member.open()
    assert source is not None, "only regular files are listed"
    with source, target.open("wb") as file:
        shutil.copyfileobj(source, file)
    return file_digest(target)
