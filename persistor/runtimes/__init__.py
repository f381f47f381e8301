"""What an importer needs in order to run fixtures: `persistor replay --runtime file.py:name`."""

from persistor.runtimes.protocol import Folded, Runtime, UnsupportedError

__all__ = ["Folded", "Runtime", "UnsupportedError"]
