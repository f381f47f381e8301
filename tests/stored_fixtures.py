"""Fixtures on disk, made without TensorFlow."""

from pathlib import Path

from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.record import PYTHON, Provenance
from persistor.fixtures.store import Store
from persistor.tensors import as_array


def store(folder, *, inputs=(), predictions=(), intermediates=(), provenance=None, **others):
    """`folder` is a path whose first part is the tree of fixtures."""
    root, *name = Path(folder).parts
    parts = (inputs, predictions, intermediates)
    arrays = ({key: as_array(value) for key, value in dict(part).items()} for part in parts)
    fixture = FixtureData(*arrays, **others)
    return Store(Path(root).absolute(), PYTHON).put(
        "/".join(name), fixture, provenance or Provenance()
    )
