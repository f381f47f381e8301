"""Runs graphs and converted models on TensorFlow and on other runtimes.

`interface` defines what every runtime offers, and `registry` finds a runtime by name or by file.
Each runtime has one module. The names exported here are for a user's own importer in Python.
"""

from persistor.runtimes.protocol import Folded, Reply, Runtime, UnsupportedError

__all__ = ["Folded", "Reply", "Runtime", "UnsupportedError"]
