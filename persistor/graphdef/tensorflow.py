"""The one place that imports TensorFlow: quietly, and with oneDNN off unless it was asked for.

What TensorFlow does not export is used here alone, for the day that an upgrade moves it.
"""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import Message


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
    from tensorflow.core.framework import types_pb2
    from tensorflow.core.framework.attr_value_pb2 import AttrValue, NameAttrList
    from tensorflow.core.framework.function_pb2 import FunctionDef
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.framework.node_def_pb2 import NodeDef
    from tensorflow.core.framework.op_def_pb2 import OpDef
    from tensorflow.core.framework.tensor_pb2 import TensorProto
    from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
    from tensorflow.core.framework.variable_pb2 import VariableDef
    from tensorflow.core.protobuf.config_pb2 import ConfigProto
    from tensorflow.core.protobuf.meta_graph_pb2 import (
        AssetFileDef,
        CollectionDef,
        MetaGraphDef,
        SignatureDef,
        TensorInfo,
    )
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tensorflow.core.protobuf.saver_pb2 import SaverDef
    from tensorflow.python.client import pywrap_tf_session  # type: ignore[attr-defined]
    from tensorflow.python.eager import context  # type: ignore[attr-defined]
    from tensorflow.python.framework import (
        auto_control_deps,
        c_api_util,
        config,
        convert_to_constants,
        op_def_registry,
        ops,
    )
    from tensorflow.python.training.checkpoint_state_pb2 import (  # type: ignore[attr-defined]
        CheckpointState,
    )
    from tensorflow.python.util import _pywrap_util_port  # type: ignore[attr-defined]

if _first_to_import:
    tf.get_logger().setLevel(logging.ERROR)

GRAPH_FAULTS = (tf.errors.OpError, ValueError, TypeError)

Function = TypeVar("Function", bound=Callable[..., object])

DataType: TypeAlias = types_pb2.DataType.ValueType
"""The number that stands for a `tf.DType` in a protocol buffer."""

# By module. Several have no public setter, or no getter to restore a caller's choice from.
DEFAULT_SWITCHES: dict[str, dict[str, object]] = {
    "tensorflow.python.framework.ops": {
        "_dtype_conversion_mode": ops.PromoMode.OFF,
        "_numpy_style_slicing": False,
    },
    "tensorflow.python.ops.control_flow_util": {"ENABLE_CONTROL_FLOW_V2": True},
    "tensorflow.python.ops.control_flow_util_v2": {
        "_EXPERIMENTAL_OUTPUT_ALL_INTERMEDIATES_OVERRIDE": None
    },
    "tensorflow.python.ops.numpy_ops.np_dtypes": {"_prefer_float32": False, "_allow_float64": True},
    "tensorflow.python.ops.stateful_random_ops": {"global_generator": None},
}

__all__ = [
    "AssetFileDef",
    "AttrValue",
    "CheckpointState",
    "CollectionDef",
    "ConfigProto",
    "FunctionDef",
    "GraphDef",
    "MetaGraphDef",
    "NameAttrList",
    "NodeDef",
    "OpDef",
    "SavedModel",
    "SaverDef",
    "SignatureDef",
    "TensorInfo",
    "TensorProto",
    "TensorShapeProto",
    "VariableDef",
    "auto_control_deps",
    "context",
    "convert_to_constants",
    "ops",
    "tf",
]


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def registered_op(name: str) -> OpDef | None:
    return op_def_registry.get(name)


