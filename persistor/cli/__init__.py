"""The `persistor` command. It parses the arguments, runs one job, and gives the exit status."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from persistor import __version__
from persistor.errors import PersistorError, UsageError, describe

# Each command has a module of that name in this package, with `add_arguments` and `run`. Only the
# module of the command that was called is imported, so that `persistor --help` is quick.
_COMMANDS = {
    "generate": "make the manifest's fixtures, and skip those that are up to date",
    "check": "run the models and their targets on the stored inputs, and compare the outputs",
    "list": "show the manifest's entries, and whether each is up to date",
    "calibrate": "measure a tolerance for each output, and a threshold for each target",
    "add": "add a working entry for a model to the manifest",
    "diff": "compare two fixtures, two folders of fixtures, or a folder with a git revision",
    "replay": "run each stored graph on its stored inputs, on TensorFlow or another runtime",
    "reduce": "cut a fixture that fails on a runtime down to the op at fault",
    "fuzz": "make random graphs, and find the ones that a runtime gets wrong",
    "suite": "write a conformance suite for TensorFlow's ops",
    "coverage": "show which ops, dtypes, attributes and edge cases a folder of fixtures lacks",
    "split": "make a fixture for each distinct op of a model, fed with its real values",
    "export": "write fixtures in another test suite's format",
    "inspect": "show a model's inputs, outputs, ops and parameters",
    "embed": "export a tensor to TensorBoard's projector",
}
# A module called `list` would hide the built-in type in this package.
_MODULES = {"list": "listing"}


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        arguments = _parse(argv)
        from persistor.models.library_settings import default_libraries

        with default_libraries():
            status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt as interrupt:
        print("persistor: interrupted. Run the same command again to continue.", file=sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (PersistorError, OSError, MemoryError, UnicodeEncodeError) as error:
        print(f"persistor: {describe(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except RuntimeError as error:
        # Before Python 3.13, `Path.resolve` raises this in place of the OSError for a link loop.
        if not isinstance(error.__context__, OSError):
            raise
        print(f"persistor: {describe(error.__context__)}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _parser(called=next(iter(words), None))
    arguments, rest = parser.parse_known_args(words)
    # argparse reads only the first run of names, so it leaves the `b` of `generate a --force b`.
    if hasattr(arguments, "names") and not any(word.startswith("-") for word in rest):
        arguments.names = [*arguments.names, *rest]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def _parser(called: str | None) -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later release adds an option.
    parser = argparse.ArgumentParser(
        prog="persistor",
        description="Exact, reproducible golden test fixtures from TensorFlow models.",
        epilog="Exit status: 0 for success, 1 if something failed or could not run, "
        "2 for invalid arguments or an invalid manifest.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"persistor {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == called:
            module = importlib.import_module(f"persistor.cli.{_MODULES.get(name, name)}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
