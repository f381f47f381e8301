"""The process-wide switches of TensorFlow and Keras that decide which graph a model makes."""

import contextlib
import sys

from persistor.graphdef.tensorflow import ops, tf
from persistor.models import keras_internals

# By module. Several have no public setter, or no getter to restore a caller's choice from.
DEFAULTS: dict[str, dict[str, object]] = {
    **keras_internals.SWITCHES,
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


def reset_switches() -> contextlib.ExitStack:
    """Puts every switch to its default. Closing the result puts them back as they were."""
    undo = contextlib.ExitStack()
    for module, defaults in DEFAULTS.items():
        values = vars(sys.modules[module]) if module in sys.modules else {}
        known = defaults.keys() & values.keys()  # Older versions lack some.
        undo.callback(values.update, {name: values[name] for name in known})
        values.update({name: defaults[name] for name in known})
    undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
    tf.config.run_functions_eagerly(False)
    undo.enter_context(keras_internals.default_dtype_policy())
    return undo
