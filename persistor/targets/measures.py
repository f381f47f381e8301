"""Chooses the comparison that suits each output's task, from the golden's values alone.

A measure is only ever added to an `snr` bound, so a wrong choice cannot let a wrong file pass.
Only classes and masks, which are not signals, have no `snr`.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from persistor.compare import boxes
from persistor.compare.differences import is_real, widen
from persistor.compare.tolerance import OptionValue, Tolerance
from persistor.compare.verdicts import why_unsuitable
from persistor.targets.faults import is_distribution, joined
from persistor.targets.plan import TargetPlan
from persistor.targets.running import PairedRun
from persistor.tensors import is_float, is_inexact

Keys = dict[str, OptionValue]

_SMALLEST_IMAGE_SIDE = 8
# Pixels and sound take at least this many values. Fewer values are taken to be classes.
_FEWEST_LEVELS = 32
_MOST_ROWS_SORTED_BY_CHANCE = 8


def measures(runs: Sequence[PairedRun], plan: TargetPlan) -> dict[str, Keys]:
    """Returns the keys that choose each output's comparison, with `snr: 0` if it is a signal."""
    goldens = {name: joined([run.golden[name] for run in runs]) for name in runs[0].golden}
    found = {
        name: _own_keys(name, runs, goldens[name], plan.tolerance_for(name)) for name in goldens
    }
    taken = {other for name in found for other in plan.tolerance_for(name).named_outputs}
    # The scores of four boxes look like one box, so the tensor with the most axes comes first.
    for name in sorted(found, key=lambda name: -goldens[name].ndim):
        if name not in taken and _holds_boxes(name, runs, goldens, plan.tolerance_for(name)):
            own: Keys = {"compare": "iou", **_detector_keys(name, runs, goldens)}
            own |= found[name] if plan.tolerance_for(name).compare == "iou" else {}
            found[name] = own = {**own, "snr": 0}
            taken |= set(Tolerance(options=tuple(own.items())).named_outputs)
    # A detector's scores and classes are compared by value, in the order of the paired boxes.
    for name in taken & found.keys():
        is_mask = found[name].get("compare") == "iou" and goldens[name].ndim > 3
        if not is_mask and plan.tolerance_for(name).reads_values:
            found[name] = {k: v for k, v in found[name].items() if k in ("snr", "dtype")}
    for name, keys in found.items():
        if plan.tolerance_for(name).compare != "values":
            keys.setdefault("compare", "values")
    return found


def _own_keys(name: str, runs: Sequence[PairedRun], golden: np.ndarray, written: Tolerance) -> Keys:
    """Returns the keys for one output by itself. A comparison that the user wrote is kept."""
    first, actual = runs[0].golden[name], joined([run.actual[name] for run in runs])
    has_snr = written.reads_values and is_signal(golden, actual)
    keys: Keys = {"snr": 0} if has_snr else {}
    if written.compare != "values" and not why_unsuitable(first, written):
        keys |= {"compare": written.compare, **dict(written.options)}
    elif is_inexact(golden.dtype) or not has_snr:
        keys |= _by_values(golden if golden.ndim == first.ndim else first)
    has_other_dtype = golden.dtype != actual.dtype and _is_whole(golden) and _is_whole(actual)
    return keys | ({"dtype": "any"} if has_other_dtype or written.any_dtype else {})


def _by_values(golden: np.ndarray) -> Keys:
    is_image = golden.ndim > 2 and min(golden.shape[1:3]) >= _SMALLEST_IMAGE_SIDE
    if not is_float(golden.dtype):
        is_mask = is_image and golden.dtype.kind in "biu" and golden.shape[3:] in ((), (1,))
        return {"compare": "iou", "of": "labels"} if is_mask else {}
    if is_distribution(golden):
        is_mask = is_image and golden.ndim > 3
        return {"compare": "iou", "axis": -1} if is_mask else {"compare": "top_k"}
    if not (golden.size and 0 <= golden.min() < 0.5 < golden.max() <= 1):
        return {}
    # A picture or a coordinate may lie in 0..1 too, but it does not keep away from 0.5.
    if golden.size > len(golden) and np.mean(np.abs(golden - 0.5) > 0.4) < 0.7:
        return {}
    is_mask = is_image and golden.shape[3:] in ((), (1,))
    return {"compare": "iou", "threshold": 0.5} if is_mask else {"compare": "decisions"}


