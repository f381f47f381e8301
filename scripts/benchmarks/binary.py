import os
from pathlib import Path

import numpy as np

from benchmarks.timing import Row, at_most, seconds
from persistor import load_fixture
from persistor.fixtures.fixture import FixtureData
from persistor.fixtures.record import Provenance
from persistor.fixtures.store import StorageForm, Store

MOST = 2


def measure(scratch: Path) -> list[Row]:
    values = np.random.default_rng(0).standard_normal(50_000_000, np.float32)
    store, plain = Store(scratch / "golden"), scratch / "plain.npy"

    def ours() -> None:
        folder = store.put(
            "f", FixtureData({}, {"y": values}), Provenance(), form=StorageForm(binary=True)
        )
        # A map reads nothing until its values are used.
        assert load_fixture(folder).predictions["y"].max() > 0

    def numpys() -> None:
        with plain.open("wb") as file:
            np.save(file, values)
            file.flush()
            os.fsync(file.fileno())
        assert np.load(plain).max() > 0

    work = "write, hash and read 50M values as binary, against `np.save` with a sync and `np.load`"
    own, baseline = seconds(ours, numpys, rounds=7)
    return [at_most(work, own, baseline, MOST)]
