"""How the search for a changed op grows with the graph."""

import json
import statistics
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, growth, run, stock, write_manifest

SHORT, LONG, ROUNDS = 2000, 20_000, 3


def measure(scratch: Path) -> list[Row]:
    taken: dict[int, list[float]] = {SHORT: [], LONG: []}
    write_manifest(scratch, [f"name: c{ops}, model: c{ops}.pb" for ops in taken])
    for ops in taken:
        run(stock("make_chain", f"c{ops}.pb", str(ops), "1"), scratch)
    run([*PERSISTOR, "generate"], scratch)
    for ops in taken:
        run(stock("make_chain", f"c{ops}.pb", str(ops), "2"), scratch)
    for _ in range(ROUNDS):
        report = run([*PERSISTOR, "check", "-j", "1", "--json", "-"], scratch, allowed=[1])
        for result in json.loads(report)["results"]:
            ops = int(result["name"].removeprefix("c"))
            assert result["first_divergence"]["node"] == f"sum{ops // 4}"
            taken[ops].append(result["seconds"])
    short, long = map(statistics.median, taken.values())
    work = f"`check` a changed chain of {LONG:,} ops, against {SHORT:,}"
    return [growth(work, short, long, LONG // SHORT)]
