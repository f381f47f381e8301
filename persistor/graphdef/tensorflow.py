"""The one place that imports TensorFlow: quietly, and with oneDNN off unless it was asked for."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def silenced_stderr() -> Iterator[None]:
    """Hides what native code writes to standard error, which no log level reaches."""
    sys.stderr.flush()
    saved = os.dup(2)
    sink = os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(sink, 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
        os.close(sink)


_first_to_import = "tensorflow" not in sys.modules
if _first_to_import:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN's default depends on the CPU, and its kernels round differently.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

with silenced_stderr():
    import tensorflow as tf

    # What TensorFlow does not export, gathered here for the day an upgrade moves it.
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.framework.node_def_pb2 import NodeDef
    from tensorflow.core.framework.variable_pb2 import VariableDef
    from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tensorflow.python.eager import context
    from tensorflow.python.framework import (
        auto_control_deps,
        convert_to_constants,
        op_def_registry,
        ops,
    )
    from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState
    from tensorflow.python.util import _pywrap_util_port

if _first_to_import:
    tf.get_logger().setLevel(logging.ERROR)

GRAPH_FAULTS = (tf.errors.OpError, ValueError, TypeError)

__all__ = [
    "GRAPH_FAULTS",
    "AssetFileDef",
    "CheckpointState",
    "GraphDef",
    "NodeDef",
    "SavedModel",
    "VariableDef",
    "auto_control_deps",
    "context",
    "convert_to_constants",
    "op_def_registry",
    "ops",
    "silenced_stderr",
    "tf",
    "uses_onednn",
]


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())
