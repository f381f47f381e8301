import sys
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, at_most, run, seconds


def measure(scratch: Path) -> list[Row]:
    ours, theirs = seconds(
        lambda: run([*PERSISTOR, "--help"], scratch),
        lambda: run([sys.executable, "-c", "import numpy"], scratch),
        rounds=15,
    )
    return [at_most("`persistor --help`, against `import numpy`", ours, theirs, 1.5)]
