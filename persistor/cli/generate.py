import argparse
from typing import Any

from persistor.cli.options import add_job_options, add_selection, golden_store, job_options
from persistor.cli.reporting import exit_status, report_options
from persistor.jobs.generate.job import Generation, Permissions, selection
from persistor.manifest.loading import load_manifest
from persistor.reports.progress import follow
from persistor.results import ResultKey


def add_parser(commands: Any) -> None:
    summary = "make the manifest's fixtures; skip those that are up to date"
    parser = commands.add_parser("generate", help=summary, description=summary)
    add_selection(parser)
    for flag, effect in {
        "--force": "recompute even what is up to date, and fail where values moved",
        "--accept": "like --force, but store the values that moved",
        "--overwrite": "replace a fixture that persistor did not write",
        "--prune": "remove fixtures that the manifest no longer names",
    }.items():
        parser.add_argument(flag, action="store_true", help=effect)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    everything, store = load_manifest(arguments.manifest), golden_store(arguments)
    recipes, prune = selection(everything, arguments.names, store, prune=arguments.prune)
    allowed = Permissions(
        arguments.force or arguments.accept, arguments.accept, arguments.overwrite
    )
    generation = Generation(store, job_options(arguments), allowed)
    keys = [ResultKey(name) for name in (*prune, *(recipe.name for recipe in recipes))]
    job = generation.run(recipes, prune)
    results = follow(job, keys, report_options(arguments), unreported=generation.unreported)
    return exit_status(results, arguments)
