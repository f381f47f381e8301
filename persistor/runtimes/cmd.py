"""Uses a program in any language as a runtime (`cmd:COMMAND`). Tensors are exchanged as files.

Each request and each answer is one line of JSON, which docs/reference/protocol.md defines. A
command starts on its first request and keeps running. It is started again if it fails to answer.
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
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from persistor.errors import InputError, describe, listed
from persistor.execution import NodeError
from persistor.files import decode_text
from persistor.fixtures.encodings import BASE64
from persistor.processes import SCRATCH, Command, ErrorTail, Guard, ending, kill_descendants
from persistor.runtimes import CommandError, StartError, UnsupportedError
from persistor.runtimes.causes import NoteKind
from persistor.runtimes.interface import Backend, ModelFile, Session
from persistor.tensors import DTYPES, STRING, Arrays, as_array, dtype_name, is_bfloat16

_LONGEST_MESSAGE = 2000
_RAW_BFLOAT16 = np.dtype("V2")  # `np.save` writes bfloat16 as two raw bytes.
_MAX_LINE_BYTES = 2**20
_MAX_UNREQUESTED_LINES = 8
_POLL_SECONDS = 0.1
_SECONDS_TO_EXIT = 1


@dataclass
class _Debugging:
    """The state of `replay --debug`, under which an importer's output and files are not hidden."""

    folder: Path | None = None
    """Where the files of the current fixture's requests are kept. None without `--debug`."""

    @contextlib.contextmanager
    def into(self, folder: Path) -> Iterator[None]:
        """Keeps the requests of the `with` block in `folder`, and shows what the block raises."""
        self.folder = folder
        try:
            yield
        except Exception as error:
            self.show(error)
            raise
        finally:
            self.folder = None

    def show(self, error: BaseException) -> None:
        """Prints the traceback of `error` and of its causes, if `--debug` was given."""
        if self.folder:
            traceback.print_exception(error, file=sys.stderr)


DEBUGGING = _Debugging()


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
_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)
_running: dict[Command, "_CommandProcess"] = {}


@dataclass
class CommandBackend(Backend):
    command: Command
    timeout: float | None = None
    """In seconds for each request. Workers pass None, since each task has its own limit."""
    narrowed: Mapping[str, str] = field(default_factory=dict)

    def open(self, file: ModelFile) -> Session:
        return CommandSession(self, file)


class CommandSession(Session):
    def __init__(self, backend: CommandBackend, file: ModelFile) -> None:
        self._command, self._timeout, self._file = backend.command, backend.timeout, file
        self.runs_so_far, self._is_folded, self._declared = 0, False, backend.narrowed
        self._files = contextlib.ExitStack()

    def run(self, feeds: Arrays) -> Arrays:
        wanted = self._file.outputs
        # Each request has a new folder, so that an earlier output cannot be read by mistake.
        with _new_folder() as folder:
            request, files = _write_request(folder, self._model, feeds, wanted, self.runs_so_far)
            quotation = self._send(request)
            if missing := [name for name, file in files.items() if not file.is_file()]:
                problem = f"the command answered ok, but wrote no file for {listed(missing)}."
                raise CommandError(problem + quotation)
            arrays = {name: _read_tensor(file, name, quotation) for name, file in files.items()}
        self.runs_so_far += 1
        self.narrowed = {**narrowed_here(self._declared, feeds, wanted), **self.narrowed}
        return self.restore_dtypes(arrays, wanted, {"bfloat16": "float32", **self.narrowed})

    def reset(self) -> None:
        self.runs_so_far = 0

    def is_folded(self) -> bool:
        return self._is_folded

    def close(self) -> None:
        self._files.close()
        if self._file.source is None:  # For `replay`, the process stays for the next graph.
            _stop(self._command)

    @functools.cached_property
    def _model(self) -> str | list[str] | None:
        """The request's key `graph`. It is the same for every run of this session."""
        if self._file.source:
            return _write_graph(self._files.enter_context(_new_folder()), self._file)
        if len(self._file.files) > 1:
            return [str(path.absolute()) for path in self._file.files.values()]
        return str(self._file.path.absolute()) if self._file.path else None

    def _send(self, request: Mapping[str, object]) -> str:
        """Sends `request`, and returns the end of the command's stderr. Raises unless it is ok."""
        answer, quotation = _ask(self._command, request, self._timeout)
        redact = self._command.redact
        if isinstance(answer, UnsupportedMessage):
            reason = redact(answer.reason or "")[:_LONGEST_MESSAGE]
            raise UnsupportedError(*answer.ops, reason=reason)
        if isinstance(answer, ErrorMessage):
            text = redact(answer.message or "").strip()[:_LONGEST_MESSAGE]
            text = text or "the command failed, with no message."
            if place := ", ".join(filter(None, [answer.node and f"'{answer.node}'", answer.op])):
                text += f" (at {place})"
            raise NodeError(text + quotation, node=answer.node or "", op=answer.op or "")
        self.narrowed, self._is_folded = answer.narrowed, answer.folded
        self.add_notes(NoteKind.FROM_IMPORTER.of(redact(note)) for note in answer.notes)
        return quotation


def narrowed_here(
    declared: Mapping[str, str], feeds: Arrays, outputs: Mapping[str, str]
) -> dict[str, str]:
    """Returns those of an importer's narrowed dtypes that a model's inputs or outputs have."""
    used = {*outputs.values(), *(dtype_name(values.dtype) for values in feeds.values())}
    return {wide: narrow for wide, narrow in declared.items() if wide in used}


def keep_requests(file: ModelFile, runs: Iterable[Arrays]) -> None:
    """Writes the files that a command would get, so that `--debug` has them for any runtime."""
    with _new_folder() as folder:
        graph = _write_graph(folder, file)
        for run, feeds in enumerate(runs):
            _write_request(folder, graph, feeds, file.outputs, run)


