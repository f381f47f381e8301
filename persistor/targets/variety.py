"""Whether an entry's goldens differ enough for a comparison to tell a target from a constant."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from persistor.compare import compare_tensor
from persistor.compare.differences import pooled
from persistor.compare.kinds.top_k import class_counts
from persistor.compare.tolerance import Tolerance, ToleranceOverride
from persistor.compare.verdicts import why_unsuitable
from persistor.results import Agreement
from persistor.targets.golden import Golden
from persistor.targets.plan import Plan
from persistor.targets.proposals import Probe

# A few samples may share a class by chance, and one always does.
_FEWEST_SAMPLES = 5

Classes = Counter[tuple[int, ...]]


def classes_of(golden: Golden, plan: Plan, probes: Mapping[str, Probe]) -> dict[str, Classes]:
    """For each output that is held to `top_k`, or that `probes` would first propose it for."""
    found = {}
    for name in filter(plan.strong.__contains__, golden.outputs):
        values, held = golden.outputs[name], plan.tolerance_for(name)
        probe = probes.get(name)
        if probe and not probe.verdict.passed and next(iter(probe.others), None) == "top_k":
            held = ToleranceOverride(compare="top_k").over(held)
        if held.compare == "top_k" and not why_unsuitable(values, held):
            found[name] = class_counts(values, held)
    return found


def too_few_classes(cases: Sequence[Mapping[str, Classes]], plan: Plan) -> list[str]:
    """A warning for each output that a target could pass without looking at its input."""
    warnings = []
    for name in dict.fromkeys(name for case in cases for name in case):
        counts: Classes = Counter()
        for case in cases:
            counts.update(case.get(name, ()))
        if (total := counts.total()) < _FEWEST_SAMPLES:
            continue
        [(best, count)] = counts.most_common(1)
        if count / total >= _needed(plan.tolerance_for(name)):
            classes = f"class {best[0]}" if len(best) == 1 else f"the same {len(best)} classes"
            warnings.append(
                f"'{name}' could hardly fail by top_k: {count:,} of its {total:,} samples have "
                f"{classes}, so a constant output would pass. Use real inputs of several classes."
            )
    return warnings


def _needed(held: Tolerance) -> float:
    return held.setting("min", 1.0 - held.mismatch) if held.compare == "top_k" else 1.0


class FirstSample:
    """A rival under `cosine` and `iou`, which answers every sample with the first one's golden."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._answers: dict[str, np.ndarray] = {}
        self._figures: dict[str, list[Agreement]] = defaultdict(list)
        self._samples: Counter[str] = Counter()
        self._beaten = {
            name
            for name, held in plan.tolerances.items()
            if held.compare not in ("cosine", "iou")
            or held.named_outputs
            or name not in plan.strong
        }

    def meet(self, golden: Golden) -> None:
        for name in golden.outputs.keys() - self._beaten:
            figure = self._figure(name, golden.outputs[name])
            if figure is None or (figure.needed == 1 and not figure.is_enough):
                self._beaten.add(name)
            else:
                self._figures[name].append(figure)
                self._samples[name] += len(golden.outputs[name])

    def warnings(self) -> list[str]:
        return [
            f"'{name}' could hardly fail by {self._plan.tolerance_for(name).compare}: its "
            f"{self._samples[name]:,} samples are so alike that a constant output, the first of "
            "them, would pass. Use real inputs that differ, or raise min."
            for name, figures in sorted(self._figures.items())
            if name not in self._beaten and self._samples[name] >= _FEWEST_SAMPLES
            if pooled(figures).is_enough
        ]

    def _figure(self, name: str, values: np.ndarray) -> Agreement | None:
        if values.ndim < 2 or not values.size:
            return None
        answer = self._answers.setdefault(name, np.array(values[0]))
        if answer.shape != values.shape[1:]:
            return None
        constant = np.broadcast_to(answer, values.shape)
        return compare_tensor(name, values, constant, self._plan.tolerance_for(name)).agreement
