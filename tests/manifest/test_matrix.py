import itertools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from persistor.errors import ManifestError
from persistor.manifest.loading import parse_manifest


def recipes(matrix, name="{a}_{b}", kind="model: m.pb"):
    text = f"models:\n- {{name: '{name}', {kind}, matrix: {{{matrix}}}}}"
    return parse_manifest(text, Path("models.yaml"))


@given(st.lists(st.dictionaries(st.sampled_from("ab"), st.integers(1, 3), min_size=1), max_size=2))
def test_exclude_leaves_out_the_combinations_that_fit_any_of_its_items(rules):
    combinations = [{"a": a, "b": b} for a, b in itertools.product([1, 2, 3], repeat=2)]
    kept = [c for c in combinations if not any(rule.items() <= c.items() for rule in rules)]
    found = recipes(f"a: [1, 2, 3], b: [1, 2, 3], exclude: {rules}")
    assert [recipe.name for recipe in found] == ["{a}_{b}".format(**c) for c in kept]


def test_a_list_is_one_value_where_the_axis_has_it_and_else_several():
    found = recipes("a: [x, y, z], b: [[1, 2], [3]], exclude: [{a: [x, y]}, {b: [1, 2]}]")
    assert [recipe.name for recipe in found] == ["z_3"]


def test_a_released_manifest_may_have_an_axis_named_exclude():
    assert [recipe.name for recipe in recipes("exclude: [p, q]", "{exclude}")] == ["p", "q"]
    [built] = recipes("exclude: [3]", "m", "builder: b.py:f")
    assert built.model.arguments == {"exclude": 3}


@pytest.mark.parametrize(
    ("exclude", "words"),
    [
        ("{aa: SAME}", "no key 'aa'. Did you mean 'a'"),
        ("{a: SAMEE}", "never 'SAMEE'. Did you mean 'SAME'"),
        ("{b: 1}", "leaves no combination"),
        ("SAME", "must be a mapping"),
    ],
)
def test_an_exclusion_that_cannot_be_meant_is_refused(exclude, words):
    with pytest.raises(ManifestError, match=f"models.yaml:2: .*{words}"):
        recipes(f"a: [SAME, VALID], b: [1], exclude: [{exclude}]")
