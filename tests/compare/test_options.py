"""`dtype: any`, and the comparisons wherever a tolerance goes."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from persistor import Fixture, load_fixture
from persistor.compare import Tolerance, ToleranceOverride, weak_goldens
from persistor.errors import MismatchError, UsageError
from persistor.fixtures.store import Store
from persistor.manifest.loading import parse_specs
from persistor.pytest_plugin.golden import GoldenChecks
from persistor.tensors import DTYPES
from tests.compare.judging import judged, said, tolerance_of
from tests.workspace import WEIGHTS, manifest, save_dense

REALS = st.sampled_from(["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8"])


@given(st.data(), REALS, REALS, st.sampled_from([-1, 0, 1]))
def test_any_dtype_passes_exactly_where_the_numbers_are_equal(data, one, other, step):
    golden = data.draw(hnp.arrays(one, (), elements={"allow_nan": False, "allow_infinity": False}))
    with np.errstate(all="ignore"):
        actual = np.asarray(golden.astype(other) + np.asarray(step).astype(other))
    is_equal = np.isfinite(actual) and Fraction(golden.item()) == Fraction(actual.item())
    assert judged("values", golden, actual, dtype="any", rtol=0, atol=0).passed == is_equal


@pytest.mark.parametrize(
    ("golden", "actual", "passes"),
    [
        (np.int64([2**53 + 1]), np.float64([2**53]), False),
        (np.int64([2**63 - 1]), np.uint64([2**63]), False),
        (np.int64([-1]), np.uint64([2**64 - 1]), False),
        (np.int64([2**32]), np.int32([0]), False),
        (np.int32([3]), np.float32([3.00001]), False),
        (np.int32([0]), np.float32([np.nan]), False),
        (np.int32([1065353216]), np.float32([1]), False),  # The same bytes.
        (np.float32([1]), np.complex64([1 + 1j]), False),
        (np.int32([1]), np.array([b"1"], object), False),
        (np.float32([0.1, np.nan]), np.float64([0.1, np.nan]), True),
        (np.float16([1.5]), np.array([1.5], DTYPES["bfloat16"]), True),
    ],
)
@pytest.mark.parametrize("compare", ["values", "unordered"])
def test_any_dtype_loses_nothing_to_a_cast(compare, golden, actual, passes):
    assert judged(compare, golden, actual, dtype="any").passed == passes
    assert "dtype is" in said(compare, golden, actual)


@given(
    st.sampled_from(["top_k", "cosine", "iou", "unordered"]),
    hnp.arrays(
        st.sampled_from(["f2", "f4", "i8", "u1", "?", "c8"]),
        hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4),
    ),
)
def test_every_golden_matches_itself(compare, golden):
    assert judged(compare, golden, golden.copy()).passed


def test_another_comparison_keeps_dtype_but_not_a_share_of_values():
    entry = tolerance_of("values", dtype="any", mismatch=0.05)
    output = ToleranceOverride.of({"compare": "cosine"}).over(entry)
    assert (output.any_dtype, output.mismatch) == (True, 0)
    assert ToleranceOverride.of({"dtype": "same", "mismatch": 0}).over(entry) == Tolerance()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("compare: top_k, k: 0", "k is 0: it must be a whole number, 1 or more"),
        ("compare: top_k, k: 1.5", "whole number"),
        ("compare: top_k, min: 80", "at most 1"),
        ("compare: cosine, min: 0", "above 0"),
        ("compare: cosine, min: .nan", "must be a number"),
        ("compare: cosine, k: 2", "belongs to compare: top_k"),
        ("min: 0.9", "belongs to compare: cosine or decisions or iou or top_k"),
        ("compare: topk", "Did you mean 'top_k'"),
        ("dtype: int32", "same or any"),
        ("compare: iou, above: 0.3", "go together"),
        ("compare: iou, of: labels, with: [z]", "`with` cannot be used with `of: labels`"),
    ],
)
def test_wrong_option_is_refused_with_its_line(persistor, keys, words):
    manifest(f"name: m, model: m.pb, tolerance: {{{keys}}}")
    run = persistor("generate")
    assert run.status == 2
    assert "models.yaml:2" in run.err
    assert words in run.err


def test_manifest_stores_them_and_the_json_has_the_figure(persistor, tmp_path):
    save_dense()
    outputs = "{y: {compare: top_k, min: 0.8}, z: {compare: cosine, min: 0.99, dtype: any}}"
    inputs = "{x: {random: normal, shape: [20, 4]}}"
    manifest(f"name: m, model: dense.pb, inputs: {inputs}, outputs: {outputs}")
    assert persistor("generate").status == 0
    assert persistor("generate").statuses == {"m": "unchanged"}
    assert json.loads((tmp_path / "golden/m/fixture.json").read_text())["format"] == 2
    stored = load_fixture("golden/m")
    y, z = stored.predictions["y"], stored.predictions["z"]
    stored.assert_matches({"y": y * 3, "z": z.astype("f2")})
    with pytest.raises(MismatchError, match="top-2"):
        stored.assert_matches({"y": -y, "z": z}, k=2)
    save_dense(weights=WEIGHTS[:, [1, 0, 2]])
    same = int((y.argmax(1) == y[:, [1, 0, 2]].argmax(1)).sum())
    result = persistor("check", "--html", "page.html")["m"]
    assert f"top-1 agrees on {same} of 20" in result["message"]
    figures = {tensor["name"]: tensor["agreement"] for tensor in result["tensors"]}
    assert (figures["y"]["agreeing"], figures["y"]["total"], figures["z"]["least"]) == (same, 20, 1)


def test_check_and_replay_judge_snr_over_the_runs(persistor, tmp_path):
    save_dense()
    inputs = "{x: {random: normal, shape: [1, 4]}}"
    manifest(f"name: m, model: dense.pb, runs: 8, inputs: {inputs}, tolerance: {{snr: 30}}")
    assert persistor("generate").status == 0
    assert json.loads((tmp_path / "golden/m/fixture.json").read_text())["format"] == 3
    for factor, status in ((1.005, "passed"), (1.2, "failed")):
        save_dense(weights=WEIGHTS * np.float32(factor))
        result = persistor("check")["m"]
        assert result["status"] == status
    assert "Of the 8 samples" in result["message"]
    assert persistor("replay", "golden").status == 0


def test_assert_matches_takes_mismatch_and_refuses_a_stranger():
    fixture = Fixture({}, {"mask": np.arange(100)})
    actual = {"mask": np.int32([5, *range(1, 100)])}
    fixture.assert_matches(actual, mismatch=0.01, dtype="any")
    with pytest.raises(MismatchError, match="1 of 100"):
        fixture.assert_matches(actual, dtype="any")
    with pytest.raises(UsageError, match="belongs to compare: top_k"):
        fixture.assert_matches(actual, k=2)


def test_golden_check_takes_them(tmp_path):
    def check(values, **keys):
        GoldenChecks(Store(tmp_path), "test", update=False).check(values, **keys)

    check(np.eye(5), compare="top_k", min=0.8)
    check(np.eye(5, dtype="i1")[[0, 1, 2, 3, 0]], compare="top_k", min=0.8, dtype="any")
    check(np.eye(5)[[0, 1, 2, 3, 0]], mismatch=0.08)
    with pytest.raises(MismatchError, match="top-1 agrees on 3 of 5"):
        check(np.eye(5)[[0, 1, 2, 0, 0]], compare="top_k", min=0.8)
    check(np.eye(5) * 1.01, snr=30)
    with pytest.raises(MismatchError, match="needs 50 dB"):
        check(np.eye(5) * 1.01, snr=50)


def test_outputs_under_with_may_be_named_as_the_entry_lists_them():
    keys = "{compare: iou, with: [labels], count: found}"
    text = f"models: [{{name: m, model: m, outputs: {{boxes: {keys}, labels: , found: }}}}]"
    [spec] = parse_specs(text, Path("models.yaml"))
    names = {"boxes": "Identity", "labels": "Identity_1", "found": "Identity_2"}
    assert spec.tolerances(names)("Identity").named_outputs == ("Identity_1", "Identity_2")


def test_output_that_is_allowed_to_be_weak_can_still_follow_boxes():
    outputs = "{boxes: {compare: iou, with: [classes]}, classes: }"
    text = f"models: [{{name: m, model: m, allow_weak: [classes], outputs: {outputs}}}]"
    [spec] = parse_specs(text, Path("models.yaml"))
    found = {"boxes": np.float32([[0, 0, 1, 1], [2, 2, 3, 3]]), "classes": np.int32([1, 1])}
    assert weak_goldens(found, spec.tolerances({}))
    assert not weak_goldens(found, spec.tolerances({}), ["classes"])
