"""Runs one target on all the cases of its entry, and gives the results. This runs in a worker.

Each case gets a result, and so does the entry. A *share*, which is `mismatch` or the `min` of
`top_k`, applies to the samples of all the cases together, as if they were one batch.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from persistor.compare import compare_all, failures, weak_goldens
from persistor.compare.causes import MOST_EXAMPLES, WeakGolden, WrongValues
from persistor.compare.differences import pooled
from persistor.compare.evidence import add_evidence
from persistor.compare.kinds import values as by_values
from persistor.compare.tolerance import NO_OVERRIDE, Tolerance, ToleranceOverride
from persistor.compare.verdicts import wrong_dtype
from persistor.errors import PersistorError, UsageError
from persistor.fixtures.record import Record
from persistor.manifest.spec import FixtureSpec, TargetSpec
from persistor.results import Agreement, Cause, Result, ResultKey, Status, TensorResult, unsupported
from persistor.runtimes.interface import Port, Session
from persistor.runtimes.protocol import StartError, UnsupportedError
from persistor.targets import causes, hints, thresholds
from persistor.targets.plan import TargetError, TargetPlan, make_plan, open_target
from persistor.targets.running import GoldenTensors, TargetRun, pair_inputs, read_golden, run_target
from persistor.targets.thresholds import OutputProbe

# Pictures make results large, and the HTML report shows no more than this many.
_CASES_WITH_EVIDENCE = 100
# `check` uses probes only to give advice on a failure, so it skips them for larger outputs.
_MOST_VALUES_PROBED = 2**20


@dataclass(frozen=True)
class StoredCase:
    """A golden that is complete and up to date."""

    spec: FixtureSpec
    folder: Path
    record: Record


@dataclass(frozen=True)
class TargetResults:
    entry: Result
    cases: tuple[Result, ...] = ()


@dataclass(frozen=True)
class JudgedCase:
    """The results of one case, before they are combined with the other cases."""

    tensors: tuple[TensorResult, ...]
    shares: Mapping[str, Agreement | None]
    """Each output's counts to add up over all cases. None if the case must pass by itself."""
    probes: Mapping[str, OutputProbe]
    weaknesses: tuple[WeakGolden, ...]
    adaptations: Sequence[Cause]
    warnings: Sequence[Cause]
    seconds: float


class UnpairedError(TargetError):
    def __init__(self, cause: Cause) -> None:
        super().__init__(
            "the golden's tensors cannot be paired with the target's. Pair the tensors under the "
            "target's key `names` in the manifest."
        )
        self.cause = cause


def judge_target(
    target: TargetSpec,
    cases: Sequence[StoredCase],
    override: ToleranceOverride = NO_OVERRIDE,
    *,
    evidence: bool = False,
    proposes: bool = False,
) -> TargetResults:
    """Runs `target` on all `cases`. With `proposes`, returns only proposed thresholds."""
    started, key = time.perf_counter(), ResultKey(cases[0].spec.entry, target=target.name)
    try:
        plan = make_plan(cases[0].spec, target, [case.record for case in cases], override)
        with open_target(plan) as session:
            found = _judge_cases(key, cases, session, plan, evidence=evidence, proposes=proposes)
    except UnsupportedError as error:
        entry = replace(key.error(error), status=Status.UNSUPPORTED)
        found = TargetResults(replace(entry, faulty_ops=unsupported(error.ops)))
    except UnpairedError as error:
        found = TargetResults(replace(key.result(Status.ERROR, error.cause), place=target.place()))
    except PersistorError as error:
        found = TargetResults(key.error(error, target.place()))
    return replace(found, entry=replace(found.entry, seconds=time.perf_counter() - started))


