"""The work behind each command.

A job's own module runs in the command's process and loads no TensorFlow. What needs TensorFlow is
a task, and runs in a worker.
"""
