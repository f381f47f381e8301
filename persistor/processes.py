"""Kills child processes when their owner ends, and reports how they ended and what they printed.

A process that is killed cannot clean up, so a guard does it. A guard is a shell that leads a
process group and reads a pipe from the owner. When the pipe closes, the guard kills the group.
While the owner is alive, `kill_descendants` also finds children that have left the group.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from persistor.files import decode_text, read_text
from persistor.urls import public_text

# The pause gives the owner, which watches the same pipe, time to find its descendants.
_GUARD_SCRIPT = "trap '' HUP INT TERM; (read _ <&2; sleep 1; kill -9 0) & read _; kill -9 0"
_LOG_ENDING = ".stderr"
_TAIL_BYTES, _LINES_QUOTED, _LINE_WIDTH = 8000, 12, 300


class Guard:
    """Kills every process in `group` when `release` is called, or when this process ends.

    The group is also killed when the pipe `also` closes. On Windows, a guard does nothing.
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
    """Describes an exit status, as in `exit status 3`. If negative, returns the signal's name."""
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"exit status {status}"


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    directory: Path | None = None
    """The folder that the command runs in. None means the current working directory."""
    replacements: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """Each secret or absolute path of the command line, and the text to show in its place."""

    def redact(self, text: str) -> str:
        """Removes secrets and absolute paths from what the command printed."""
        for private, public in self.replacements:
            text = text.replace(private, public)
        return public_text(text)


@dataclass
class _Scratch:
    root: Path | None = None
    """The folder for logs and tensor files. Each worker has its own, which its pool removes."""


SCRATCH = _Scratch()


def quoted_at_work(root: Path) -> str:
    """Returns the last stderr lines that a killed worker's command left in the folder `root`."""
    logs = [log for log in root.glob(f"*{_LOG_ENDING}") if log.stat().st_size]
    return read_text(max(logs, key=lambda log: log.stat().st_mtime_ns)) if logs else ""


class ErrorTail:
    """Reads a command's standard error from a pipe, and keeps only the last few lines.

    The lines also go to a small file, which `quoted_at_work` reads if this process is killed.
    """

    def __init__(self, command: Command) -> None:
        self._command, self._marker = command, uuid.uuid4().bytes
        self._quotations: queue.SimpleQueue[str] = queue.SimpleQueue()
        descriptor, name = tempfile.mkstemp(_LOG_ENDING, "persistor-", SCRATCH.root)
        self._file = Path(name)
        reading, self.pipe = os.pipe()
        threading.Thread(target=self._listen, args=(reading, descriptor), daemon=True).start()

    def take(self) -> str:
        """Returns the command's last stderr lines since the previous call, for an error message."""
        # When the marker comes out of the pipe, everything written before it has been read.
        os.write(self.pipe, self._marker)
        return self._quotations.get()

    def close(self) -> None:
        os.close(self.pipe)
        self._file.unlink(missing_ok=True)

    def _listen(self, reading: int, descriptor: int) -> None:
        tail, saved = b"", ""
        with os.fdopen(reading, "rb", 0) as pipe, os.fdopen(descriptor, "wb", 0) as file:
            while chunk := pipe.read(2**16):
                *finished, tail = (tail + chunk).split(self._marker)
                for part in finished:
                    self._quotations.put(self._quote(part))
                tail = tail[-_TAIL_BYTES:]
                if (quotation := self._quote(tail)) != saved:
                    with contextlib.suppress(OSError):  # A full disk must not stop the reading.
                        file.seek(0)
                        file.truncate(file.write((saved := quotation).encode(errors="replace")))

    def _quote(self, data: bytes) -> str:
        if not data:
            return ""
        lines = self._command.redact(decode_text(data[-_TAIL_BYTES:])).splitlines()
        if len(data) >= _TAIL_BYTES and len(lines) > 1:
            del lines[0]  # It may start in the middle of a secret, which is then not recognised.
        quoted = [f"\n  {line.rstrip()[-_LINE_WIDTH:]}" for line in lines if line.strip()]
        heading = "\nThe end of the command's standard error:" if quoted else ""
        return heading + "".join(quoted[-_LINES_QUOTED:])
