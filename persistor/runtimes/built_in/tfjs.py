"""TensorFlow.js, through the Node command in `shipped`."""

from persistor.runtimes.command.backend import CommandBackend
from persistor.runtimes.shipped.tfjs import PROGRAM

BACKEND = CommandBackend(PROGRAM.command())
