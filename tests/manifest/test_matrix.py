import itertools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from persistor.errors import ManifestError
from persistor.manifest.loading import parse_specs


def specs(matrix, name="{a}_{b}", kind="model: m.pb"):
    text = f"models:\n- {{name: '{name}', {kind}, matrix: {{{matrix}}}}}"
    return parse_specs(text, Path("models.yaml"))


@given(st.lists(st.dictionaries(st.sampled_from("ab"), st.integers(1, 3), min_size=1), max_size=2))
def test_exclude_leaves_out_the_combinations_that_fit_any_of_its_items(rules):
    combinations = [{"a": a, "b": b} for a, b in itertools.product([1, 2, 3], repeat=2)]
    kept = [c for c in combinations if not any(rule.items() <= c.items() for rule in rules)]
    found = specs(f"a: [1, 2, 3], b: [1, 2, 3], exclude: {rules}")
    assert [spec.name for spec in found] == ["{a}_{b}".format(**c) for c in kept]


def test_a_list_is_one_value_where_the_axis_has_it_and_else_several():
    found = specs("a: [x, y, z], b: [[1, 2], [3]], exclude: [{a: [x, y]}, {b: [1, 2]}]")
    assert [spec.name for spec in found] == ["z_3"]


@pytest.mark.parametrize(("name", "kind"), [("{exclude}", "model: m.pb"), ("m", "builder: b.py:f")])
def test_exclude_is_never_an_axis(name, kind):
    with pytest.raises(ManifestError, match="put it under `args`"):
        specs("exclude: [p]", name, kind)


@pytest.mark.parametrize(
    ("exclude", "words"),
    [
        ("{aa: SAME}", "no key 'aa'. Did you mean 'a'"),
        ("{a: SAMEE}", "never 'SAMEE'. Did you mean 'SAME'"),
        ("{b: 1}", "removes every combination"),
        ("SAME", "must be a mapping"),
    ],
)
def test_an_exclusion_that_cannot_be_meant_is_refused(exclude, words):
    with pytest.raises(ManifestError, match=f"models.yaml:2: .*{words}"):
        specs(f"a: [SAME, VALID], b: [1], exclude: [{exclude}]")
