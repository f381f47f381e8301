"""Compares two versions of a golden. It does not load TensorFlow.

`generate`, `check`, `diff` and the pytest plugin all use `GoldenDiff` for this.
"""

import contextlib
import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from persistor.compare import Tolerance, ToleranceOverride, compare_tensor, worst_by_name
from persistor.compare.differences import measure
from persistor.compare.tolerance import BOUNDS, EXACT, NO_OVERRIDE
from persistor.errors import FixtureError
from persistor.fixtures.fixture import (
    FixtureData,
    all_outputs,
    arrays_of,
    compare_inputs,
    compare_parts,
)
from persistor.fixtures.layout import Role, stem_of
from persistor.fixtures.record import Provenance, Record, environment_changes
from persistor.fixtures.store import encode_tensor
from persistor.fixtures.stored import StoredFixture, StoredTensor
from persistor.goldens.causes import (
    Changes,
    NotInGolden,
    TensorChange,
    TensorsChanged,
    ToleranceChanged,
    Unreadable,
    WeakOutputsAllowed,
)
from persistor.goldens.sources import INPUTS, MODEL, OPENED, REACHED, Digests, Sources
from persistor.manifest.spec import Builder, FixtureSpec, GeneratedGraph, upgraded_description
from persistor.results import Cause, Change, TensorResult
from persistor.tensors import STRING, dtype_name, find_name

MODEL_KEYS = ("model", "signature", "tags", "weights", "custom_objects", "seed")
"""The keys of an entry that decide which model it runs."""


@dataclass(frozen=True)
class Golden:
    """The values of a golden, and how they were made."""

    fixture: FixtureData
    provenance: Provenance = field(default_factory=Provenance)
    warnings: tuple[Cause, ...] = ()
    """Warnings about the model, for a golden that was just computed."""
    weaknesses: tuple[Cause, ...] = ()
    """Warnings about outputs that a wrong model could match under their tolerance."""
    repairs: tuple[Cause, ...] = ()
    notes: tuple[Cause, ...] = ()
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """For a stored golden: the tensors that could not be read, each with the error."""
    fingerprint: Callable[[str], tuple[str, Collection[str]]] = lambda _: ("", ())
    """Maps a tensor's name to (hash of its ops and weights, inputs it needs). Unset if stored."""

    def worded(self, sentence: Callable[[Cause], str]) -> Provenance:
        """Returns the provenance to store, with the warnings, repairs and notes as text."""
        return replace(
            self.provenance,
            repairs=tuple(map(sentence, self.repairs)),
            notes=tuple(map(sentence, self.notes)),
            warnings=tuple(map(sentence, self.warnings)),
            weaknesses=tuple(map(sentence, self.weaknesses)),
        )


