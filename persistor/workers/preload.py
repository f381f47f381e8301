"""The fork server imports this module, so that every worker starts with TensorFlow loaded."""

import contextlib
import ctypes
import gc
import os
import signal
import sys

from persistor.models.keras_internals import OPTIMISERS_MODULE

_PR_SET_PDEATHSIG = 1

signal.signal(signal.SIGINT, signal.SIG_IGN)
if sys.platform == "linux":
    # While the server is importing, it would not notice that the command has ended.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
for descriptor in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

# Importing makes a million objects and no garbage. After gc.freeze(), collections skip them,
# and their memory stays shared between the workers.
gc.disable()
# TensorFlow would load all of Keras to import this module. Most entries do not need it.
sys.modules[OPTIMISERS_MODULE] = None  # type: ignore[assignment]
with contextlib.suppress(Exception):  # Each task then reports why TensorFlow does not load.
    import persistor.models.opening  # noqa: F401
del sys.modules[OPTIMISERS_MODULE]
gc.freeze()
gc.enable()
