"""Files' own bytes, for an input of strings."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from persistor.errors import InputError
from persistor.files import is_lfs_pointer, refuse_missing, refuse_placeholder_file
from persistor.inputs.fitting import fit
from persistor.tensors import STRING, TensorSpec


def file_bytes(paths: Sequence[Path], spec: TensorSpec) -> np.ndarray:
    """A scalar where one file is given and the input takes that, else a batch."""
    batch = np.array([_content(path) for path in paths], STRING)
    rank = len(spec.shape or ())
    if len(paths) == 1 and rank == 0:
        return fit(batch.reshape(()), spec)
    return fit(batch.reshape(-1, *[1] * (rank - 1)), spec)


def _content(path: Path) -> bytes:
    refuse_missing(path, InputError)
    # A file may well be empty or a web page.
    if not path.is_file() or is_lfs_pointer(content := path.read_bytes()):
        refuse_placeholder_file(path, InputError)
    return content
