import argparse
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.cli.options import add_job_options, job_options
from persistor.cli.reporting import report
from persistor.fixtures.folders import fixtures_under
from persistor.jobs.diff import diff


def add_parser(commands: Commands) -> None:
    summary = "compare two fixtures, or two trees of them"
    parser = commands.add_parser("diff", help=summary, description=summary)
    parser.add_argument("first", type=Path, metavar="A", help="the golden, whose tolerances count")
    parser.add_argument("second", type=Path, metavar="B")
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    goldens, others = fixtures_under(arguments.first), fixtures_under(arguments.second)
    job = diff(goldens, others, job_options(arguments))
    return report(job, sorted({*goldens, *others}), arguments)
