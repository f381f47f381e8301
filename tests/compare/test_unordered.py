import itertools
import json
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from persistor import Fixture, TensorFlowPersistor, load_fixture
from persistor.compare import Tolerance, ToleranceOverride, compare_all, compare_tensor, matching
from persistor.errors import UsageError
from tests.workspace import manifest, placeholder, save_graph

NEAR_TIES = st.sampled_from([0.0, 0.6, 1.2, 1.8, 2.4, np.nan, np.inf, -np.inf])
VALUES, INDICES = np.float32([[9, 5, 5], [1, 2, 3]]), np.int32([[0, 1, 2], [4, 5, 6]])


def unordered(**keys):
    return ToleranceOverride.of_arguments({"compare": "unordered", **keys}).over(Tolerance())


def passes(golden, actual, **keys):
    return compare_tensor("t", np.asarray(golden), np.asarray(actual), unordered(**keys)).passed


@given(st.data(), st.integers(0, 5), st.integers(1, 3))
def test_passes_exactly_where_some_permutation_does(data, rows, columns):
    golden = data.draw(hnp.arrays("f8", (rows, columns), elements=NEAR_TIES))
    steps = st.sampled_from([-0.9, 0.0, 0.9, 1.3])
    noise = data.draw(hnp.arrays("f8", golden.shape, elements=steps))
    actual = (golden + noise)[data.draw(st.permutations(range(rows)))]
    possible = any(
        np.allclose(actual[list(order)], golden, rtol=0, atol=1, equal_nan=True)
        for order in itertools.permutations(range(rows))
    )
    assert passes(golden, actual, rtol=0, atol=1) == possible


@given(
    hnp.arrays(
        st.sampled_from(["f2", "f4", "i8", "u1", "?", "c8"]),
        hnp.array_shapes(min_side=0, max_side=4),
    ),
    st.data(),
)
def test_each_sample_may_have_an_order_of_its_own(golden, data):
    axis = data.draw(st.integers(-golden.ndim, golden.ndim - 1))
    actual, random = golden.copy(), np.random.default_rng(0)
    for sample in np.ndindex(golden.shape[:axis]):
        actual[sample] = golden[sample][random.permutation(golden.shape[axis])]
    assert passes(golden, actual, axis=axis, rtol=0, atol=0)


def test_rows_stay_whole_and_in_their_sample_and_repeats_count():
    assert passes([[1, 2], [3, 4]], [[3, 4], [1, 2]])
    assert not passes([[1, 2], [3, 4]], [[1, 4], [3, 2]])
    assert not passes([[1, 2], [3, 4]], [[3, 4], [1, 2]], axis=1)
    assert not passes([1, 1, 2], [1, 2, 2])
    assert passes(np.array([b"b", b"a"], object), np.array([b"a", b"b"], object))


def test_companion_must_follow_the_same_order():
    golden = {"values": VALUES, "indices": INDICES}
    tolerances = {"values": unordered(axis=-1, with_=["indices"]), "indices": Tolerance()}

    def failed(values, indices):
        verdicts = compare_all(golden, {"values": values, "indices": indices}, tolerances.get)
        return [verdict.name for verdict in verdicts if not verdict.passed]

    assert failed(VALUES[:, ::-1], INDICES[:, ::-1]) == []
    assert failed(VALUES, np.int32([[0, 2, 1], [4, 5, 6]])) == []  # The two fives tie.
    assert failed(VALUES[:, ::-1], INDICES) == ["indices"]


def test_boxes_scores_and_classes_share_one_tolerance():
    random = np.random.default_rng(0)
    golden = {"boxes": random.random((2, 5, 4)), "scores": random.random((2, 5))}
    golden |= {"classes": random.integers(9, size=(2, 5)), "count": np.int32([5, 4])}
    actual = {name: v[:, ::-1] if v.ndim > 1 else v for name, v in golden.items()}
    keys = {"compare": "unordered", "axis": 1, "with_": ["scores", "classes"]}
    Fixture({}, golden).assert_matches(actual, **keys)
    with pytest.raises(AssertionError, match="closest order"):
        Fixture({}, golden).assert_matches(actual | {"scores": golden["scores"]}, **keys)


def test_many_rows_that_nearly_tie_need_no_table_of_all_pairs():
    random = np.random.default_rng(0)
    golden = np.stack([np.ones(5000), random.random(5000)], axis=1)
    actual = random.permutation(golden + random.uniform(-1e-6, 1e-6, golden.shape))
    tracemalloc.start()
    assert passes(golden, actual)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000**2 / 8


def test_search_gives_up_at_its_limit(monkeypatch):
    monkeypatch.setattr(matching, "MOST_COMPARISONS", 1)
    with pytest.raises(UsageError, match="gave up"):
        passes([0.0, 0.0, 5.0], [0.0, 5.0, 5.0])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"axis": 2}, r"axis is 2, but 'values' is \[2, 3\]"),
        ({"axis": "last"}, "whole number"),
        ({"axis": True}, "whole number"),
        ({"with_": [1]}, "list of outputs"),
        ({"with_": ["indexes"]}, "Did you mean 'indices'"),
        ({"with_": ["other"]}, "same sizes"),
        ({"compare": "values", "axis": 1}, "belongs to compare: .* or unordered"),
    ],
)
def test_wrong_option_is_named(keys, words):
    arrays = {"values": VALUES, "indices": INDICES, "other": np.zeros(7)}
    with pytest.raises(UsageError, match=words):
        Fixture({}, arrays).assert_matches(arrays, **{"compare": "unordered", **keys})


def save_top_k():
    def build():
        values, indices = tf.math.top_k(placeholder((2, 9)), 4, sorted=False)
        tf.identity(values, name="values")
        tf.identity(indices, name="indices")

    save_graph("top.pb", build)


def test_manifest_stores_it_and_every_command_takes_it(persistor, tmp_path):
    save_top_k()
    outputs = "{values: {compare: unordered, axis: -1, with: [indices]}, indices: }"
    manifest(f"name: top, model: top.pb, outputs: {outputs}")
    assert persistor("generate").statuses == {"top": "created"}
    assert persistor("generate").statuses == {"top": "unchanged"}
    stored = load_fixture("golden/top")
    stored.assert_matches({name: v[:, ::-1] for name, v in stored.predictions.items()})
    record = json.loads((tmp_path / "golden/top/fixture.json").read_text())
    assert ["indices"] in [(t["tolerance"] or {}).get("with") for t in record["tensors"]]
    assert persistor("check").status == 0
    assert persistor("export", "golden", "--format", "npz", "-o", "out").status == 0
    manifest(f"name: top, model: top.pb, outputs: {outputs.replace('[indices', '[index')}")
    assert "`with` names 'index'" in persistor("generate")["top"]["message"]


def test_run_stores_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_top_k()
    tolerance = {"compare": "unordered", "axis": 1, "with": ["indices"]}
    x = np.random.default_rng(0).random((2, 9), np.float32)
    TensorFlowPersistor("top", tmp_path).run("top.pb", x, tolerance=tolerance)
    stored = load_fixture(tmp_path / "top")
    reversed_ = {name: v[:, ::-1] for name, v in stored.predictions.items()}
    stored.assert_matches(reversed_)
    with pytest.raises(AssertionError, match="indices"):
        stored.assert_matches({**reversed_, "indices": stored.predictions["indices"]})
