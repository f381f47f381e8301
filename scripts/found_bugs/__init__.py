"""Shows each bug of docs/found-bugs.md with TensorFlow and the runtime alone.

    python -m scripts.found_bugs [RUNTIME[.FUNCTION]...]

Each runtime has a file, which imports nothing from persistor. Each public function in it shows one
bug, and returns TensorFlow's result and the runtime's result.
"""
