"""`persistor fuzz`: selects a series of random graphs, and writes them as fixtures."""

import fnmatch
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from persistor.atomic import recover
from persistor.errors import FixtureError, UsageError, did_you_mean, listed
from persistor.fixtures.fixture import FixtureData, Run
from persistor.fixtures.record import Provenance, current_environment
from persistor.fixtures.store import Store
from persistor.jobs.options import JobOptions
from persistor.results import Result, ResultKey, Results, Status
from persistor.runtimes.spec import RuntimeSpec
from persistor.suite.random_graphs import DTYPES, OPS, USUAL_DTYPES, RandomGraph, random_graph
from persistor.workers.scheduler import run_tasks
from persistor.workers.tasks import Step, Task

_GRAPHS_IN_A_BATCH = 20


@dataclass(frozen=True)
class GraphSeries:
    """The random graphs of one seed, which may use only `ops` and `dtypes`."""

    seed: int
    ops: frozenset[str]
    dtypes: tuple[str, ...]

    def name(self, number: int) -> str:
        return f"seed{self.seed}_{number:05}"

    def graph(self, number: int) -> RandomGraph:
        return random_graph(self.seed, number, self.ops, self.dtypes)

    def provenance(self, number: int) -> Provenance:
        from persistor.execution.session import current_settings  # It loads TensorFlow.

        note = f"Made by `persistor fuzz` from graph {number} of seed {self.seed}."
        return Provenance(environment=current_environment(current_settings()), notes=(note,))


def choose_series(
    seed: int,
    globs: Sequence[str],
    dtypes: Sequence[str],
    model_ops: Collection[str] | None,
    runtime: RuntimeSpec | None,
) -> GraphSeries:
    """Returns the series that the options select, within the claims of the runtime."""
    for glob in globs:
        if not any(fnmatch.fnmatchcase(op, glob) for op in OPS):
            hint = did_you_mean(glob, OPS) or f" They use: {listed(sorted(OPS), len(OPS))}."
            raise UsageError(f"--ops: random graphs have no op '{glob}'.{hint}")
    if unknown := [dtype for dtype in dtypes if dtype not in DTYPES]:
        raise UsageError(
            f"--dtypes: random graphs have no '{unknown[0]}'. Choose from: {listed(DTYPES, 9)}."
        )
    ops = frozenset(op for op in OPS if any(fnmatch.fnmatchcase(op, g) for g in globs or ["*"]))
    claims = runtime.claims if runtime else None
    for allowed in (model_ops, claims.ops if claims else None):
        ops = ops if allowed is None else ops.intersection(allowed)
    if claims and claims.dtypes is not None and not dtypes:
        usual = [dtype for dtype in USUAL_DTYPES if dtype in claims.dtypes]
        dtypes = usual or [dtype for dtype in DTYPES if dtype in claims.dtypes]
    else:
        dtypes = dtypes or USUAL_DTYPES
    if not ops or not dtypes:
        raise UsageError(
            "no op or no dtype is left for random graphs. Check that --ops, --dtypes, the model of "
            "--like and the importer's claims have some in common."
        )
    series = GraphSeries(seed, ops, tuple(dtypes))
    series.graph(0)  # It raises if these ops and dtypes cannot be combined.
    return series


def write_graphs(series: GraphSeries, count: int, store: Store, options: JobOptions) -> Results:
    """Computes the fixtures in workers, and meanwhile stores them from this process."""

    def put(name: str, value: tuple[FixtureData, Provenance] | Result) -> list[Result]:
        if isinstance(value, Result):
            return [value]
        try:
            store.put(name, *value)
        except FixtureError as error:
            return [ResultKey(name).error(error)]
        return [Result(name, Status.CREATED)]

    def task(number: int) -> Step:
        name, batch = series.name(number), str(number // _GRAPHS_IN_A_BATCH)
        work, then = partial(_compute, series, number), partial(put, name)
        return Task(ResultKey(name), work, group=batch, is_quick=True, then=then)

    recover(store.root)
    return run_tasks(map(task, range(count)), options.execution)


def _compute(series: GraphSeries, number: int) -> tuple[FixtureData, Provenance]:
    return with_tensorflows_outputs(series.graph(number).fixture()), series.provenance(number)


def with_tensorflows_outputs(fixture: FixtureData) -> FixtureData:
    # These load TensorFlow, which only a worker should do.
    from persistor.execution.session import GraphRunner
    from persistor.graphdef.graph import Graph
    from persistor.graphdef.tensorflow import GraphDef

    graph, outputs = Graph(GraphDef.FromString(fixture.graph or b"")), list(fixture.predictions)
    with GraphRunner(graph, [*fixture.inputs, *outputs]) as runner:
        runs = (fixture, *fixture.later_runs)
        first, *later = (Run(run.inputs, runner.run(run.inputs, outputs)) for run in runs)
    return replace(fixture, predictions=first.predictions, later_runs=later)
