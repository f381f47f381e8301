import argparse
from pathlib import Path

from persistor.cli import options
from persistor.files import shown
from persistor.jobs.split import split


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FIXTURE", help="one fixture's folder")
    add("-o", "--output", required=True, type=Path, metavar="DIR", help="the folder to write to")
    add("--overwrite", action="store_true", help="also replace what `split` did not write")
    add("--trust", action="store_true", help="also run a graph that opens files or calls Python")
    options.add_fetch_option(parser)
    options.add_tolerance_options(parser, "store this {} in the new fixtures, not the default one")
    options.add_worker_options(parser, jobs=False)
    options.add_report_options(parser, verbose=False)


def run(arguments: argparse.Namespace) -> int:
    job_options = options.job_options(arguments)
    job = split(arguments.folder, arguments.output, job_options, arguments.overwrite)
    return options.report(job, [shown(arguments.folder)], arguments)
