"""Says which of the given options have no effect. A release took them, so they are not refused."""

import argparse
from collections.abc import Iterator

_WORKERS = ("jobs", "timeout", "scheduler")
_TOLERANCES = ("rtol", "atol")


def ignored_options(arguments: argparse.Namespace) -> list[str]:
    """A warning for each option that was given and that the command will not use."""
    reasons = {name: reason for names, reason in _unused(arguments) for name in names}
    return [
        f"{_flag(name)} has no effect: {reason}."
        for name, reason in reasons.items()
        if _is_given(name, getattr(arguments, name))
    ]


def _unused(arguments: argparse.Namespace) -> Iterator[tuple[tuple[str, ...], str]]:
    if getattr(arguments, "scheduler", None):
        yield ("jobs",), "the cluster's size sets the number of workers"
    match arguments.command:
        case "list":
            yield (*_WORKERS, *_TOLERANCES), "`list` runs no model"
            yield ("verbose",), "`list` shows every entry"
        case "diff":
            yield (*_WORKERS, "fetch"), "`diff` runs no model"
        case "calibrate":
            yield _TOLERANCES, "`calibrate` measures the tolerances"
            if arguments.no_targets:
                yield ("golden",), "`calibrate` reads goldens only for targets"
        case "check" if arguments.target or arguments.model:
            yield ("allow_rounding",), "a target gets no verdict on rounding"
        case "reduce":
            yield ("jobs",), "`reduce` uses one worker"
        case "export" if arguments.format == "dl4j" and not arguments.prepared:
            yield (*_TOLERANCES, "lift", "dynamic"), "only --prepared changes the fixture"
        case "export" if arguments.format in ("npz", "hdf5"):
            unused = (*_WORKERS, *_TOLERANCES, "fetch", "lift", "dynamic", "trust")
            yield unused, f"the {arguments.format} format runs no graph"
        case "replay" if set(arguments.runtime) <= {"tensorflow"}:
            yield ("lift", "dynamic"), "TensorFlow gets the graph as it is stored"
            yield ("all_ops",), "ops are held against TensorFlow, so it needs another --runtime"
        case "generate" if not (arguments.force or arguments.accept):
            yield _TOLERANCES, "only the manifest sets a fixture's own, and this judges drift alone"


def _is_given(name: str, value: object) -> bool:
    if name == "lift":
        return not value
    return value is not None and value is not False


def _flag(name: str) -> str:
    return "--no-lift" if name == "lift" else f"--{name.replace('_', '-')}"
