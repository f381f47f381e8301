import argparse
import sys
from pathlib import Path

from persistor.cli.options import add_fetch_option
from persistor.errors import UsageError
from persistor.files import shown
from persistor.fixtures.layout import fixtures_under
from persistor.reports.suite import write_coverage
from persistor.reports.writing import ReportOptions, check_report_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a fixture, or a folder of fixtures")
    add("--like", type=Path, metavar="MODEL", help="compare with this model, not with the suite")
    add_fetch_option(parser)
    add("--trust", action="store_true", help="also run graphs that open files or call Python")
    add("--strict", action="store_true", help="exit 1 if anything is missing or was not counted")
    add("--json", type=Path, metavar="FILE", help="write the result as JSON; - for standard output")
    add("--html", type=Path, metavar="FILE", help="write the result as one HTML page")
    add("--markdown", type=Path, metavar="FILE", help="write a summary; - for standard output")
    add("-v", "--verbose", action="store_true", help="list everything that each op lacks")


def run(arguments: argparse.Namespace) -> int:
    options = ReportOptions(
        arguments.json, html=arguments.html, verbose=arguments.verbose, markdown=arguments.markdown
    )
    check_report_paths(options)
    if not (fixtures := fixtures_under(arguments.folder)):
        raise UsageError(
            f"{shown(arguments.folder)} holds no fixtures. Pass a folder that contains fixtures."
        )
    # These load TensorFlow, which a wrong call does not need.
    from persistor.graphdef.tensorflow import silenced_stderr
    from persistor.jobs.coverage import measure_coverage

    with silenced_stderr():
        found = measure_coverage(
            fixtures, arguments.like, fetch=arguments.fetch, trust=arguments.trust
        )
    write_coverage(found, options)
    if not found.fixtures:
        print(
            "persistor: none of the fixtures could be read. Fix the errors in the report.",
            file=sys.stderr,
        )
        return 1
    is_complete = not found.unread and all(n == total for n, total in found.totals().values())
    return int(arguments.strict and not is_complete)
