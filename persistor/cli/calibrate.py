import argparse

from persistor.cli import options
from persistor.cli.check import add_target_options, target_choice
from persistor.jobs.calibrate import Calibration
from persistor.reports.sentences import sentence
from persistor.reports.writing import follow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    summary = "put the tolerances, and the targets' thresholds, in the manifest"
    parser.add_argument("--write", action="store_true", help=summary)
    add_target_options(parser)
    options.add_fetch_option(parser)
    options.add_worker_options(parser)
    options.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    job = Calibration(
        arguments.manifest,
        arguments.names,
        target_choice(arguments),
        options.golden_store(arguments),
        options.job_options(arguments),
        writes=arguments.write,
    )
    reports = options.report_options(arguments)
    status = options.exit_status(follow(job.run(), job.keys, reports), arguments)
    if not arguments.write:
        return status
    written = job.write()
    print(sentence(written), file=reports.terminal)
    return status or int(bool(written.refusals))
