"""The other outputs that a tolerance can name, for `compare: unordered` and for boxes.

A *leader* is the tensor whose rows are paired. Its *companions*, listed under `with`, have one row
for each of the leader's rows. `scores` has a number for each row, and `count` for each sample.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from persistor.compare.differences import is_real, widen
from persistor.compare.tolerance import Tolerance
from persistor.errors import UsageError, did_you_mean, listed
from persistor.tensors import Arrays, find_name, shape_text


def as_rows(tensor: np.ndarray, axis: int) -> np.ndarray:
    """Returns `tensor` reshaped to (samples, rows, columns), where `axis` is the row axis."""
    shape = tensor.shape
    return tensor.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def named_output(key: str, tolerance: Tolerance, outputs: Arrays) -> str | None:
    return find_name(given, outputs) if (given := tolerance.setting(key, "")) else None


def can_follow(companion: np.ndarray, leader: np.ndarray, axis: int) -> bool:
    return companion.shape[: axis + 1] == leader.shape[: axis + 1]


def can_count(count: np.ndarray, leader: np.ndarray, axis: int) -> bool:
    return is_real(count.dtype) and count.size == math.prod(leader.shape[:axis])


def counted_rows(count: np.ndarray, rows: int) -> np.ndarray:
    """Returns a (samples, rows) mask that is True for real rows and False for padding."""
    return np.arange(rows) < widen(count).reshape(-1, 1)


def check_named_outputs(tolerance: Tolerance, leaders: Mapping[str, int], outputs: Arrays) -> None:
    """Raises UsageError if an output under `with`, `scores` or `count` has the wrong shape.

    `leaders` maps each tensor whose rows are paired to its row axis.
    """
    for given in tolerance.companions:
        other = _find("with", given, outputs)
        axes = {name: axis for name, axis in leaders.items() if name != other} or leaders
        if not any(can_follow(outputs[other], outputs[n], axis) for n, axis in axes.items()):
            raise UsageError(
                f"the option `with` names '{given}', which is {shape_text(outputs[other].shape)}, "
                f"but {shapes_text(list(axes), outputs)}. These outputs need the same sizes up to "
                f"the row axis. If '{given}' is the number of rows, move it to the option `count`."
            )
    if given := tolerance.setting("scores", ""):
        scores = outputs[_find("scores", given, outputs)]
        shapes = [outputs[name].shape[: axis + 1] for name, axis in leaders.items()]
        if not is_real(scores.dtype) or scores.shape not in [*shapes, *((*s, 1) for s in shapes)]:
            raise UsageError(
                f"the output '{given}' does not have one number for each box. "
                "Set the tolerance's option `scores` to an output that does."
            )
    if given := tolerance.setting("count", ""):
        count = outputs[_find("count", given, outputs)]
        if not any(can_count(count, outputs[name], axis) for name, axis in leaders.items()):
            raise UsageError(
                f"the output '{given}' does not have one number for each sample. "
                "Set the tolerance's option `count` to an output that does."
            )


def shapes_text(names: Sequence[str], outputs: Arrays) -> str:
    return listed(f"'{name}' is {shape_text(outputs[name].shape)}" for name in names)


def _find(key: str, given: str, outputs: Arrays) -> str:
    if (name := find_name(given, outputs)) is None:
        hint = did_you_mean(given, outputs) or f" The outputs are {listed(outputs)}."
        raise UsageError(f"the option `{key}` names '{given}', which is not an output.{hint}")
    return name
