import argparse
import sys

from persistor.cli.commands import Commands
from persistor.cli.options import add_job_options, add_selection, golden_store
from persistor.cli.reporting import report_options
from persistor.jobs.listing import list_entries
from persistor.jobs.manifests import load_recipes
from persistor.manifest.names import select
from persistor.reports.terminal import listing_text
from persistor.reports.writing import refuse_unwritable, write_reports
from persistor.results import Status


def add_parser(commands: Commands) -> None:
    summary = "show the manifest's entries and the state of each"
    parser = commands.add_parser("list", help=summary, description=summary)
    add_selection(parser)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    recipes = select(load_recipes(arguments.manifest), arguments.names)
    refuse_unwritable(reports := report_options(arguments))
    results = list(list_entries(recipes, golden_store(arguments), arguments.fetch))
    reports.terminal.write(listing_text(results))
    write_reports(results, reports)
    if not results:
        print("persistor: the manifest has no entries.", file=sys.stderr)
        return 1
    if arguments.strict:
        return int(any(result.status is not Status.UNCHANGED for result in results))
    return int(any(result.status is Status.ERROR for result in results))
