"""Compares a target's outputs with the goldens, and adds up the runs and cases of an entry.

Each case gets a result, and so does the entry. A *share*, which is `mismatch` or the `min` of
`top_k`, applies to the samples of all runs and cases together, as `snr` and `accuracy_drop` do.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import (
    ConstantAnswers,
    Pool,
    compare_all,
    failures,
    fit_to_runs,
    share_of,
    with_pooled,
)
from persistor.compare.causes import MOST_EXAMPLES, WeaknessKind, WrongValues
from persistor.compare.differences import absolute_error, pooled
from persistor.compare.evidence import add_evidence, pooled_evidence
from persistor.compare.kinds import values as by_values
from persistor.compare.tolerance import FIXED, Tolerance
from persistor.errors import UsageError
from persistor.manifest.spec import FixtureSpec
from persistor.results import Agreement, Cause, Result, ResultKey, Status, TensorResult
from persistor.targets import causes, hints
from persistor.targets.accuracy import AccuracyMeter
from persistor.targets.plan import TargetError, TargetPlan
from persistor.targets.running import PairedRun

# Plots and pictures make results large. This many passing and this many failing runs get them.
_RUNS_WITH_EVIDENCE = 100


@dataclass(frozen=True)
class _Judged:
    """The result for one output, in one run or in several."""

    tensor: TensorResult
    share: Agreement | None
    """The counts to add up with other runs. None if the result must pass by itself."""
    noise: tuple[float, ...]
    """The mean squared error of each run, if the output has an `snr` bound."""

    @property
    def passed(self) -> bool:
        return self.share.is_enough if self.share else self.tensor.passed


def _together(parts: Sequence[_Judged]) -> _Judged:
    """Adds up `parts`. The tensor's cause is that of the first part that decides a failure."""
    if len(parts) == 1:
        return parts[0]
    tensors, shares = [part.tensor for part in parts], [part.share for part in parts if part.share]
    alone = [part.tensor for part in parts if not (part.share or part.tensor.passed)]
    total = pooled(shares) if shares else None
    first = next(iter([*alone, *(tensor for tensor in tensors if not tensor.passed)]), tensors[0])
    points = pooled_evidence(tensors)
    evidence = points and replace(first.evidence or points, points=points.points)
    tensor = replace(
        first,
        passed=not alone and (total is None or total.is_enough),
        max_abs=max((t.max_abs for t in tensors if t.max_abs is not None), default=None),
        max_rel=max((t.max_rel for t in tensors if t.max_rel is not None), default=None),
        mismatched=sum(tensor.mismatched for tensor in tensors),
        agreement=total or first.agreement,
        evidence=evidence,
    )
    noise = tuple(value for part in parts for value in part.noise)
    return _Judged(tensor, None if alone else total, noise)


@dataclass(frozen=True)
class _Case:
    outputs: Mapping[str, _Judged]
    runs: int
    seconds: float


