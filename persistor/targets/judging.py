"""The two tasks that a worker does for a target: judge its outputs, and compare its layers."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from persistor.compare.tolerance import NO_OVERRIDE, ToleranceOverride
from persistor.errors import PersistorError
from persistor.layers.causes import LayerComparison
from persistor.manifest.spec import TargetSpec
from persistor.results import Cause, Result, ResultKey, Status, unsupported
from persistor.runtimes import StartError, UnsupportedError
from persistor.runtimes.file_graph import Precision
from persistor.runtimes.interface import Session
from persistor.targets import causes, diagnosis, quantisation, thresholds
from persistor.targets.faults import snr_of
from persistor.targets.feeding import first_calls, pair_inputs
from persistor.targets.measures import is_signal
from persistor.targets.plan import (
    GoldenTensors,
    StoredCase,
    TargetError,
    TargetPlan,
    make_plan,
    open_target,
)
from persistor.targets.running import PairedRun, UnpairedError, read_runs, run_case
from persistor.targets.tally import TargetTally
from persistor.tensors import Arrays

# `check` keeps cases to explain a failure until they hold this many values.
_MOST_VALUES_KEPT = 2**22


@dataclass(frozen=True)
class Request:
    """What the command asks of each target."""

    override: ToleranceOverride = NO_OVERRIDE
    evidence: bool = False
    proposes: bool = False
    """Whether to propose a threshold, and not to judge the target by the one that it has."""
    layers: bool | None = None
    """Whether to compare the layers. If None, they are compared where that may find a fault."""


@dataclass(frozen=True)
class TargetResults:
    entry: Result
    cases: Sequence[Result] = ()
    layer_outputs: Mapping[str, str] | None = None
    """The target's name for each output, if its layers are to be compared next."""
    suspicion: causes.Fault | None = None
    """Why the layers must have no fault, although the outputs pass."""


def judge_target(
    target: TargetSpec, cases: Sequence[StoredCase], request: Request
) -> TargetResults:
    started, key = time.perf_counter(), ResultKey(cases[0].spec.entry, target=target.name)
    try:
        plan = make_plan(cases[0].spec, target, [case.record for case in cases], request.override)
        with open_target(plan) as session:
            found = _Judge(key, session, plan, request).judge(cases)
    except UnsupportedError as error:
        entry = replace(key.error(error), status=Status.UNSUPPORTED)
        found = TargetResults(replace(entry, faulty_ops=unsupported(error.ops)))
    except UnpairedError as error:
        found = TargetResults(replace(key.result(Status.ERROR, error.cause), place=target.place()))
    except PersistorError as error:
        found = TargetResults(key.error(error, target.place()))
    return replace(found, entry=replace(found.entry, seconds=time.perf_counter() - started))


