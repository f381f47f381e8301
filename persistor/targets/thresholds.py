"""Proposes a threshold for a target, or says why no threshold should be set.

A threshold is fitted to the file that it is shown, so a broken file would get one that it passes.
`calibrate` therefore first asks whether the goldens can tell, and whether the file is only noisy.
"""

import bisect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from persistor.compare import Tolerance, ToleranceOverride, failures
from persistor.compare.differences import widen
from persistor.compare.snr import Snr
from persistor.compare.tolerance import NO_OVERRIDE, round_up
from persistor.results import Agreement, Cause, TensorResult
from persistor.runtimes.file_graph import Precision
from persistor.runtimes.interface import Session
from persistor.targets import margins
from persistor.targets.causes import (
    FailureWithHint,
    FaultKind,
    LabelAccuracy,
    NoThreshold,
    OfOutput,
    Proposal,
    Thresholds,
)
from persistor.targets.diagnosis import LEAST_SNRS, QUANTISED, aligned, faults_of, has_random_inputs
from persistor.targets.faults import is_distribution, joined
from persistor.targets.measures import Keys, measures, score_output
from persistor.targets.plan import StoredCase, TargetPlan, make_plan
from persistor.targets.running import PairedRun
from persistor.targets.tally import TargetTally

Cases = Sequence[tuple[StoredCase, Sequence[PairedRun]]]

# A runtime that does not tell its precision is taken to be quantised if its SNR is below this.
_FINE_SNR = 40.0
_FLOAT_SNR = LEAST_SNRS[Precision.FLOAT32]
# A picture or a sound has enough values to show the noise. A few scores do not.
_LARGE_SAMPLE, _FEWEST_LARGE_SAMPLES, _FEWEST_SAMPLES = 256, 3, 8
# A low SNR is blamed on the goldens if their spread is under this share of their values.
_ALIKE_SPREAD, _ALIKE_SNR = 0.1, 15.0
# A constant answer reaches 0 dB.
_LOWEST_BOUND = 3.0
# An `snr` above this already fails a file whose scale is 3% off.
_SNR_THAT_BOUNDS_SCALE, _WIDEST_SCALE_BOUND = 30.0, 0.2
# The share of classes, masks or boxes that must agree. For a float file, it is also their IoU.
_LEAST_SHARE, _LEAST_FOR_FLOATS = 0.7, 0.95
_MOST_ACCURACY_DROP = 0.05
# The values of `min` to try for an IoU or a cosine. Each allows about twice the loss of the next.
_MINIMUMS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9999)
# Nine in ten masks or boxes set `min`, so that a few bad ones do not lower it for all.
_TYPICAL_SHARE = 0.9
_SCORES_THAT_COUNT = (0.3, 0.5)
_BY_THRESHOLD = ("iou", "cosine")


def propose(cases: Cases, session: Session, plan: TargetPlan) -> Thresholds | NoThreshold:
    return _TargetCalibration(cases, session, plan).propose()


