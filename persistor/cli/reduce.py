import argparse
from pathlib import Path

from persistor.cli import options
from persistor.cli.replay import RUNTIMES
from persistor.jobs.reduce import reduce
from persistor.reports.writing import follow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FIXTURE", help="one fixture's folder")
    add("--runtime", action="append", required=True, metavar="R", help=RUNTIMES)
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="the new fixture's folder")
    options.add_graph_options(parser)
    options.add_rounding_option(parser)
    options.add_tolerance_options(parser)
    options.add_fetch_option(parser)
    options.add_worker_options(parser, jobs=False)
    options.add_report_options(parser, verbose=False)


def run(arguments: argparse.Namespace) -> int:
    job_options = options.job_options(arguments)
    key, job = reduce(arguments.folder, arguments.runtime, arguments.output, job_options)
    results = follow(job, [key], options.report_options(arguments))
    return options.exit_status(results, arguments)
