"""Shows each bug of docs/found-bugs.md with TensorFlow and the runtime alone.

    python -m scripts.found_bugs [RUNTIME[.NAME]...]

Each runtime has a file, which imports nothing from persistor. Each public function in it shows one
bug, and returns TensorFlow's result and the runtime's result. The bugs that need several ops are in
`_graphs.py`. For those, a report is written to build/found-bugs, and its reproduce.py runs.
"""
