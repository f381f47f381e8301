import argparse

from persistor.cli.commands import Commands
from persistor.cli.options import (
    add_job_options,
    add_rounding_option,
    add_selection,
    golden_store,
    job_options,
)
from persistor.cli.reporting import exit_status, report_options
from persistor.cli.targets import add_target_options, target_choice
from persistor.jobs.check import check
from persistor.jobs.manifests import load_recipes
from persistor.jobs.targets.job import in_turn, run_targets
from persistor.jobs.targets.selection import choose_trials, keys_in_order
from persistor.manifest.transitional import select
from persistor.reports.writing import follow


def add_parser(commands: Commands) -> None:
    summary = "run today's models and their targets on the stored inputs and compare; write nothing"
    parser = commands.add_parser("check", help=summary, description=summary)
    add_selection(parser)
    add_rounding_option(parser)
    add_target_options(parser)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    recipes = select(load_recipes(arguments.manifest), arguments.names)
    choice, store, options = (
        target_choice(arguments),
        golden_store(arguments),
        job_options(arguments),
    )
    trials, own = choose_trials(recipes, choice), [] if choice.is_alone else recipes
    job = in_turn(
        check(own, store, options), run_targets(trials, store, options, checks_models=bool(own))
    )
    results = follow(job, keys_in_order(own, trials), report_options(arguments))
    return exit_status(results, arguments)
