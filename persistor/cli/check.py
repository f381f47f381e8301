import argparse
import functools

from persistor.cli.options import (
    add_fetch_option,
    add_report_options,
    add_rounding_option,
    add_selection,
    add_tolerance_options,
    add_worker_options,
    exit_status,
    golden_store,
    job_options,
    reject_options,
    report_options,
)
from persistor.cli.targets import add_target_options, target_choice
from persistor.jobs.check import check
from persistor.jobs.manifests import load_specs
from persistor.jobs.targets import result_keys, run_targets, select_targets
from persistor.manifest.loading import Manifest
from persistor.reports.writing import follow
from persistor.results import Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add_target_options(parser)
    add_rounding_option(parser)
    add_fetch_option(parser)
    add_tolerance_options(parser)
    add_worker_options(parser)
    add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    chosen, choice = (
        load_specs(arguments.manifest).select(arguments.names),
        target_choice(arguments),
    )
    if choice.skips_own_models:
        reject_options(arguments, ["allow_rounding"], "it does not apply to targets")
    store, options = golden_store(arguments), job_options(arguments)
    targets = select_targets(chosen, choice, fetch=options.fetch)
    own = Manifest([]) if choice.skips_own_models else chosen
    check_models = functools.partial(check, store=store, options=options)

    def job() -> Results:
        yield from check_models([*own.failed, *own.specs])
        yield from run_targets(targets, store, options, check_models)

    results = follow(job(), result_keys(own, targets), report_options(arguments))
    return exit_status(results, arguments)
