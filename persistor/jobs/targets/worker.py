"""Opens a target once, and runs it on each of its entry's cases, in a worker."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from persistor.compare import failure_text
from persistor.compare.tolerance import NO_OVERRIDE
from persistor.errors import PersistorError
from persistor.jobs.targets.request import Case, TargetRequest, TargetResult, error_result
from persistor.jobs.targets.thresholds import thresholds_result
from persistor.results import Result, ResultKey, Status, TensorResult
from persistor.runtimes.protocol import UnsupportedError
from persistor.targets.engines.opening import open_engine
from persistor.targets.engines.protocol import Engine
from persistor.targets.golden import Golden, read_golden
from persistor.targets.judging import answer_for, verdicts_on, weaknesses_of
from persistor.targets.plan import Plan, make_plan
from persistor.targets.pooling import Measured, Pooled, measured, pool
from persistor.targets.ports import MisfitError
from persistor.targets.proposals import Probe, figure_of, probe, telling_figure
from persistor.targets.variety import Classes, FirstSample, classes_of, too_few_classes

# Pictures are the bulk of a result, and the page shows no more than this many.
_CASES_WITH_EVIDENCE = 100
# `check` takes further figures only in case it fails, so they must cost little.
_MOST_VALUES_PROBED = 2**20


@dataclass(frozen=True)
class _Outcome:
    """One case, judged by itself."""

    recipe_name: str
    case: str
    outputs: Mapping[str, Measured]
    probes: Mapping[str, Probe]
    weaknesses: Mapping[str, str]
    classes: Mapping[str, Classes]
    adaptations: Sequence[str]
    warnings: Sequence[str]
    seconds: float

    @property
    def verdicts(self) -> tuple[TensorResult, ...]:
        return tuple(output.verdict for output in self.outputs.values())


def perform(request: TargetRequest) -> Result:
    target, recipe = request.target, request.cases[0].recipe
    key = ResultKey(recipe.entry, target=target.name)
    records = [case.record for case in request.cases]
    try:
        override = NO_OVERRIDE if request.proposes else request.options.tolerance
        plan = make_plan(recipe, target, records, override)
        rival = FirstSample(plan)
        with contextlib.closing(open_engine(plan.order)) as engine:
            found = list(_run_cases(request, engine, plan, rival))
    except UnsupportedError as error:
        return replace(key.result(Status.UNSUPPORTED, str(error)), unsupported_ops=error.ops)
    except PersistorError as error:
        return error_result(key.name, target, error)
    outcomes = [outcome for outcome in found if isinstance(outcome, _Outcome)]
    errors = tuple(result for result in found if isinstance(result, Result))
    if not outcomes:
        return _whole(key, Status.ERROR, "", errors)
    whole = _proposed(key, outcomes, plan) if request.proposes else _judged(key, outcomes)
    weak = [] if request.proposes else _weak_throughout(outcomes) or rival.warnings()
    weak += too_few_classes([outcome.classes for outcome in outcomes], plan)
    return replace(
        whole,
        cases=(*whole.cases, *errors),
        warnings=_once([*engine.warnings, *(w for o in outcomes for w in o.warnings), *weak]),
        adaptations=_once([*engine.notes, *(text for o in outcomes for text in o.adaptations)]),
        repairs=engine.repairs,
    )


def _run_cases(
    request: TargetRequest, engine: Engine, plan: Plan, rival: FirstSample
) -> Iterator[_Outcome | Result]:
    failures = 0
    for case in request.cases:
        evidence = request.options.evidence and failures < _CASES_WITH_EVIDENCE
        try:
            golden = read_golden(case.folder, plan, engine)
            outcome = _run_case(
                case, golden, engine, plan, evidence=evidence, probes=request.proposes
            )
            rival.meet(golden)
        except (MisfitError, UnsupportedError):
            raise
        except PersistorError as error:
            yield error_result(case.recipe.name, plan.target, error)
        else:
            failures += not all(verdict.passed for verdict in outcome.verdicts)
            yield outcome


def _run_case(
    case: Case, golden: Golden, engine: Engine, plan: Plan, *, evidence: bool, probes: bool
) -> _Outcome:
    started = time.perf_counter()
    weaknesses = weaknesses_of(golden, plan)
    answer = answer_for(golden, engine, plan)
    verdicts = verdicts_on(answer, evidence=evidence)

    is_small = sum(values.size for values in golden.outputs.values()) <= _MOST_VALUES_PROBED
    has_no_threshold = not plan.target.tolerance.given()

    def probed(verdict: TensorResult) -> Probe:
        name = verdict.name
        return probe(verdict, golden.outputs[name], answer.arrays[name], plan.tolerance_for(name))

    found = {v.name: probed(v) for v in verdicts if probes or (is_small and has_no_threshold)}
    return _Outcome(
        case.recipe.name,
        case.recipe.case or "",
        measured(verdicts, answer),
        found,
        weaknesses,
        classes_of(golden, plan, found if probes else {}),
        answer.adaptations,
        answer.outputs.run.warnings,
        time.perf_counter() - started,
    )


def _judged(key: ResultKey, outcomes: Sequence[_Outcome]) -> TargetResult:
    by_output: dict[str, dict[str, Measured]] = defaultdict(dict)
    for outcome in outcomes:
        for name, output in outcome.outputs.items():
            by_output[name][outcome.case] = output
    outputs = {name: pool(cases) for name, cases in by_output.items()}
    tensors = tuple(output.verdict for output in outputs.values())
    status = Status.PASSED if all(tensor.passed for tensor in tensors) else Status.FAILED
    message = "\n".join(output.text for output in outputs.values())
    advice = [line for t in tensors if not t.passed for line in _advice(t.name, outcomes)][:1]
    if outcomes[0].case:
        cases = tuple(_case_result(key, outcome, outputs) for outcome in outcomes)
        return replace(_whole(key, status, "\n".join([message, *advice]), cases), tensors=tensors)
    own = outcomes[0].verdicts
    message = "\n".join([failure_text(own) or message, *advice])
    return replace(_whole(key, status, message), tensors=own)


def _advice(name: str, outcomes: Sequence[_Outcome]) -> list[str]:
    """For an output that failed by its values, as any quantised one does."""
    probes = [outcome.probes[name] for outcome in outcomes if name in outcome.probes]
    if len(probes) < len(outcomes) or not (agreement := telling_figure(probes)):
        return []
    return [
        f"{name}: {figure_of(agreement)}. If it is meant to be approximate, "
        "`persistor calibrate` proposes a threshold."
    ]


def _case_result(key: ResultKey, outcome: _Outcome, outputs: Mapping[str, Pooled]) -> Result:
    """A case that differs passes where the entry's share is reached, and still says how."""

    def settled(output: Measured) -> TensorResult:
        share = outputs[output.verdict.name].verdict.agreement
        is_outweighed = output.share is not None and share is not None and share.is_enough
        return replace(output.verdict, passed=output.verdict.passed or is_outweighed)

    tensors = tuple(map(settled, outcome.outputs.values()))
    message, status = failure_text(outcome.verdicts), Status.PASSED
    if not all(tensor.passed for tensor in tensors):
        status = Status.FAILED
    elif message:
        message += " The cases pass together."
    result = key._replace(name=outcome.recipe_name).result(status, message)
    return replace(result, tensors=tensors, seconds=outcome.seconds)


def _proposed(key: ResultKey, outcomes: Sequence[_Outcome], plan: Plan) -> TargetResult:
    probes = {name: [outcome.probes[name] for outcome in outcomes] for name in outcomes[0].probes}
    return _whole(key, *thresholds_result(probes, plan))


def _whole(
    key: ResultKey, status: Status, message: str, cases: tuple[Result, ...] = ()
) -> TargetResult:
    return TargetResult(key.name, status, message, target=key.target, cases=cases)


def _weak_throughout(outcomes: Sequence[_Outcome]) -> list[str]:
    """One photograph without a person does not weaken the others."""
    first = outcomes[0].weaknesses
    return [text for name, text in first.items() if all(name in o.weaknesses for o in outcomes)]


def _once(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
