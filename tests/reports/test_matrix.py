from persistor.reports.matrix import matrix
from persistor.reports.tables import as_text
from persistor.results import Divergence, Result, Status, unsupported

NET = ("Conv2D", "LRN")
RESULTS = [
    Result("net", Status.FAILED, runtime="a", ops=NET, faulty_ops=(Divergence("n", "LRN"),)),
    Result("net", Status.UNSUPPORTED, runtime="b", ops=NET, faulty_ops=unsupported(["Conv2D"])),
    Result("conv", Status.PASSED, runtime="a", ops=("Conv2D",), folded=True),
    Result("conv", Status.ERROR, runtime="b"),
    Result("sin", Status.PASSED, runtime="a", ops=("Sin",)),
    Result("sin", Status.PASSED, runtime="b", ops=("Sin",)),
]


def test_failure_counts_against_the_guilty_op_alone():
    by_op = matrix(RESULTS).by_op
    assert by_op["LRN"] == ({"failed": 1}, {"untested": 1})
    assert by_op["Conv2D"] == ({"folded": 1, "untested": 1}, {"unsupported": 1, "error": 1})


def test_folded_pass_is_counted_apart():
    assert matrix(RESULTS).totals[0] == {"passed": 1, "folded": 1, "failed": 1}


def test_long_matrix_leaves_out_only_rows_that_all_passed():
    board = matrix(RESULTS)
    whole, short = (as_text([board.fixture_table(most, {})]) for most in (None, 2))
    assert "net      failed: LRN  unsupported: Conv2D\nconv     folded       error\n" in short
    assert "\nsin " in whole and "\nsin " not in short
    assert "(1 more passed on every runtime" in short
