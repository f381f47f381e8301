"""The options by which `check` and `calibrate` choose targets."""

import argparse
from pathlib import Path

from persistor.jobs.targets.selection import TargetChoice


def add_target_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("targets").add_argument
    add(
        "--target", action="append", default=[], metavar="NAME",
        help="only the targets of this name or glob ('*' for all), and not the entries' own models",
    )  # fmt: skip
    add(
        "--model", type=Path, metavar="FILE",
        help="only this converted model, for one entry; with --target, under that target's keys",
    )  # fmt: skip
    add("--no-targets", action="store_true", help="only the entries' own models")


def target_choice(arguments: argparse.Namespace) -> TargetChoice:
    return TargetChoice(arguments.target, arguments.model, arguments.no_targets)
