import pytest
from hypothesis import given
from hypothesis import strategies as st

from persistor.reports.conditions import grouped
from persistor.suite.labels import Label

DTYPES = ("float32", "float16", "int32", "int64", "int8", "uint8")
KINDS = {
    "values": (),
    "all_signs": ("mixed signs", "zero"),
    "broadcast": ("mixed signs", "broadcast"),
    "up_align_corners": (),
    "down_align_corners": ("NaN",),
    "down": ("NaN",),
}
CASES = [
    Label("Op", f"{dtype}_{kind}", dtype, frozenset(edges))
    for dtype in DTYPES
    for kind, edges in KINDS.items()
]


def texts(fails, untried=lambda _: False):
    tried = [label for label in CASES if not untried(label)]
    failing = {label.case: label for label in tried if fails(label)}
    others = [label for label in tried if not fails(label)]
    return [group.text for group in grouped(failing, others, list(filter(untried, CASES)))]


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda c: True, ["every case"]),
        (
            lambda c: c.dtype == "int32" and "mixed signs" in c.edges,
            ["every int32 case with mixed signs"],
        ),
        (lambda c: c.dtype in ("int8", "float16"), ["every float16 and int8 case"]),
        (lambda c: c.dtype.startswith("int"), ["every signed integer case"]),
        (lambda c: "align" in c.case, ["every case with 'align_corners' in its name"]),
        (lambda c: "NaN" not in c.edges, ["every case without NaN"]),
        (lambda c: c.case == "int8_down", ["int8_down"]),
        (
            lambda c: "NaN" in c.edges or c.dtype == "uint8" or c.case == "int8_values",
            ["every case with NaN", "every uint8 case", "int8_values"],
        ),
    ],
)
def test_failures_get_the_simplest_true_description(fails, expected):
    assert texts(fails) == expected


def test_cases_that_did_not_run_are_not_held_against_every():
    found = texts(lambda c: "NaN" in c.edges, untried=lambda c: c.dtype == "float16")
    assert found == ["every case with NaN, of those that ran"]


@given(
    st.sets(st.sampled_from(CASES)),
    st.sets(st.sampled_from(DTYPES)),
    st.sets(st.sampled_from(list(KINDS))),
    st.sets(st.sampled_from(CASES)),
)
def test_a_condition_covers_no_pass_and_every_failure_has_a_group(strays, dtypes, kinds, absent):
    patterned = {c for c in CASES if c.dtype in dtypes and c.case.partition("_")[2] in kinds}
    cases = [label for label in CASES if label not in absent]
    failing = {label.case: label for label in cases if label in patterned ^ strays}
    passing = [label for label in cases if label.case not in failing]

    groups = grouped(failing, passing)

    assert {name for group in groups for name in group.fixtures} == set(failing)
    for group in groups:
        if group.condition:
            covered = [label.case for label in cases if group.condition.covers(label)]
            assert covered == list(group.fixtures)
            assert set(covered) <= set(failing)
