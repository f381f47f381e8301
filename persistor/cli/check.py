import argparse
from pathlib import Path

from persistor.cli import options
from persistor.jobs.listing import load_specs
from persistor.jobs.targets import TargetChoice, check_with_targets
from persistor.reports.writing import follow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    add_target_options(parser)
    options.add_rounding_option(parser)
    options.add_fetch_option(parser)
    options.add_tolerance_options(parser)
    options.add_worker_options(parser)
    options.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    chosen = load_specs(arguments.manifest).select(arguments.names)
    choice = target_choice(arguments)
    if choice.skips_own_models:
        options.reject_options(
            arguments, ["allow_rounding"], "this option does not apply to targets"
        )
    job, keys = check_with_targets(
        chosen, choice, options.golden_store(arguments), options.job_options(arguments)
    )
    results = follow(job, keys, options.report_options(arguments))
    return options.exit_status(results, arguments)


def add_target_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("targets").add_argument
    summary = "run only the targets with this name or glob ('*' for all), not the original models"
    add("--target", action="append", default=[], metavar="NAME", help=summary)
    summary = "run only this converted model, for one entry; with --target, use that target's keys"
    add("--model", type=Path, metavar="FILE", help=summary)
    add("--no-targets", action="store_true", help="run only the entries' original models")
    summary = "show each layer's error for a target that passes too; --no-layers never looks"
    add("--layers", action=argparse.BooleanOptionalAction, help=summary)


def target_choice(arguments: argparse.Namespace) -> TargetChoice:
    return TargetChoice(arguments.target, arguments.model, arguments.no_targets, arguments.layers)
