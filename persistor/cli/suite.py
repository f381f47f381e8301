import argparse
import sys
from dataclasses import replace
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.cli.generate import add_permissions, permissions
from persistor.cli.options import add_job_options, job_options
from persistor.cli.reporting import exit_status, report_options
from persistor.errors import UsageError
from persistor.fixtures.store import output_store
from persistor.jobs.generate.job import Generation
from persistor.manifest.entries import SuiteEntry
from persistor.reports.progress import follow
from persistor.results import ResultKey


def add_parser(commands: Commands) -> None:
    summary = "write a conformance suite for TensorFlow's ops"
    parser = commands.add_parser("suite", help=summary, description=summary)
    add = parser.add_argument
    add("names", nargs="*", metavar="OP", help="ops, OP/CASE or globs of them; default: all")
    add("-o", "--output", type=Path, metavar="DIR", help="it gets a folder OP/CASE for each case")
    add("--dtypes", action="append", metavar="DTYPES", help="only these, with commas between")
    add("--like", type=Path, metavar="MODEL", help="only the ops that this model or fixture uses")
    add("--trust", action="store_true", help="let the model of --like run code of its own")
    add("--with-repairs", action="store_true", help="also cases that only a GPU runs as they are")
    add("--list", action="store_true", help="print the cases' names, and write nothing")
    add_permissions(parser)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    # Imported here, since no other command needs the catalogue.
    from persistor.jobs.suite import labels, narrowed, recipes_of
    from persistor.reports.catalogue import print_catalogue

    if arguments.output is None and not arguments.list:
        raise UsageError("name a folder for the suite with -o, or see its cases with --list.")
    dtypes = [word.strip() for given in arguments.dtypes or () for word in given.split(",")]
    asked = SuiteEntry(
        tuple(arguments.names) or ("*",), tuple(dtypes) or None, with_repairs=arguments.with_repairs
    )
    selection, warnings = narrowed(asked, arguments.like, trust=arguments.trust)
    for warning in warnings:
        print(f"persistor: warning: {warning}", file=sys.stderr)
    if arguments.list:
        is_whole = not (arguments.names or arguments.like or dtypes)
        print_catalogue(labels(selection), report_options(arguments), left_out=is_whole)
        return 0
    store = output_store(arguments.output)
    names, recipes = recipes_of(selection)
    generation = Generation(store, job_options(arguments), permissions(arguments))
    reports = replace(report_options(arguments), creating_is_routine=True)
    keys = list(map(ResultKey, names))
    results = follow(generation.run(recipes), keys, reports, unreported=generation.unreported)
    return exit_status(results, arguments) or int(arguments.strict and bool(warnings))
