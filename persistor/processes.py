"""Kills child processes when their owner ends, and reports how a process ended.

A process that is killed cannot clean up, so a guard does it. A guard is a shell that leads a
process group and reads a pipe from the owner. When the pipe closes, the guard kills the group.
While the owner is alive, `kill_descendants` also finds children that have left the group.
"""

import contextlib
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import psutil

from persistor.files import decode_text

# The pause gives the owner, which watches the same pipe, time to find its descendants.
_GUARD_SCRIPT = "trap '' HUP INT TERM; (read _ <&2; sleep 1; kill -9 0) & read _; kill -9 0"
_TAIL_BYTES = 4000


class Guard:
    """Kills every process in `group` when `release` is called, or when this process ends.

    It also does so when the pipe with the descriptor `also` closes. On Windows it does nothing.
    """

    def __init__(self, also: int | None = None) -> None:
        self.group: int | None = None
        if sys.platform == "win32":
            return
        reading, writing = os.pipe()
        self._pipe = os.fdopen(writing, "wb", buffering=0)
        # A shell can name only the first ten descriptors, so the second pipe takes the place of 2.
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD_SCRIPT],
            stdin=reading,
            stdout=subprocess.DEVNULL,
            stderr=reading if also is None else also,
            process_group=0,
        )
        os.close(reading)
        self.group = self._shell.pid
        _guards.add(self)

    def release(self) -> None:
        if self.group is not None:
            self._pipe.close()
            self._shell.wait()


_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


def _close_inherited_pipes() -> None:
    """Stops a forked child from keeping the guards' pipes open after their owner has ended."""
    for guard in _guards:
        guard._pipe.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_pipes)


def kill_descendants(pid: int) -> None:
    """Kills a process's descendants and the groups that they lead, except for our own group."""
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return
    for process in descendants:
        with contextlib.suppress(psutil.Error, OSError):
            _kill(process)


def _kill(process: psutil.Process) -> None:
    if sys.platform != "win32":
        group = os.getpgid(process.pid)
        if group == os.getpgrp():
            return
        if group == process.pid:
            os.killpg(group, signal.SIGKILL)
    process.kill()


def ending(status: int) -> str:
    """Describes an exit status, as in `exit status 3`. A negative one is a signal: `SIGSEGV`."""
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"exit status {status}"


def last_lines(log: Path) -> list[str]:
    """Returns the non-blank lines at the end of a file, or no lines if it cannot be read."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            text = decode_text(file.read(_TAIL_BYTES))
    except OSError:
        return []
    return [line.rstrip() for line in text.splitlines() if line.strip()]
