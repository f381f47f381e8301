"""The process-wide switches of TensorFlow and Keras that decide which graph a model makes."""

import contextlib
import sys

from persistor.graphdef.tensorflow import DEFAULT_SWITCHES, tf
from persistor.models import keras_internals


def reset_switches() -> contextlib.ExitStack:
    """Puts every switch to its default. Closing the result puts them back as they were."""
    undo = contextlib.ExitStack()
    for module, defaults in (keras_internals.SWITCHES | DEFAULT_SWITCHES).items():
        values = vars(sys.modules[module]) if module in sys.modules else {}
        known = defaults.keys() & values.keys()  # Older versions lack some.
        undo.callback(values.update, {name: values[name] for name in known})
        values.update({name: defaults[name] for name in known})
    undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
    tf.config.run_functions_eagerly(False)
    undo.enter_context(keras_internals.default_dtype_policy())
    return undo
