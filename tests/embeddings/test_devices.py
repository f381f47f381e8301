import numpy as np
import tensorflow as tf

from persistor.embeddings import get_tensor_output, save_as_embedding
from tests.workspace import save_dense


def test_no_session_may_use_a_gpu(persistor, monkeypatch):
    def input_fn():
        rows = tf.compat.v1.data.Dataset.from_tensors(np.ones((2, 4), np.float32))
        return tf.compat.v1.data.make_one_shot_iterator(rows).get_next()

    def note(self, target="", graph=None, config=None):
        gpus.append(config and config.device_count.get("GPU"))
        start(self, target, graph, config)

    save_dense()
    gpus, start = [], tf.compat.v1.Session.__init__
    monkeypatch.setattr(tf.compat.v1.Session, "__init__", note)
    save_as_embedding(get_tensor_output("dense.pb", input_fn, "y"), "logs")
    assert gpus == [0, 0, 0]
