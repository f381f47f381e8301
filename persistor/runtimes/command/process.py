"""Long-lived commands that answer one JSON line with another.

Each is started on its first request, and again after anything but a well-formed answer.
"""

import atexit
import contextlib
import functools
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from persistor.errors import ModelError, describe
from persistor.processes import Guard, ending, kill_descendants, last_lines
from persistor.runtimes.command.words import Command

MAX_LINE_BYTES = 2**20
_LOG_ENDING = ".stderr"
_POLL_SECONDS = 0.1
_SECONDS_TO_END = 1
_MOST_UNASKED_LINES = 8
_LINES_QUOTED = 12


class CommandError(ModelError):
    """A command crashed, hung, or did not keep to the protocol."""


class Ok(msgspec.Struct, tag_field="status", tag="ok"):
    notes: tuple[str, ...] = ()
    narrowed: dict[str, str] = {}
    folded: bool = False


class Unsupported(msgspec.Struct, tag_field="status", tag="unsupported"):
    ops: tuple[str, ...] = ()
    reason: str | None = None


class Failure(msgspec.Struct, tag_field="status", tag="error"):
    message: str | None = None
    node: str | None = None
    op: str | None = None


Message = Ok | Unsupported | Failure


@dataclass
class _Scratch:
    root: Path | None = None
    """Where logs and tensors go. A pool names one for each worker, and removes it after them."""


SCRATCH = _Scratch()
_DECODER = msgspec.json.Decoder(Message)
_running: dict[Command, "_Process"] = {}


def ask(
    command: Command, request: Mapping[str, object], timeout: float | None = None
) -> tuple[Message, str]:
    """The command's answer, and a quotation of what it wrote to standard error meanwhile."""
    if command in _running and not _running[command].is_ready():
        stop(command)
    is_new = command not in _running
    if is_new:
        _running[command] = _Process(command)
    try:
        return _running[command].ask(request, timeout)
    except BaseException as error:
        was_unread = isinstance(error, CommandError) and _running[command].ended_unasked()
        stop(command)
        if is_new or not was_unread:
            raise
    return ask(command, request, timeout)


def stop(command: Command) -> None:
    if process := _running.pop(command, None):
        process.kill()


@atexit.register
def stop_all() -> None:
    for command in list(_running):
        stop(command)


def quoted_at_work(root: Path) -> str:
    """For a worker that was stopped: the standard error of the command that it waited for."""
    logs = [log for log in root.glob(f"*{_LOG_ENDING}") if log.stat().st_size]
    return quoted(max(logs, key=lambda log: log.stat().st_mtime_ns)) if logs else ""


def quoted(log: Path) -> str:
    """The end of a log, as lines to put after a message; empty if the log is."""
    lines = [f"\n  {line[-300:]}" for line in last_lines(log)[-_LINES_QUOTED:]]
    return "".join(["\nThe end of its standard error:", *lines]) if lines else ""


class _Process:
    def __init__(self, command: Command) -> None:
        with contextlib.ExitStack() as resources:
            descriptor, name = tempfile.mkstemp(_LOG_ENDING, "persistor-", SCRATCH.root)
            os.close(descriptor)
            self._log_file = Path(name)
            resources.callback(self._log_file.unlink, missing_ok=True)
            # For appending, so that the command writes from the start again once it is emptied.
            self._log = resources.enter_context(self._log_file.open("ab", buffering=0))
            guard = Guard()
            resources.callback(guard.release)
            self._child = self._start(command, guard)
            self._resources = resources.pop_all()
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def is_ready(self) -> bool:
        """Not if it has ended or spoken since its last answer, which is no fault of the next."""
        return self._lines.empty() and self._child.poll() is None

    def ask(self, request: Mapping[str, object], timeout: float | None) -> tuple[Message, str]:
        assert self._child.stdin
        with contextlib.suppress(OSError):  # If it has ended, the wait says how.
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
            self._child.stdin.flush()
        line = self._next_line(timeout)
        try:
            message = _DECODER.decode(line.decode("utf-8-sig", "replace"))
        except (msgspec.DecodeError, RecursionError) as error:
            raise self._error(_not_an_answer(line, error)) from error
        quotation = quoted(self._log_file)
        self._log.truncate(0)
        return message, quotation

    def ended_unasked(self) -> bool:
        """Whether it ended with the request still in the pipe, as one that answers once does."""
        if sys.platform != "linux" or self._child.poll() is None:
            return False
        import fcntl
        import termios

        assert self._child.stdin
        try:
            self._child.stdin.flush()
        except BrokenPipeError:
            return True
        return any(fcntl.ioctl(self._child.stdin, termios.FIONREAD, bytes(4)))

    def kill(self) -> None:
        if self._child.poll() is None:
            kill_descendants(self._child.pid)
            self._child.kill()
        self._child.wait()
        assert self._child.stdin
        with contextlib.suppress(OSError):
            self._child.stdin.close()
        with contextlib.suppress(OSError):
            self._resources.close()

    def _start(self, command: Command, guard: Guard) -> subprocess.Popen[bytes]:
        # Workers set this one for themselves. It would keep a script from the files beside it.
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONSAFEPATH"}
        try:
            return subprocess.Popen(
                command.words,
                cwd=command.directory,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                process_group=guard.group,
            )
        except OSError as error:
            raise CommandError(f"the command does not start: {describe(error)}") from error

    def _listen(self) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            for line in iter(functools.partial(output.readline, MAX_LINE_BYTES), b""):
                if line.strip():
                    self._lines.put(line)
                if self._lines.qsize() > _MOST_UNASKED_LINES:
                    break
        self._lines.put(b"")

    def _next_line(self, timeout: float | None) -> bytes:
        started, has_ended = time.monotonic(), False
        while not has_ended:
            # Its output may stay open after its end, in a child of its own.
            has_ended = self._child.poll() is not None
            with contextlib.suppress(queue.Empty):
                if line := self._lines.get(timeout=_POLL_SECONDS):
                    return line
                break
            if timeout is not None and time.monotonic() - started > timeout:
                raise self._error(f"the command gave no answer in {timeout:g} s.")
        try:
            status = self._child.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            raise self._error(
                "the command closed its standard output, and gave no answer."
            ) from None
        how = "crashed" if status else "ended without an answer"
        raise self._error(f"the command {how} ({ending(status)}).")

    def _error(self, fault: str) -> CommandError:
        return CommandError(fault + quoted(self._log_file))


def _not_an_answer(line: bytes, error: Exception) -> str:
    text = line[:200].decode(errors="replace").strip()
    if len(line) == MAX_LINE_BYTES:
        return f"the command printed a line of over {MAX_LINE_BYTES >> 20} MiB: {text!r}..."
    if isinstance(error, msgspec.ValidationError) and text.startswith("{"):
        return (
            f"the command's answer breaks the protocol ({error}): {text!r}. "
            "An answer has the status ok, unsupported or error."
        )
    return (
        f"the command printed {text!r}, which is not an answer. "
        "Standard output is for one JSON line to a request: print the rest to standard error."
    )
