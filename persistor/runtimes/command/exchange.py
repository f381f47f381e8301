"""One run of a model in a command: its tensors go to files, and come back from them."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from persistor.errors import InputError, listed
from persistor.fixtures.encodings import BASE64
from persistor.runtimes.command.process import SCRATCH, CommandError, Failure, Unsupported, ask
from persistor.runtimes.command.words import Command
from persistor.runtimes.protocol import NodeError, UnsupportedError
from persistor.tensors import DTYPES, STRING, Arrays, as_array, is_bfloat16

_BFLOAT16_BYTES = np.dtype("V2")


@dataclass(frozen=True)
class Reply:
    arrays: Arrays
    notes: tuple[str, ...]
    narrowed: Mapping[str, str]
    is_folded: bool


def exchange(
    command: Command,
    graph: bytes | Path,
    inputs: Arrays,
    outputs: Mapping[str, str],
    *,
    more: Mapping[str, object] | None = None,
    timeout: float | None = None,
) -> Reply:
    """`outputs` has the name of each one's dtype, and `more` has further keys for the request."""
    # A new folder each time, so that no file of an earlier answer can pass for this one's.
    with tempfile.TemporaryDirectory(
        prefix="persistor-", dir=SCRATCH.root, ignore_cleanup_errors=True
    ) as scratch:
        folder = Path(scratch)
        if isinstance(graph, bytes):
            (folder / "graph.pb").write_bytes(graph)
            graph = folder / "graph.pb"
        fed = {name: _written(folder / str(n), inputs[name]) for n, name in enumerate(inputs)}
        files = {
            name: folder / f"{number}.{'json' if outputs[name] == 'string' else 'npy'}"
            for number, name in enumerate(outputs, len(inputs))
        }
        request = {
            "graph": str(graph.absolute()),
            "inputs": {name: str(file) for name, file in fed.items()},
            "outputs": [{"name": n, "dtype": outputs[n], "file": str(files[n])} for n in outputs],
            **(more or {}),
        }
        answer, quotation = ask(command, request, timeout)
        if isinstance(answer, Unsupported):
            raise UnsupportedError(*answer.ops, reason=answer.reason or "")
        if isinstance(answer, Failure):
            raise _raised(answer, quotation)
        if missing := [name for name, file in files.items() if not file.is_file()]:
            fault = f"the command answered ok, but wrote no file for {listed(missing)}."
            raise CommandError(fault + quotation)
        arrays = {name: _read(file, name, quotation) for name, file in files.items()}
    widened = [n for n in outputs if outputs[n] == "bfloat16" and arrays[n].dtype == np.float32]
    rounded = {name: arrays[name].astype(DTYPES["bfloat16"]) for name in widened}
    notes = [
        f"the command's float32 values for '{name}' were rounded to bfloat16"
        for name, values in rounded.items()
        if not np.array_equal(values.astype(np.float32), arrays[name], equal_nan=True)
    ]
    return Reply(arrays | rounded, (*answer.notes, *notes), answer.narrowed, answer.folded)


def _raised(failure: Failure, quotation: str) -> NodeError:
    text = (failure.message or "").strip()[:2000] or "the command failed, with no message."
    place = ", ".join(filter(None, [failure.node and f"'{failure.node}'", failure.op]))
    message = f"{text} (at {place})" if place else text
    return NodeError(message + quotation, node=failure.node or "", op=failure.op or "")


def _written(stem: Path, values: np.ndarray) -> Path:
    if values.dtype == STRING:
        file = stem.with_suffix(".json")
        file.write_bytes(b"".join(BASE64.encode(values)[BASE64.ending]))
        return file
    # The format has no name for bfloat16, and float32 holds each of its values.
    dtype = np.dtype(np.float32) if is_bfloat16(values.dtype) else values.dtype
    file = stem.with_suffix(".npy")
    np.save(file, np.asarray(values, dtype.newbyteorder("<"), order="C"))
    return file


def _read(file: Path, name: str, quotation: str) -> np.ndarray:
    try:
        if file.suffix == ".json":
            return BASE64.decode(file, STRING)
        with file.open("rb") as opened:
            values = np.lib.format.read_array(opened, allow_pickle=False)
            if opened.read(1):
                raise ValueError("it holds more values than its shape takes")
        # What np.save makes of bfloat16.
        is_raw = values.dtype == _BFLOAT16_BYTES
        return as_array(values.view(DTYPES["bfloat16"]) if is_raw else values, name)
    except InputError as error:
        raise CommandError(f"{error}{quotation}") from error
    except Exception as error:  # NumPy's parser of headers raises all kinds.
        form = '{"shape": [...], "base64": [...]}' if file.suffix == ".json" else "a .npy file"
        fault = f"the command's file for '{name}' is not {form}: {str(error)[:200].rstrip('.')}."
        raise CommandError(fault + quotation) from error
