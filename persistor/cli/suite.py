import argparse
import sys
from dataclasses import replace
from pathlib import Path

from persistor.cli import options
from persistor.cli.generate import add_permissions, permissions
from persistor.errors import UsageError, listed
from persistor.fixtures.record import SUITE
from persistor.fixtures.store import output_store
from persistor.jobs.suite import SuiteRun, case_labels, cases_like
from persistor.manifest.entries import SuiteEntry
from persistor.reports.suite import write_catalogue
from persistor.reports.writing import follow
from persistor.results import ResultKey
from persistor.suite.catalogue import LEFT_OUT

_NOT_FOR_LIST = ("junit", "force", "accept", "overwrite", "rtol", "atol", "scheduler")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="OP", help="ops, OP/CASE or globs of them; default: all")
    add("-o", "--output", type=Path, metavar="DIR", help="write each case to DIR/OP/CASE")
    add("--dtypes", action="append", metavar="DTYPES", help="only these dtypes, comma-separated")
    add("--like", type=Path, metavar="MODEL", help="only the ops that this model or fixture uses")
    add("--trust", action="store_true", help="let the model of --like run code of its own")
    add("--with-repairs", action="store_true", help="add the cases that have only a GPU kernel")
    add("--list", action="store_true", help="print the names of the cases, and write no fixture")
    add_permissions(parser)
    options.add_worker_options(parser)
    options.add_tolerance_options(parser)
    options.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        options.reject_options(arguments, _NOT_FOR_LIST, "--list runs no case")
    elif arguments.output is None:
        raise UsageError("pass a folder for the suite with -o, or see its cases with --list.")
    dtypes = [word.strip() for given in arguments.dtypes or () for word in given.split(",")]
    patterns = tuple(arguments.names) or ("*",)
    entry = SuiteEntry(patterns, tuple(dtypes) or None, arguments.with_repairs)
    lacking: list[str] = []
    if arguments.like:
        entry, lacking = cases_like(entry, arguments.like, trust=arguments.trust)
    if lacking:
        warning = (
            f"the suite has no cases for {listed(lacking, 30)}. These ops of the model will not be "
            "tested."
        )
        print(f"persistor: warning: {warning}", file=sys.stderr)
    status = _list_cases(entry, arguments) if arguments.list else _write_cases(entry, arguments)
    return status or int(arguments.strict and bool(lacking))


def _list_cases(entry: SuiteEntry, arguments: argparse.Namespace) -> int:
    left_out = {} if arguments.names or arguments.like or arguments.dtypes else LEFT_OUT
    reports = options.report_options(arguments)
    labels = case_labels(entry, with_edges=bool(reports.json or reports.html))
    write_catalogue(list(labels), left_out, reports)
    return 0


def _write_cases(entry: SuiteEntry, arguments: argparse.Namespace) -> int:
    store = output_store(arguments.output, SUITE, arguments.overwrite)
    suite = SuiteRun(entry, store, options.job_options(arguments), permissions(arguments))
    reports = replace(options.report_options(arguments), creating_is_routine=True)
    keys = list(map(ResultKey, suite.names))
    results = follow(suite.results(), keys, reports, unreported=suite.generation.unreported)
    return options.exit_status(results, arguments)