def _judge_cases(
    key: ResultKey,
    cases: Sequence[StoredCase],
    session: Session,
    plan: TargetPlan,
    *,
    evidence: bool,
    proposes: bool,
) -> TargetResults:
    judged: dict[str, JudgedCase] = {}
    errors, failed, baseline = [], 0, thresholds.ConstantBaseline(plan)
    for case in cases:
        try:
            golden = read_golden(case.folder, plan, session)
            with_evidence = evidence and failed < _CASES_WITH_EVIDENCE
            found = judge_case(golden, session, plan, evidence=with_evidence, probes=proposes)
        except (TargetError, UnsupportedError, StartError):
            raise
        except PersistorError as error:
            errors.append(key._replace(name=case.spec.name).error(error, plan.target.place()))
            continue
        judged[case.spec.name] = found
        failed += not all(tensor.passed for tensor in found.tensors)
        baseline.add_case(golden.outputs, found.probes if proposes else {})
    if not judged:
        return TargetResults(key.result(Status.ERROR), tuple(errors))
    weak: list[Cause] = []
    if proposes:
        proposal = thresholds.propose_thresholds(_probes_by_output(judged.values()), plan)
        status = Status.FAILED if isinstance(proposal, causes.NoThreshold) else Status.PASSED
        results = TargetResults(key.result(status, proposal))
    else:
        results = pool_cases(key, judged)
        weak += _weak_in_every_case(list(judged.values())) or baseline.alike_samples()
    warnings = (*session.warnings, *(w for case in judged.values() for w in case.warnings))
    adaptations = (*session.notes, *(a for case in judged.values() for a in case.adaptations))
    entry = replace(
        results.entry,
        warnings=(*dict.fromkeys(warnings), *weak, *baseline.same_classes()),
        adaptations=tuple(dict.fromkeys(adaptations)),
        repairs=session.repairs,
    )
    return TargetResults(entry, (*results.cases, *errors))


def judge_case(
    golden: GoldenTensors,
    session: Session,
    plan: TargetPlan,
    *,
    evidence: bool = False,
    probes: bool = False,
) -> JudgedCase:
    """Runs and compares one case. Raises TargetError if the target or tolerance does not fit."""
    started, expected = time.perf_counter(), golden.outputs
    try:
        weaknesses = weak_goldens(expected, plan.tolerance_for, plan.may_be_weak)
    except UsageError as error:
        place = plan.target.place("outputs" if plan.target.outputs else "tolerance")
        raise TargetError(str(error), place) from error
    if (inputs := pair_inputs(golden, session, plan)).undecided:
        raise UnpairedError(hints.explain_unpaired_inputs(inputs, golden, session, plan))
    run = run_target(golden, inputs, session, plan)
    if (outputs := run.pair_outputs()).undecided:
        raise UnpairedError(hints.explain_unpaired_outputs(outputs, run))
    actual, adaptations = {}, list(run.adaptations)
    for name in expected:
        actual[name], steps = run.adapted(name, outputs.pairs[name])
        if steps := [*outputs.steps(name, plan), *steps]:
            adaptations.append(causes.TensorAdapted(name, False, tuple(steps)))
    if plan.left_out:
        adaptations.append(causes.AdaptationKind.LEFT_OUT.of(*plan.left_out))
    if unread := [name for name in actual if not plan.tolerance_for(name).reads_values]:
        adaptations.append(causes.AdaptationKind.SHAPE_ONLY.of(*unread))
    tensors = compare_all(expected, actual, plan.tolerance_for)
    is_small = sum(values.size for values in expected.values()) <= _MOST_VALUES_PROBED
    probes = probes or (is_small and plan.target.tolerance == NO_OVERRIDE)
    compared = [(t, expected[t.name], actual[t.name], plan.tolerance_for(t.name)) for t in tensors]
    tensors = add_evidence(tensors, expected, actual) if evidence else tensors
    return JudgedCase(
        tuple(_with_hints(tensors, outputs.pairs, run)),
        {item[0].name: _share(*item) for item in compared},
        {item[0].name: thresholds.probe(*item) for item in compared if probes},
        weaknesses,
        adaptations,
        run.warnings,
        time.perf_counter() - started,
    )


def _with_hints(
    tensors: Sequence[TensorResult], ports: Mapping[str, Port], run: TargetRun
) -> Iterator[TensorResult]:
    # Each hint looks through all the outputs, so only the failures that reports show get one.
    shown = [tensor.name for tensor in tensors if not tensor.passed][:MOST_EXAMPLES]
    for tensor in tensors:
        if (cause := tensor.cause) and tensor.name in shown:
            hint = hints.hint_for_failure(tensor.name, ports[tensor.name], run)
            if isinstance(cause, WrongValues) and (hint or ports[tensor.name].quantisation):
                cause = replace(cause, passes_with=None)  # A wider rtol is the wrong remedy here.
            cause = causes.FailureWithHint(cause, hint) if hint else cause
        yield replace(tensor, cause=cause)