@dataclass(frozen=True)
class GoldenDiff:
    old: Golden
    new: Golden
    override: ToleranceOverride = NO_OVERRIDE
    evidence: bool = False
    """Whether a failed tensor gets a histogram and pictures."""
    uses_old_tolerances: bool = False

    @functools.cached_property
    def tensors(self) -> tuple[TensorResult, ...]:
        """A result for each tensor in the old or new golden. A tensor missing from either fails."""
        old, new = self.old.fixture, self.new.fixture
        tolerances = old if self.uses_old_tolerances else new
        # `check` passes the stored inputs as the new ones too, and they may be large.
        inputs = {name: v for name, v in old.inputs.items() if v is not new.inputs.get(name)}
        outputs = {**new.predictions, **new.intermediates}
        parts = [(old.predictions, new.predictions), (old.intermediates, outputs)]
        found = [
            *compare_parts(tolerances, parts, self.override, self.evidence),
            *compare_inputs(tolerances, inputs, new.inputs, self.override, self.evidence),
        ]
        for name, error in self.old.unreadable.items():
            found.append(TensorResult(name, False, cause=Unreadable(error)))
        added = (name for name in self._arrays[1] if name not in self._arrays[0])
        found += [TensorResult(name, False, cause=NotInGolden()) for name in added]
        return worst_by_name(found)

    @property
    def failures(self) -> tuple[TensorResult, ...]:
        return tuple(tensor for tensor in self.tensors if not tensor.passed)

    @property
    def moved(self) -> tuple[TensorResult, ...]:
        """The failed tensors that exist in both the old and the new golden."""
        old, new = self.old.fixture, self.new.fixture
        removed = old.predictions.keys() - new.predictions.keys()
        stored = {*self._arrays[0], *self.old.unreadable} - removed
        return tuple(t for t in self.failures if t.name in stored and t.name in self._arrays[1])

    @property
    def outputs_and_failures(self) -> tuple[TensorResult, ...]:
        """The results for all outputs, and for any other tensors that failed."""
        outputs = all_outputs(self.old.fixture)
        return tuple(t for t in self.tensors if t.name in outputs or not t.passed)

    @functools.cached_property
    def changes(self) -> Changes:
        """The changes in the manifest entry, its files, its graph and the library versions."""
        then, now = self.old.provenance, self.new.provenance
        shared = [name for name in now.fingerprints if name in then.fingerprints]
        touched = [name for name in shared if then.fingerprints[name] != now.fingerprints[name]]
        libraries = environment_changes(then.environment, now.environment)
        return replace(
            source_changes(then, now) if then.recipe and now.recipe else Changes(),
            touched=tuple(touched),
            untouched=tuple(name for name in shared if name not in touched),
            environment=tuple(libraries) if then.environment and now.environment else (),
        )

    @functools.cached_property
    def movement(self) -> tuple[TensorResult, ...]:
        """The results in `tensors`, each with how much the tensor changed, even if it passed."""
        measured = ((tensor, self._measure(tensor)) for tensor in self.tensors)
        return tuple(
            replace(
                tensor, change=found.change, cause=None if found.change is Change.SAME else found
            )
            for tensor, found in measured
        )

    def movement_summary(self) -> list[TensorsChanged]:
        """Returns one cause that lists the changed tensors, failed ones first, or [] if none."""
        ordered = sorted(self.movement, key=lambda tensor: tensor.passed)
        changed = tuple((t.name, t.cause) for t in ordered if isinstance(t.cause, TensorChange))
        return [TensorsChanged(changed)] if changed else []

    def tolerance_changes(self) -> list[ToleranceChanged]:
        names = defaultdict(list)
        for name, then in self.old.fixture.tolerances.items():
            if name in self._arrays[1]:
                names[then, self.new.fixture.tolerances.get(name, Tolerance())].append(name)
        return [
            ToleranceChanged(tuple(tensors), then, now, _is_weaker(then, now))
            for (then, now), tensors in names.items()
            if then != now
        ]

    def newly_allowed_weak(self) -> list[WeakOutputsAllowed]:
        """Returns a cause if patterns were added to the entry's key `allow_weak`, or else []."""
        then, now = (side.provenance.recipe or {} for side in (self.old, self.new))
        before = then.get("allow_weak", ())
        added = tuple(glob for glob in now.get("allow_weak", ()) if glob not in before)
        return [WeakOutputsAllowed(added)] if then and added and "*" not in before else []

    def drift(self, spec: FixtureSpec, sources: Sources) -> tuple[TensorResult, ...]:
        """Returns the tensors that moved although the user changed nothing that explains it.

        `sources` are today's versions of the files that the old golden was made from.
        """
        edit = _Edit(self, spec, sources)
        return tuple(
            tensor
            for tensor in self.moved
            if not (
                edit.explains_input(tensor.name)
                if tensor.name in self.new.fixture.inputs
                else edit.explains_output(tensor.name)
            )
        )

    @functools.cached_property
    def _arrays(self) -> list[dict[str, np.ndarray]]:
        """Two dicts of all tensors by name: the old golden's, and then the new golden's."""
        return [
            {**side.fixture.inputs, **all_outputs(side.fixture)} for side in (self.old, self.new)
        ]

    def _measure(self, result: TensorResult) -> TensorChange:
        old, new = (arrays.get(result.name) for arrays in self._arrays)
        if old is None or new is None:
            is_unknown = result.name in self.old.unreadable
            change = Change.REMOVED if new is None else Change.ADDED
            return TensorChange(Change.UNKNOWN if is_unknown else change)
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            types = tuple((dtype_name(values.dtype), values.shape) for values in (old, new))
            change = Change.SHAPE if old.shape != new.shape else Change.DTYPE
            return TensorChange(change, result.agreement, types=types)
        found = measure(old, new, EXACT)
        within = Change.WITHIN_TOLERANCE if found.mismatched else Change.SAME
        has_size = old.dtype not in (STRING, np.bool_)
        return TensorChange(
            within if result.passed else Change.MOVED,
            result.agreement,
            result.cause,
            differing=found.mismatched
            if result.passed or result.agreement or not found.mismatched
            else result.mismatched,
            total=old.size,
            max_abs=(found.max_abs or 0.0) if has_size else 0.0,
            max_rel=found.max_rel or 0.0,
            is_finite=not math.isinf(found.worst_excess),
        )


