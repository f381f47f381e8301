import argparse
from collections.abc import Mapping
from pathlib import Path

from persistor.cli import options
from persistor.errors import UsageError
from persistor.fixtures.causes import Damaged
from persistor.fixtures.layout import fixtures_under
from persistor.fixtures.revisions import Revision, checked_out
from persistor.jobs.diff import diff
from persistor.jobs.fixture_names import name_of_one
from persistor.reports.writing import follow
from persistor.results import ResultKey, Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", type=Path, metavar="A", help="the golden, whose tolerances apply")
    add("second", type=Path, metavar="B", nargs="?", help="what to compare with A; omit with --rev")
    add("--rev", metavar="REV", help="compare A with its version at this git revision")
    summary = "exit 0 if fixtures differ, and 1 only if one is damaged or cannot be read"
    add("--allow-changes", action="store_true", help=summary)
    options.add_tolerance_options(parser)
    options.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.first
    if (arguments.second is None) == (arguments.rev is None):
        raise UsageError("diff takes two folders, or one folder and --rev, such as `--rev HEAD`.")
    if arguments.rev is None:
        return _report(fixtures_under(folder), fixtures_under(arguments.second), None, arguments)
    with checked_out(folder, arguments.rev) as revision:
        is_removed = revision.fixtures and not folder.exists()
        fixtures = {} if is_removed else fixtures_under(folder)
        return _report(revision.fixtures, fixtures, revision, arguments)


def _report(
    old: Mapping[str, Path],
    new: Mapping[str, Path],
    revision: Revision | None,
    arguments: argparse.Namespace,
) -> int:
    own = name_of_one(arguments.first)
    old, new = ({own if name == "." else name: side[name] for name in side} for side in (old, new))
    job, keys = diff(old, new, options.job_options(arguments), revision), sorted({*old, *new})
    results = follow(job, list(map(ResultKey, keys)), options.report_options(arguments))
    if arguments.allow_changes and results:
        has_warning = arguments.strict and any(result.warnings for result in results)
        return int(has_warning or any(r.status is Status.ERROR or r.find(Damaged) for r in results))
    return options.exit_status(results, arguments)
