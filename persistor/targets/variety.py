"""Whether an entry's goldens have enough classes for `top_k` to tell a target from a constant."""

from collections import Counter
from collections.abc import Mapping, Sequence

from persistor.compare.comparison import comparison
from persistor.compare.kinds.top_k import class_counts
from persistor.compare.tolerance import Tolerance, ToleranceOverride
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
        if held.compare == "top_k" and not comparison("top_k").misfit(values, held):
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
