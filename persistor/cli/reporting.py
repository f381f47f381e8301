"""Runs a job with the reports that were asked for, and gives the command's exit status."""

import argparse
import sys
from collections.abc import Iterable, Sequence

from persistor.reports.writing import ReportOptions, follow
from persistor.results import Result, ResultKey, Results, Status


def report_options(arguments: argparse.Namespace) -> ReportOptions:
    return ReportOptions(
        arguments.json,
        arguments.junit,
        arguments.html,
        arguments.strict,
        getattr(arguments, "verbose", False),
        markdown=arguments.markdown,
        command=arguments.command,
    )


def report(job: Results, names: Iterable[str], arguments: argparse.Namespace) -> int:
    """`names` are those of the results to come, in the order in which the reports list them."""
    keys = list(map(ResultKey, names))
    return exit_status(follow(job, keys, report_options(arguments)), arguments)


def exit_status(results: Sequence[Result], arguments: argparse.Namespace) -> int:
    if all(result.status is Status.SKIPPED for result in results):
        print("persistor: no fixture was looked at.", file=sys.stderr)
        return 1
    return int(any(result.is_bad(arguments.strict) for result in results))