@dataclass(frozen=True)
class _TargetCalibration:
    cases: Cases
    session: Session
    plan: TargetPlan

    @property
    def runs(self) -> list[PairedRun]:
        """The runs that have every output. An intermediate in a branch may be absent from some."""
        names = self.cases[0][1][0].golden.keys()
        return [run for _, runs in self.cases for run in runs if run.golden.keys() >= names]

    def propose(self) -> Thresholds | NoThreshold:
        precision, current = self.session.precision, self._judge(self.plan)
        keys = self._with_scores(measures(self.runs, self.plan))
        trial = self._try(keys, _MINIMUMS[0])
        outputs = trial.outputs()
        noisy = self._noisy(current.outputs(), outputs, precision)
        if not noisy:
            if weaknesses := current.weaknesses()[0]:
                return NoThreshold(False, tuple(weaknesses))
            figures = {name: Proposal({}, tensor.snr) for name, tensor in outputs.items()}
            return Thresholds(figures, {}, trial.accuracy())
        doubts = tuple(self._doubts({name: outputs[name] for name in noisy}, precision))
        # A fault in a float file shows on any sample. One in a quantised file hides in the noise.
        if doubts and precision in QUANTISED:
            return NoThreshold(False, doubts)
        if faults := tuple(self._faults(keys, trial, noisy, precision)):
            if precision in QUANTISED and (alike := tuple(self._alike_samples(outputs, noisy))):
                return NoThreshold(None, alike)
            return NoThreshold(True, (*faults, *_hints(current)))
        is_coarse = any((outputs[name].snr or 0) < _FINE_SNR for name in noisy)
        if doubts and precision is None and is_coarse:
            return NoThreshold(False, doubts)
        return self._fit(keys, trial, noisy)

    def _golden(self, name: str) -> np.ndarray:
        return joined([run.golden[name] for run in self.runs])

    def _judge(self, plan: TargetPlan) -> TargetTally:
        tally = TargetTally(plan)
        for case, runs in self.cases:
            tally.add(case.spec, runs)
        return tally

    def _plan_with(self, keys: Mapping[str, Keys]) -> TargetPlan:
        """Returns the plan of a target that has `keys` under `outputs`, and no `tolerance`."""
        overrides = {
            name: ToleranceOverride.of(own, self.plan.tolerance_for(name))
            for name, own in keys.items()
        }
        target = replace(self.plan.target, tolerance=NO_OVERRIDE, outputs=overrides)
        records = [case.record for case, _ in self.cases]
        return make_plan(self.plan.entry, target, records, NO_OVERRIDE)

    def _try(self, keys: Mapping[str, Keys], least: float) -> TargetTally:
        """Counts what agrees under `keys`. `least` is the `min` of each IoU and cosine."""

        def counting(own: Keys) -> Keys:
            if own.get("compare") in _BY_THRESHOLD:
                return own | {"min": least, "mismatch": 0.0}
            is_by_value = own.get("compare", "values") in ("values", "unordered")
            if is_by_value:
                # Values are counted only if some share of them may differ.
                return own if "snr" in own else own | {"mismatch": 1e-12}
            return own if own["compare"] == "shape" else own | {"min": 1.0}

        return self._judge(self._plan_with({name: counting(own) for name, own in keys.items()}))

    def _with_scores(self, keys: dict[str, Keys]) -> dict[str, Keys]:
        """Leaves out the boxes with low scores, if those are what a detector disagrees on."""
        for name in [name for name, own in keys.items() if "with" in own and "above" not in own]:
            scores = score_output(keys[name], self.runs, name)
            if not scores or keys[name]["compare"] != "iou":
                continue
            for above in _SCORES_THAT_COUNT:
                found = self._try(keys, _MINIMUMS[0]).outputs()[name].agreement
                counted = sum(int((run.golden[scores] > above).sum()) for run in self.runs)
                if found and found.share < _TYPICAL_SHARE and counted >= _FEWEST_SAMPLES:
                    keys[name] |= {"scores": scores, "above": above}
        return keys

    def _noisy(
        self,
        current: Mapping[str, TensorResult],
        trial: Mapping[str, TensorResult],
        precision: Precision | None,
    ) -> list[str]:
        """Returns the outputs that need a threshold. Passing a loose tolerance proves nothing."""

        def is_close(name: str) -> bool:
            if (snr := trial[name].snr) is None:
                return trial[name].passed and not trial[name].mismatched
            is_default = self.plan.tolerance_for(name) == Tolerance()
            return is_default or snr >= _FLOAT_SNR

        read = [name for name in trial if self.plan.tolerance_for(name).reads_values]
        noisy = [name for name in read if not (current[name].passed and is_close(name))]
        if noisy or precision in QUANTISED:
            # Classes that agree in this conversion need not all agree in the next.
            classes = (name for name in read if trial[name].snr is None)
            varied = [name for name in classes if len(np.unique(self._golden(name))) > 1]
            return [name for name in read if name in noisy or name in varied]
        return []

    def _doubts(
        self, outputs: Mapping[str, TensorResult], precision: Precision | None
    ) -> Iterator[Cause]:
        """Yields the reasons why these goldens cannot tell a noisy file from a broken one."""
        if all(has_random_inputs(case, precision) for case, _ in self.cases):
            yield FaultKind.RANDOM_INPUTS.of()
            return
        samples = [sample for run in self.runs for sample in _samples(run)]
        values = max(sum(run.golden[name].size for run in self.runs) for name in outputs)
        is_large = _has_boxes(outputs.values()) or values >= _LARGE_SAMPLE * len(samples)
        least = _FEWEST_LARGE_SAMPLES if is_large else _FEWEST_SAMPLES
        if len(set(samples)) < least:
            yield FaultKind.TOO_FEW_SAMPLES.of(len(set(samples)), least)

    def _alike_samples(
        self, outputs: Mapping[str, TensorResult], noisy: Sequence[str]
    ) -> Iterator[Cause]:
        """Yields the outputs whose SNR may be low only because their samples hardly differ."""
        for name in () if _has_boxes(outputs[name] for name in noisy) else noisy:
            if (snr := outputs[name].snr) is not None and snr < _ALIKE_SNR:
                golden = widen(self._golden(name))
                spread = np.linalg.norm(golden - golden.mean(0)) / (np.linalg.norm(golden) or 1)
                if spread < _ALIKE_SPREAD:
                    yield OfOutput(name, FaultKind.ALIKE_SAMPLES.of(float(spread)))

    def _faults(
        self,
        keys: Mapping[str, Keys],
        trial: TargetTally,
        noisy: Sequence[str],
        precision: Precision | None,
    ) -> Iterator[Cause]:
        """Yields the reasons to call the target broken."""
        outputs, plan = trial.outputs(), self._plan_with(keys)
        snrs = {name: outputs[name].snr for name in noisy}
        yield from faults_of([runs for _, runs in self.cases], snrs, self.session, plan)
        least = _LEAST_SHARE
        if precision is Precision.FLOAT32:
            least, outputs = _LEAST_FOR_FLOATS, self._try(keys, _LEAST_FOR_FLOATS).outputs()
        for name in noisy:
            found = outputs[name].agreement
            is_only_measure = found and (snrs[name] is None or found.unit == "boxes")
            if found and is_only_measure and found.share < least:
                yield OfOutput(name, FaultKind.TOO_DIFFERENT.of(found.share, found.unit))
        if accuracy := trial.accuracy():
            score = accuracy.overall
            if score.drop - margins.accuracy_margin(accuracy) > _MOST_ACCURACY_DROP:
                yield FaultKind.LESS_ACCURATE.of(score.source / score.total, score.target_share)
        yield from failures(trial.unexcused())

    def _fit(
        self, keys: Mapping[str, Keys], trial: TargetTally, noisy: Sequence[str]
    ) -> Thresholds | NoThreshold:
        outputs, accuracy = trial.outputs(), trial.accuracy()
        proposals = {name: Proposal(self._written(name), outputs[name].snr) for name in keys}
        counts = {own.get("count") for own in keys.values()}  # The boxes' tolerance covers them.
        for name in noisy:
            own, agreement = dict(keys[name]), None if name in counts else outputs[name].agreement
            if own.pop("snr", None) is not None and name in trial.pool.meters:
                measured = trial.pool.meters[name].measure()
                if (bounds := self._signal_bounds(name, measured, keys)) is None:
                    uneven = FaultKind.UNEVEN_SAMPLES.of(measured.samples)
                    return NoThreshold(None, (OfOutput(name, uneven),))
                own = bounds | own
            if agreement and own.get("compare") in _BY_THRESHOLD:
                own["min"], agreement = self._typical_minimum(name, keys, agreement)
            if agreement and ("snr" not in own or own.get("compare", "values") != "values"):
                own |= _share_bound(agreement, own)
            proposals[name] = Proposal(own, outputs[name].snr, agreement)
        if accuracy:
            found = proposals[accuracy.output]
            proposals[accuracy.output] = replace(found, keys={**found.keys, **_drop(accuracy)})
        final = self._judge(self._plan_with({n: dict(p.keys) for n, p in proposals.items()}))
        if weaknesses := final.weaknesses()[0]:
            return NoThreshold(False, tuple(weaknesses))
        if failed := failures(final.outputs().values()):
            return NoThreshold(True, failed)
        return Thresholds(proposals, self._target_keys(proposals), accuracy)

    def _written(self, name: str) -> Keys:
        """Returns the keys that the target has now for an output that needs no new ones."""
        return self.plan.target.tolerance.given() | self.plan.overrides[name].given()

    def _signal_bounds(self, name: str, measured: Snr, keys: Mapping[str, Keys]) -> Keys | None:
        """Returns `snr`, with `scale` and `log_error` where they help. None if `snr` is too low."""
        pair = aligned(name, self.runs, self._plan_with(keys))
        is_probability = keys[name].get("compare") in ("top_k", "decisions")
        has_probabilities = pair and is_probability and 0 <= pair[0].min() <= pair[0].max() <= 1
        snr = margins.snr_bound(measured, pair[0] if pair and has_probabilities else None)
        if snr < _LOWEST_BOUND:
            return None
        bounds: Keys = {"snr": int(snr) if snr.is_integer() else snr}
        if pair and snr < _SNR_THAT_BOUNDS_SCALE:
            scale = margins.scale_bound(*map(widen, pair))
            bounds |= {"scale": scale} if scale < _WIDEST_SCALE_BOUND else {}
        if pair and is_probability and is_distribution(pair[0]) and measured.db < _FLOAT_SNR:
            bounds["log_error"] = margins.log_error_bound(*map(widen, pair))
        return bounds

    def _typical_minimum(
        self, name: str, keys: Mapping[str, Keys], loosest: Agreement
    ) -> tuple[float, Agreement]:
        """Returns a `min` one step below what most samples reach, and the agreement under it."""

        def agreement(least: float) -> Agreement:
            return self._try(keys, least).outputs()[name].agreement or loosest

        def is_too_high(least: float) -> bool:
            return agreement(least).agreeing < _TYPICAL_SHARE * loosest.agreeing

        reached = bisect.bisect_left(_MINIMUMS, True, key=is_too_high) - 1
        least = _MINIMUMS[max(reached - 1, 0)]
        return least, agreement(least)

    def _target_keys(self, proposals: Mapping[str, Proposal]) -> dict[str, object]:
        target = self.plan.target
        if len(proposals) == 1 and target.outputs is None:
            return {"tolerance": next(iter(proposals.values())).keys}
        # Every output is listed, because `outputs` also says which are compared at all.
        outputs = {"outputs": {name: proposal.keys for name, proposal in proposals.items()}}
        return {**({} if target.tolerance == NO_OVERRIDE else {"tolerance": {}}), **outputs}


