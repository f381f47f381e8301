import numpy as np

from persistor.compare import Tolerance
from persistor.fixtures.fixture import Fixture
from persistor.fixtures.record import read_record
from persistor.fixtures.store import Store
from persistor.goldens.movement import with_movement
from persistor.goldens.provenance import Findings, make_provenance
from persistor.results import Result, Status
from tests.compare.judging import held

Y = np.float32([1, 2, 3, 4])


def fixture(outputs, x=Y, tolerance=None):
    return Fixture({"x": x}, outputs, tolerances=dict.fromkeys(outputs, tolerance or Tolerance()))


def update(root, old, new, damaged=None):
    Store(root).put("m", old, make_provenance({}, Findings()))
    if damaged:
        (root / "m" / damaged).write_text("<<<<<<< HEAD\n")
    result = Result("m", Status.UPDATED, "the model changed.")
    return with_movement(result, root / "m", read_record(root / "m"), new)


def test_each_kind_of_change_is_told(tmp_path):
    old = fixture(dict.fromkeys(["same", "moved", "nan", "cut", "cast", "gone", "lost"], Y))
    outputs = {"same": Y, "moved": Y * 1.5, "nan": Y * np.nan, "cut": Y[:2], "cast": Y.astype("i4")}
    new = fixture(outputs | {"lost": Y, "new": Y}, x=-Y)
    result = update(tmp_path, old, new, damaged="lost.prediction.csv")
    assert set(result.message.splitlines()) == {
        "the model changed.",
        "moved: 4 of 4 values differ, by up to 2 (0.5 relative).",
        "nan: 4 of 4 values differ, with NaN or an infinity on one side.",
        "cut: float32 [4] is now float32 [2].",
        "cast: float32 [4] is now int32 [4].",
        "gone: removed.",
        "new: added.",
        "lost: its old values cannot be read.",
        "x: 4 of 4 values differ, by up to 8 (2 relative).",
    }
    assert [tensor.name for tensor in result.tensors if tensor.passed] == ["same"]


def test_comparison_gives_its_figure_and_many_tensors_few_lines(tmp_path):
    old, new = (
        fixture(dict.fromkeys(map(str, range(12)), scores), tolerance=held("top_k"))
        for scores in (np.eye(3), np.eye(3)[[0, 1, 1]])
    )
    result = update(tmp_path, old, new)
    assert "0: top-1 agrees on 2 of 3 samples; 2 of 9 values differ, by up to 1" in result.message
    assert result.message.endswith("2 more tensors changed.")
    assert len(result.tensors) == 12
