import numpy as np
import pytest

from persistor.compare import Tolerance, ToleranceOverride
from persistor.fixtures.fixture import FixtureData, Run
from persistor.fixtures.record import PYTHON, Provenance, read_record
from persistor.fixtures.store import Store
from persistor.goldens.diff import Golden, GoldenDiff
from persistor.goldens.salvage import salvage
from persistor.reports.sentences import sentence

Y = np.float32([1, 2, 3, 4])


def fixture(outputs, x=Y, **keys):
    tolerance = ToleranceOverride.of(keys).over(Tolerance())
    return FixtureData({"x": x}, outputs, tolerances=dict.fromkeys(outputs, tolerance))


def update(root, old, new, damaged=None):
    folder = Store(root, PYTHON).put("m", old, Provenance())
    if damaged:
        (folder / damaged).write_text("<<<<<<< HEAD\n")
    diff = GoldenDiff(salvage(folder, read_record(folder), new, restores=False), Golden(new))
    return diff.movement, sentence(*diff.movement_summary())


def test_each_kind_of_change_is_described(tmp_path):
    old = fixture(dict.fromkeys(["same", "moved", "nan", "cut", "cast", "gone", "lost"], Y))
    outputs = {"same": Y, "moved": Y * 1.5, "nan": Y * np.nan, "cut": Y[:2], "cast": Y.astype("i4")}
    new = fixture(outputs | {"lost": Y, "new": Y}, x=-Y)
    tensors, message = update(tmp_path, old, new, damaged="lost.prediction.csv")
    assert set(message.splitlines()) == {
        "moved: 4 of 4 values differ, by up to 2 (0.5 relative).",
        "nan: 4 of 4 values differ, with NaN or an infinity on one side.",
        "cut: float32 [4] is now float32 [2].",
        "cast: float32 [4] is now int32 [4].",
        "gone: removed.",
        "new: added.",
        "lost: this tensor's old values cannot be read.",
        "x: 4 of 4 values differ, by up to 8 (2 relative).",
    }
    assert [tensor.name for tensor in tensors if tensor.passed] == ["same"]


def test_a_comparison_gives_its_figure_and_many_tensors_give_few_lines(tmp_path):
    old, new = (
        fixture(dict.fromkeys(map(str, range(12)), scores), compare="top_k")
        for scores in (np.eye(3), np.eye(3)[[0, 1, 1]])
    )
    tensors, message = update(tmp_path, old, new)
    assert "0: top-1 agrees on 2 of 3 samples; 2 of 9 values differ, by up to 1" in message
    assert message.endswith("2 more tensors changed.")
    assert sum(not tensor.passed for tensor in tensors) == 12


@pytest.mark.parametrize(
    ("strict", "loose"),
    [
        ({}, {"atol": 1000}),
        ({}, {"rtol": 1e-3}),
        ({}, {"mismatch": 0.1}),
        ({}, {"dtype": "any"}),
        ({}, {"compare": "shape"}),
        ({}, {"compare": "unordered"}),
        ({}, {"compare": "top_k"}),
        ({"compare": "cosine"}, {"compare": "shape"}),
        ({"compare": "cosine", "min": 0.99}, {"compare": "cosine", "min": 0.5}),
    ],
)
def test_a_tolerance_is_weaker_in_one_direction_only(strict, loose):
    old, new = (Golden(fixture({"y": Y}, **keys)) for keys in (strict, loose))
    assert [change.is_weaker for change in GoldenDiff(old, new).tolerance_changes()] == [True]
    assert [change.is_weaker for change in GoldenDiff(new, old).tolerance_changes()] == [False]


def test_the_advised_tolerance_passes_every_run():
    def golden(*runs):
        first, *later = ({"y": np.float32(values)} for values in runs)
        return Golden(FixtureData({}, first, later_runs=[Run({}, run) for run in later]))

    # The second run fails by more than the first. The third passes, with the largest error.
    old = golden(Y, Y, [0.5, 3000, 2000, 1000])
    new = golden(Y + 1e-3, Y + 4e-3, [0.51, 3000, 2000, 1000])
    [failure] = GoldenDiff(old, new).failures
    assert failure.run == 0
    assert [key for key, _ in failure.cause.passes_with] == ["atol", "rtol"]
    for key, value in failure.cause.passes_with:
        assert not GoldenDiff(old, new, ToleranceOverride.of({key: value})).failures
