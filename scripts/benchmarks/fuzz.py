import pickle
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, at_most, run, seconds, stock
from persistor.suite.random_graphs import random_graph

WRITTEN, FUZZED = 2000, 150
# XLA supports every op and is right on these graphs, so no time goes to reduction.
RUNTIME = "xla"


def measure(scratch: Path) -> list[Row]:
    # The baselines are handed their graphs and inputs, and neither compare nor store anything.
    graphs = [random_graph(0, number) for number in range(WRITTEN)]
    cases = [(graph.graph(), graph.runs, list(graph.tolerances)) for graph in graphs]
    (scratch / "written.pickle").write_bytes(pickle.dumps(cases))
    (scratch / "fuzzed.pickle").write_bytes(pickle.dumps(cases[:FUZZED]))
    folders = (f"graphs{number}" for number in range(100))

    def fuzz(count: int, *options: str) -> None:
        run([*PERSISTOR, "fuzz", "--count", str(count), "-o", next(folders), *options], scratch)

    one, usual, bare = seconds(
        lambda: fuzz(WRITTEN, "-j", "1"),
        lambda: fuzz(WRITTEN),
        lambda: run(stock("on_tensorflow", "written.pickle", file="fuzz_stock.py"), scratch),
    )
    fuzzing, plain = seconds(
        lambda: fuzz(FUZZED, "--runtime", RUNTIME, "-j", "1"),
        lambda: run(stock("on_xla", "fuzzed.pickle", file="fuzz_stock.py"), scratch),
    )
    writing = f"writing {WRITTEN:,} random graphs"
    return [
        at_most(f"{writing} at -j 1, against a Session for each", one, bare, 2),
        at_most(f"{writing} on all cores, against a Session for each", usual, bare, 2),
        at_most(f"fuzzing XLA with {FUZZED:,} graphs, against a plain loop", fuzzing, plain, 1.3),
    ]
