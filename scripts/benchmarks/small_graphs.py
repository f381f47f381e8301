from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, faster, run, seconds, stock, write_manifest

COUNT = 40


def measure(scratch: Path) -> list[Row]:
    run(stock("make_graphs", str(COUNT)), scratch)
    write_manifest(scratch, [f"name: g{n}, model: graph{n}.pb" for n in range(COUNT)])
    ours, scripts = seconds(
        lambda: run([*PERSISTOR, "generate"], scratch),
        lambda: [run(stock("one_off_script", f"graph{n}.pb"), scratch) for n in range(COUNT)],
        rounds=1,
    )
    return [
        faster(f"generate {COUNT} small frozen graphs, against a script each", ours, scripts, 15)
    ]
