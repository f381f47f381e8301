import numpy as np
import pytest
import tensorflow as tf

from persistor.graphdef.graph import Graph
from persistor.graphdef.index_inputs import lookups
from tests.workspace import placeholder

TABLE = np.ones((100, 7), np.float32)


def in_a_function(ids):
    return tf.function(lambda rows, ids: tf.gather(rows, ids))(tf.constant(TABLE), ids)


def in_a_loop(ids):
    rows = tf.constant(TABLE)
    return tf.map_fn(lambda row: tf.gather(rows, row), ids, fn_output_signature=tf.float32)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda x: tf.gather(TABLE, tf.reshape(tf.cast(x, tf.int64), [-1])), range(100)),
        (lambda x: tf.gather(TABLE, x, axis=1), range(7)),
        (lambda x: tf.one_hot(x[:, 0], 40), range(40)),
        (lambda x: tf.gather(TABLE, x - 1), range(1, 101)),
        (lambda x: tf.gather(TABLE, x % 60), range(60)),
        (lambda x: tf.gather(tf.concat([tf.zeros([1, 7]), TABLE], 0) * 2, x), range(101)),
        (in_a_function, range(100)),
        (in_a_loop, range(100)),
        (lambda x: tf.compat.v1.nn.embedding_lookup([tf.constant(TABLE)] * 2, x), range(200)),
        (lambda x: tf.gather(TABLE, tf.cast(x > 0, tf.int32)), None),
        (lambda x: tf.gather(TABLE, tf.shape(x)), None),
        (lambda x: tf.gather(x, [0]), None),
    ],
)
def test_an_input_takes_the_range_of_what_it_indexes(use, expected):
    with tf.Graph().as_default() as graph:
        tf.identity(use(placeholder((None, 5), "int32")), "y")
    found = lookups(Graph(graph.as_graph_def()), {"x": (None, 5)}, ["y"])
    assert {lookup.ids for lookup in found.get("x", ())} == ({expected} if expected else set())
