"""The matcher behind `unordered` and boxes, on tables that are too large to try every order."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from persistor.compare import matching
from tests.compare.judging import judged

SEEDS = st.integers(0, 2**32 - 1)


def most_pairs(is_match):
    return np.count_nonzero(maximum_bipartite_matching(csr_array(is_match)) >= 0)


@settings(max_examples=50)
@given(SEEDS, st.integers(1, 3), st.sampled_from([3, 12, 100]), st.sampled_from([0, 0.2]))
def test_as_many_rows_agree_as_in_scipys_maximum_matching(seed, columns, spread, rtol):
    random = np.random.default_rng(seed)
    golden = random.integers(-spread, spread, (2, 80, columns)) / 2
    actual = random.permutation(golden + random.normal(0, 0.6, golden.shape), axis=1)
    close = np.isclose(actual[:, None], golden[:, :, None], rtol, 1).all(axis=-1)
    found = judged("unordered", golden, actual, axis=1, rtol=rtol, atol=1).agreement
    assert found.agreeing == sum(map(most_pairs, close))


@settings(max_examples=50)
@given(SEEDS, st.sampled_from([5, 40]), st.sampled_from([0.2, 0.6, 0.9]))
def test_as_many_boxes_agree_as_in_scipys_maximum_matching(seed, spread, least):
    random = np.random.default_rng(seed)
    low = random.uniform(0, spread, (70, 2))
    golden = np.hstack([low, low + random.uniform(5, 15, low.shape)])
    actual = random.permutation(golden + random.uniform(-1, 1, golden.shape))[:60]
    one, other = golden[:, None], actual[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    both = sides.clip(0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (one, other)]
    expected = most_pairs(both / (sum(areas) - both) >= least)
    assert judged("iou", golden, actual, min=least).agreement.agreeing == expected


@pytest.mark.parametrize("compare", ["unordered", "iou"])
def test_many_equal_rows_need_neither_all_pairs_in_memory_nor_a_comparison_of_each(
    compare, monkeypatch
):
    rows = 4000
    monkeypatch.setattr(matching, "MOST_COMPARISONS", 100 * rows)
    kinds = np.float32([[0, 0, 1, 1], [5, 5, 7, 7]])
    golden, actual = (kinds[np.int8(np.arange(rows) < count)] for count in (2000, 2003))
    judged(compare, golden[1995:2005], actual[1995:2005])  # SciPy's import is not measured.
    tracemalloc.start()
    found = judged(compare, golden, actual[::-1]).agreement
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.agreeing, found.total) == (rows - 3, rows)
    assert peak < 1000 * rows


def test_a_box_never_takes_a_partner_from_another_sample():
    golden = np.float32([[[0, 0, 1, 1]], [[5, 5, 7, 7]]])
    assert judged("iou", golden, golden[::-1], min=0.01).agreement.agreeing == 0
