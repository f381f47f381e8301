import argparse
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from persistor.cli import options
from persistor.errors import UsageError
from persistor.files import shown
from persistor.jobs.known_failures_update import FileUpdate
from persistor.jobs.replay import ReplayJob
from persistor.reports.sentences import sentence
from persistor.reports.summary import MOST_RESULTS, baseline_text, terminal_scoreboard
from persistor.reports.tables import printable
from persistor.reports.writing import ReportOptions, follow
from persistor.results import Cause, Result

RUNTIMES = (
    "xla, onnxruntime, openvino, litert, opencv, tfjs, dl4j, importer.yaml, cmd:COMMAND, "
    "file.py:name or an entry point"
)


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
        "--baseline", type=Path, metavar="OLD.json",
        help="show the fixes and regressions since this report; exit 1 only for a regression",
    )  # fmt: skip
    parser.add_argument(
        "--debug", action="store_true",
        help="run in one process, show the importer's output and tracebacks, and keep its files",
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
    _check_options(arguments)
    job = ReplayJob(
        arguments.folder,
        arguments.runtime,
        options.job_options(arguments),
        only=arguments.only,
        ops=arguments.op,
        expect=arguments.expect,
        write_expect=arguments.write_expect,
        baseline=arguments.baseline,
    )
    reports, kept = _report_options(arguments, job), None
    if arguments.debug:
        kept = Path(tempfile.mkdtemp(prefix="persistor-debug-"))
        print(f"persistor: the requests' files are kept in {kept}", file=sys.stderr)
    running = job.run(_warn, strict=arguments.strict, debug_folder=kept)
    results = follow(running, job.keys, reports)
    of_fixtures = [result for result in results if result.name in job.fixtures]
    if text := _summary(of_fixtures, job, reports):
        print(f"\n{text}", file=reports.terminal)
    if arguments.baseline:
        print(baseline_text(results), file=reports.terminal)
    if outdated := sum(result.unexpected_pass for result in results):
        print(
            f"persistor: {outdated:,} of the known failures passed. Remove their lines from the "
            "--expect file.",
            file=sys.stderr,
        )
    if update := job.update_file(of_fixtures):
        print(printable(_update_text(arguments.write_expect, update)), file=reports.terminal)
    return options.exit_status(results, arguments)


def _report_options(arguments: argparse.Namespace, job: ReplayJob) -> ReportOptions:
    reports = options.report_options(arguments)
    if job.is_on_tensorflow:
        return replace(reports, labels=job.labels) if reports.html else reports
    is_long = len(job.keys) > MOST_RESULTS and not (arguments.verbose or arguments.debug)
    claiming = {spec.name for spec in job.runtimes if spec.claims.are_limited}
    return replace(reports, labels=job.labels, claiming=claiming, holds_back=is_long)


def _summary(results: Sequence[Result], job: ReplayJob, reports: ReportOptions) -> str:
    if job.is_on_tensorflow or len(results) < 2:
        return ""
    return terminal_scoreboard(results, job.labels, reports.claiming, verbose=reports.verbose)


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


def _check_options(arguments: argparse.Namespace) -> None:
    if arguments.baseline:
        reason = "--baseline already says which failures are expected. Pass only one of the two"
        options.reject_options(arguments, ["expect"], reason)
    if arguments.debug:
        reason = "--debug runs each graph once, in this process. Pass only one of the two"
        names = ["timeout", "scheduler", "all_ops", "expect", "write_expect"]
        options.reject_options(arguments, names, reason)
    files = {path.resolve() for path in (arguments.expect, arguments.write_expect) if path}
    for option in ("json", "junit", "html", "markdown"):
        if (path := getattr(arguments, option)) and path.resolve() in files:
            raise UsageError(f"--{option}: {shown(path)} lists known failures. Use another file.")
