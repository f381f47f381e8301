"""Runtimes in another process: `--runtime cmd:COMMAND`. Only `backend` needs TensorFlow."""
