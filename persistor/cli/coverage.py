import argparse
import sys
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.errors import UsageError
from persistor.files import shown
from persistor.fixtures.folders import fixtures_under
from persistor.reports.writing import ReportOptions, refuse_unwritable


def add_parser(commands: Commands) -> None:
    summary = "show the ops, dtypes, attribute values and edge kinds that fixtures hold and lack"
    parser = commands.add_parser("coverage", help=summary, description=summary)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a fixture, or a tree of them")
    add("--like", type=Path, metavar="MODEL", help="hold them against this, not the catalogue")
    add("--fetch", action="store_true", help="download models that are not in the cache")
    add("--trust", action="store_true", help="also run graphs that need trust")
    add("--strict", action="store_true", help="exit 1 if anything lacks, or was not counted")
    add("--json", type=Path, metavar="FILE", help="write it as JSON; - for standard output")
    add("--html", type=Path, metavar="FILE", help="write it as one HTML page")
    add("--markdown", type=Path, metavar="FILE", help="write a summary; - for standard output")
    add("-v", "--verbose", action="store_true", help="list all that each op lacks")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    options = ReportOptions(
        arguments.json, html=arguments.html, verbose=arguments.verbose, markdown=arguments.markdown
    )
    refuse_unwritable(options)
    if not (fixtures := fixtures_under(arguments.folder)):
        raise UsageError(f"{shown(arguments.folder)} holds no fixtures. Name a tree of them.")
    from persistor.graphdef.tensorflow import silenced_stderr
    from persistor.jobs.coverage import coverage
    from persistor.reports.coverage import write_coverage

    with silenced_stderr():
        found = coverage(fixtures, arguments.like, fetch=arguments.fetch, trust=arguments.trust)
    write_coverage(found, options)
    if not found.fixtures:
        print("persistor: no fixture was looked at.", file=sys.stderr)
        return 1
    is_whole = not found.unread and all(held == wanted for held, wanted in found.totals().values())
    return int(arguments.strict and not is_whole)
