"""The outputs that a tolerance names: those that follow an order, and the count of real rows."""

import math
from collections.abc import Sequence

import numpy as np

from persistor.compare.differences import widen
from persistor.compare.samples import is_real
from persistor.compare.tolerance import Tolerance
from persistor.errors import UsageError, did_you_mean, listed
from persistor.tensors import Arrays, find_name, shape_text


def as_rows(tensor: np.ndarray, axis: int) -> np.ndarray:
    """(sample, row, column), where the rows lie along the axis."""
    shape = tensor.shape
    return tensor.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def can_follow(companion: np.ndarray, leader: np.ndarray, axis: int) -> bool:
    return companion.shape[: axis + 1] == leader.shape[: axis + 1]


def named_output(key: str, tolerance: Tolerance, outputs: Arrays) -> str | None:
    return find_name(spelling, outputs) if (spelling := tolerance.setting(key, "")) else None


def can_count(count: np.ndarray, leader: np.ndarray, axis: int) -> bool:
    return is_real(count.dtype) and count.size == math.prod(leader.shape[:axis])


def counted_rows(count: np.ndarray, rows: int) -> np.ndarray:
    """For each sample and row, whether it comes before the padding."""
    return np.arange(rows) < widen(count).reshape(-1, 1)


def refuse_strangers(tolerance: Tolerance, leaders: dict[str, int], outputs: Arrays) -> None:
    """Raises unless each output that is named fits one of `leaders`, given with their axes."""
    for spelling in tolerance.companions:
        other = _find("with", spelling, outputs)
        axes = {name: axis for name, axis in leaders.items() if name != other} or leaders
        if not any(can_follow(outputs[other], outputs[n], axis) for n, axis in axes.items()):
            raise UsageError(
                f"`with` names '{spelling}', which is {shape_text(outputs[other].shape)}, but "
                f"{shapes_text(list(axes), outputs)}. To follow one order, they need the same "
                "sizes up to the axis. A number of rows goes under `count`."
            )
    if spelling := tolerance.setting("scores", ""):
        scores = outputs[_find("scores", spelling, outputs)]
        shapes = [outputs[name].shape[: axis + 1] for name, axis in leaders.items()]
        if not is_real(scores.dtype) or scores.shape not in [*shapes, *((*s, 1) for s in shapes)]:
            raise UsageError(f"`scores` names '{spelling}', which is not a number for each box.")
    if spelling := tolerance.setting("count", ""):
        count = outputs[_find("count", spelling, outputs)]
        if not any(can_count(count, outputs[name], axis) for name, axis in leaders.items()):
            raise UsageError(f"`count` names '{spelling}', which is not a number for each sample.")


def shapes_text(names: Sequence[str], outputs: Arrays) -> str:
    return listed(f"'{name}' is {shape_text(outputs[name].shape)}" for name in names)


def _find(key: str, spelling: str, outputs: Arrays) -> str:
    if (name := find_name(spelling, outputs)) is None:
        hint = did_you_mean(spelling, outputs) or f" The outputs are {listed(outputs)}."
        raise UsageError(f"`{key}` names '{spelling}', which is not an output.{hint}")
    return name
