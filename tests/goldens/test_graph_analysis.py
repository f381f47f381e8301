import numpy as np
import pytest
import tensorflow as tf

from persistor.compare import Tolerance
from persistor.errors import ModelError
from persistor.fixtures.fixture import Run
from persistor.goldens.opening import GraphAnalysis
from persistor.graphdef.graph import Graph
from tests.workspace import placeholder


def verify(analysis, x, y):
    run = Run({"x": np.float32(x)}, {"y": np.float32(y)})
    return analysis.verify([run], ["y"], lambda _: Tolerance())


def analysis_of(compute):
    with tf.Graph().as_default() as graph:
        tf.identity(compute(placeholder((None,))), name="y")
    return GraphAnalysis(Graph(graph.as_graph_def()))


def test_a_graph_is_compared_with_its_model_for_each_new_shape():
    analysis = analysis_of(tf.negative)
    assert verify(analysis, [1], [-1]) == ()
    with pytest.raises(ModelError, match="does not give what the model itself computed"):
        verify(analysis, [1, 2], [1, 2])


def test_a_graph_with_a_branch_is_compared_with_its_model_every_time():
    analysis = analysis_of(lambda x: tf.cond(x[0] > 0, lambda: -x, lambda: 2 * x))
    assert verify(analysis, [1], [-1]) == ()
    with pytest.raises(ModelError, match="does not give what the model itself computed"):
        verify(analysis, [-1], [1])
