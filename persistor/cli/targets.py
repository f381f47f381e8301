import argparse
from pathlib import Path

from persistor.jobs.targets import TargetChoice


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
