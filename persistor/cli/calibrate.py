import argparse

from persistor.cli.commands import Commands
from persistor.cli.options import add_job_options, add_selection, job_options
from persistor.cli.reporting import exit_status, report_options
from persistor.errors import UsageError
from persistor.files import shown
from persistor.jobs.calibrate.job import Tolerances, calibrate
from persistor.manifest.loading import load_manifest
from persistor.manifest.names import select
from persistor.manifest.tolerances import write_tolerances
from persistor.reports.progress import follow
from persistor.results import ResultKey


def add_parser(commands: Commands) -> None:
    summary = "measure each output's numerical noise, and give a tolerance for it"
    parser = commands.add_parser("calibrate", help=summary, description=summary)
    add_selection(parser)
    parser.add_argument("--write", action="store_true", help="put the tolerances in the manifest")
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    everything = load_manifest(arguments.manifest)
    recipes = select(everything, arguments.names)
    if arguments.scheduler:
        raise UsageError("calibrate measures this machine's CPU. Leave --scheduler out.")
    if arguments.write:
        # The members of a matrix share one tolerance, so it has to suit them all.
        lines = {recipe.line for recipe in recipes}
        recipes = [recipe for recipe in everything if recipe.line in lines]
    found: dict[str, Tolerances] = {}
    reports = report_options(arguments)
    job = calibrate(recipes, job_options(arguments), found)
    results = follow(job, [ResultKey(recipe.name) for recipe in recipes], reports)
    if not arguments.write:
        return exit_status(results, arguments)
    count, refusals = write_tolerances(arguments.manifest, found)
    written = f"Wrote the tolerances of {count:,} fixtures to {shown(arguments.manifest)}."
    print(*refusals, written, sep="\n", file=reports.terminal)
    return exit_status(results, arguments) or int(bool(refusals))
