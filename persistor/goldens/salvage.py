"""Reads as much as possible of a stored golden, which may be damaged."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from persistor.errors import FixtureError
from persistor.fixtures.encodings import encoding_for, join_runs
from persistor.fixtures.fixture import FixtureData, Run, arrays_of
from persistor.fixtures.layout import Role, stem_of
from persistor.fixtures.record import Provenance, Record
from persistor.fixtures.store import encode_tensor
from persistor.fixtures.stored import StoredFixture, StoredTensor
from persistor.goldens.diff import Golden


def salvage(folder: Path, record: Record | None, new: FixtureData, *, restores: bool) -> Golden:
    """With `restores`, a tensor of `new` replaces a damaged file if it has the recorded hash."""
    stored, trusted = StoredFixture(folder, record), record if restores else None
    runs: list[dict[Role, dict[str, np.ndarray]]] = [
        {role: {} for role in Role} for _ in range(record.runs if record else 1)
    ]
    unreadable = {}
    for tensor in _tensors(stored):
        role, fresh = tensor.role, arrays_of(new, tensor.role)
        name = next((name for name in tensor.names if name in fresh), tensor.names[0])
        first, later = fresh.get(name), [arrays_of(run, role).get(name) for run in new.later_runs]
        try:
            if first is None or not (trusted and _is_recorded(folder, trusted, tensor, first)):
                first = tensor.read(None if first is None else first.dtype)
            if not (trusted and _are_recorded(trusted, role, name, first, later)):
                read = stored.later_runs({role: {name: first}})
                later = [arrays_of(run, role).get(name) for run in read]
        except (FixtureError, OSError) as error:
            unreadable[name] = str(error)
            continue
        for run, values in zip(runs, [first, *later], strict=True):
            if values is not None:
                run[role][name] = values
    first_run, *later_runs = (Run(*run.values()) for run in runs)
    fixture = FixtureData(**vars(first_run), later_runs=later_runs)
    return Golden(fixture, record.provenance if record else Provenance(), unreadable=unreadable)


def _tensors(stored: StoredFixture) -> Iterator[StoredTensor]:
    with contextlib.suppress(FixtureError):  # The folder holds no tensors.
        yield from stored.tensors()


def _is_recorded(folder: Path, record: Record, tensor: StoredTensor, values: np.ndarray) -> bool:
    if tensor.dtype != values.dtype:
        return False
    stem = stem_of(tensor.path.relative_to(folder).as_posix())
    is_binary = "storage" in (record.provenance.recipe or {})
    return _have_digests(encode_tensor(stem, tensor.role, values, is_binary), record)


def _are_recorded(
    record: Record, role: Role, name: str, first: np.ndarray, later: Sequence[np.ndarray | None]
) -> bool:
    """Returns whether `later` are the values that `record` has for the runs after the first."""
    where = next((t.later for t in record.tensors if (t.role, t.name) == (role, name)), None)
    if not where or len(later) != record.runs - 1 or not (joined := join_runs(name, first, later)):
        return False
    [chunks] = encoding_for(joined[0], binary=True).encode(joined[0]).values()
    return _have_digests({where.file: chunks}, record)


def _have_digests(files: Mapping[str, Iterable[bytes]], record: Record) -> bool:
    for file, chunks in files.items():
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        if digest.hexdigest() != record.files.get(file):
            return False
    return True