def _has_boxes(outputs: Iterable[TensorResult]) -> bool:
    return any(tensor.agreement and tensor.agreement.unit == "boxes" for tensor in outputs)


def _hints(tally: TargetTally) -> Iterator[Cause]:
    for name, tensor in tally.outputs().items():
        if not tensor.passed and isinstance(tensor.cause, FailureWithHint):
            yield OfOutput(name, tensor.cause.hint)


def _samples(run: PairedRun) -> list[int]:
    """Returns a hash of the inputs of each sample in `run`."""
    inputs, count = run.run.golden.feedable.values(), run.run.golden.batch_size
    rows = [values.reshape(count, -1) for values in inputs if values.ndim and values.size]
    return [
        hash(tuple(tuple(row[n]) if row.dtype == object else row[n].tobytes() for row in rows))
        for n in range(count)
    ]


def _share_bound(agreement: Agreement, keys: Keys) -> Keys:
    total = max(agreement.total, 1)
    share = margins.most_failures(agreement.total - agreement.agreeing, total) / total
    if keys.get("compare") not in ("top_k", "decisions"):
        return {"mismatch": float(f"{round_up(share * (1 - 1e-6)):.2g}")}
    digits = 10 ** max(2, len(str(total)) - 1)
    return {"min": math.floor((1 - share) * digits + 1e-6) / digits}


def _drop(accuracy: LabelAccuracy) -> Keys:
    allowed = max(accuracy.overall.drop, 0) + margins.accuracy_margin(accuracy)
    return {"accuracy_drop": min(round_up(allowed), 0.5)}
