"""Tells the values that moved because of the user's edit from those that *drifted*."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from persistor.compare import compare_tensor
from persistor.compare.tolerance import EXACT
from persistor.fixtures.fixture import Run, all_outputs
from persistor.goldens.diff import MODEL_KEYS, GoldenDiff, source_changes
from persistor.goldens.sources import OPENED, Sources
from persistor.manifest.spec import Builder, FixtureSpec, GeneratedGraph
from persistor.results import TensorResult
from persistor.tensors import find_name


def drifted(diff: GoldenDiff, spec: FixtureSpec, sources: Sources) -> tuple[TensorResult, ...]:
    """Returns the tensors that moved although the user changed nothing that explains it.

    `sources` are today's versions of the files that the old golden was made from.
    """
    edit, inputs = _Edit(diff, spec, sources), diff.new.fixture.inputs
    return tuple(
        tensor
        for tensor in diff.moved
        if not (edit.explains_input if tensor.name in inputs else edit.explains_output)(tensor.name)
    )


class _Edit:
    """What the user changed on purpose since a golden was made.

    An output must keep its values if its inputs were not edited, and either its fingerprint or
    the model's files are the same.
    """

    def __init__(self, diff: GoldenDiff, spec: FixtureSpec, sources: Sources) -> None:
        self._old, self._new, self._spec, self._runs = diff.old, diff.new, spec, diff.runs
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
        runs = self._runs[:1] if name in self._new.fixture.state else self._runs
        same = [_has_same_input(name, *run) for run in runs]
        if all(same):
            return False
        # In later runs, default ids follow the model's tables, and default inputs what it accepts.
        if same[0] and self._new.provenance.ranges and self._has_other_model():
            return True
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
        ends = self._old.provenance.behind
        name = ends[name].output if name in ends else name
        inputs, stored = self._new.fixture.inputs, self._old.provenance.fingerprints
        # In later runs, an output also depends on everything that the state depends on.
        state = self._new.fixture.state.values() if len(self._runs) > 1 else ()
        prints = {tensor: self._new.fingerprint(tensor) for tensor in (name, *state)}
        needed = {tensor for _, needs in prints.values() for tensor in needs}
        fed = [tensor for tensor in needed if tensor in inputs]
        # An input that is no longer fed has gone back to its default value.
        dropped = [tensor for tensor in needed if tensor in self._old_inputs - inputs.keys()]
        if dropped or any(map(self.explains_input, fed)) or self._has_changed("state"):
            return True
        is_rewired = any(stored.get(n, digest) != digest for n, (digest, _) in prints.items())
        if not self._has_other_model():
            return is_rewired and self._old_inputs != inputs.keys()
        if is_rewired or name not in stored:
            return True
        # A fingerprint cannot tell a - b from b - a, or see files and code that the graph uses.
        opened = self._old.provenance.sources.get(OPENED, {})
        has_edited_data = any(f in opened and not f.endswith(".py") for f in self._edited_model)
        is_blind = len(fed) > 1 or bool(self._spec.depends) or self._spec.trust or has_edited_data
        return is_blind and self._has_same_libraries

    def _has_other_model(self) -> bool:
        keys = [key for key in MODEL_KEYS if key != "seed" or isinstance(self._spec.model, Builder)]
        return bool(self._edited_model) or self._has_changed(*keys)

    def _has_changed(self, *keys: str) -> bool:
        return self._changes.has_no_entry or any(key in self._changes.entry_keys for key in keys)

    def _reads_edited_file(self, rule: Mapping[str, Any] | None) -> bool:
        if rule is None or "value" in rule:
            return False
        named = {*rule.get("image", ()), *rule.get("audio", ()), rule.get("file")} - {None}
        # A label ends in primes if two absolute paths have the same file name.
        return any(not named or label.rstrip("'") in named for label in self._edited_inputs)


def _has_same_input(name: str, old: Run, new: Run) -> bool:
    if name not in old.inputs:
        return False
    return compare_tensor(name, old.inputs[name], new.inputs[name], EXACT).passed


def _rule(entry: Mapping[str, Any], name: str) -> Mapping[str, Any] | None:
    """Returns the rule that makes the input `name`, or all of the rules if none has that name."""
    rules: dict[str, dict[str, Any]] | None = entry.get("inputs")
    if rules is None:
        return None
    if written := next((key for key in rules if find_name(key, [name])), None):
        return rules[written]
    return {"random" if any("random" in rule for rule in rules.values()) else "unknown": rules}