def source_changes(then: Provenance, now: Provenance) -> Changes:
    """Returns the changed entry keys and files. Skips file groups that only one side hashed."""
    old, new = (upgraded_description(side.recipe or {}) for side in (then, now))
    # They are compared as text, since 1, 1.0 and True are equal in Python but not to a builder.
    keys = [key for key in {**old, **new} if repr(old.get(key)) != repr(new.get(key))]
    groups = [g for g in (MODEL, REACHED, OPENED) if g in then.sources and g in now.sources]
    return Changes(
        tuple(keys) if then.recipe else (),
        _changed_labels(then.sources, now.sources, groups),
        _changed_labels(then.sources, now.sources, [INPUTS] if INPUTS in now.sources else []),
        has_no_entry=then.recipe is None,
    )


def _changed_labels(then: Digests, now: Digests, groups: list[str]) -> tuple[str, ...]:
    old, new = ({k: v for g in groups for k, v in side.get(g, {}).items()} for side in (then, now))
    return tuple(label for label in {**old, **new} if old.get(label) != new.get(label))


def _is_weaker(then: Tolerance, now: Tolerance) -> bool:
    """Returns whether the tolerance `now` may accept values that `then` rejects. True if unsure."""
    if not then.reads_values:
        return now.any_dtype and not then.any_dtype
    if any(getattr(now, key) > getattr(then, key) for key in BOUNDS):
        return True
    old, new = dict(then.options), dict(now.options)
    if now.compare == "values":  # No comparison is stricter.
        return now.any_dtype and not then.any_dtype
    if "min" in old and "min" in new and now.setting("min", 0.0) >= then.setting("min", 0.0):
        del old["min"], new["min"]
    if not now.any_dtype:
        old.pop("dtype", None)
    return (then.compare, old) != (now.compare, new)


