from pathlib import Path

import numpy as np

from benchmarks.timing import Row, faster, seconds
from persistor import TensorFlowPersistor, load_fixture


def measure(scratch: Path) -> list[Row]:
    values = np.random.default_rng(0).standard_normal(2_000_000, np.float32)
    writer, rounded = TensorFlowPersistor("f", scratch), scratch / "rounded.csv"
    write, savetxt = seconds(
        lambda: writer.save_predictions({"y": values}),
        lambda: np.savetxt(rounded, values, "%10.8f"),
    )
    read, loadtxt = seconds(
        lambda: load_fixture(scratch / "f"), lambda: np.loadtxt(rounded, np.float32), rounds=7
    )
    assert load_fixture(scratch / "f").predictions["y"].tobytes() == values.tobytes()
    return [
        faster("write 2M float32 values exactly, against `np.savetxt`", write, savetxt, 20),
        faster("read them, against `np.loadtxt`", read, loadtxt, 1),
    ]
