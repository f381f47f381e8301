"""`persistor suite`: writes the selected cases of the op catalogue, and skips those up to date.

To decide that a case is up to date, its graph and inputs must be built and hashed. For the whole
suite, that takes several times longer than reading its files. So each run leaves an *index* in the
user's cache: the hash of every fixture.json that matches its case's spec. A later run of the same
code skips a case if its fixture.json has that hash, and its other files have the hashes that the
fixture.json lists. Every file is still read, and a missing index only costs time.
"""

import contextlib
import fnmatch
import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from persistor.downloads.cache import cache_folder
from persistor.errors import UsageError, listed
from persistor.files import shown, write_atomically
from persistor.fixtures.layout import RECORD_FILE
from persistor.fixtures.store import Store
from persistor.jobs import JobOptions
from persistor.jobs.generate import Generation, Permissions
from persistor.manifest.entries import SuiteEntry
from persistor.manifest.spec import FixtureSpec
from persistor.results import Result, Results, Status
from persistor.suite.catalogue import case_spec, find_case, known_ops, selected_cases
from persistor.suite.labels import Label, is_kernel_behaviour

_UP_TO_DATE = (Status.CREATED, Status.UPDATED, Status.UNCHANGED)


class _SuiteIndex(msgspec.Struct):
    code: str
    """The hash of the source files of the persistor that wrote the index."""
    records: dict[str, str | None]
    """Maps each case to the hash of its fixture.json, or to None if the case needs a full check."""


class _ListedFiles(msgspec.Struct):
    """The part of fixture.json that gives the hash of each of the fixture's other files."""

    files: dict[str, str]


class _StoredSpec(msgspec.Struct):
    """The parts of fixture.json that must match a case's spec."""

    recipe: dict[str, Any]
    tensors: list[dict[str, Any]]

    def matches(self, spec: FixtureSpec) -> bool:
        tolerance_for = spec.tolerances({})
        stored = {t["name"]: t["tolerance"] for t in self.tensors if t["tolerance"]}
        wanted = {name: tolerance_for(name).as_stored() for name in stored}
        # They are compared as JSON, in which a tuple and a list are the same.
        return self.recipe == spec.describe() and json.dumps(stored) == json.dumps(wanted)


class SuiteRun:
    """One run of `persistor suite -o`. `names` are the cases that `results` will report."""

    def __init__(
        self, entry: SuiteEntry, store: Store, options: JobOptions, permissions: Permissions
    ) -> None:
        self._entry, self._root, self._force = entry, store.root, permissions.force
        self.generation = Generation(store, options, permissions)
        self._index_file = cache_folder() / "suite" / f"{_sha256(repr(entry).encode())}.json"
        self._index = self._read_index()
        self.names = list(self._index.records)

    def results(self) -> Results:
        records, to_check = self._index.records, list[str]()
        for name, digest in records.items():
            if digest and not self._force and self._is_intact(name, digest):
                yield Result(name, Status.UNCHANGED)
            else:
                to_check.append(name)
        if not to_check:
            return
        specs: dict[str, FixtureSpec] = {}

        def spec_for(name: str) -> FixtureSpec:
            specs[name] = case_spec(find_case(name), self._entry)
            specs[name].describe()  # It keeps its digest, so the worker need not compute it again.
            return specs[name]

        # The specs are made one by one, so that the workers can start at once.
        with contextlib.closing(self.generation.run(map(spec_for, to_check))) as results:
            for result in results:
                records[result.name] = self._digest_to_index(specs.pop(result.name), result)
                yield result
        with contextlib.suppress(OSError):  # The cache may be read-only.
            write_atomically(self._index_file, msgspec.json.encode(self._index))

    def _read_index(self) -> _SuiteIndex:
        code = _code_digest()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            index = msgspec.json.decode(self._index_file.read_bytes(), type=_SuiteIndex)
            if index.code == code:
                return index
        return _SuiteIndex(code, dict.fromkeys(case.path for case in selected_cases(self._entry)))

    def _digest_to_index(self, spec: FixtureSpec, result: Result) -> str | None:
        """Returns the hash of a case's fixture.json, or None if the case needs a full check."""
        if result.status not in _UP_TO_DATE or result.warnings or result.repairs:
            return None
        with contextlib.suppress(OSError, KeyError, msgspec.DecodeError):
            # Another program may have replaced the file since, so these very bytes are checked.
            record = self._read(spec.name, RECORD_FILE)
            if msgspec.json.decode(record, type=_StoredSpec).matches(spec):
                return _sha256(record)
        return None

    def _is_intact(self, name: str, record_digest: str) -> bool:
        try:
            if _sha256(record := self._read(name, RECORD_FILE)) != record_digest:
                return False
            files = msgspec.json.decode(record, type=_ListedFiles).files
            return all(_sha256(self._read(name, file)) == files[file] for file in files)
        except OSError:
            return False

    def _read(self, name: str, file: str) -> bytes:
        # For 125,000 small files, making a Path and a buffer costs more than reading them.
        with open(f"{self._root}/{name}/{file}", "rb", buffering=0) as opened:  # noqa: PTH123
            return opened.readall()


def _code_digest() -> str:
    package = Path(__file__).parents[1]
    sources = sorted([*package.rglob("*.py"), *package.glob("suite/*.json")])
    return _sha256(b"\0".join(source.read_bytes() for source in sources))


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def cases_like(entry: SuiteEntry, model: Path, *, trust: bool) -> tuple[SuiteEntry, list[str]]:
    """Returns `entry` limited to a model's ops, and the model's ops that have no suite cases."""
    from persistor.jobs.coverage import graph_of_model  # It loads TensorFlow.

    subgraph = graph_of_model(model, trust=trust)
    known, others = known_ops(subgraph.graph.op_types(subgraph.outputs, subgraph.inputs))
    if not (paths := tuple(case.path for case in selected_cases(entry) if case.op in known)):
        raise UsageError(
            f"none of the selected cases is for an op of {shown(model)}. Select cases for one of "
            f"the model's ops: {listed(known)}."
        )
    lacking = [op for op in others if any(fnmatch.fnmatchcase(op, p) for p in entry.patterns)]
    return replace(entry, patterns=paths), lacking


def case_labels(entry: SuiteEntry, *, with_edges: bool) -> Iterator[Label]:
    """Yields the label of each selected case. Finding the edges takes half of the time."""
    for case in selected_cases(entry):
        edges = frozenset(edge.label for edge in (case.edges if with_edges else ()))
        yield Label(case.op, case.name, case.dtype, edges, is_kernel_behaviour(case.path))
