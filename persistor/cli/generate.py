import argparse
import sys

from persistor.cli.commands import Commands
from persistor.cli.options import add_job_options, add_selection, golden_store, job_options
from persistor.cli.reporting import exit_status, report_options
from persistor.errors import listed
from persistor.jobs.generate.job import Generation, Permissions, leftover_cases, selection
from persistor.jobs.manifests import load_recipes
from persistor.reports.progress import follow
from persistor.results import ResultKey


def add_parser(commands: Commands) -> None:
    summary = "make the manifest's fixtures; skip those that are up to date"
    parser = commands.add_parser("generate", help=summary, description=summary)
    add_selection(parser)
    add_permissions(parser)
    summary = "remove fixtures that the manifest no longer names"
    parser.add_argument("--prune", action="store_true", help=summary)
    add_job_options(parser)
    parser.set_defaults(run=run)


def add_permissions(parser: argparse.ArgumentParser) -> None:
    for flag, effect in {
        "--force": "recompute even what is up to date, and fail where values moved",
        "--accept": "like --force, but store the values that moved",
        "--overwrite": "replace a fixture that persistor did not write",
    }.items():
        parser.add_argument(flag, action="store_true", help=effect)


def permissions(arguments: argparse.Namespace) -> Permissions:
    return Permissions(arguments.force or arguments.accept, arguments.accept, arguments.overwrite)


def run(arguments: argparse.Namespace) -> int:
    everything, store = load_recipes(arguments.manifest), golden_store(arguments)
    recipes, prune = selection(everything, arguments.names, store, prune=arguments.prune)
    generation = Generation(store, job_options(arguments), permissions(arguments))
    keys = [ResultKey(name) for name in (*prune, *(recipe.name for recipe in recipes))]
    job = generation.run(recipes, prune)
    results = follow(job, keys, report_options(arguments), unreported=generation.unreported)
    if leftover := leftover_cases(everything, recipes, store):
        print(
            f"persistor: the manifest no longer gives {listed(leftover, 3)}. "
            "`persistor generate --prune` removes such cases.",
            file=sys.stderr,
        )
    return exit_status(results, arguments)
