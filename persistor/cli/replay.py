import argparse
import sys
from dataclasses import replace
from pathlib import Path

from persistor.cli.commands import Commands
from persistor.cli.options import (
    add_graph_options,
    add_job_options,
    add_rounding_option,
    job_options,
)
from persistor.cli.reporting import exit_status, report_options
from persistor.files import shown
from persistor.fixtures.folders import fixtures_under
from persistor.jobs.replay.expectations import Expectations, held_against, read_expectations
from persistor.jobs.replay.job import replay, result_keys
from persistor.jobs.replay.selection import by_name, by_op
from persistor.reports.progress import follow
from persistor.reports.scoreboard_text import runtimes_text
from persistor.reports.terminal import printable
from persistor.results import Result, Status
from persistor.runtimes.loading import find_runtimes
from persistor.suite.labels import labels_of

_ROWS_SHOWN_WHOLE = 40


def add_parser(commands: Commands) -> None:
    summary = "run each stored graph under a folder on its stored inputs"
    parser = commands.add_parser("replay", help=summary, description=summary)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a fixture, or a tree of them")
    parser.add_argument(
        "--runtime", action="append", default=[], metavar="R",
        help="tensorflow (the default), onnxruntime, openvino, litert, file.py:name or an entry "
        "point; repeat it, or use commas, for a matrix",
    )  # fmt: skip
    parser.add_argument(
        "--only", action="append", default=[], metavar="GLOB",
        help="just the fixtures of this name, folder or glob; repeat it for more",
    )  # fmt: skip
    parser.add_argument(
        "--op", action="append", default=[], metavar="GLOB",
        help="just the fixtures that compute with such an op; repeat it for more",
    )  # fmt: skip
    parser.add_argument(
        "--expect", type=Path, metavar="FILE",
        help="known failures, a line `NAME` or `NAME [RUNTIME]` each; one that passes exits 1",
    )  # fmt: skip
    add_graph_options(parser)
    add_rounding_option(parser)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    runtimes = find_runtimes(arguments.runtime)
    fixtures = fixtures_under(arguments.folder)
    known = read_expectations(arguments.expect, fixtures) if arguments.expect else Expectations({})
    for stray in known.strays:
        print(printable(f"persistor: warning: {stray}"), file=sys.stderr)
    options = job_options(arguments)
    fixtures = by_op(by_name(fixtures, arguments.only), arguments.op, options)
    job = held_against(replay(fixtures, options, runtimes), known)
    faults = []
    if arguments.strict and known.strays:
        faults.append(Result(shown(arguments.expect), Status.ERROR, "\n".join(known.strays)))
    reports = report_options(arguments)
    if reports.html or len(runtimes) > 1:
        reports = replace(reports, labels=labels_of(fixtures))
    results = follow(job, result_keys(list(fixtures), runtimes), reports, faults)
    if len(runtimes) > 1 and results:
        most = None if arguments.verbose else _ROWS_SHOWN_WHOLE
        print(f"\n{runtimes_text(results, reports.labels, most=most)}", file=reports.terminal)
    if outdated := sum(result.unexpected_pass for result in results):
        print(f"persistor: {outdated:,} of the known failures passed.", file=sys.stderr)
    return exit_status(results, arguments) or int(bool(faults))
