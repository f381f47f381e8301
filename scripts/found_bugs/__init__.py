"""Shows each bug of docs/found-bugs.md with TensorFlow and the runtime alone.

    python -m scripts.found_bugs [RUNTIME[.FUNCTION]...]

A file is named for a runtime, and imports nothing of persistor. Each of its public functions is one
bug, and returns what TensorFlow gives and what the runtime gives.
"""
