import contextlib
from pathlib import Path

import numpy as np

from benchmarks.timing import Row, faster, run, seconds, stock
from persistor.models.opening import open_model
from persistor.tensors import split_name

SAMPLE = 40


def measure(scratch: Path) -> list[Row]:
    run(stock("make_mobilenet"), scratch)
    image = np.random.default_rng(0).random((1, 224, 224, 3), np.float32)

    def record_all() -> list[str]:
        with contextlib.closing(open_model(scratch / "mobilenet.pb")) as model:
            return list(model.run({"x": image}, ["Identity"], ["*"]).intermediates)

    names = record_all()
    [ours] = seconds(record_all)
    sample = ["{}:{}".format(*split_name(name)) for name in names[:: len(names) // SAMPLE]]
    theirs = float(run(stock("session_a_tensor", *sample), scratch)) * len(names) / len(sample)
    work = f"all {len(names):,} tensors of a seeded MobileNetV2, against a Session for each"
    return [faster(work, ours, theirs, 20)]
