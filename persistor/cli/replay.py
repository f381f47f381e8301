import argparse
from pathlib import Path
from typing import Any

from persistor.cli.options import add_job_options, job_options
from persistor.cli.reporting import report
from persistor.jobs.diff import fixtures_under
from persistor.jobs.replay import replay


def add_parser(commands: Any) -> None:
    summary = "run each stored graph under a folder on its stored inputs"
    parser = commands.add_parser("replay", help=summary, description=summary)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a fixture, or a tree of them")
    parser.add_argument(
        "--trust", action="store_true", help="also run graphs that write files or call Python"
    )
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    fixtures = fixtures_under(arguments.folder)
    return report(replay(fixtures, job_options(arguments)), list(fixtures), arguments)
