import argparse
import sys
from dataclasses import replace
from pathlib import Path

from persistor.cli import options
from persistor.errors import UsageError
from persistor.files import shown
from persistor.jobs.known_failures import FileUpdate
from persistor.jobs.replay import ReplayJob
from persistor.reports.scoreboard import runtimes_text
from persistor.reports.sentences import sentence
from persistor.reports.tables import printable
from persistor.reports.writing import follow
from persistor.results import Cause
from persistor.suite.labels import labels_of

RUNTIMES = (
    "xla, onnxruntime, openvino, litert, opencv, tfjs, dl4j, cmd:COMMAND, file.py:name or an entry "
    "point"
)
_MOST_ROWS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a fixture, or a folder of them")
    parser.add_argument(
        "--runtime", action="append", default=[], metavar="R",
        help=f"tensorflow (the default), {RUNTIMES}; to compare several, repeat it or use commas",
    )  # fmt: skip
    parser.add_argument(
        "--only", action="append", default=[], metavar="GLOB",
        help="replay only the fixtures with this name, folder or glob; can be repeated",
    )  # fmt: skip
    parser.add_argument(
        "--op", action="append", default=[], metavar="GLOB",
        help="replay only the fixtures that use an op of this type; can be repeated",
    )  # fmt: skip
    parser.add_argument(
        "--expect", type=Path, metavar="FILE",
        help="a file of known failures; exit 1 only for a new failure, or a listed one that passes",
    )  # fmt: skip
    parser.add_argument(
        "--write-expect", type=Path, metavar="FILE",
        help="write this run's failures to a file of known failures, or update one",
    )  # fmt: skip
    parser.add_argument(
        "--all-ops", action="store_true",
        help="list every wrong or unsupported op of a fixture, not only the first",
    )  # fmt: skip
    options.add_graph_options(parser)
    options.add_rounding_option(parser)
    options.add_tolerance_options(parser)
    options.add_fetch_option(parser)
    options.add_worker_options(parser)
    options.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    _check_report_paths(arguments)
    job = ReplayJob(
        arguments.folder,
        arguments.runtime,
        options.job_options(arguments),
        only=arguments.only,
        ops=arguments.op,
        expect=arguments.expect,
        write_expect=arguments.write_expect,
    )
    reports, is_matrix = options.report_options(arguments), len(job.runtimes) > 1
    if reports.html or is_matrix:
        reports = replace(reports, labels=labels_of(job.fixtures))
    results = follow(job.run(_warn, strict=arguments.strict), job.keys, reports)
    of_fixtures = [result for result in results if result.name in job.fixtures]
    if is_matrix and of_fixtures:
        most = None if arguments.verbose else _MOST_ROWS
        print(f"\n{runtimes_text(of_fixtures, reports.labels, most=most)}", file=reports.terminal)
    if outdated := sum(result.unexpected_pass for result in results):
        print(
            f"persistor: {outdated:,} of the known failures passed. Remove their lines from the "
            "--expect file.",
            file=sys.stderr,
        )
    if update := job.update_file(of_fixtures):
        print(printable(_update_text(arguments.write_expect, update)), file=reports.terminal)
    return options.exit_status(results, arguments)


def _warn(warning: Cause) -> None:
    print(printable(f"persistor: warning: {sentence(warning)}"), file=sys.stderr)


def _update_text(path: Path, update: FileUpdate) -> str:
    text = f"{shown(path)}: {update.added:,} added, {update.removed:,} taken out."
    if update.rewritten:
        text += f" {update.rewritten:,} rewritten."
    if update.not_started:
        text += (
            f" {update.not_started:,} not listed as failures, because the runtime does not start."
        )
    return text


def _check_report_paths(arguments: argparse.Namespace) -> None:
    """Raises if a report would be written over the file of `--expect` or `--write-expect`."""
    files = {path.resolve() for path in (arguments.expect, arguments.write_expect) if path}
    for option in ("json", "junit", "html", "markdown"):
        if (path := getattr(arguments, option)) and path.resolve() in files:
            raise UsageError(f"--{option}: {shown(path)} lists known failures. Use another file.")