@dataclass
class _Judge:
    key: ResultKey
    session: Session
    plan: TargetPlan
    request: Request
    kept: list[tuple[StoredCase, Sequence[PairedRun]]] = field(default_factory=list)
    errors: list[Result] = field(default_factory=list)
    adaptations: dict[Cause, None] = field(default_factory=dict)
    warnings: dict[Cause, None] = field(default_factory=dict)

    def judge(self, cases: Sequence[StoredCase]) -> TargetResults:
        session, request = self.session, self.request
        tally = TargetTally(self.plan, evidence=request.evidence)
        for case, runs, seconds in self._run(cases):
            if not request.proposes:
                tally.add(case.spec, runs, seconds)
        if not self.kept:
            return TargetResults(self.key.result(Status.ERROR), self.errors)
        entry, results = (self._propose(), []) if request.proposes else self._conclude(tally)
        signs = self._look_inside(entry)
        if signs.fault:
            entry = as_broken(entry, signs.fault)
        entry = replace(
            entry,
            warnings=(*dict.fromkeys([*session.warnings, *self.warnings]), *entry.warnings),
            adaptations=tuple(dict.fromkeys([*session.notes, *self.adaptations])),
            repairs=session.repairs,
        )
        suspicion = signs.suspicion if entry.status is Status.PASSED else None
        layer_outputs = self._layer_outputs(entry, suspicion)
        return TargetResults(entry, [*results, *self.errors], layer_outputs, suspicion)

    def _look_inside(self, entry: Result) -> quantisation.Signs:
        """Looks for the mistakes that an `snr` bound, written or proposed, leaves room for."""
        has_snr = any(own.snr is not None for own in self.plan.tolerances.values())
        is_wanted = (has_snr or self.request.proposes) and self.request.layers is not False
        is_random = all(diagnosis.has_random_inputs(case, Precision.INT8) for case, _ in self.kept)
        if not is_wanted or is_random or entry.status is Status.ERROR:
            return quantisation.Signs()
        goldens = (run.run.golden for _, runs in self.kept for run in runs)
        return quantisation.look_inside(goldens, self.session, self.plan)

    def _run(
        self, cases: Sequence[StoredCase]
    ) -> Iterator[tuple[StoredCase, list[PairedRun], float]]:
        """Yields each case that ran, with its runs and its seconds. The others go to `errors`."""
        values = 0
        for case in cases:
            started = time.perf_counter()
            try:
                goldens = read_runs(case.folder, self.session, self.plan)
                runs = run_case(goldens, self.session, self.plan)
            except (TargetError, UnsupportedError, StartError):
                raise
            except PersistorError as error:
                key = self.key._replace(name=case.spec.name)
                self.errors.append(key.error(error, self.plan.target.place()))
                continue
            for run in runs:
                self.adaptations |= dict.fromkeys(run.adaptations)
                self.warnings |= dict.fromkeys(run.run.warnings)
            if self.request.proposes or values < _MOST_VALUES_KEPT:
                self.kept.append((case, runs))
                values += sum(v.size for g in goldens for v in {**g.inputs, **g.outputs}.values())
            yield case, runs, time.perf_counter() - started

    def _propose(self) -> Result:
        found = thresholds.propose(self.kept, self.session, self.plan)
        is_refused = isinstance(found, causes.NoThreshold)
        return self.key.result(Status.FAILED if is_refused else Status.PASSED, found)

    def _conclude(self, tally: TargetTally) -> tuple[Result, list[Result]]:
        entry, cases = tally.results(self.key)
        errors, warnings = tally.weaknesses()
        if entry.status is Status.PASSED and self._is_out_of_range():
            error = self.key.result(Status.ERROR, causes.FaultKind.RANDOM_INPUTS.of())
            return replace(error, place=self.plan.entry.place()), []
        if entry.status is Status.FAILED:
            found = (*entry.causes, *self._explain(entry))
            return replace(entry, causes=found, warnings=(*errors, *warnings)), cases
        if errors:
            error = self.key.result(Status.ERROR, *map(causes.CannotFail, errors))
            return replace(error, place=self.plan.tolerance_place), []
        return replace(entry, warnings=tuple(warnings)), cases

    def _is_out_of_range(self) -> bool:
        """Returns whether the inputs span the default ranges, which quantised tensors clip."""
        has_ranges = any(case.record.provenance.ranges for case, _ in self.kept)
        return has_ranges and self.session.precision in (Precision.INT8, Precision.INT16)

    def _explain(self, entry: Result) -> list[Cause]:
        """Returns the faults that the failed outputs show, or else advice to run `calibrate`."""
        precision, plan = self.session.precision, self.plan
        is_random = all(diagnosis.has_random_inputs(case, precision) for case, _ in self.kept)
        if is_random and precision in diagnosis.QUANTISED:
            return [causes.FaultKind.RANDOM_INPUTS.of()]
        cases = [runs for _, runs in self.kept]
        runs, snrs = [run for runs in cases for run in runs], dict[str, float | None]()
        for tensor in (tensor for tensor in entry.tensors if not tensor.passed):
            pair = diagnosis.aligned(tensor.name, runs, plan)
            snrs[tensor.name] = snr_of([pair]) if pair and is_signal(*pair) else None
        faults = list(diagnosis.faults_of(cases, snrs, self.session, plan)) if snrs else []
        signals = [(snr, name) for name, snr in snrs.items() if snr is not None]
        if faults or not signals or any(own.snr is not None for own in plan.tolerances.values()):
            return faults
        snr, name = min(signals)
        return [causes.TryCalibrate(name, snr)]

    def _layer_outputs(self, entry: Result, suspicion: Cause | None) -> Mapping[str, str] | None:
        proposed, refused = entry.find(causes.Thresholds), entry.find(causes.NoThreshold)
        if suspicion:
            may_find_fault = True
        elif refused:
            may_find_fault = refused.is_broken is not False
        elif proposed:
            may_find_fault = bool(proposed.keys)
        else:
            may_find_fault = entry.status is Status.FAILED and not self._is_out_of_range()
        is_wanted = may_find_fault if self.request.layers is None else self.request.layers
        if not (is_wanted and self.session.has_inner_tensors):
            return None
        runs = self.kept[0][1][:1]
        ports = runs[0].ports.items()
        return {name: port.name for name, port in ports if diagnosis.aligned(name, runs, self.plan)}


def as_broken(entry: Result, *faults: Cause) -> Result:
    """Returns `entry` as a failure that names `faults`. A proposed threshold is withdrawn."""
    found: tuple[Cause, ...] = (*entry.causes, *faults)
    if (refused := entry.find(causes.NoThreshold)) or entry.find(causes.Thresholds):
        reasons = refused.reasons if refused and refused.is_broken else ()
        found = (causes.NoThreshold(True, (*reasons, *faults)),)
    elif entry.status is Status.PASSED:
        found = (causes.FaultWithinThreshold(), *faults)
    return replace(entry, status=Status.FAILED, causes=found)


def compare_target_layers(
    target: TargetSpec, cases: Sequence[StoredCase], outputs: Mapping[str, str], has_failed: bool
) -> LayerComparison:
    """Compares the target's inner tensors with its source's, on the first samples of `cases`."""
    from persistor.layers.locating import compare_layers  # This loads TensorFlow.

    plan = make_plan(cases[0].spec, target, [case.record for case in cases], NO_OVERRIDE)
    with open_target(plan) as session:
        first = read_runs(cases[0].folder, session, plan)[0]
        inputs = pair_inputs(first, session, plan)

        def samples() -> Iterator[Arrays]:
            for case in cases:
                runs = read_runs(case.folder, session, plan)
                yield from (run.feedable for run in (runs[:1] if plan.has_state else runs))

        def feeds_for(arrays: Arrays) -> list[Arrays]:
            return first_calls(GoldenTensors(arrays, {}, {}), inputs, session, plan)

        return compare_layers(
            cases[0].spec,
            cases[0].folder,
            session,
            samples(),
            feeds_for,
            outputs,
            has_failed=has_failed,
        )
