from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, peak_megabytes, run, stock, write_manifest

ROWS, MEGABYTES, MOST = 50_000, 200, 3


def measure(scratch: Path) -> list[Row]:
    for rows in (1, ROWS):
        run(stock("make_tiles", str(rows)), scratch)
    write_manifest(scratch, ["name: tiny, model: tiles1.pb", f"name: large, model: tiles{ROWS}.pb"])
    table = []
    for command in ("generate", "check"):
        tiny, large = (
            sum(peak_megabytes([*PERSISTOR, command, name], scratch)) for name in ("tiny", "large")
        )
        times = (large - tiny) / MEGABYTES
        table.append(
            (
                f"`{command}` a 50M-value output: peak memory, against its {MEGABYTES} MB",
                f"{times:.1f} times ({large - tiny:.0f} MB above a tiny graph's)",
                f"at most {MOST} times",
                times <= MOST,
            )
        )
    return table
