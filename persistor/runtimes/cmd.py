"""A program in any language as a runtime: `cmd:COMMAND`. Tensors are exchanged as files.

docs/reference/protocol.md defines the requests and the answers.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from persistor.errors import InputError, listed
from persistor.execution import NodeError
from persistor.fixtures.encodings import BASE64
from persistor.runtimes.causes import ImporterNote
from persistor.runtimes.command_line import Command
from persistor.runtimes.command_process import SCRATCH, ErrorMessage, UnsupportedMessage, ask, stop
from persistor.runtimes.interface import Backend, ModelFile, Session
from persistor.runtimes.protocol import CommandError, UnsupportedError
from persistor.tensors import DTYPES, STRING, Arrays, as_array, is_bfloat16

_LONGEST_MESSAGE = 2000
_RAW_BFLOAT16 = np.dtype("V2")  # `np.save` writes bfloat16 as two raw bytes.


class CommandBackend(Backend):
    """`timeout` limits each request. A worker needs none, because its whole task has a limit."""

    def __init__(self, command: Command, timeout: float | None = None) -> None:
        self.command, self.timeout = command, timeout

    def open(self, file: ModelFile) -> Session:
        return CommandSession(self, file)


class CommandSession(Session):
    def __init__(self, backend: CommandBackend, file: ModelFile) -> None:
        self._command, self._timeout, self._file = backend.command, backend.timeout, file
        self._runs, self._is_folded = 0, False

    def run(self, feeds: Arrays) -> Arrays:
        wanted = self._file.outputs
        # Each request has a new folder, so that an earlier output cannot be read by mistake.
        with tempfile.TemporaryDirectory(
            prefix="persistor-", dir=SCRATCH.root, ignore_cleanup_errors=True
        ) as scratch:
            folder = Path(scratch)
            files = {
                name: folder / f"{number}.{'json' if wanted[name] == 'string' else 'npy'}"
                for number, name in enumerate(wanted, len(feeds))
            }
            quotation = self._ask(self._write_request(folder, feeds, files))
            if missing := [name for name, file in files.items() if not file.is_file()]:
                problem = f"the command answered ok, but wrote no file for {listed(missing)}."
                raise CommandError(problem + quotation)
            arrays = {name: _read_tensor(file, name, quotation) for name, file in files.items()}
        self._runs += 1
        return self.restore_dtypes(arrays, wanted, {"bfloat16": "float32", **self.narrowed})

    def reset(self) -> None:
        self._runs = 0

    def is_folded(self) -> bool:
        return self._is_folded

    def close(self) -> None:
        if self._file.source is None:  # For `replay`, the process stays for the next graph.
            stop(self._command)

    def _write_request(
        self, folder: Path, feeds: Arrays, files: Mapping[str, Path]
    ) -> dict[str, object]:
        model, dtypes = self._file.path, self._file.outputs
        if self._file.source:
            model = folder / "graph.pb"
            model.write_bytes(self._file.source.graph.to_bytes())
        inputs = {name: _write_tensor(folder / str(n), feeds[name]) for n, name in enumerate(feeds)}
        return {
            "graph": model and str(model.absolute()),
            "inputs": {name: str(file) for name, file in inputs.items()},
            "outputs": [{"name": n, "dtype": dtypes[n], "file": str(files[n])} for n in files],
            "run": self._runs,
        }

    def _ask(self, request: Mapping[str, object]) -> str:
        """Raises unless the answer is `ok`. Returns a quotation of the command's standard error."""
        answer, quotation = ask(self._command, request, self._timeout)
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
        self.add_notes(ImporterNote(redact(note)) for note in answer.notes)
        return quotation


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
                raise ValueError("it has more values than its shape allows")
        is_raw = values.dtype == _RAW_BFLOAT16
        return as_array(values.view(DTYPES["bfloat16"]) if is_raw else values, name)
    except InputError as error:
        raise CommandError(f"{error}{quotation}") from error
    except Exception as error:  # NumPy raises many kinds of exception for a damaged header.
        form = '{"shape": [...], "base64": [...]}' if file.suffix == ".json" else "a .npy file"
        problem = f"the command's file for '{name}' is not {form}: {str(error)[:200].rstrip('.')}."
        raise CommandError(problem + quotation) from error
