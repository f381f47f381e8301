from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, peak_megabytes, run, stock, write_manifest

FEW, MANY, MOST = 1000, 10_000, 1.1


def measure(scratch: Path) -> list[Row]:
    run(stock("make_tiles", "2"), scratch)
    peaks = []
    for count in (FEW, MANY):
        write_manifest(scratch, [f"name: '{count}/{n}', model: tiles2.pb" for n in range(count)])
        peaks.append(peak_megabytes([*PERSISTOR, "generate", "-j", "1"], scratch))
    few, many = peaks
    growth = sum(many) / sum(few)
    return [
        (
            f"generate {MANY:,} entries: peak memory, against {FEW:,}",
            f"{growth:.2f} times (worker {few[1]:.0f} to {many[1]:.0f} MB, "
            f"command {few[0]:.0f} to {many[0]:.0f} MB)",
            f"flat: at most {MOST} times",
            growth <= MOST,
        )
    ]
