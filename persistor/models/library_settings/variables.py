"""The environment variables that change what TensorFlow and Keras build or compute."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

# Families, not all of TF_*: a builder or a runtime may have a TF_MODEL_DIR of its own.
_TENSORFLOW_FAMILIES = (
    *("AUTO", "COND", "CONFIG$", "CONV2D", "DATA_EXPERIMENT", "DETERMINISTIC", "DISABLE", "EAGER"),
    *("ENABLE", "FLAG", "FORWARD", "FP16", "FUNCTION", "GRAPH_CACHING", "JIT", "MATMUL", "MKL"),
    *("MLIR", "ONEDNN", "OPTIONALS", "OVERRIDE", "PLUGGABLE", "RUN_", "SET_ONEDNN", "USE_", "XLA"),
)
_LIBRARY_VARIABLE = re.compile(
    rf"TF_({'|'.join(_TENSORFLOW_FAMILIES)})|(KERAS|XLA|ONEDNN|DNNL|ZENDNN|AUTOGRAPH)_"
)
# The limits are recorded with a golden. Keras keeps its downloads in its home.
_HONOURED = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "KERAS_HOME")


def library_variables() -> dict[str, str]:
    """The variables now set that can change what TensorFlow or Keras builds or computes."""
    return {
        name: value
        for name, value in os.environ.items()
        if _LIBRARY_VARIABLE.match(name) and name not in _HONOURED
    }


@contextlib.contextmanager
def changed_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables for the moment. None unsets one."""
    before = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