class _Edit:
    """What the user changed on purpose since a golden was made.

    An output must keep its values if its inputs were not edited, and either its fingerprint or
    the model's files are the same.
    """

    def __init__(self, diff: GoldenDiff, spec: FixtureSpec, sources: Sources) -> None:
        self._old, self._new, self._spec = diff.old, diff.new, spec
        then = diff.old.provenance
        self._changes = source_changes(then, replace(diff.new.provenance, sources=sources.digests))
        self._has_same_libraries = not diff.changes.environment
        self._edited_model, self._edited_inputs = (
            {label for label in labels if sources.is_edited(label, then.sources)}
            for labels in (self._changes.model_files, self._changes.input_files)
        )
        lost = diff.old.unreadable.keys() - all_outputs(diff.new.fixture).keys()
        self._old_inputs = {*diff.old.fixture.inputs, *lost}

    def explains_input(self, name: str) -> bool:
        old, values = self._old.fixture.inputs.get(name), self._new.fixture.inputs[name]
        if name not in self._old_inputs or (old is not None and old.shape != values.shape):
            return True
        if old is not None and compare_tensor(name, old, values, EXACT).passed:
            return False
        then, now = (_rule(side.provenance.recipe or {}, name) for side in (self._old, self._new))
        return (
            self._changes.has_no_entry
            or (isinstance(self._spec.model, GeneratedGraph) and self._has_changed("model"))
            or (old is not None and old.dtype != values.dtype)
            or repr(then) != repr(now)
            or ((now is None or "random" in now) and self._has_changed("seed", "name"))
            or self._reads_edited_file(now)
        )

    def explains_output(self, name: str) -> bool:
        fingerprint, needed = self._new.fingerprint(name)
        inputs, stored = self._new.fixture.inputs, self._old.provenance.fingerprints
        fed = [tensor for tensor in needed if tensor in inputs]
        # An input that is no longer fed has gone back to its default value.
        dropped = [tensor for tensor in needed if tensor in self._old_inputs - inputs.keys()]
        if dropped or any(map(self.explains_input, fed)):
            return True
        is_rewired = stored.get(name, fingerprint) != fingerprint
        keys = [key for key in MODEL_KEYS if key != "seed" or isinstance(self._spec.model, Builder)]
        if not (self._edited_model or self._has_changed(*keys)):
            return is_rewired and self._old_inputs != inputs.keys()
        if is_rewired or name not in stored:
            return True
        # A fingerprint cannot tell a - b from b - a, or see files and code that the graph uses.
        opened = self._old.provenance.sources.get(OPENED, {})
        has_edited_data = any(f in opened and not f.endswith(".py") for f in self._edited_model)
        is_blind = len(fed) > 1 or bool(self._spec.depends) or self._spec.trust or has_edited_data
        return is_blind and self._has_same_libraries

    def _has_changed(self, *keys: str) -> bool:
        return self._changes.has_no_entry or any(key in self._changes.entry_keys for key in keys)

    def _reads_edited_file(self, rule: Mapping[str, Any] | None) -> bool:
        if rule is None or "value" in rule:
            return False
        named = {*rule.get("image", ()), *rule.get("audio", ()), rule.get("file")} - {None}
        # A label ends in primes if two absolute paths have the same file name.
        return any(not named or label.rstrip("'") in named for label in self._edited_inputs)


def _rule(entry: Mapping[str, Any], name: str) -> Mapping[str, Any] | None:
    """Returns the rule that makes the input `name`, or all of the rules if none has that name."""
    rules: dict[str, dict[str, Any]] | None = entry.get("inputs")
    if rules is None:
        return None
    if written := next((key for key in rules if find_name(key, [name])), None):
        return rules[written]
    return {"random" if any("random" in rule for rule in rules.values()) else "unknown": rules}


def salvage(folder: Path, record: Record | None, new: FixtureData, *, restores: bool) -> Golden:
    """Reads as much as possible of a stored golden, which may be damaged.

    With `restores`, a tensor of `new` replaces a damaged file if it has the recorded hash.
    """
    arrays: dict[Role, dict[str, np.ndarray]] = {role: {} for role in Role}
    unreadable = {}
    for tensor in _stored_tensors(folder, record):
        fresh = arrays_of(new, tensor.role)
        name = next((name for name in tensor.names if name in fresh), tensor.names[0])
        values = fresh.get(name)
        try:
            if values is None or not (
                restores and record and _is_recorded(folder, record, tensor, values)
            ):
                values = tensor.read(None if values is None else values.dtype)
            arrays[tensor.role][name] = values
        except (FixtureError, OSError) as error:
            unreadable[name] = str(error)
    fixture = FixtureData(arrays[Role.INPUT], arrays[Role.PREDICTION], arrays[Role.INTERMEDIATE])
    return Golden(fixture, record.provenance if record else Provenance(), unreadable=unreadable)


def _stored_tensors(folder: Path, record: Record | None) -> Iterator[StoredTensor]:
    with contextlib.suppress(FixtureError):  # The folder holds no tensors.
        yield from StoredFixture(folder, record).tensors()


def _is_recorded(folder: Path, record: Record, tensor: StoredTensor, values: np.ndarray) -> bool:
    if tensor.dtype != values.dtype:
        return False
    stem = stem_of(tensor.path.relative_to(folder).as_posix())
    is_binary = "storage" in (record.provenance.recipe or {})
    for file, chunks in encode_tensor(stem, tensor.role, values, is_binary).items():
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        if digest.hexdigest() != record.files.get(file):
            return False
    return True