def _share(
    result: TensorResult, golden: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> Agreement | None:
    if not tolerance.is_by_value:
        # The scores and classes of boxes are judged by their values, not by their count of rows.
        is_own = result.agreement and result.agreement.measure != by_values.MEASURE
        return result.agreement if is_own else None
    is_comparable = golden.shape == actual.shape and not wrong_dtype(golden, actual, tolerance)
    if not (tolerance.mismatch and tolerance.reads_values and is_comparable):
        return None
    agreeing, needed = golden.size - result.mismatched, 1 - tolerance.mismatch
    return Agreement(by_values.MEASURE, "places", agreeing, golden.size, needed)


def pool_cases(key: ResultKey, judged: Mapping[str, JudgedCase]) -> TargetResults:
    """Combines the cases in `judged`, which is keyed by fixture name, into the entry's result."""
    by_output: dict[str, dict[str, tuple[TensorResult, Agreement | None]]] = defaultdict(dict)
    for name, case in judged.items():
        for tensor in case.tensors:
            by_output[tensor.name][name.rpartition("/")[2]] = tensor, case.shares[tensor.name]
    outputs = {name: _pool_output(name, cases) for name, cases in by_output.items()}
    tensors = tuple(tensor for tensor, _ in outputs.values())
    summary: tuple[Cause, ...] = tuple(causes.OfOutput(n, o) for n, (_, o) in outputs.items())
    status = Status.PASSED if all(tensor.passed for tensor in tensors) else Status.FAILED
    advice = list(_advice(tensors, judged))[:1]
    if key.name in judged:
        own = judged[key.name].tensors
        entry = key.result(status, *(failures(own) or summary), *advice)
        return TargetResults(replace(entry, tensors=own))
    reached = {t.name for t in tensors if t.agreement and t.agreement.is_enough}
    cases = (_case_result(key._replace(name=n), case, reached) for n, case in judged.items())
    return TargetResults(replace(key.result(status, *summary, *advice), tensors=tensors), (*cases,))


def _pool_output(
    name: str, cases: Mapping[str, tuple[TensorResult, Agreement | None]]
) -> tuple[TensorResult, causes.OutputOverCases]:
    """Combines one output's results over `cases`. A case without an Agreement must pass alone."""
    tensors = [tensor for tensor, _ in cases.values()]
    shares = [share for _, share in cases.values() if share]
    total = pooled(shares) if shares else None
    passed = all(tensor.passed for tensor, share in cases.values() if not share)
    passed = passed and (total is None or total.is_enough)
    max_abs = max((t.max_abs for t in tensors if t.max_abs is not None), default=None)
    max_rel = max((t.max_rel for t in tensors if t.max_rel is not None), default=None)
    differing = tuple(
        case
        for case, (tensor, share) in cases.items()
        if not tensor.passed or (share and share.measure != by_values.MEASURE and share.share < 1)
    )
    summary = causes.OutputOverCases(
        total, len(cases), sum(tensor.passed for tensor in tensors), max_abs, differing
    )
    mismatched, cause = sum(tensor.mismatched for tensor in tensors), None if passed else summary
    return TensorResult(
        name, passed, max_abs, max_rel, mismatched, cause=cause, agreement=total
    ), summary


def _case_result(key: ResultKey, case: JudgedCase, reached: set[str]) -> Result:
    """Returns one case's result. Outputs in `reached` pass, since all cases together agree."""
    tensors = tuple(
        replace(tensor, passed=True)
        if tensor.name in reached and case.shares[tensor.name]
        else tensor
        for tensor in case.tensors
    )
    found: tuple[Cause, ...] = failures(case.tensors)
    if not all(tensor.passed for tensor in tensors):
        result = key.result(Status.FAILED, *found)
    else:
        result = key.result(Status.PASSED, *found, *([causes.CasesPassTogether()] if found else ()))
    return replace(result, tensors=tensors, seconds=case.seconds)


def _probes_by_output(cases: Iterable[JudgedCase]) -> dict[str, list[OutputProbe]]:
    probes = defaultdict(list)
    for case in cases:
        for name, probe in case.probes.items():
            probes[name].append(probe)
    return probes


def _advice(tensors: Sequence[TensorResult], judged: Mapping[str, JudgedCase]) -> Iterator[Cause]:
    """Yields advice to run `calibrate`, for each output that fails `compare: values`."""
    probes = _probes_by_output(judged.values())
    for name in (t.name for t in tensors if not t.passed and len(probes[t.name]) == len(judged)):
        for agreement in thresholds.other_agreements(probes[name]).values():
            yield causes.OfOutput(name, causes.TryCalibrate(agreement))


def _weak_in_every_case(cases: Sequence[JudgedCase]) -> list[WeakGolden]:
    """Returns a warning for each output that could hardly fail in any of the `cases`."""
    names = set.intersection(*({weak.output for weak in case.weaknesses} for case in cases))
    return [weak for weak in cases[0].weaknesses if weak.output in names]
