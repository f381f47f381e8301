import argparse
import sys

from persistor.cli import options
from persistor.goldens.causes import State
from persistor.jobs.listing import list_entries, load_specs
from persistor.reports.tables import Table, as_text
from persistor.reports.wording import message
from persistor.reports.writing import check_report_paths, write_reports
from persistor.results import Result, Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_fetch_option(parser)
    options.add_report_options(parser, verbose=False)


def run(arguments: argparse.Namespace) -> int:
    chosen = load_specs(arguments.manifest).select(arguments.names)
    check_report_paths(reports := options.report_options(arguments))
    results = list(list_entries(chosen, options.golden_store(arguments), arguments.fetch))
    if results:
        print(as_text([Table((), [(r.name, _state(r)) for r in results])]), file=reports.terminal)
    else:
        print(
            "persistor: the manifest has no entries. Add one with `persistor add MODEL`.",
            file=sys.stderr,
        )
    write_reports(results, reports)
    fine = {Status.UNCHANGED} if arguments.strict else set(Status) - {Status.ERROR}
    return int(not results or any(result.status not in fine for result in results))


def _state(result: Result) -> str:
    return message(result) if result.find(State) else f"{result.status}: {message(result)}"
