"""Ends child processes with their owner, and says how one ended. Needs no TensorFlow.

A process that is killed runs no clean-up, so that falls to a guard: a shell that leads a process
group and reads a pipe from the owner. When the pipe closes, for whatever reason, it kills the
group. Descendants that have left the group are found by ancestry, for as long as the owner lives.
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
    """Kills whatever has joined its `group` once it is released, or this process has ended.

    So it does when the pipe with the descriptor `also` closes. Windows has no groups, and no guard.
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
    """Or a forked child would hold them open, and so outlive the owner."""
    for guard in _guards:
        guard._pipe.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_pipes)


def kill_descendants(pid: int) -> None:
    """With the groups that they lead. This process's own group is left to its guard."""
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
    """Such as `SIGSEGV` or `exit status 3`, from a status that is negative for a signal."""
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"exit status {status}"


def last_lines(log: Path) -> list[str]:
    """The lines at the end of a file that are not blank; none if there is no such file."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            text = decode_text(file.read(_TAIL_BYTES), "replace")
    except OSError:
        return []
    return [line.rstrip() for line in text.splitlines() if line.strip()]
