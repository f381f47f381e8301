"""At least a share `min` of the samples has the golden's k best classes, in any order.

The actual's classes are those that argmax and TopK give: of equal scores the lower index wins, and
NaN is the highest. Where the golden's own scores tie for the last place, either class is right.
Scores that are all equal name no class, so they agree only with others that are all equal.
"""

from collections import Counter

import numpy as np

from persistor.compare import samples
from persistor.compare.agreement import place_text, some_of, verdict_of, with_distance
from persistor.compare.comparison import Comparison, Pair
from persistor.compare.differences import widen
from persistor.compare.options import read_axis, read_count, read_min
from persistor.compare.tolerance import Tolerance
from persistor.results import Agreement, TensorResult
from persistor.tensors import is_float

_CLASSES_SHOWN = 10


def _k(tolerance: Tolerance) -> int:
    return tolerance.setting("k", 1)


def _scores(values: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    return samples.vectors_along(values, tolerance.setting("axis", -1))


def _sortable(scores: np.ndarray) -> np.ndarray:
    """Integers stay as they are, since a float would make ties of large ones."""
    if not is_float(scores.dtype):
        return scores
    wide = widen(scores)
    return np.where(np.isnan(wide), np.inf, wide)


def _is_nan(scores: np.ndarray) -> np.ndarray:
    return np.asarray(scores != scores)


def _is_flat(scores: np.ndarray) -> np.ndarray:
    return np.asarray((scores == scores[:, :1]).all(axis=1))


def _last_place(scores: np.ndarray, k: int) -> np.ndarray:
    return np.partition(scores, -k, axis=1)[:, [-k]]


def _chosen(scores: np.ndarray, k: int) -> np.ndarray:
    """For each class, whether it is among its sample's best k."""
    last = _last_place(scores, k)
    above, tied = scores > last, scores == last
    room = k - above.sum(axis=1, keepdims=True)
    return np.asarray(above | (tied & (tied.cumsum(axis=1) <= room)))


def _agrees(golden: np.ndarray, actual: np.ndarray, k: int) -> np.ndarray:
    has_same_nans = (_is_nan(golden) == _is_nan(actual)).all(axis=1)
    golden, actual = _sortable(golden), _sortable(actual)
    last, chosen = _last_place(golden, k), _chosen(actual, k)
    is_right = np.where(chosen, golden >= last, golden <= last).all(axis=1)
    return np.asarray(is_right & has_same_nans & (_is_flat(golden) == _is_flat(actual)))


def _judge(pair: Pair, tolerance: Tolerance) -> TensorResult:
    k, golden, actual = _k(tolerance), *(_scores(v, tolerance) for v in (pair.golden, pair.actual))
    agrees = np.concatenate([_agrees(g, a, k) for g, a in samples.row_blocks(golden, actual)])
    needed = tolerance.setting("min", 1.0 - tolerance.mismatch)
    agreement = Agreement(f"top-{k}", "samples", int(agrees.sum()), agrees.size, needed)
    shape = samples.shape_without(pair.golden, tolerance.setting("axis", -1))
    wrong = np.flatnonzero(~agrees)
    texts = (
        f"{place_text(i, shape)} (golden {_classes(golden[i], k)}, actual {_classes(actual[i], k)})"
        for i in map(int, wrong)
    )
    details = f"It differs in sample {some_of(wrong, texts)}."
    return with_distance(verdict_of(pair.name, agreement, details), pair)


def _classes(sample: np.ndarray, k: int) -> str:
    if _is_nan(sample).any():
        return "has NaN"
    scores = _sortable(sample[np.newaxis])
    if _is_flat(scores)[0]:
        return "scores all equal"
    best = np.flatnonzero(_chosen(scores, k)).tolist()
    tie = " by a tie" if np.count_nonzero(scores >= _last_place(scores, k)) > k else ""
    more = ", ..." if k > _CLASSES_SHOWN else ""
    return f"{'class' if k == 1 else 'classes'} {str(best[:_CLASSES_SHOWN])[1:-1]}{more}{tie}"


def class_counts(values: np.ndarray, tolerance: Tolerance) -> Counter[tuple[int, ...]]:
    """How many samples have each set of k best classes."""
    counts: Counter[tuple[int, ...]] = Counter()
    k = _k(tolerance)
    for (block,) in samples.row_blocks(_scores(values, tolerance)):
        classes = np.nonzero(_chosen(_sortable(block), k))[1].reshape(-1, k)
        counts.update(map(tuple, classes.tolist()))
    return counts


def _may_be_ids(values: np.ndarray) -> bool:
    """Quantised scores have 8 or 16 bits."""
    return values.dtype.kind in "iu" and values.itemsize >= 4


def _misfit(values: np.ndarray, tolerance: Tolerance) -> str | None:
    axis, k = tolerance.setting("axis", -1), _k(tolerance)
    if not samples.is_real(values.dtype):
        return samples.dtype_misfit(values)
    if fault := samples.axis_misfit(values, axis):
        return fault
    if values.ndim == 1 and _may_be_ids(values) and tolerance.option("axis") is None:
        return "it looks like class ids, not scores. Compare ids by values, with `mismatch`"
    if k >= values.shape[axis]:
        return (
            f"k is {k}, and axis {axis} holds {values.shape[axis]}, so any scores would have the "
            "same classes. Lower k, or name the classes' `axis`"
        )
    return None


def _weakness(values: np.ndarray, tolerance: Tolerance) -> str | None:
    if _may_be_ids(values) and tolerance.option("axis") is None:
        return (
            "top_k takes its integers for scores. If they are class ids, compare them by values, "
            "with `mismatch`; if they are scores, name their `axis`."
        )
    scores, k = _scores(values, tolerance), _k(tolerance)
    blocks = (_sortable(block) for (block,) in samples.row_blocks(scores))
    open_ended = sum(int((_last_place(b, k)[:, 0] == b.min(axis=1)).sum()) for b in blocks)
    if open_ended * 2 > len(scores):
        return (
            f"in {open_ended:,} of its {len(scores):,} samples, place {k} ties with the lowest "
            "score. Check the weights and the inputs, lower k, or store the logits."
        )
    return None


COMPARISON = Comparison(
    _judge,
    options={"k": read_count, "min": read_min, "axis": read_axis},
    is_by_value=False,
    misfit=_misfit,
    weakness=_weakness,
)
