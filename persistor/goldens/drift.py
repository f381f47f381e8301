"""Finds drift: values that moved although what computes them did not change.

A stale golden is made again, but only what the change explains may move. An output is expected to
stay if its inputs were not changed on purpose, and either the model's files are the same but for
their line ends, or the output's fingerprint is. Where fixture.json cannot be read, nothing is known
to have changed, so every stored value is expected to stay.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from persistor.compare import ToleranceOverride, compare_tensor
from persistor.compare.tolerance import EXACT
from persistor.errors import FixtureError
from persistor.fixtures.environment import environment_changes
from persistor.fixtures.fixture import Fixture, arrays_of, compare_inputs, compare_parts
from persistor.fixtures.layout import Role, stem_of
from persistor.fixtures.record import Record
from persistor.fixtures.store import encode_tensor
from persistor.fixtures.stored import StoredFixture, StoredTensor
from persistor.goldens.causes import MODEL_KEYS
from persistor.goldens.digests import Sources
from persistor.goldens.recording import Golden
from persistor.graphdef.fingerprint import fingerprint_tensors
from persistor.graphdef.tensorflow import tf
from persistor.manifest.description import describe_recipe
from persistor.manifest.recipe import Builder, ReadyMade, Recipe
from persistor.results import TensorResult
from persistor.tensors import Arrays, find_name


def drifted(
    folder: Path,
    record: Record | None,
    recipe: Recipe,
    sources: Sources,
    new: Golden,
    override: ToleranceOverride,
    evidence: bool,
) -> tuple[TensorResult, ...]:
    """The verdicts of the tensors that drifted. `record` is None where it cannot be read."""
    old, lost = _stored_values(folder, record, new.fixture)
    moved_inputs = _failed(
        compare_inputs(new.fixture, old.inputs, new.fixture.inputs, evidence=evidence)
    )
    parts = [(old.predictions, new.fixture.predictions)]
    parts.append((old.intermediates, new.fixture.intermediates))
    moved = _failed(compare_parts(new.fixture, parts, override, evidence))
    moved_inputs += tuple(verdict for role, verdict in lost if role is Role.INPUT)
    moved += tuple(verdict for role, verdict in lost if role is not Role.INPUT)
    if record is None or not (moved or moved_inputs):
        return (*moved, *moved_inputs)
    change = _Change(record, recipe, sources, new, old.inputs)
    return (
        *(verdict for verdict in moved if not change.explains_output(verdict.name)),
        *(verdict for verdict in moved_inputs if not change.explains_input(verdict.name)),
    )


class _Change:
    """What was changed on purpose since a golden was made."""

    def __init__(
        self, record: Record, recipe: Recipe, sources: Sources, new: Golden, old_inputs: Arrays
    ) -> None:
        self._then, self._recipe, self._new = record.provenance, recipe, new
        self._stored_inputs = {t.name: t for t in record.tensors if t.role is Role.INPUT}
        self._old_inputs = old_inputs
        self._entries = (record.provenance.recipe or {}, describe_recipe(recipe))
        self._files = sources.changed_files(record.provenance.sources)
        self._graph = tf.compat.v1.GraphDef.FromString(new.fixture.graph)

    def explains_input(self, name: str) -> bool:
        stored, values = self._stored_inputs.get(name), self._new.fixture.inputs[name]
        if stored is None or stored.shape != values.shape:
            return True
        old = self._old_inputs.get(name)
        if old is not None and compare_tensor(name, old, values, EXACT).passed:
            return False
        then, now = (_rule(entry, name) for entry in self._entries)
        is_drawn = now is None or "random" in now
        return (
            not self._entries[0]
            or (isinstance(self._recipe.model, ReadyMade) and self._differ("model"))
            or (old is not None and old.dtype != values.dtype)
            or repr(then) != repr(now)
            or (is_drawn and self._differ("seed", "name"))
            or not self._files["inputs"].isdisjoint(_input_files(now, self._files["inputs"]))
        )

    def explains_output(self, name: str) -> bool:
        inputs = self._new.fixture.inputs
        found = fingerprint_tensors(self._graph, [name], inputs)[name]
        fed = [tensor for tensor in found.inputs if tensor in inputs]
        # An input that is no longer fed has gone back to its default.
        dropped = [t for t in found.inputs if t in self._stored_inputs and t not in inputs]
        if dropped or any(map(self.explains_input, fed)):
            return True
        is_rewired = self._then.fingerprints.get(name, found.digest) != found.digest
        if not self._has_other_model():
            return is_rewired and self._stored_inputs.keys() != inputs.keys()
        if is_rewired or name not in self._then.fingerprints:
            return True
        # A fingerprint cannot tell a - b from b - a, nor see a file or code that the graph calls.
        is_blind = len(fed) > 1 or bool(self._recipe.depends) or self._recipe.trust
        return is_blind and not self._has_other_environment()

    def _has_other_model(self) -> bool:
        is_built = isinstance(self._recipe.model, Builder)
        keys = [key for key in MODEL_KEYS if is_built or key != "seed"]
        return bool(self._files["model"]) or self._differ(*keys)

    def _has_other_environment(self) -> bool:
        return bool(environment_changes(self._then.environment, self._new.provenance.environment))

    def _differ(self, *keys: str) -> bool:
        then, now = self._entries
        return any(repr(then.get(key)) != repr(now.get(key)) for key in keys)


def _rule(entry: Mapping, name: str) -> Mapping | None:
    """An input's rule in a recorded entry. Where its key is spelt another way, all the rules."""
    rules = entry.get("inputs")
    if rules is None:
        return None
    spelt = next((key for key in rules if find_name(key, [name])), None)
    if spelt is not None:
        return rules[spelt]
    is_drawn = any("random" in rule for rule in rules.values())
    return {"random" if is_drawn else "unknown": rules}


