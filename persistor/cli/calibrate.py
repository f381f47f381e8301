import argparse

from persistor.cli.commands import Commands
from persistor.cli.options import add_job_options, add_selection, golden_store, job_options
from persistor.cli.reporting import exit_status, report_options
from persistor.cli.targets import add_target_options, target_choice
from persistor.errors import UsageError
from persistor.files import shown
from persistor.jobs.calibrate.job import Tolerances, calibrate, calibration_keys
from persistor.jobs.targets.job import in_turn, run_targets
from persistor.jobs.targets.selection import choose_trials
from persistor.manifest.editing import write_tolerances
from persistor.manifest.transitional import cases_of, load_manifest, select
from persistor.reports.progress import follow


def add_parser(commands: Commands) -> None:
    summary = "give a tolerance for each output's numerical noise, and a threshold for each target"
    parser = commands.add_parser("calibrate", help=summary, description=summary)
    add_selection(parser)
    parser.add_argument("--write", action="store_true", help="put the tolerances in the manifest")
    add_target_options(parser)
    add_job_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    everything = [case for entry in load_manifest(arguments.manifest) for case in cases_of(entry)]
    recipes, choice = select(everything, arguments.names), target_choice(arguments)
    if arguments.scheduler:
        raise UsageError("calibrate measures this machine's CPU. Leave --scheduler out.")
    if arguments.write and choice.is_alone:
        raise UsageError(
            "a target's threshold is yours to accept. Leave --write out, and paste it."
        )
    trials = choose_trials(recipes, choice)
    if arguments.write:
        # An entry's cases, and the members of a matrix, share one tolerance, which must suit all.
        lines = {recipe.line for recipe in recipes}
        recipes = [recipe for recipe in everything if recipe.line in lines]
    own = [] if choice.is_alone else recipes
    found: dict[str, Tolerances] = {}
    reports, options = report_options(arguments), job_options(arguments)
    proposals = (
        [run_targets(trials, golden_store(arguments), options, proposes=True)] if trials else []
    )
    job = in_turn(calibrate(own, options, found), *proposals)
    results = follow(
        job, [*calibration_keys(own), *(key for trial in trials for key in trial.keys)], reports
    )
    if not arguments.write:
        return exit_status(results, arguments)
    count, refusals = write_tolerances(arguments.manifest, found)
    written = f"Wrote the tolerances of {count:,} fixtures to {shown(arguments.manifest)}."
    unwritten = ["The targets' thresholds were not written. Paste those that you accept."]
    print(*refusals, written, *(unwritten if trials else ()), sep="\n", file=reports.terminal)
    return exit_status(results, arguments) or int(bool(refusals))
