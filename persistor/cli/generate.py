import argparse
import sys
from dataclasses import replace

from persistor.cli import options
from persistor.errors import listed
from persistor.fixtures.ownership import manifest_owner
from persistor.goldens.freshness import SharedFolder
from persistor.jobs.generate import Generation, Permissions
from persistor.jobs.listing import load_specs
from persistor.manifest.loading import covers
from persistor.reports.writing import follow
from persistor.results import ResultKey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)
    add_permissions(parser)
    summary = "remove the fixtures whose entries were deleted from this manifest"
    parser.add_argument("--prune", action="store_true", help=summary)
    options.add_fetch_option(parser)
    options.add_tolerance_options(parser)
    options.add_worker_options(parser)
    options.add_report_options(parser)


def add_permissions(parser: argparse.ArgumentParser) -> None:
    for flag, effect in {
        "--force": "also recompute up-to-date fixtures, and fail if their values changed",
        "--accept": "like --force, but store the changed values",
        "--overwrite": "replace fixtures that another tool, command or manifest wrote",
    }.items():
        parser.add_argument(flag, action="store_true", help=effect)


def permissions(arguments: argparse.Namespace) -> Permissions:
    if not (force := arguments.force or arguments.accept):
        reason = "this option needs --force or --accept. Set a golden's tolerance in the manifest"
        options.reject_options(
            arguments, [name for name in ("rtol", "atol") if name in arguments], reason
        )
    return Permissions(force, arguments.accept)


def run(arguments: argparse.Namespace) -> int:
    allowed, manifest = permissions(arguments), load_specs(arguments.manifest)
    store = options.golden_store(arguments)
    owner = manifest_owner(arguments.manifest, store.root)
    store = replace(store, owner=owner, overwrite=arguments.overwrite)
    shared = SharedFolder(arguments.manifest, manifest, store)
    unlisted = list(shared.unlisted(store.root)) if arguments.prune else []
    prune = [name for name in unlisted if any(covers(p, name) for p in arguments.names or ["*"])]
    chosen = manifest.select(arguments.names, unlisted)
    generation = Generation(store, options.job_options(arguments), allowed, shared)
    job = generation.run([*chosen.failed, *chosen.specs], prune)
    keys = [ResultKey(name) for name in (*prune, *chosen.names)]
    results = follow(job, keys, options.report_options(arguments), unreported=generation.unreported)
    entries = sorted({spec.entry for spec in chosen.specs if spec.case})
    if leftover := [name for entry in entries for name in shared.unlisted(store.root / entry)]:
        print(
            f"persistor: the manifest no longer has the cases {listed(leftover, 3)}. "
            "`persistor generate --prune` removes such cases.",
            file=sys.stderr,
        )
    return options.exit_status(results, arguments)