def _is_whole(values: np.ndarray) -> bool:
    return is_real(values.dtype) and bool(np.all(widen(values) == widen(values).round()))


def is_signal(golden: np.ndarray, actual: np.ndarray) -> bool:
    """Returns whether a near value is nearly right, as for pixels. For classes it is wrong."""
    if not _is_whole(golden):
        return is_inexact(golden.dtype)
    if is_float(golden.dtype) and not _is_whole(actual):
        return True
    if golden.shape != actual.shape or len(np.unique(golden)) < _FEWEST_LEVELS:
        return False
    errors = np.abs(widen(golden) - widen(actual))
    return (
        golden.itemsize == 1
        or not errors.any()
        or bool(np.median(errors[errors != 0]) < widen(golden).std() / 4)
    )


def _holds_boxes(
    name: str, runs: Sequence[PairedRun], goldens: Mapping[str, np.ndarray], tolerance: Tolerance
) -> bool:
    golden, first = goldens[name], runs[0].golden[name]
    if tolerance.compare != "values":
        return tolerance.compare == "iou" and boxes.holds_boxes(first, tolerance)
    if not is_float(golden.dtype) or first.ndim not in (2, 3) or golden.shape[-1] < 4:
        return False
    if is_distribution(golden) or (golden.shape[-1] > 4 and not _are_filtered(name, runs)):
        return False
    rows = golden.reshape(-1, golden.shape[-1])[:, :4]
    rows = rows[(rows != rows[:, :1]).any(1)]  # A row of padding repeats one value.
    return len(rows) > 1 and bool(np.mean((rows[:, 2:] > rows[:, :2]).all(1)) > 0.95)


def _are_filtered(name: str, runs: Sequence[PairedRun]) -> bool:
    """Returns whether the rows vary in number or are sorted by a score, as after suppression."""
    goldens = [run.golden[name] for run in runs]
    if len({side[name].shape[-2:] for run in runs for side in (run.golden, run.actual)}) > 1:
        return True
    steps = joined([np.diff(golden[..., 4:], axis=-2) for golden in goldens])
    steps = steps.reshape(-1, steps.shape[-1])
    return len(steps) > _MOST_ROWS_SORTED_BY_CHANCE and bool(
        ((steps <= 0).all(0) & steps.any(0)).any()
    )


def _detector_keys(name: str, runs: Sequence[PairedRun], goldens: Mapping[str, np.ndarray]) -> Keys:
    """Returns the options that name the other outputs which describe the boxes in `name`."""
    shapes = [(run.golden[name].shape[:-1], run.golden) for run in runs]
    keys: Keys = {"of": "boxes"}
    batches = [{len(v) for v in run.run.golden.inputs.values() if v.ndim} for run in runs]
    if all(
        len(rows) == 1 and {*rows} == own for (rows, _), own in zip(shapes, batches, strict=True)
    ):
        return keys  # Each sample has one box, so no rows are reordered.
    others = [other for other in goldens if other != name]
    following = [o for o in others if all(g[o].shape[: len(r)] == r for r, g in shapes)]
    counts = [
        other
        for other in others
        if other not in following and _is_whole(goldens[other])
        if all(g[other].size == np.prod(r[:-1]) and np.all(g[other] <= r[-1]) for r, g in shapes)
    ]
    keys |= {"with": tuple(following)} if following else {}
    return keys | ({"count": counts[0]} if len(counts) == 1 else {})


def score_output(keys: Keys, runs: Sequence[PairedRun], name: str) -> str | None:
    """Returns the output that has a score from 0 to 1 for each box in `name`, if there is one."""
    for other in Tolerance(options=tuple(keys.items())).companions:
        values = joined([run.golden[other] for run in runs])
        is_one_each = (
            runs[0].golden[other].size * runs[0].golden[name].shape[-1] == runs[0].golden[name].size
        )
        if is_one_each and not _is_whole(values) and values.min() >= -1 and values.max() <= 1:
            return other
    return None
