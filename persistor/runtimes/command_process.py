"""Keeps a command running, sends it one line of JSON, and reads one line of JSON back.

A command starts on its first request. It is started again after any failure to answer.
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
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from persistor.errors import describe
from persistor.files import decode_text, read_text
from persistor.processes import Guard, ending, kill_descendants
from persistor.runtimes.command_line import Command
from persistor.runtimes.protocol import CommandError, StartError

_MAX_LINE_BYTES = 2**20
_MAX_UNREQUESTED_LINES = 8
_POLL_SECONDS = 0.1
_SECONDS_TO_EXIT = 1
_LOG_ENDING = ".stderr"
_TAIL_BYTES, _LINES_QUOTED, _LINE_WIDTH = 8000, 12, 300


class OkMessage(msgspec.Struct, tag_field="status", tag="ok"):
    notes: tuple[str, ...] = ()
    narrowed: dict[str, str] = {}
    folded: bool = False


class UnsupportedMessage(msgspec.Struct, tag_field="status", tag="unsupported"):
    ops: tuple[str, ...] = ()
    reason: str | None = None


class ErrorMessage(msgspec.Struct, tag_field="status", tag="error"):
    message: str | None = None
    node: str | None = None
    op: str | None = None


Message = OkMessage | UnsupportedMessage | ErrorMessage


@dataclass
class _Scratch:
    root: Path | None = None
    """The folder for logs and tensor files. Each worker has its own, which its pool removes."""


SCRATCH = _Scratch()
_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)
_running: dict[Command, "_CommandProcess"] = {}


def ask(
    command: Command, request: Mapping[str, object], timeout: float | None = None
) -> tuple[Message, str]:
    """Returns the command's answer, and a quotation of its standard error for this request."""
    if command in _running and not _running[command].is_ready():
        stop(command)
    is_new = command not in _running
    if is_new:
        _running[command] = _CommandProcess(command)
    try:
        return _running[command].ask(request, timeout)
    except BaseException as error:
        is_unread = isinstance(error, CommandError) and _running[command].exited_before_reading()
        stop(command)
        if not is_unread:
            raise
        if is_new:
            raise StartError(f"before it read its first request, {error}") from error
    return ask(command, request, timeout)  # It exited after its last answer, which is allowed.


def stop(command: Command) -> None:
    if process := _running.pop(command, None):
        process.kill()


@atexit.register
def stop_all() -> None:
    for command in list(_running):
        stop(command)


def quoted_at_work(root: Path) -> str:
    """Quotes the standard error of the command that a killed worker was waiting for."""
    logs = [log for log in root.glob(f"*{_LOG_ENDING}") if log.stat().st_size]
    return read_text(max(logs, key=lambda log: log.stat().st_mtime_ns)) if logs else ""


class _ErrorTail:
    """Reads a command's standard error from a pipe, and keeps only the last few lines.

    It also writes them to a small file, which `quoted_at_work` reads if this process is killed.
    """

    def __init__(self, command: Command) -> None:
        self._command, self._marker = command, uuid.uuid4().bytes
        self._quotations: queue.SimpleQueue[str] = queue.SimpleQueue()
        descriptor, name = tempfile.mkstemp(_LOG_ENDING, "persistor-", SCRATCH.root)
        self._file = Path(name)
        reading, self.pipe = os.pipe()
        threading.Thread(target=self._listen, args=(reading, descriptor), daemon=True).start()

    def take(self) -> str:
        """Returns a quotation of what the command has written since the last call."""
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
        heading = "\nThe end of its standard error:" if quoted else ""
        return heading + "".join(quoted[-_LINES_QUOTED:])


class _CommandProcess:
    def __init__(self, command: Command) -> None:
        self._command = command
        with contextlib.ExitStack() as resources:
            self._errors = resources.enter_context(contextlib.closing(_ErrorTail(command)))
            guard = Guard()
            resources.callback(guard.release)
            self._child = self._start(guard)
            self._resources = resources.pop_all()
        assert self._child.stdin and self._child.stdout
        self._requests, self._answers = self._child.stdin, self._child.stdout
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def is_ready(self) -> bool:
        """Returns False if the command has exited or printed something since its last answer."""
        return self._lines.empty() and self._child.poll() is None

    def ask(self, request: Mapping[str, object], timeout: float | None) -> tuple[Message, str]:
        with contextlib.suppress(OSError):  # If it has exited, `_next_line` reports how.
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
        line = self._next_line(timeout)
        text = decode_text(line)
        try:
            return _DECODER.decode(text), self._errors.take()
        except (msgspec.DecodeError, RecursionError) as error:
            start = self._command.redact(text)[:200].strip()
            raise self._error(_not_an_answer(start, len(line), error)) from error

    def exited_before_reading(self) -> bool:
        """Returns whether the command has exited while the request was still in its pipe."""
        if sys.platform != "linux" or self._child.poll() is None:
            return False
        import fcntl
        import termios

        try:
            self._requests.flush()
        except BrokenPipeError:
            return True
        return any(fcntl.ioctl(self._requests, termios.FIONREAD, bytes(4)))

    def kill(self) -> None:
        if self._child.poll() is None:
            kill_descendants(self._child.pid)
            self._child.kill()
        self._child.wait()
        with contextlib.suppress(OSError):
            self._requests.close()
        with contextlib.suppress(OSError):
            self._resources.close()

    def _start(self, guard: Guard) -> subprocess.Popen[bytes]:
        # Workers set PYTHONSAFEPATH, which would stop a script from importing files next to it.
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONSAFEPATH"}
        try:
            return subprocess.Popen(
                self._command.words,
                cwd=self._command.directory,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors.pipe,
                process_group=guard.group,
            )
        except OSError as error:
            reason = self._command.redact(describe(error))
            raise StartError(f"the command does not start: {reason}") from error

    def _listen(self) -> None:
        with self._answers as output:
            for line in iter(functools.partial(output.readline, _MAX_LINE_BYTES), b""):
                if line.strip():
                    self._lines.put(line)
                if self._lines.qsize() > _MAX_UNREQUESTED_LINES:
                    break
        self._lines.put(b"")

    def _next_line(self, timeout: float | None) -> bytes:
        started, has_exited = time.monotonic(), False
        while not has_exited:
            # A child of the command can keep the pipe open after the command itself has exited.
            has_exited = self._child.poll() is not None
            with contextlib.suppress(queue.Empty):
                if line := self._lines.get(timeout=_POLL_SECONDS):
                    return line
                break
            if timeout is not None and time.monotonic() - started > timeout:
                raise self._error(f"the command gave no answer in {timeout:g} s.")
        try:
            status = self._child.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            raise self._error("the command closed its standard output without an answer.") from None
        how = "crashed" if status else "ended without an answer"
        raise self._error(f"the command {how} ({ending(status)}).")

    def _error(self, problem: str) -> CommandError:
        return CommandError(problem + self._errors.take())


def _not_an_answer(text: str, length: int, error: Exception) -> str:
    if length == _MAX_LINE_BYTES:
        return f"the command printed a line of over {_MAX_LINE_BYTES >> 20} MiB: {text!r}..."
    if isinstance(error, msgspec.ValidationError) and text.startswith("{"):
        return (
            f"the command's answer breaks the protocol ({error}): {text!r}. "
            "An answer has the status ok, unsupported or error."
        )
    return (
        f"the command printed {text!r}, which is not an answer. Print one line of JSON to "
        "standard output for each request, and everything else to standard error."
    )