class TargetTally:
    """Judges the cases of one entry under the tolerances of `plan`. It keeps no arrays."""

    def __init__(self, plan: TargetPlan, *, evidence: bool = False) -> None:
        self.pool = Pool()
        self._plan, self._cases = plan, dict[str, _Case]()
        self._evidence_left = dict.fromkeys((False, True), _RUNS_WITH_EVIDENCE if evidence else 0)
        self._constants = ConstantAnswers(plan.tolerance_for, plan.may_be_weak)
        self._accuracy = AccuracyMeter(plan, plan.entry.labels) if plan.entry.labels else None

    def add(self, spec: FixtureSpec, runs: Sequence[PairedRun], seconds: float = 0.0) -> None:
        """Adds one case. Raises TargetError if a tolerance or the labels do not suit it."""
        plan = self._plan
        try:
            for run in runs:
                self._constants.add(run.golden)
        except UsageError as error:
            raise TargetError(str(error), plan.tolerance_place) from error
        goldens = [{**run.run.golden.behind, **run.golden} for run in runs]
        fitted = fit_to_runs(
            plan.tolerance_for,
            goldens,
            runs[0].run.golden.inputs,
            plan.behind,
            has_state=plan.has_state,
        )
        by_output: dict[str, list[_Judged]] = {}
        has_failed = False
        for number, (run, tolerance_for) in enumerate(zip(runs, fitted, strict=True)):
            tensors = compare_all(run.golden, run.actual, tolerance_for, self.pool)
            fails = not all(tensor.passed for tensor in tensors)
            if self._evidence_left[fails] and not (fails and has_failed):
                self._evidence_left[fails] -= 1
                tensors = add_evidence(tensors, run.golden, run.actual)
            if fails and not has_failed:
                tensors, has_failed = _with_hints(tensors, run), True
            for tensor in tensors:
                golden, tolerance = run.golden[tensor.name], tolerance_for(tensor.name)
                noise = () if tolerance.snr is None else (_noise(golden, run.actual[tensor.name]),)
                share = share_of(tensor, golden, tolerance)
                is_named = len(runs) > 1 and not tensor.passed
                judged = _Judged(
                    _without_advice(tensor, number if is_named else None), share, noise
                )
                by_output.setdefault(tensor.name, []).append(judged)
        if self._accuracy:
            self._accuracy.add(spec, [(run.golden, run.actual) for run in runs])
        outputs = {name: _together(parts) for name, parts in by_output.items()}
        self._cases[spec.name] = _Case(outputs, len(runs), seconds)

    def accuracy(self) -> causes.LabelAccuracy | None:
        return self._accuracy.result() if self._accuracy else None

    def weaknesses(self) -> tuple[list[Cause], list[Cause]]:
        """Returns the outputs that a constant answer passes, as (errors, warnings).

        An output that is rightly constant, such as the class of a detector with one class, is only
        a warning. It must have a tight tolerance, and stand beside an output that can fail.
        """
        found, tolerances = list(self._constants.weaknesses()), self._plan.tolerances
        read = {name for name, tolerance in tolerances.items() if tolerance.reads_values}
        named = {name for tolerance in tolerances.values() for name in tolerance.named_outputs}
        errors: list[Cause] = [
            weak
            for weak in found
            if read <= {other.output for other in found}
            or weak.weakness.kind in (WeaknessKind.ALL_NAN, WeaknessKind.NO_BOXES)
            or (weak.output not in named and _is_loose(tolerances[weak.output]))
        ]
        return errors, [weak for weak in found if weak not in errors]

    def outputs(self) -> dict[str, TensorResult]:
        """Returns each output's result over all cases. Its cause is that of one failing case."""
        parts = self._over_cases()
        tensors = (replace(p.tensor, agreement=p.share or p.tensor.agreement) for p in parts)
        return {tensor.name: tensor for tensor in with_pooled(tensors, self.pool)}

    def unexcused(self) -> list[TensorResult]:
        """Returns the failures that no share can excuse, such as a wrong shape or NaN."""
        return [part.tensor for part in self._over_cases() if not (part.share or part.passed)]

    def _over_cases(self) -> list[_Judged]:
        names = dict.fromkeys(name for case in self._cases.values() for name in case.outputs)
        return [_together(list(self._by_case(name).values())) for name in names]

    def _by_case(self, name: str) -> dict[str, _Judged]:
        return {n: case.outputs[name] for n, case in self._cases.items() if name in case.outputs}

    def results(self, key: ResultKey) -> tuple[Result, list[Result]]:
        """Returns (the entry's result, the result of each case if the entry has cases)."""
        outputs, accuracy = self.outputs(), self.accuracy()
        together = [tensor for tensor in self.pool.results() if not tensor.passed]
        limits = {tensor.name: self._noise_limit(tensor) for tensor in together}
        passed = {name for name, tensor in outputs.items() if tensor.passed}
        cases = [
            self._case_result(key._replace(name=name), case, passed, limits)
            for name, case in self._cases.items()
        ]
        summaries = {name: self._summary(tensor, limits) for name, tensor in outputs.items()}
        found: list[Cause] = [causes.OfOutput(name, own) for name, own in summaries.items()]
        found += failures(together)
        if key.name in self._cases:
            [only], cases = cases, []
            failed = [tensor for tensor in outputs.values() if not tensor.passed]
            first_runs = (c for c in only.causes if isinstance(c, causes.FirstRunThatDiffers))
            found = [*first_runs, *failures(failed)] if failed else found
            runs = {tensor.name: tensor.run for tensor in only.tensors}
            tensors = [t if t.passed else replace(t, run=runs[t.name]) for t in outputs.values()]
        else:
            tensors = [
                replace(
                    t,
                    cause=None if t.passed else summaries[t.name],
                    evidence=pooled_evidence([t]),
                    run=None,
                )
                for t in outputs.values()
            ]
        is_right = len(passed) == len(outputs) and (accuracy is None or accuracy.passed)
        status = Status.PASSED if is_right else Status.FAILED
        entry = key.result(status, *found, *filter(None, [accuracy]))
        return replace(entry, tensors=tuple(tensors)), cases

    def _noise_limit(self, whole: TensorResult) -> float:
        """Returns the largest mean squared error that the output's `snr` allows in a run."""
        noise = [value for part in self._by_case(whole.name).values() for value in part.noise]
        bound = self._plan.tolerance_for(whole.name).snr
        if bound is None or whole.snr is None or whole.snr >= bound:
            return np.inf
        finite = [value for value in noise if np.isfinite(value)] or [0.0]
        return float(np.mean(finite) * 10 ** ((whole.snr - bound) / 10))

    def _summary(self, tensor: TensorResult, limits: Mapping[str, float]) -> causes.OutputOverCases:
        cases, limit = self._by_case(tensor.name), limits.get(tensor.name, np.inf)
        differing = [
            name.rpartition("/")[2]
            for name, part in cases.items()
            if not part.passed
            or max(part.noise, default=0) > limit
            or (part.share and part.share.measure != by_values.MEASURE and part.share.share < 1)
        ]
        shares = [part.share for part in cases.values() if part.share]
        return causes.OutputOverCases(
            pooled(shares) if shares else None,
            len(cases),
            sum(part.passed for part in cases.values()),
            tensor.max_abs,
            tuple(differing),
            tensor.snr,
            self._plan.tolerance_for(tensor.name).snr,
            sum(not (part.share or part.passed) for part in cases.values()),
        )

    def _case_result(
        self, key: ResultKey, case: _Case, passed: set[str], limits: Mapping[str, float]
    ) -> Result:
        """Returns one case's result. The outputs in `passed` pass over all cases together."""
        own = list(_failing_where_noisy(case, limits))
        tensors = tuple(replace(t, passed=True) if t.name in passed else t for t in own)
        found: tuple[Cause, ...] = failures(own)
        if runs := [t.run for t in tensors if not t.passed and t.run is not None]:
            first = causes.FirstRunThatDiffers(min(runs), case.runs, self._plan.has_state)
            found = (first, *found)
        if not all(tensor.passed for tensor in tensors):
            result = key.result(Status.FAILED, *found)
        else:
            result = key.result(
                Status.PASSED, *found, *([causes.CasesPassTogether()] if found else ())
            )
        return replace(result, tensors=tensors, seconds=case.seconds)


