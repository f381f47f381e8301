"""The process-wide switches of TensorFlow and Keras that decide which graph a model makes."""

import contextlib
import sys

from persistor.graphdef.tensorflow import ops, tf

_KERAS_JSON = {"_FLOATX": "float32", "_EPSILON": 1e-7, "_IMAGE_DATA_FORMAT": "channels_last"}
# By module. Several have no public setter, or no getter to restore a caller's choice from.
DEFAULTS: dict[str, dict[str, object]] = {
    "keras.src.backend.config": {**_KERAS_JSON, "_USE_BACKEND_AGNOSTIC_OPS": False},
    "tf_keras.src.backend_config": {**_KERAS_JSON},
    "tf_keras.src.backend": {"_USE_GENERATOR_FOR_RNG": False},
    "tf_keras.src.engine.base_layer_utils": {"V2_DTYPE_BEHAVIOR": None},
    "tf_keras.src.mixed_precision.policy": {"_global_policy": None},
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
    undo.enter_context(keras3_state("dtype_policy", None))
    return undo


def keras3_state(key: str, value: object) -> contextlib.ExitStack:
    """Sets one of Keras 3's global attributes, if it is loaded. Closing the result undoes that."""
    undo = contextlib.ExitStack()
    if state := sys.modules.get("keras.src.backend.common.global_state"):
        undo.callback(state.set_global_attribute, key, state.get_global_attribute(key))
        state.set_global_attribute(key, value)
    return undo
