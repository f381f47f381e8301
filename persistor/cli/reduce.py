import argparse
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.cli.options import (
    add_graph_options,
    add_job_options,
    add_rounding_option,
    job_options,
)
from persistor.cli.replay import RUNTIMES
from persistor.cli.reporting import exit_status, report_options
from persistor.errors import UsageError
from persistor.files import shown
from persistor.jobs.reduce.job import reduce
from persistor.reports.progress import follow
from persistor.results import ResultKey
from persistor.runtimes.loading import find_runtimes


def add_parser(commands: Commands) -> None:
    summary = "cut a fixture that fails on a runtime down to the op at fault"
    parser = commands.add_parser("reduce", help=summary, description=summary)
    parser.add_argument("folder", type=Path, metavar="FIXTURE", help="one fixture's folder")
    parser.add_argument(
        "--runtime", action="append", required=True, metavar="R",
        help=RUNTIMES,
    )  # fmt: skip
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="the new fixture's folder"
    )
    add_graph_options(parser)
    add_rounding_option(parser)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    spec, *others = find_runtimes(arguments.runtime)
    if others:
        raise UsageError("reduce takes one --runtime, since each fails in a way of its own.")
    options = job_options(arguments)
    job = reduce(arguments.folder, spec, arguments.output, options)
    results = follow(
        job, [ResultKey(shown(arguments.folder), runtime=spec.name)], report_options(arguments)
    )
    return exit_status(results, arguments)
