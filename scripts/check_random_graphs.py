"""Checks that plain TensorFlow passes the random graphs, with oneDNN and Grappler on.

    python -m scripts.check_random_graphs [COUNT [SEED]] [-j WORKERS]

The expected values are NumPy's. It exits 1 if a graph fails, unless a bug that
`scripts.tensorflow_bugs` shows without persistor explains that failure.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from persistor.compare import compare_all
from persistor.fixtures.fixture import FixtureData
from persistor.reports.sentences.comparisons import failure_text
from persistor.reports.wording import explanation
from persistor.results import Crashed, Result, ResultKey, Status
from persistor.suite.random_graphs import random_graph
from persistor.tensors import Arrays
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Execution, Numerics, Step, Task, usable_cores

MakeFixture = Callable[[], FixtureData]
Runner = Callable[[bytes, Sequence[Arrays], Sequence[str]], Sequence[Arrays]]
"""Runs a graph on the inputs of each run, and returns the named outputs of each."""
_BATCH = 50


def _plainly(graph: bytes, runs: Sequence[Arrays], names: Sequence[str]) -> Sequence[Arrays]:
    from scripts.tensorflow_bugs import run  # It loads TensorFlow, which only a worker should do.

    return list(run(graph, runs, names))


def _fault(make: MakeFixture, run: Runner, bugs: Sequence[str] = ()) -> str:
    """Returns how the fixture fails once the `bugs` cannot occur, or "" if it passes."""
    from scripts.tensorflow_bugs import separated

    fixture = make()
    graph, outputs = fixture.graph or b"", list(fixture.predictions)
    if bugs:
        graph = separated(graph, fixture.inputs, outputs, bugs)
    answers = run(graph, [one.inputs for one in fixture.runs], outputs)
    for one, actual in zip(fixture.runs, answers, strict=True):
        tensors = compare_all(one.predictions, actual, fixture.tolerances.__getitem__)
        if text := failure_text(tensors):
            return text
    return ""


def _bugs_in(make: MakeFixture) -> list[str]:
    from scripts.tensorflow_bugs import bugs_in

    fixture = make()
    return list(bugs_in(fixture.graph or b"", fixture.inputs, fixture.predictions))


def _is_shown(bug: str) -> bool:
    from scripts.tensorflow_bugs import example_of, fault_of

    return bool(fault_of(*example_of(bug)))


def unexplained(
    fixtures: Mapping[str, MakeFixture], execution: Execution, run: Runner = _plainly
) -> list[str]:
    """Runs the fixtures, and prints the count for each bug. Returns the other failures."""
    explained: dict[str, Sequence[str]] = {}
    faults: dict[str, str] = {}

    def after_running(name: str, fault: str | Result) -> Iterator[Step]:
        if fault:
            faults[name] = fault if isinstance(fault, str) else explanation(fault)
            work = partial(_bugs_in, fixtures[name])
            yield Task(ResultKey(name), work, then=partial(after_searching, name))

    def after_searching(name: str, bugs: list[str] | Result) -> Iterator[Step]:
        if bugs and isinstance(bugs, list):
            yield from try_next(name, [*([bug] for bug in bugs), *[bugs] * (len(bugs) > 1)])

    def try_next(name: str, choices: list[list[str]]) -> Iterator[Step]:
        def then(fault: str | Result) -> Iterator[Step]:
            if not fault:
                explained[name] = choices[0]
            elif choices[1:]:
                yield from try_next(name, choices[1:])

        yield Task(ResultKey(name), partial(_fault, fixtures[name], run, choices[0]), then=then)

    def task(number: int, name: str) -> Step:
        work, then = partial(_fault, fixtures[name], run), partial(after_running, name)
        return Task(ResultKey(name), work, group=str(number // _BATCH), is_quick=True, then=then)

    list(run_tasks((task(*pair) for pair in enumerate(fixtures)), execution))
    counts = Counter(bug for bugs in explained.values() for bug in bugs)
    shown = _shown(list(counts), execution)
    others = [name for name in faults if not shown.issuperset(explained.get(name, ["unknown"]))]
    print(
        f"With {execution.numerics}: {len(faults):,} of {len(fixtures):,} fail, and TensorFlow's "
        f"bugs explain all but {len(others):,}."
    )
    for bug, count in counts.most_common():
        print(f"{count:6,} {bug}{'' if bug in shown else ' (but its example passes)'}", flush=True)
    return [
        f"{name}, with {execution.numerics}: {' '.join(faults[name].split())}" for name in others
    ]


def _shown(bugs: Sequence[str], execution: Execution) -> set[str]:
    """Returns those of `bugs` whose example fails on this TensorFlow, with these settings."""

    def then(bug: str, value: bool | Result) -> list[Result]:
        is_shown = value.find(Crashed) if isinstance(value, Result) else value
        return [Result(bug, Status.FAILED)] if is_shown else []

    tasks = (Task(ResultKey(b), partial(_is_shown, b), then=partial(then, b)) for b in bugs)
    return {result.name for result in run_tasks(tasks, execution)}


def optimised(jobs: int, *, onednn: bool = True, grappler: bool = True) -> Execution:
    return Execution(jobs, numerics=Numerics(onednn=onednn, optimise=grappler))


def _fixture(seed: int, number: int) -> FixtureData:
    return random_graph(seed, number).fixture()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=5000)
    parser.add_argument("seed", nargs="?", type=int, default=0)
    parser.add_argument("-j", type=int, default=usable_cores(), metavar="WORKERS")
    options = parser.parse_args()
    graphs = {f"graph {n}": partial(_fixture, options.seed, n) for n in range(options.count)}
    faults = unexplained(graphs, optimised(options.j))
    print(*faults, sep="\n", end="\n" * bool(faults))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