def _new_folder() -> contextlib.AbstractContextManager[Path]:
    if DEBUGGING.folder:
        DEBUGGING.folder.mkdir(parents=True, exist_ok=True)
        return contextlib.nullcontext(DEBUGGING.folder)
    return _temporary_folder()


@contextlib.contextmanager
def _temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(
        prefix="persistor-", dir=SCRATCH.root, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder).absolute()


def _write_graph(folder: Path, file: ModelFile) -> str:
    (path := folder / "graph.pb").write_bytes(file.subgraph.graph.to_bytes())
    return str(path)


def _write_request(
    folder: Path, model: object, feeds: Arrays, dtypes: Mapping[str, str], run: int
) -> tuple[dict[str, object], dict[str, Path]]:
    """Writes the inputs to `folder`. Returns the request, and the file to read for each output."""
    if DEBUGGING.folder:
        (folder := folder / f"run{run}").mkdir(exist_ok=True)
    inputs = {name: _write_tensor(folder / str(n), feeds[name]) for n, name in enumerate(feeds)}
    files = {
        name: folder / f"{number}.{'json' if dtypes[name] == 'string' else 'npy'}"
        for number, name in enumerate(dtypes, len(feeds))
    }
    request = {
        "graph": model,
        "inputs": {name: str(file) for name, file in inputs.items()},
        "outputs": [{"name": n, "dtype": dtypes[n], "file": str(files[n])} for n in files],
        "run": run,
    }
    if DEBUGGING.folder:
        (folder / "request.json").write_text(json.dumps(request) + "\n", encoding="utf-8")
    return request, files


def _write_tensor(stem: Path, values: np.ndarray) -> Path:
    if values.dtype == STRING:
        file = stem.with_suffix(".json")
        file.write_bytes(b"".join(BASE64.encode(values)[BASE64.ending]))
        return file
    # The .npy format has no name for bfloat16, and float32 holds all of its values exactly.
    dtype = np.dtype(np.float32) if is_bfloat16(values.dtype) else values.dtype
    file = stem.with_suffix(".npy")
    np.save(file, np.asarray(values, dtype.newbyteorder("<"), order="C"))
    return file


def _read_tensor(file: Path, name: str, quotation: str) -> np.ndarray:
    try:
        if file.suffix == ".json":
            return BASE64.decode(file, STRING)
        with file.open("rb") as opened:
            values = np.lib.format.read_array(opened, allow_pickle=False)
            if opened.read(1):
                raise ValueError("the file has more values than the shape in its header allows")
        is_raw = values.dtype == _RAW_BFLOAT16
        return as_array(values.view(DTYPES["bfloat16"]) if is_raw else values, name)
    except InputError as error:
        raise CommandError(f"{error}{quotation}") from error
    except Exception as error:  # NumPy raises many kinds of exception for a damaged header.
        form = '{"shape": [...], "base64": [...]}' if file.suffix == ".json" else "a .npy file"
        problem = f"the command's file for '{name}' is not {form}: {str(error)[:200].rstrip('.')}."
        raise CommandError(problem + quotation) from error


def _ask(
    command: Command, request: Mapping[str, object], timeout: float | None = None
) -> tuple[Message, str]:
    """Sends `request`. Returns the answer, and the last lines that the command wrote to stderr."""
    if command in _running and not _running[command].is_ready():
        _stop(command)
    is_new = command not in _running
    if is_new:
        _running[command] = _CommandProcess(command)
    try:
        return _running[command].ask(request, timeout)
    except BaseException as error:
        is_unread = isinstance(error, CommandError) and _running[command].exited_before_reading()
        _stop(command)
        if not is_unread:
            raise
        if is_new:
            raise StartError(f"before it read its first request, {error}") from error
    return _ask(command, request, timeout)  # The command exited after its last answer: restart it.


def _stop(command: Command) -> None:
    if process := _running.pop(command, None):
        process.kill()


@atexit.register
def stop_all() -> None:
    for command in list(_running):
        _stop(command)


class _CommandProcess:
    def __init__(self, command: Command) -> None:
        self._command = command
        with contextlib.ExitStack() as resources:
            self._errors = resources.enter_context(contextlib.closing(ErrorTail(command)))
            guard = Guard()
            resources.callback(guard.release)
            self._child = self._start(guard)
            self._resources = resources.pop_all()
        assert self._child.stdin and self._child.stdout
        self._requests, self._answers = self._child.stdin, self._child.stdout
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._is_killed = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def is_ready(self) -> bool:
        """Returns False if the command has exited or printed something since its last answer."""
        return self._lines.empty() and self._child.poll() is None

    def ask(self, request: Mapping[str, object], timeout: float | None) -> tuple[Message, str]:
        with contextlib.suppress(OSError):  # `_next_line` reports a command that has exited.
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
        self._is_killed.set()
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
                stderr=None if DEBUGGING.folder else self._errors.pipe,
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
            # Closing the pipe now would add a "broken pipe" to the command's own standard error.
            self._is_killed.wait()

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
        limit = f"{_MAX_LINE_BYTES >> 20} MiB"
        return f"the command printed a line of over {limit}, the limit for an answer: {text!r}..."
    if isinstance(error, msgspec.ValidationError) and text.startswith("{"):
        return (
            f"the command's answer breaks the protocol ({error}): {text!r}. "
            'Print a JSON object whose "status" is "ok", "unsupported" or "error".'
        )
    return (
        f"the command printed {text!r}, which is not an answer. Print one line of JSON to "
        "standard output for each request, and everything else to standard error."
    )
