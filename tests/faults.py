"""Builders that go wrong for real, and ways to watch the processes that run them."""

import time
from pathlib import Path

import psutil

from tests.workspace import write

BUILDERS = """
    import ctypes, os, pathlib, resource, signal, sys, time
    import tensorflow as tf

    def fine(n=0, pause=0):
        time.sleep(pause)
        return tf.function(lambda x: tf.sin(x + n), input_signature=[tf.TensorSpec([6])])

    def segfault():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(8)

    def abort():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("Check failed: rank == 4", file=sys.stderr, flush=True)
        os.abort()

    def killed():
        os.kill(os.getpid(), signal.SIGKILL)  # The signal that the kernel's OOM killer sends.

    def out_of_memory():
        return bytearray(2**60)

    def hang():
        ctypes.PyDLL(None).sleep(600)  # In native code, holding the interpreter's lock.

    def exits():
        os._exit(3)

    def exits_well():
        os._exit(0)

    def interrupts():
        raise KeyboardInterrupt

    def waits_for_go():
        with open("waiting", "a") as file:
            print(os.getpid(), file=file)
        while not pathlib.Path("go").exists():
            time.sleep(0.05)
        return fine()
"""


def write_builders():
    write("b.py", BUILDERS)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def waiting_worker():
    """The process of the first builder that waits for the file `go`."""
    pids = wait_until(lambda: Path("waiting").exists() and Path("waiting").read_text().split())
    return psutil.Process(int(pids[0]))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
