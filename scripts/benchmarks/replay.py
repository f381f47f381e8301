import os
import tarfile
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, faster, run, seconds, stock

WORK = "replay the 914 published fixtures, against one stock TensorFlow process"


def measure(scratch: Path) -> list[Row]:
    if not (data := os.environ.get("PERSISTOR_TEST_DATA")):
        return [(WORK, "not measured: PERSISTOR_TEST_DATA is not set", "1.6 times faster", False)]
    with tarfile.open(Path(data, "dl4j-fixtures.tar.xz")) as archive:
        archive.extractall(scratch, filter="data")
    ours, theirs = seconds(
        lambda: run([*PERSISTOR, "replay", "graphs", "-j", "2"], scratch, allowed=[1]),
        lambda: run(stock("replay", "graphs"), scratch),
        rounds=5,
    )
    return [faster(WORK, ours, theirs, 1.6)]
