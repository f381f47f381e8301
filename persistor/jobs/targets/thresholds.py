"""A target's proposed thresholds, as YAML to paste under it."""

from collections.abc import Mapping, Sequence

from persistor.compare.tolerance import NO_OVERRIDE
from persistor.manifest.editing import flow
from persistor.results import Status
from persistor.targets.plan import Plan
from persistor.targets.proposals import NoThresholdError, Probe, Proposal, propose


def thresholds_result(probes: Mapping[str, Sequence[Probe]], plan: Plan) -> tuple[Status, str]:
    try:
        proposals = {
            name: propose(cases, plan.tolerance_for(name)) for name, cases in probes.items()
        }
    except NoThresholdError as error:
        return Status.FAILED, f"it is too far from the goldens for any threshold.\n{error}"
    if all(best.keys is None for best, *_ in proposals.values()):
        figures = (f"# {name}: {best.figure}" for name, (best, *_) in proposals.items())
        return Status.PASSED, "\n".join(["# It passes as it is.", *figures])
    if len(proposals) == 1 and plan.target.outputs is None:
        [only] = proposals.values()
        return Status.PASSED, "\n".join(_lines("tolerance", only, {}))
    # Every output is listed, since one that `outputs` lacks is not compared.
    lines = [
        f"  {line}"
        for name, own in proposals.items()
        for line in _lines(flow(name), own, plan.overrides.get(name, NO_OVERRIDE).given())
    ]
    return Status.PASSED, "\n".join(["outputs:", *lines])


def _lines(key: str, proposals: Sequence[Proposal], present: Mapping[str, object]) -> list[str]:
    best, *others = (f"{key}: {flow(p.keys or present)}  # {p.figure}" for p in proposals)
    return [best, *(f"# or {line}" for line in others)]
