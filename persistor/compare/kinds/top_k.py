"""`compare: top_k` requires a share `min` of the samples to have the golden's k best classes.

The order among the k classes does not matter. The actual classes are those that argmax and TopK
return: among equal scores the lower index wins, and NaN counts as the highest. If the golden's
scores tie for place k, either class is accepted. A sample whose scores are all equal has no best
class, so it agrees only with another such sample.
"""

from collections import Counter

import numpy as np

from persistor.compare import causes, differences
from persistor.compare.causes import Weakness, WeaknessKind
from persistor.compare.differences import row_blocks, widen
from persistor.compare.tolerance import (
    Comparison,
    Pair,
    Tolerance,
    UnsuitableError,
    read_axis,
    read_count,
    read_min,
)
from persistor.results import Agreement, TensorResult
from persistor.tensors import is_float


def _k(tolerance: Tolerance) -> int:
    return tolerance.setting("k", 1)


def _scores(values: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Returns `values` reshaped to (samples, classes)."""
    axis = tolerance.setting("axis", -1)
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def _sortable(scores: np.ndarray) -> np.ndarray:
    """Replaces NaN by infinity. Integers are not converted, because large ones would then tie."""
    if not is_float(scores.dtype):
        return scores
    wide = widen(scores)
    return np.where(np.isnan(wide), np.inf, wide)


def _all_equal(scores: np.ndarray) -> np.ndarray:
    return np.asarray((scores == scores[:, :1]).all(axis=1))


def _kth_best(scores: np.ndarray, k: int) -> np.ndarray:
    return np.partition(scores, -k, axis=1)[:, [-k]]


def _chosen(scores: np.ndarray, k: int) -> np.ndarray:
    """Returns a (samples, classes) mask that is True for each sample's `k` highest scores."""
    last = _kth_best(scores, k)
    above, tied = scores > last, scores == last
    room = k - above.sum(axis=1, keepdims=True)
    return np.asarray(above | (tied & (tied.cumsum(axis=1) <= room)))


def _agrees(golden: np.ndarray, actual: np.ndarray, k: int) -> np.ndarray:
    has_same_nans = ((golden != golden) == (actual != actual)).all(axis=1)
    golden, actual = _sortable(golden), _sortable(actual)
    last, chosen = _kth_best(golden, k), _chosen(actual, k)
    is_right = np.where(chosen, golden >= last, golden <= last).all(axis=1)
    return np.asarray(is_right & has_same_nans & (_all_equal(golden) == _all_equal(actual)))


def _judge(pair: Pair, tolerance: Tolerance) -> TensorResult:
    k, golden, actual = _k(tolerance), *(_scores(v, tolerance) for v in (pair.golden, pair.actual))
    agrees = np.concatenate([_agrees(g, a, k) for g, a in row_blocks(golden, actual)])
    needed = tolerance.setting("min", 1.0 - tolerance.mismatch)
    agreement = Agreement(f"top-{k}", "samples", int(agrees.sum()), agrees.size, needed)
    cause = None
    if not agreement.is_enough:
        shape = np.moveaxis(pair.golden, tolerance.setting("axis", -1), -1).shape[:-1] or (1,)
        examples = (
            (differences.index_of(i, shape), _best(golden[i], k), _best(actual[i], k))
            for i in np.flatnonzero(~agrees)[: causes.MOST_EXAMPLES].tolist()
        )
        cause = causes.WrongClasses(agreement, tuple(examples))
    wrong = np.flatnonzero(~agrees)
    gross = differences.first_broken_sample(golden, actual, wrong)
    if not gross and (blank := wrong[_all_equal(actual[wrong])]).size:
        gross = causes.GrossSample(int(blank[0]))
    return differences.agreement_result(pair, agreement, cause, gross)


def _best(sample: np.ndarray, k: int) -> causes.BestClasses:
    scores = _sortable(sample[np.newaxis])
    return causes.BestClasses(
        tuple(np.flatnonzero(_chosen(scores, k)).tolist()),
        has_nan=bool((sample != sample).any()),
        all_equal=bool(_all_equal(scores)[0]),
        by_tie=int(np.count_nonzero(scores >= _kth_best(scores, k))) > k,
    )


def class_counts(values: np.ndarray, tolerance: Tolerance) -> Counter[tuple[int, ...]]:
    """Counts how many samples have each set of top-k classes."""
    counts: Counter[tuple[int, ...]] = Counter()
    k = _k(tolerance)
    for (block,) in row_blocks(_scores(values, tolerance)):
        classes = np.nonzero(_chosen(_sortable(block), k))[1].reshape(-1, k)
        counts.update(map(tuple, classes.tolist()))
    return counts


def _may_be_ids(values: np.ndarray, tolerance: Tolerance) -> bool:
    """Returns whether `values` look like class ids. Quantised scores have at most 16 bits."""
    return values.dtype.kind in "iu" and values.itemsize >= 4 and tolerance.option("axis") is None


def _check_golden(values: np.ndarray, tolerance: Tolerance) -> None:
    axis, k = tolerance.setting("axis", -1), _k(tolerance)
    differences.require_real(values)
    differences.require_axis(values, axis)
    if values.ndim == 1 and _may_be_ids(values, tolerance):
        raise UnsuitableError(
            "the output looks like class ids, not scores. Set `compare: values` in its tolerance"
        )
    if k >= values.shape[axis]:
        raise UnsuitableError(
            f"k is {k}, and axis {axis} has size {values.shape[axis]}, so any scores would have "
            "the same classes. In the tolerance, lower `k` or set `axis` to the class axis"
        )


def _weakness(values: np.ndarray, tolerance: Tolerance) -> Weakness | None:
    if _may_be_ids(values, tolerance):
        return Weakness(WeaknessKind.INTEGER_SCORES)
    scores, k = _scores(values, tolerance), _k(tolerance)
    blocks = (_sortable(block) for (block,) in row_blocks(scores))
    tied = sum(int((_kth_best(b, k)[:, 0] == b.min(axis=1)).sum()) for b in blocks)
    return (
        Weakness(WeaknessKind.TIED_SCORES, tied, len(scores), k) if tied * 2 > len(scores) else None
    )


COMPARISON = Comparison(
    _judge,
    options={"k": read_count, "min": read_min, "axis": read_axis},
    is_by_value=False,
    check_golden=_check_golden,
    weakness=_weakness,
)
