import argparse

from persistor.cli.commands import Commands
from persistor.cli.options import (
    add_job_options,
    add_rounding_option,
    add_selection,
    golden_store,
    job_options,
)
from persistor.cli.reporting import report
from persistor.jobs.check.job import check
from persistor.jobs.manifests import load_recipes
from persistor.manifest.names import select


def add_parser(commands: Commands) -> None:
    summary = "run today's models on the stored inputs and compare; write nothing"
    parser = commands.add_parser("check", help=summary, description=summary)
    add_selection(parser)
    add_rounding_option(parser)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    recipes = select(load_recipes(arguments.manifest), arguments.names)
    job = check(recipes, golden_store(arguments), job_options(arguments))
    return report(job, [recipe.name for recipe in recipes], arguments)
