"""It takes about 8 GB of memory and 3 GB of disk."""

from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, at_most, peak_megabytes, run, stock, write_manifest

MOST = 1.3
SIZES = "stock_sizes.py"


def measure(scratch: Path) -> list[Row]:
    run(stock("make_large", file=SIZES), scratch)
    write_manifest(scratch, ["name: m, model: large.keras, store_graph: false, storage: binary"])
    run([*PERSISTOR, "generate"], scratch)
    x, y = sorted((scratch / "golden/m").glob("*.npy"), key=lambda p: "prediction" in p.name)
    ours = sum(peak_megabytes([*PERSISTOR, "check"], scratch))
    baseline = sum(peak_megabytes(stock("run_large", x, y, file=SIZES), scratch))
    work = "`check` a Keras model of 2.5 GiB: peak memory, against Keras loading and running it"
    return [at_most(work, ours, baseline, MOST, "MB")]
