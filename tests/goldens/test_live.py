"""Scripts that hand over a live Session."""

import numpy as np
import pytest
import tensorflow as tf

from persistor import TensorFlowPersistor, load_fixture
from persistor.errors import ModelError, UsageError
from tests.saved_models import X, assert_close, v1


@pytest.fixture
def script(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [4, 3], "x")
        tfp = TensorFlowPersistor("made", tmp_path, verbose=False).set_training_sess(session)
        yield tfp.set_placeholders([x]).set_test_data({"x": X}), x, session


def test_data_for_an_unlisted_placeholder_is_fed(script):
    tfp, x, _ = script
    y = x * v1.placeholder_with_default(1.0, [], "gain")
    tfp.set_output_tensors([y]).set_test_data({"graph/x:0": X, "gain": 3.0, "unknown": 0})
    assert_close(*tfp.build_save_frozen_graph(), 3 * X)


def test_an_update_of_a_resource_variable_is_an_output(script):
    tfp, x, session = script
    total = tf.Variable(tf.ones([4, 3]))
    session.run(total.initializer)
    assert_close(*tfp.set_output_tensors([total.assign_add(x)]).build_save_frozen_graph(), X + 1)
    np.testing.assert_array_equal(session.run(total), np.ones((4, 3)))


def test_the_returned_values_are_the_sessions_own_to_the_last_bit(script, tmp_path):
    tfp, x, session = script
    y = tf.add(x + 5.3, -5.1, "y")  # Grappler adds the two constants first.
    [values] = tfp.set_output_tensors([y]).build_save_frozen_graph()
    np.testing.assert_array_equal(values, session.run(y, {x: X}))
    stored = load_fixture(tmp_path / "made").predictions["y"]
    np.testing.assert_array_equal(stored, np.float32(X) + np.float32(5.3) - np.float32(5.1))
    assert not np.array_equal(values, stored)


def test_a_closed_session_matters_only_to_variables(script):
    tfp, x, session = script
    session.close()
    assert_close(*tfp.set_output_tensors([-x]).build_save_frozen_graph(), -X)
    with pytest.raises(ModelError, match="while its Session is open"):
        tfp.set_output_tensors([x * tf.Variable(2.0)]).build_save_frozen_graph()


def test_a_sparse_output_and_another_graphs_session_are_named(script):
    tfp, x, _ = script
    with pytest.raises(UsageError, match="SparseTensor is not one tensor"):
        tfp.set_output_tensors([tf.sparse.from_dense(x)]).build_save_frozen_graph()
    with v1.Session(graph=tf.Graph()) as other, pytest.raises(UsageError, match="another graph"):
        tfp.set_output_tensors([-x]).set_training_sess(other).build_save_frozen_graph()
