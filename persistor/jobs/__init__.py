"""The work behind each command: a file, or a folder where part of it runs in a worker.

In a folder, `job` runs in the command's process and loads no TensorFlow, `request` is what it
sends, and `worker` is what answers.
"""
