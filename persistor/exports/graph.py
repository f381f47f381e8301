"""A graph with its tensors in files, as a runtime in another process gets them."""

import json
import re
from collections.abc import Mapping, Sequence

import numpy as np

from persistor.compare import Tolerance
from persistor.fixtures.encodings import BASE64, NPY
from persistor.fixtures.ownership import BLANK_SEAL
from persistor.tensors import STRING, Arrays, dtype_name, is_bfloat16

LAYOUT = re.compile(r"graph\.pb|test\.json|(input|output)_\d+\.(npy|json)")


def graph_files(
    graph: bytes,
    inputs: Arrays,
    outputs: Arrays,
    tolerances: Mapping[str, Tolerance],
    lifted: Sequence[str],
) -> dict[str, bytes]:
    """The files by path. test.json has the keys of a request to a command, and a few more."""
    files = {"graph.pb": graph}

    def stored(stem: str, values: np.ndarray) -> str:
        encoding = BASE64 if values.dtype == STRING else NPY
        plain = values.astype(np.float32) if is_bfloat16(values.dtype) else values
        file = f"{stem}.{encoding.ending}"
        files[file] = b"".join(encoding.encode(plain)[encoding.ending])
        return file

    test = {
        "graph": "graph.pb",
        "inputs": {name: stored(f"input_{n}", inputs[name]) for n, name in enumerate(inputs)},
        "outputs": [
            {
                "name": name,
                "dtype": dtype_name(values.dtype),
                "file": stored(f"output_{number}", values),
                "tolerance": tolerances[name].as_keys(),
            }
            for number, (name, values) in enumerate(outputs.items())
        ],
        "lifted": list(lifted),
        "comment": BLANK_SEAL.decode(),
    }
    return files | {"test.json": f"{json.dumps(test, indent=2)}\n".encode()}
