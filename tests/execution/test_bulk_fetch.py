import numpy as np
import tensorflow as tf

from persistor.execution import bulk_fetch
from persistor.execution.intermediates import DEAD, record_intermediates
from tests.workspace import placeholder


def test_many_tensors_come_out_as_a_plain_session_gives_them(monkeypatch):
    with tf.Graph().as_default() as graph:
        x = placeholder((2, 4))
        kinds = ("float16", "bfloat16", "float64", "uint8", "int64", "bool", "complex64")
        ends = [tf.cast(x, kind, kind) for kind in kinds]
        ends += [tf.as_string(x), tf.reduce_sum(x), x[:0], tf.split(x, 2)[1]]
        dead, alive = tf.raw_ops.Switch(data=x, pred=True)
        ends.append(tf.raw_ops.Merge(inputs=[tf.negative(dead, "unused"), alive])[0])
    inputs = {"x": np.arange(8, dtype=np.float32).reshape(2, 4) / 3}
    monkeypatch.setattr(bulk_fetch, "MOST_PLAIN_FETCHES", 0)
    outputs = [end.name.removesuffix(":0") for end in ends]
    values, left_out = record_intermediates(graph.as_graph_def(), inputs, outputs)
    with tf.compat.v1.Session(graph=graph) as session:
        expected = session.run(ends, {x: inputs["x"]})
    assert left_out["unused"] == DEAD
    for name, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(values[name], np.asarray(wanted), strict=True)
