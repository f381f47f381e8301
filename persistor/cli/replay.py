import argparse
import sys
from collections.abc import Sequence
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
from persistor.errors import UsageError
from persistor.files import shown
from persistor.fixtures.folders import fixtures_under
from persistor.jobs.replay.expect_writing import refuse_foreign, write_expectations
from persistor.jobs.replay.expectations import Expectations, held_against, read_expectations
from persistor.jobs.replay.job import replay, result_keys
from persistor.jobs.replay.selection import by_name, by_op
from persistor.reports.progress import follow
from persistor.reports.scoreboard_text import runtimes_text
from persistor.reports.terminal import printable
from persistor.results import Result, Status
from persistor.runtimes.loading import find_runtimes
from persistor.suite.labels import labels_of

RUNTIMES = (
    "xla, onnxruntime, openvino, litert, opencv, tfjs, dl4j, cmd:COMMAND, file.py:name or an entry "
    "point"
)
_ROWS_SHOWN_WHOLE = 40


def add_parser(commands: Commands) -> None:
    summary = "run each stored graph under a folder on its stored inputs"
    parser = commands.add_parser("replay", help=summary, description=summary)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a fixture, or a tree of them")
    parser.add_argument(
        "--runtime", action="append", default=[], metavar="R",
        help=f"tensorflow (the default), {RUNTIMES}; repeat it, or use commas, for a matrix",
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
        help="known failures, a line each: `NAME-OR-GLOB [RUNTIME] op=GLOB dtype=GLOB status=S`, "
        "with any part left out; one that passes exits 1",
    )  # fmt: skip
    parser.add_argument(
        "--write-expect", type=Path, metavar="FILE",
        help="write this run's failures as such a file, or bring one up to date",
    )  # fmt: skip
    parser.add_argument(
        "--all-ops", action="store_true",
        help="list every wrong or unsupported op of a fixture, not just the first",
    )  # fmt: skip
    add_graph_options(parser)
    add_rounding_option(parser)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    runtimes, written = find_runtimes(arguments.runtime), arguments.write_expect
    every, reports = fixtures_under(arguments.folder), report_options(arguments)
    known = read_expectations(arguments.expect, every) if arguments.expect else Expectations()
    _refuse_clashes(arguments)
    if written:
        refuse_foreign(written, arguments.expect, every)
    faults: list[Result] = []

    def warn(warnings: Sequence[str]) -> None:
        for warning in warnings:
            print(printable(f"persistor: warning: {warning}"), file=sys.stderr)
        if arguments.strict and warnings:
            faults.append(Result(shown(arguments.expect), Status.ERROR, "\n".join(warnings)))

    warn(known.strays)
    options = replace(
        job_options(arguments),
        typed_ops=known.asks_for_ops or bool(written),
        all_wrong_ops=known.asks_for_ops,
    )
    fixtures = by_op(by_name(every, arguments.only), arguments.op, options)
    job = held_against(replay(fixtures, options, runtimes), known, fixtures, warn)
    if reports.html or len(runtimes) > 1:
        reports = replace(reports, labels=labels_of(fixtures))
    results = follow(job, result_keys(list(fixtures), runtimes), reports, faults)
    if len(runtimes) > 1 and results:
        most = None if arguments.verbose else _ROWS_SHOWN_WHOLE
        print(f"\n{runtimes_text(results, reports.labels, most=most)}", file=reports.terminal)
    if outdated := sum(result.unexpected_pass for result in results):
        print(f"persistor: {outdated:,} of the known failures passed.", file=sys.stderr)
    if written:
        print(printable(write_expectations(written, results, every)), file=reports.terminal)
    return exit_status(results, arguments) or int(bool(faults))


def _refuse_clashes(arguments: argparse.Namespace) -> None:
    """No report may replace a file of known failures."""
    lists = {path.resolve() for path in (arguments.expect, arguments.write_expect) if path}
    for option in ("json", "junit", "html", "markdown"):
        if (path := getattr(arguments, option, None)) and path.resolve() in lists:
            raise UsageError(f"--{option}: {shown(path)} is for known failures. Name another file.")
