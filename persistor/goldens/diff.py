"""Compares two versions of a golden. It does not load TensorFlow.

`generate`, `check`, `diff` and the pytest plugin all use `GoldenDiff` for this.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from persistor.compare import (
    Pool,
    Tolerance,
    ToleranceFor,
    ToleranceOverride,
    failures,
    fit_to_runs,
    with_pooled,
    worst_by_name,
)
from persistor.compare.causes import MOST_EXAMPLES, WrongValues
from persistor.compare.differences import measure
from persistor.compare.tolerance import EXACT, NO_OVERRIDE, round_up
from persistor.fixtures.fixture import (
    FixtureData,
    Run,
    all_outputs,
    compare_inputs,
    compare_parts,
    tolerance_of,
)
from persistor.fixtures.record import Provenance, environment_changes
from persistor.goldens.behind import aligned, looks_behind, pair_up, with_behind, with_ties_forgiven
from persistor.goldens.causes import (
    Changes,
    FeedsAnEnd,
    FirstChangedRun,
    NotInGolden,
    RunsChanged,
    TensorChange,
    TensorsChanged,
    ToleranceChanged,
    Unreadable,
    WeakOutputsAllowed,
)
from persistor.goldens.sources import INPUTS, MODEL, OPENED, REACHED, Digests
from persistor.inputs.ranges import FIRST_RANGE
from persistor.manifest.spec import upgraded_description
from persistor.results import Cause, Change, TensorResult
from persistor.tensors import STRING, dtype_name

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
    _pool: Pool = field(default_factory=Pool, init=False, repr=False)

    @functools.cached_property
    def tensors(self) -> tuple[TensorResult, ...]:
        """A result for each tensor in the old or new golden. A tensor missing from either fails.

        It is the result of the first run in which the tensor failed, or else of its worst run.
        """
        worst: dict[str, TensorResult] = {}
        for result in itertools.chain.from_iterable(self.by_run):
            known = worst.get(result.name)
            if known is None or (known.passed and _badness(result) > _badness(known)):
                worst[result.name] = result
        # A bound such as `snr` is judged over all runs, so no single run fails it.
        return tuple(
            replace(result, run=None) if worst[result.name].passed and not result.passed else result
            for result in with_pooled(worst.values(), self._pool)
        )

    @functools.cached_property
    def by_run(self) -> list[tuple[TensorResult, ...]]:
        """The results for each item of `runs`. A lost or added tensor fails in the first."""
        found: list[tuple[TensorResult, ...]] = []
        wants_evidence = self.evidence
        for number in range(len(self.runs)):
            results = self._compare_run(number, wants_evidence)
            wants_evidence &= all(result.passed for result in results)
            if self.old.fixture.later_runs:
                results = tuple(replace(result, run=number) for result in results)
            found.append(results)
        if not found:
            return found
        then, now = map(_arrays, self.runs[0])
        lost = self.old.unreadable.items()
        general = [TensorResult(name, False, cause=Unreadable(error)) for name, error in lost]
        general += [TensorResult(n, False, cause=NotInGolden()) for n in now if n not in then]
        return _with_common_advice([worst_by_name([*found[0], *general]), *found[1:]])

    @functools.cached_property
    def runs(self) -> list[tuple[Run, Run]]:
        """The old and the new version of each run that both goldens have.

        Of the tensors behind the outputs, they hold those that are compared, by their old names.
        """
        old, new = ([side.fixture, *side.fixture.later_runs] for side in (self.old, self.new))
        now = self.new.provenance.ranges
        then = self.old.provenance.ranges or (now and (FIRST_RANGE,))
        runs = []
        for number, pair in enumerate(zip(old, new, strict=False)):
            if then and now and then[number % len(then)] != now[number % len(now)]:
                break
            runs.append(self._with_behind_paired(*pair))
        return runs

    @functools.cached_property
    def behind(self) -> dict[str, str]:
        """Maps the old name of each compared tensor behind an output to its new name."""
        then, now = self.old.provenance.behind, self.new.provenance.behind
        pairs = pair_up(then, self.old.fixture.intermediates, now, self.new.fixture.intermediates)
        return {n: to for n, to in pairs.items() if looks_behind(self._written(then[n].output))}

    @functools.cached_property
    def tolerances(self) -> list[ToleranceFor]:
        """The tolerances for each item of `runs`."""
        behind, old = self.old.provenance.behind, self.old.fixture
        stored = zip([old, *old.later_runs], self.runs, strict=False)
        goldens = [{**all_outputs(whole), **all_outputs(run)} for whole, (run, _) in stored]
        logits = self.old.provenance.logits
        tolerance_for, has_state = with_behind(self._written, behind), bool(self.new.fixture.state)
        return fit_to_runs(tolerance_for, goldens, old.inputs, logits, has_state=has_state)

    def run_changes(self) -> list[RunsChanged]:
        """Returns a cause if one golden has runs that the other lacks, or else []."""
        old, new = (1 + len(side.fixture.later_runs) for side in (self.old, self.new))
        return [] if old == new == len(self.runs) else [RunsChanged(old, new, len(self.runs))]

    @property
    def is_upgrade(self) -> bool:
        """Whether the old golden is from a release that had no runs, and the new one is not."""
        is_older = self.old.provenance.ranges is None and self.new.provenance.ranges is not None
        return is_older and not self.old.fixture.later_runs and bool(self.runs)

    def failure_causes(self, tensors: Iterable[TensorResult]) -> tuple[Cause, ...]:
        """Returns the causes that describe the first run in which any of `tensors` failed."""
        failed = [tensor for tensor in tensors if not tensor.passed]
        run = min((tensor.run for tensor in failed if tensor.run is not None), default=None)
        failed = [tensor for tensor in failed if tensor.run in (run, None)]
        ends, ranges = self.old.provenance.behind, self.old.provenance.ranges
        causes: list[Cause] = [*failures(failed)]
        causes += [
            FeedsAnEnd(t.name, ends[t.name].output, ends[t.name].op)
            for t in failed[:MOST_EXAMPLES]
            if t.name in self.behind
        ]
        if run is not None:
            count = 1 + len(self.old.fixture.later_runs)
            causes.append(FirstChangedRun(run, count, ranges[run % len(ranges)] if ranges else ""))
        return tuple(causes)

    @property
    def failures(self) -> tuple[TensorResult, ...]:
        return tuple(tensor for tensor in self.tensors if not tensor.passed)

    @property
    def moved(self) -> tuple[TensorResult, ...]:
        """The failed tensors that exist in both the old and the new golden."""
        old, new = self.old.fixture, self.new.fixture
        removed = old.predictions.keys() - new.predictions.keys()
        stored = {*_arrays(old), *self.old.unreadable} - removed
        made = {*_arrays(new), *self.behind}
        return tuple(t for t in self.failures if t.name in stored and t.name in made)

    @property
    def outputs_and_failures(self) -> tuple[TensorResult, ...]:
        """The results for all outputs, and for any other tensors that failed."""
        outputs = all_outputs(self.old.fixture).keys() - self.behind
        return tuple(t for t in self.tensors if t.name in outputs or not t.passed)

    @functools.cached_property
    def changes(self) -> Changes:
        """The changes in the manifest entry, its files, its graph and the library versions."""
        then, now = self.old.provenance, self.new.provenance
        shared = [name for name in now.fingerprints if name in then.fingerprints]
        touched = [name for name in shared if then.fingerprints[name] != now.fingerprints[name]]
        state = set(self.new.fixture.state.values())
        outputs = [name for name in shared if name in self.new.fixture.predictions]
        # Through the state, a change reaches every output of the later runs.
        touched = [name for name in outputs if name in touched or state.intersection(touched)]
        libraries = environment_changes(then.environment, now.environment)
        return replace(
            source_changes(then, now) if then.recipe and now.recipe else Changes(),
            touched=tuple(touched),
            untouched=tuple(name for name in outputs if name not in touched),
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
            if name in all_outputs(self.new.fixture) and name not in self.old.provenance.behind:
                names[then, self.new.fixture.tolerances.get(name, Tolerance())].append(name)
        return [
            ToleranceChanged(tuple(tensors), then, now, now.is_weaker_than(then))
            for (then, now), tensors in names.items()
            if then != now
        ]

    def newly_allowed_weak(self) -> list[WeakOutputsAllowed]:
        """Returns a cause if patterns were added to the entry's key `allow_weak`, or else []."""
        then, now = (side.provenance.recipe or {} for side in (self.old, self.new))
        before = then.get("allow_weak", ())
        added = tuple(glob for glob in now.get("allow_weak", ()) if glob not in before)
        return [WeakOutputsAllowed(added)] if then and added and "*" not in before else []

    def _written(self, name: str) -> Tolerance:
        side = self.old if self.uses_old_tolerances else self.new
        return tolerance_of(side.fixture, name, self.override)

    def _with_behind_paired(self, old: Run, new: Run) -> tuple[Run, Run]:
        ends, new_ends = self.old.provenance.behind, self.new.provenance.behind
        then = {n: values for n, values in old.intermediates.items() if n not in ends}
        now = {n: values for n, values in new.intermediates.items() if n not in new_ends}
        for name, new_name in self.behind.items():
            golden, actual = old.intermediates[name], new.intermediates[new_name]
            then[name], now[name] = aligned(golden, actual, ends[name].axis)
        return Run(old.inputs, old.predictions, then), Run(new.inputs, new.predictions, now)

    def _compare_run(self, number: int, evidence: bool) -> tuple[TensorResult, ...]:
        (old, new), tolerance_for = self.runs[number], self.tolerances[number]
        fixture = (self.old if self.uses_old_tolerances else self.new).fixture
        outputs = {**new.predictions, **new.intermediates}
        parts = [(old.predictions, new.predictions), (old.intermediates, outputs)]
        found = compare_parts(fixture, parts, NO_OVERRIDE, evidence, tolerance_for, self._pool)
        ends = self.old.provenance.behind
        found = tuple(_without_advice(t) if t.name in self.behind else t for t in found)
        by_default = {
            n: ends[n] for n in self.behind if tolerance_for(ends[n].output) == Tolerance()
        }
        found = with_ties_forgiven(found, by_default, old.predictions)
        # `check` passes the stored inputs as the new ones too, and they may be large. A state input
        # of a later run is an output, and has been compared.
        inputs = {
            name: values
            for name, values in old.inputs.items()
            if values is not new.inputs.get(name) and not (number and name in fixture.state)
        }
        if inputs:
            found += compare_inputs(fixture, inputs, new.inputs, self.override, evidence)
        return worst_by_name(found)

    def _measure(self, result: TensorResult) -> TensorChange:
        old, new = (_arrays(run).get(result.name) for run in self.runs[result.run or 0])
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
            run=result.run,
        )


