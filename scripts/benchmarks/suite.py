import pickle
import sys
from pathlib import Path

from benchmarks.timing import PERSISTOR, Row, at_most, faster, run, seconds, stock
from persistor.suite.catalogue import all_cases

MOST, MOST_WHEN_UP_TO_DATE = 1.5, 3
_SHA256SUM = "find suite0 -type f -print0 | xargs -0 sha256sum > /dev/null"
_RERUN = """
import sys
from persistor.cli import main
main(["suite", "-o", "suite0"])
print(*sys.modules)
"""


def measure(scratch: Path) -> list[Row]:
    # The baseline is handed its graphs and inputs, and stores nothing.
    cases = [(case.graph(), case.inputs(), case.outputs) for case in all_cases()]
    (scratch / "cases.pickle").write_bytes(pickle.dumps(cases))
    folders = (f"suite{number}" for number in range(100))

    def write(jobs: int) -> None:
        run([*PERSISTOR, "suite", "-o", next(folders), "-j", str(jobs)], scratch)

    one, two, bare = seconds(
        lambda: write(1),
        lambda: write(2),
        lambda: run(stock("run_graphs", "cases.pickle"), scratch),
    )
    modules: list[str] = []
    again, hashing = seconds(
        lambda: modules.extend(run([sys.executable, "-c", _RERUN], scratch).split()),
        lambda: run(["sh", "-c", _SHA256SUM], scratch),
    )
    is_light = {"tensorflow", "pebble"}.isdisjoint(modules)
    against_bare = f"{one / bare:.2f} times ({one:.3g} s against {bare:.3g} s)"
    rerun = f"{again / one:.2f} of the first run's time ({again:.3g} s)"
    return [
        (
            "the whole suite at -j 1, against a Session for each graph",
            against_bare,
            f"at most {MOST} times",
            one / bare <= MOST,
        ),
        faster("the whole suite with two workers, against one", two, one, 1.7),
        at_most(
            "the whole suite, none stale, against sha256sum", again, hashing, MOST_WHEN_UP_TO_DATE
        ),
        ("the whole suite, none stale", rerun, "loads no TensorFlow", is_light),
    ]