def import_for_running(graph: GraphDef) -> tuple[tf.Graph, Callable[[str], tf.Operation]]:
    """A graph for a Session, and what finds an op in it by name or raises KeyError.

    Two thirds of a public import go into a Python object for each op. Here only those that are
    asked for get one, unless there are functions or devices, which the Python side has a part in.
    """
    imported = tf.Graph()
    if graph.library.function or any(node.device for node in graph.node):
        with imported.as_default():
            tf.import_graph_def(graph, name="")
        return imported, imported.get_operation_by_name
    options = c_api_util.ScopedTFImportGraphDefOptions()
    try:
        with (
            c_api_util.tf_buffer(graph.SerializeToString()) as data,
            imported._c_graph.get() as own,
        ):
            results = pywrap_tf_session.TF_GraphImportGraphDefWithResults(
                own, data, options.options
            )
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(str(error)) from None
    pywrap_tf_session.TF_DeleteImportGraphDefResults(results)
    native = {pywrap_tf_session.TF_OperationName(op): op for op in imported.new_operations()}

    @functools.cache
    def operation(name: str) -> tf.Operation:
        return ops.Operation._from_c_op(native[name], imported)

    return imported, operation


def collection_serialiser(key: str) -> Callable[[object], Message] | None:
    """What turns an item of a collection into its protocol buffer, where one is registered."""
    return ops.get_to_proto_function(key)


def eager_settings() -> tuple[bool, int, str]:
    """Whether ops are deterministic, how many callbacks watch them, and their device."""
    eager = context.context()
    return config.is_op_determinism_enabled(), len(eager.op_callbacks), eager.device_name


@contextlib.contextmanager
def function_calls_with(settings: ConfigProto) -> Iterator[None]:
    """Runs this thread's calls of a `tf.function` as a session with these settings would."""
    eager = context.context()
    before = eager.function_call_options
    eager.function_call_options = context.FunctionCallOptions(config_proto=settings)
    try:
        yield
    finally:
        eager.function_call_options = before


def unregister_function(name: str) -> None:
    context.remove_function(name)


def automatic_control_dependencies() -> contextlib.AbstractContextManager[object]:
    """Orders the stateful ops that are made inside it, as `tf.function` does."""
    return auto_control_deps.AutomaticControlDependencies()


def set_function_attribute(op: tf.Operation, attribute: str, function: str) -> None:
    op._set_func_attr(attribute, function)


def is_variable_update(value: object) -> bool:
    """Whether this is what a variable's `assign` and its like return in a graph."""
    return isinstance(value, tf.Variable) and getattr(value, "_parent_op", None) is not None


def without_autograph(function: Function) -> Function:
    """Unlike `do_not_convert`, this keeps the signature, and AutoGraph on for what it calls."""
    vars(function)["autograph_info__"] = None
    return function


def is_dispatched(function: object) -> bool:
    """Whether TensorFlow lets other kinds of tensor take over this function of its own."""
    return hasattr(function, "_tf_fallback_dispatchers")


def with_variables_as_constants(
    function: tf.types.experimental.ConcreteFunction,
    check: Callable[[GraphDef], None],
    leave_out: Callable[[np.ndarray], bool] = lambda _: False,
) -> tuple[GraphDef, dict[str, np.ndarray]]:
    """A function's graph, inlined and frozen. `check` sees it while it still has its variables.

    The constants of values that `leave_out` picks hold zeros, and those values come by node.

    The public converter imports its result as a new function, which fails on every update of a
    variable, and takes as long again.
    """
    data = _UncopiedValues(func=function, lower_control_flow=False, aggressive_inlining=True)
    check(data.graph_def)
    captured = data.tensor_data
    left_out = {name: item.numpy for name, item in captured.items() if leave_out(item.numpy)}
    for name, values in left_out.items():
        captured[name] = captured[name]._replace(numpy=_Zeros(values.shape, values.dtype))
    return convert_to_constants._replace_variables_by_constants(data)[0], left_out


class _UncopiedValues(convert_to_constants._FunctionConverterDataInEager):
    def _eval(self, tensor: tf.Tensor) -> np.ndarray:
        """It shares the variable's memory, which a later assignment then leaves alone."""
        with tf.device("/cpu:0"):
            return tf.identity(tensor)._numpy()


class _Zeros:
    """To the converter, an array of that shape. Its constant holds one value, which repeats."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self._dtype = shape, dtype

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return np.zeros(1, self._dtype)
