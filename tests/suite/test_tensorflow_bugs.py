"""The scripts that account for TensorFlow's own failures on the suite and the random graphs."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from persistor.compare import Tolerance
from persistor.fixtures.fixture import FixtureData
from scripts.check_random_graphs import optimised, unexplained
from scripts.tensorflow_bugs import BUGS, bugs_in, example_of, run
from tests.workspace import on_pinned_tensorflow


@pytest.mark.parametrize("name", BUGS)
def test_example_agrees_with_numpy_without_grappler_and_has_the_ops_of_its_bug(name):
    graph, inputs, expected = example_of(name)
    [actual] = run(graph, [inputs], expected, grappler=False)
    for output, values in expected.items():
        np.testing.assert_allclose(actual[output], values, 1e-5, 1e-5)
    assert name in bugs_in(graph, inputs, expected)


@on_pinned_tensorflow
def test_a_bug_explains_only_a_failure_that_goes_away_with_it():
    graph, inputs, expected = example_of("transposes")
    right = FixtureData(
        inputs, expected, graph=graph, tolerances=dict.fromkeys(expected, Tolerance())
    )
    wrong = {name: values + 1 for name, values in expected.items()}
    fixtures = {
        "right": partial(replace, right),
        "wrong": partial(replace, right, predictions=wrong),
    }
    [fault] = unexplained(fixtures, optimised(1, onednn=False))
    assert fault.startswith("wrong, ")