def _arrays(run: Run) -> dict[str, np.ndarray]:
    return {**run.inputs, **all_outputs(run)}


def _without_advice(result: TensorResult) -> TensorResult:
    """Drops the hint at a wider tolerance, which no user can set for a tensor behind an output."""
    if not isinstance(result.cause, WrongValues):
        return result
    return replace(result, cause=replace(result.cause, passes_with=None))


def _with_common_advice(runs: list[tuple[TensorResult, ...]]) -> list[tuple[TensorResult, ...]]:
    """Widens each hint at a tolerance until it passes every run, or else drops it."""
    failed = {result.name for run in runs for result in run if not result.passed}
    common: dict[str, dict[str, float]] = {}
    for result in (result for run in runs for result in run if result.name in failed):
        own = _passing_settings(result)
        known = common.get(result.name, own)
        common[result.name] = {key: max(own[key], known[key]) for key in own if key in known}

    def advised(result: TensorResult) -> TensorResult:
        if not (isinstance(result.cause, WrongValues) and result.cause.passes_with):
            return result
        settings = tuple(common.get(result.name, {}).items()) or None
        return replace(result, cause=replace(result.cause, passes_with=settings))

    return [tuple(map(advised, run)) for run in runs] if failed else runs


def _passing_settings(result: TensorResult) -> dict[str, float]:
    """Returns the settings of which each alone makes the result of one run pass."""
    if result.passed:
        # A written bound replaces the default one, which may be wider for this run.
        errors = {"atol": result.max_abs, "rtol": result.max_rel, "mismatch": 0.0}
        return {key: round_up(error) if error else 0.0 for key, error in errors.items()}
    return dict(result.cause.passes_with or ()) if isinstance(result.cause, WrongValues) else {}


def _badness(result: TensorResult) -> tuple[bool, float]:
    return not result.passed, result.max_abs or 0.0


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
