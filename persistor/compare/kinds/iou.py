"""Each mask's mean IoU over its classes, or each matched box's IoU, reaches `min`."""

from collections.abc import Sequence

import numpy as np

from persistor.compare import boxes, companions, masks, options
from persistor.compare.comparison import Comparison
from persistor.compare.tolerance import Tolerance
from persistor.errors import UsageError
from persistor.tensors import Arrays

_FORMS_OF_KEYS = {
    "axis": (masks.SCORES,),
    "threshold": (masks.PROBABILITIES,),
    **dict.fromkeys(boxes.KEYS, boxes.FORMS),
}


def _refuse_conflict(tolerance: Tolerance) -> None:
    forms = {key: _FORMS_OF_KEYS[key] for key, _ in tolerance.options if key in _FORMS_OF_KEYS}
    form = tolerance.option("of")
    for key, fitting in forms.items():
        if form and form not in fitting:
            raise UsageError(f"`{key}` is for {fitting[0]}, but `of` is {form}. Remove one.")
        if other := next((other for other in forms if forms[other] != fitting), None):
            raise UsageError(
                f"`{key}` is for {fitting[0]}, and `{other}` for {forms[other][0]}. Remove one."
            )
    if ("scores" in forms) != ("above" in forms):
        raise UsageError("`scores` and `above` go together, as in {scores: scores, above: 0.3}.")


def _misfit(values: np.ndarray, tolerance: Tolerance) -> str | None:
    if boxes.is_meant(values, tolerance):
        return boxes.misfit(values, tolerance)
    try:
        masks.reading_of(values, tolerance)
    except masks.UnreadableError as error:
        return str(error)
    return None


def _weakness(values: np.ndarray, tolerance: Tolerance) -> str | None:
    kind = boxes if boxes.is_meant(values, tolerance) else masks
    found: str | None = kind.weakness(values, tolerance)
    return found


def _refuse_misfit(tolerance: Tolerance, names: Sequence[str], outputs: Arrays) -> None:
    leaders = {
        name: max(outputs[name].ndim - 2, 0)
        for name in names
        if boxes.is_meant(outputs[name], tolerance) and not boxes.misfit(outputs[name], tolerance)
    }
    companions.refuse_strangers(tolerance, leaders, outputs)


COMPARISON = Comparison(
    masks.judge,
    options={
        "min": options.read_min,
        "of": options.one_of(*masks.FORMS, *boxes.FORMS),
        "axis": options.read_axis,
        "threshold": options.read_number,
        "with": options.read_names,
        "count": options.read_name,
        "scores": options.read_name,
        "above": options.read_number,
    },
    is_by_value=False,
    judge_together=boxes.judge_detectors,
    followers=boxes.followers,
    misfit=_misfit,
    weakness=_weakness,
    refuse_conflict=_refuse_conflict,
    refuse_misfit=_refuse_misfit,
)
