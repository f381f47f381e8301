import sys
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, faster, run, seconds, stock, write_manifest

COUNT = 1000


def measure(scratch: Path) -> list[Row]:
    run(stock("make_graphs", str(COUNT)), scratch)
    write_manifest(scratch, [f"name: g{n}, model: graph{n}.pb" for n in range(COUNT)])
    run([*PERSISTOR, "generate"], scratch)
    ours, theirs = seconds(
        lambda: run([*PERSISTOR, "generate"], scratch),
        lambda: run([sys.executable, "-c", "import tensorflow"], scratch),
    )
    return [faster(f"{COUNT:,} fixtures, none stale, against `import tensorflow`", ours, theirs, 2)]
