"""Imports TensorFlow for the whole package: quietly, and with oneDNN off unless the user set it.

Every use of TensorFlow's private API is in this module, so an upgrade can break only this file.
"""

import contextlib
import functools
import importlib.metadata
import logging
import os
import platform
import sys
import textwrap
from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias, TypeVar

import numpy as np

from persistor.errors import TensorFlowImportError


@contextlib.contextmanager
def silenced_stderr() -> Iterator[None]:
    """Hides what native code writes to standard error, which no log level can turn off."""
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


def _import_error(error: Exception) -> TensorFlowImportError:
    """Describes a failed import of TensorFlow, with the installed versions and the remedy."""

    def installed(*names: str) -> list[str]:
        found = (
            package for name in names for package in importlib.metadata.distributions(name=name)
        )
        return list(dict.fromkeys(f"{package.name} {package.version}" for package in found))

    tensorflows = installed("tensorflow", "tensorflow-cpu", "tensorflow-intel", "tf-nightly")
    versions = [
        f"Python {platform.python_version()}",
        *(tensorflows or ["no TensorFlow"]),
        f"NumPy {np.__version__}",
        *installed("protobuf", "ml-dtypes", "keras", "tf-keras"),
    ]
    # TensorFlow wraps the real error of a native library in a message that holds a traceback.
    while isinstance(error.__context__, Exception) and "Traceback" in str(error):
        error = error.__context__
    reason = textwrap.shorten(f"{type(error).__name__}: {error}", 300, placeholder=" ...")
    remedy = (
        "These versions may not work together; often NumPy is newer than TensorFlow supports. "
        "Install a NumPy of the same age as TensorFlow, or install persistor in a new environment "
        "as its README shows."
    )
    if len(tensorflows) != 1:
        remedy = "Install exactly one TensorFlow package, as in `pip install tensorflow`."
    return TensorFlowImportError(
        f"TensorFlow cannot be imported ({reason}). Installed: {', '.join(versions)}. {remedy}"
    )


_first_to_import = "tensorflow" not in sys.modules
if _first_to_import:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN's default depends on the CPU, and its kernels round differently.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

try:
    with silenced_stderr():
        import tensorflow as tf
        from google.protobuf.message import Message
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
        from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as SavedModelProto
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

        _DEFAULT_PROMOTION = ops.PromoMode.OFF
        _ConverterData = convert_to_constants._FunctionConverterDataInEager
except Exception as error:  # Mismatched libraries raise errors of many types.
    raise _import_error(error) from error

if _first_to_import:
    tf.get_logger().setLevel(logging.ERROR)

GRAPH_ERRORS = (tf.errors.OpError, ValueError, TypeError)
"""The exceptions that TensorFlow raises for a graph that it cannot import or run."""

Function = TypeVar("Function", bound=Callable[..., object])

DataType: TypeAlias = types_pb2.DataType.ValueType
"""The number that represents a `tf.DType` in a protocol buffer."""

# TensorFlow's global settings and their defaults, by module. Several have no public accessor.
DEFAULT_SWITCHES: dict[str, dict[str, object]] = {
    "tensorflow.python.framework.ops": {
        "_dtype_conversion_mode": _DEFAULT_PROMOTION,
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
    "SavedModelProto",
    "SaverDef",
    "SignatureDef",
    "TensorInfo",
    "TensorProto",
    "TensorShapeProto",
    "VariableDef",
    "tf",
]


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def registered_op(name: str) -> OpDef | None:
    definition: OpDef | None = op_def_registry.get(name)  # type: ignore[no-untyped-call]
    return definition


def import_for_running(graph: GraphDef) -> tuple[tf.Graph, Callable[[str], tf.Operation]]:
    """Imports `graph` for a Session. Returns the tf.Graph, and a function that finds an op by name.

    That function raises KeyError for an unknown name. `tf.import_graph_def` spends two thirds of
    its time on a Python object for each op, so we use it only for graphs with functions or devices.
    """
    imported = tf.Graph()
    if graph.library.function or any(node.device for node in graph.node):
        with imported.as_default():
            tf.import_graph_def(graph, name="")
        return imported, imported.get_operation_by_name
    options = c_api_util.ScopedTFImportGraphDefOptions()  # type: ignore[no-untyped-call]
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
    """Returns the function that serialises the items of a collection, if one is registered."""
    return ops.get_to_proto_function(key)


def eager_settings() -> tuple[bool, int, str]:
    """Returns eager mode's settings: op determinism, the number of op callbacks, the device."""
    eager = context.context()
    is_deterministic = config.is_op_determinism_enabled()  # type: ignore[no-untyped-call]
    return is_deterministic, len(eager.op_callbacks), eager.device_name


@contextlib.contextmanager
def function_calls_with(settings: ConfigProto) -> Iterator[None]:
    """Makes this thread run each `tf.function` with the Session configuration `settings`."""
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
    """Makes stateful ops created in this context run in order, as `tf.function` does."""
    return auto_control_deps.AutomaticControlDependencies()  # type: ignore[no-untyped-call]


def set_function_attribute(op: tf.Operation, attribute: str, function: str) -> None:
    op._set_func_attr(attribute, function)


def is_variable_update(value: object) -> bool:
    """Returns whether `value` is the result of `assign` or a similar method inside a graph."""
    return isinstance(value, tf.Variable) and getattr(value, "_parent_op", None) is not None


def without_autograph(function: Function) -> Function:
    """Turns AutoGraph off for `function` only. `do_not_convert` would lose the signature."""
    vars(function)["autograph_info__"] = None
    return function


def is_dispatched(function: object) -> bool:
    """Returns whether a function is one of TensorFlow's own ops that support dispatch."""
    return hasattr(function, "_tf_fallback_dispatchers")


def with_variables_as_constants(
    function: object,
    choose_kept: Callable[[GraphDef, Collection[str]], Collection[str]],
    leave_out: Callable[[np.ndarray], bool] = lambda _: False,
) -> tuple[GraphDef, dict[str, np.ndarray]]:
    """Returns the frozen graph of `function`, and the weights left out of it, by node name.

    `choose_kept` gets the graph before freezing and the names of its captured values, and returns
    the variables that must keep their handles. A weight for which `leave_out` is true becomes
    zeros. The values of both kinds count as left out. We avoid the public converter because it
    imports its result as a new function. That doubles the time, and fails on any graph that
    updates a variable.
    """
    data = _UncopiedValues(func=function, lower_control_flow=False, aggressive_inlining=True)  # type: ignore[no-untyped-call]
    captured = data.tensor_data
    kept = {name: captured.pop(name).numpy for name in choose_kept(data.graph_def, list(captured))}
    left_out = {name: item.numpy for name, item in captured.items() if leave_out(item.numpy)}
    for name, values in left_out.items():
        captured[name] = captured[name]._replace(numpy=_Zeros(values.shape, values.dtype))
    frozen, _ = convert_to_constants._replace_variables_by_constants(data)  # type: ignore[no-untyped-call]
    return frozen, left_out | kept


class _UncopiedValues(_ConverterData):
    def _eval(self, tensor: tf.Tensor) -> np.ndarray:
        """Reads a variable without copying it. A later assignment does not change the result."""
        with tf.device("/cpu:0"):
            return np.asarray(tf.identity(tensor)._numpy())


class _Zeros:
    """Looks like an array of zeros to the converter, but is stored as one repeated value."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self._dtype = shape, dtype

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return np.zeros(1, self._dtype)
