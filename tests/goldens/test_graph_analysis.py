import numpy as np
import pytest
import tensorflow as tf

from persistor.compare import Tolerance
from persistor.errors import ModelError
from persistor.goldens.opening import GraphAnalysis
from tests.workspace import placeholder


def verify(study, x, y):
    return study.verify({"x": np.float32(x)}, {"y": np.float32(y)}, lambda _: Tolerance())


def study_of(compute):
    with tf.Graph().as_default() as graph:
        tf.identity(compute(placeholder((None,))), name="y")
    return GraphAnalysis(graph.as_graph_def())


def test_a_graph_is_held_against_its_model_for_each_new_shape():
    study = study_of(tf.negative)
    assert verify(study, [1], [-1]) == ()
    with pytest.raises(ModelError, match="does not give what the model itself computed"):
        verify(study, [1, 2], [1, 2])


def test_a_graph_with_a_branch_is_held_against_its_model_every_time():
    study = study_of(lambda x: tf.cond(x[0] > 0, lambda: -x, lambda: 2 * x))
    assert verify(study, [1], [-1]) == ()
    with pytest.raises(ModelError, match="does not give what the model itself computed"):
        verify(study, [-1], [1])
