import argparse
import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from persistor.cli import options
from persistor.errors import PersistorError, UsageError, listed
from persistor.fixtures.record import FUZZ
from persistor.fixtures.store import output_store
from persistor.jobs.fuzz import Fuzzing, choose_series, write_graphs
from persistor.jobs.replay import resolve_runtimes
from persistor.reports.wording import result_text
from persistor.reports.writing import check_report_paths, follow, write_reports
from persistor.results import Result, ResultKey, Status, Unfinished
from persistor.runtimes.model_files import TENSORFLOW
from persistor.runtimes.spec import RuntimeSpec
from persistor.suite.random_graphs import OPS, USUAL_DTYPES

_USUAL_COUNT, _MOST_GRAPHS = 1000, 100_000
# Converters take under a second for a random graph, and a Java runtime about ten to start.
_USUAL_TIMEOUT = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="where fixtures go")
    add("--count", type=options.count, metavar="N", help=f"graphs; default: {_USUAL_COUNT}")
    add("--seed", type=int, default=0, metavar="S", help="selects the graphs; default: 0")
    add("--ops", action="append", help="only these op types or globs, comma-separated")
    add("--dtypes", action="append", help=f"comma-separated; default: {','.join(USUAL_DTYPES)}")
    add("--like", type=Path, metavar="MODEL", help="only the ops that this model or fixture uses")
    add("--trust", action="store_true", help="let the model of --like run code of its own")
    add("--overwrite", action="store_true", help="replace folders that `fuzz` did not write")
    add(
        "--runtime", action="append", metavar="R",
        help="run the graphs on this runtime, and write only a reduced fixture for each failure",
    )  # fmt: skip
    add("--seconds", type=options.seconds, help="with --runtime, stop after this time")
    options.add_fetch_option(parser)
    options.add_worker_options(parser, timeout=f"{_USUAL_TIMEOUT:g} with --runtime")
    options.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    job_options, runtime = options.job_options(arguments), _runtime(arguments)
    if (arguments.count or 0) > _MOST_GRAPHS:
        raise UsageError(f"--count may be at most {_MOST_GRAPHS:,}. Use several seeds for more.")
    store = output_store(arguments.output, FUZZ, arguments.overwrite)
    ops, dtypes = _words(arguments.ops), _words(arguments.dtypes)
    series = choose_series(arguments.seed, ops, dtypes, _model_ops(arguments), runtime)
    count = arguments.count or (None if arguments.seconds else _USUAL_COUNT)
    if runtime is None:
        keys = [ResultKey(series.name(number)) for number in range(count or 0)]
        reports = replace(options.report_options(arguments), creating_is_routine=True)
        written = follow(write_graphs(series, len(keys), store, job_options), keys, reports)
        return options.exit_status(written, arguments)
    execution = replace(job_options.execution, timeout=arguments.timeout or _USUAL_TIMEOUT)
    reports = options.report_options(arguments)
    check_report_paths(reports)
    results: list[Result] = []
    with tqdm(total=count, unit=" graphs", leave=False, disable=None) as progress:
        job = Fuzzing(
            series, runtime, store, replace(job_options, execution=execution), progress.update
        )
        try:
            with contextlib.closing(job.run(count, arguments.seconds)) as findings:
                for finding in findings:
                    results.append(finding)
                    progress.set_postfix(findings=len(results))
                    progress.write(result_text(finding), reports.terminal)
                    reports.terminal.flush()
        except (KeyboardInterrupt, PersistorError):
            # The reports of a stopped run must not look like those of a clean one.
            write_reports([*results, job.summary().key.result(Status.ERROR, Unfinished())], reports)
            raise
    results.append(job.summary())
    print(result_text(results[-1]), file=reports.terminal)
    write_reports(results, reports)
    return options.exit_status(results, arguments)


def _words(lists: Sequence[str] | None) -> list[str]:
    return [word.strip() for given in lists or () for word in given.split(",")]


def _runtime(arguments: argparse.Namespace) -> RuntimeSpec | None:
    if not arguments.runtime:
        options.reject_options(arguments, ("seconds", "fetch"), "it needs a --runtime")
        return None
    runtime, *others = resolve_runtimes(arguments.runtime, options.job_options(arguments))
    if others or runtime.name == TENSORFLOW:
        raise UsageError(
            "fuzz compares one runtime with TensorFlow. Pass one --runtime, other than tensorflow."
        )
    return runtime


def _model_ops(arguments: argparse.Namespace) -> Sequence[str] | None:
    if arguments.like is None:
        return None
    from persistor.jobs.coverage import graph_of_model  # It loads TensorFlow.

    model = graph_of_model(arguments.like, trust=arguments.trust)
    ops = model.graph.op_types(model.outputs, model.inputs)
    if lacking := sorted(set(ops) - OPS):
        warning = f"random graphs cannot test these ops of the model: {listed(lacking, 30)}."
        print(f"persistor: warning: {warning}", file=sys.stderr)
    return ops