def _input_files(rule: Mapping | None, changed: set[str]) -> set[str]:
    if rule is None or rule.keys() & {"value"}:
        return set()
    listed = (*rule.get("image", ()), *rule.get("audio", ()))
    named = {*listed, *([rule["file"]] if "file" in rule else ())}
    # Two absolute paths that end in one name are told apart by primes.
    return {label for label in changed if not named or label.rstrip("'") in named}


def _stored_values(
    folder: Path, record: Record | None, new: Fixture
) -> tuple[Fixture, list[tuple[Role, TensorResult]]]:
    """The stored values of the tensors that `new` has too, and a verdict for each that is lost."""
    arrays: dict[Role, dict[str, np.ndarray]] = {role: {} for role in Role}
    lost = []
    for tensor, name, values in _shared(folder, record, new):
        if record and _hashes_as_recorded(folder, record, tensor, values):
            arrays[tensor.role][name] = values  # Even if the files have been damaged since.
            continue
        try:
            arrays[tensor.role][name] = tensor.read(values.dtype)
        except FixtureError as error:
            fault = f"{name}: cannot be shown to be what was stored. {error}"
            lost.append((tensor.role, TensorResult(name, passed=False, message=fault)))
    return Fixture(arrays[Role.INPUT], arrays[Role.PREDICTION], arrays[Role.INTERMEDIATE]), lost


def _shared(
    folder: Path, record: Record | None, new: Fixture
) -> Iterator[tuple[StoredTensor, str, np.ndarray]]:
    tensors: list[StoredTensor] = []
    with contextlib.suppress(FixtureError):  # Nothing is stored, so nothing can be lost.
        tensors = StoredFixture(folder, record).tensors()
    by_role = {role: dict(arrays_of(new, role)) for role in Role}
    for tensor in tensors:
        arrays = by_role[tensor.role]
        if name := next((name for name in tensor.names if name in arrays), None):
            yield tensor, name, arrays[name]


def _hashes_as_recorded(
    folder: Path, record: Record, tensor: StoredTensor, values: np.ndarray
) -> bool:
    stem = stem_of(tensor.path.relative_to(folder).as_posix())
    if tensor.dtype != values.dtype:
        return False
    is_binary = "storage" in (record.provenance.recipe or {})
    for file, chunks in encode_tensor(stem, tensor.role, values, is_binary).items():
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        if digest.hexdigest() != record.files.get(file):
            return False
    return True


def _failed(verdicts: tuple[TensorResult, ...]) -> tuple[TensorResult, ...]:
    return tuple(verdict for verdict in verdicts if not verdict.passed)