def _with_hints(tensors: Sequence[TensorResult], run: PairedRun) -> tuple[TensorResult, ...]:
    """Adds a hint to each failure where another of the target's outputs matches the golden."""
    explained = {tensor.name: _without_advice(tensor, None) for tensor in tensors}
    # Each hint looks through all the outputs, so only the failures that reports show get one.
    for tensor in [tensor for tensor in explained.values() if tensor.cause][:MOST_EXAMPLES]:
        hint = hints.hint_for_failure(tensor.name, run.ports[tensor.name], run.run)
        if hint and tensor.cause:
            explained[tensor.name] = replace(
                tensor, cause=causes.FailureWithHint(tensor.cause, hint)
            )
    return tuple(explained.values())


def _failing_where_noisy(case: _Case, limits: Mapping[str, float]) -> Iterator[TensorResult]:
    """Yields each output's result in `case`. It fails if a run's noise is above its limit."""
    for name, part in case.outputs.items():
        noisy = [run for run, noise in enumerate(part.noise) if noise > limits.get(name, np.inf)]
        if noisy and part.tensor.passed:
            run = noisy[0] if case.runs > 1 else None
            yield replace(part.tensor, passed=False, cause=causes.NoisyCase(), run=run)
        else:
            yield part.tensor


def _is_loose(tolerance: Tolerance) -> bool:
    return tolerance != Tolerance() and tolerance.is_weaker_than(FIXED)


def _noise(golden: np.ndarray, actual: np.ndarray) -> float:
    if golden.shape != actual.shape or not golden.size:
        return 0.0
    with np.errstate(over="ignore"):
        return float(np.mean(np.square(absolute_error(golden, actual))))


def _without_advice(tensor: TensorResult, run: int | None) -> TensorResult:
    """Removes "would pass with atol ...". Only `calibrate` can tell noise from a broken file."""
    if isinstance(tensor.cause, WrongValues):
        tensor = replace(tensor, cause=replace(tensor.cause, passes_with=None))
    return tensor if run is None else replace(tensor, run=run)
