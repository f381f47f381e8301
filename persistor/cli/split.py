import argparse
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.cli.options import add_job_options, job_options
from persistor.cli.reporting import report
from persistor.files import shown
from persistor.jobs.split.job import split


def add_parser(commands: Commands) -> None:
    summary = "make a fixture of each distinct op of a model, fed with its real values"
    parser = commands.add_parser("split", help=summary, description=summary)
    add = parser.add_argument
    add("folder", type=Path, metavar="FIXTURE", help="one fixture's folder")
    add("-o", "--output", required=True, type=Path, metavar="DIR", help="the folder to write to")
    add("--overwrite", action="store_true", help="also replace what `split` did not write")
    add("--trust", action="store_true", help="also run a graph that needs trust")
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    options = job_options(arguments)
    job = split(arguments.folder, arguments.output, options, overwrite=arguments.overwrite)
    return report(job, [shown(arguments.folder)], arguments)
