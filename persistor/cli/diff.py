import argparse
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.cli.options import add_job_options, job_options
from persistor.cli.reporting import report
from persistor.errors import UsageError
from persistor.fixtures.folders import fixtures_under
from persistor.fixtures.revisions import checked_out
from persistor.jobs.diff import diff, diff_revision


def add_parser(commands: Commands) -> None:
    summary = "compare two fixtures, two trees of them, or one with a git revision"
    parser = commands.add_parser("diff", help=summary, description=summary)
    parser.add_argument("first", type=Path, metavar="A", help="the golden, whose tolerances count")
    parser.add_argument("second", type=Path, metavar="B", nargs="?", help="left out with --rev")
    parser.add_argument(
        "--rev",
        metavar="REV",
        help="compare A with what it held at this git revision, such as HEAD",
    )
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if (arguments.second is None) == (arguments.rev is None):
        raise UsageError("diff takes two folders, or one folder and --rev, such as `--rev HEAD`.")
    if arguments.rev is not None:
        return _run_against_revision(arguments.first, arguments)
    goldens, others = fixtures_under(arguments.first), fixtures_under(arguments.second)
    job = diff(goldens, others, job_options(arguments))
    return report(job, sorted({*goldens, *others}), arguments)


def _run_against_revision(folder: Path, arguments: argparse.Namespace) -> int:
    with checked_out(folder, arguments.rev) as revision:
        is_removed = revision.fixtures and not folder.exists()
        fixtures = {} if is_removed else fixtures_under(folder)
        job = diff_revision(revision, fixtures, job_options(arguments))
        return report(job, sorted({*revision.fixtures, *fixtures}), arguments)
