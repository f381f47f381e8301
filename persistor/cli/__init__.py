"""Arguments in, one job called, exit status out."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from persistor.cli.ignored import ignored_options
from persistor.errors import PersistorError, UsageError, describe
from persistor.models.library_settings import default_libraries
from persistor.runtimes.loading import fetch_runtimes

_COMMANDS = (
    *("generate", "check", "listing", "calibrate", "diff", "replay"),
    *("inspect", "add", "export", "reduce", "embed"),
    *("suite", "coverage", "split"),
)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata  # Slow to import, and needed only here.

        print(f"persistor {metadata.version('persistor')}")
        parser.exit()


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds an option.
        super().__init__(allow_abbrev=False, **options)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        arguments = _parse(argv)
        for warning in ignored_options(arguments):
            print(f"persistor: warning: {warning}", file=sys.stderr)
        if arguments.command in ("replay", "reduce") and arguments.fetch:
            fetch_runtimes(arguments.runtime)
        with default_libraries():
            status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt as interrupt:
        print("persistor: interrupted. Run it again to go on from here.", file=sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (PersistorError, OSError, MemoryError, UnicodeEncodeError) as error:
        print(f"persistor: {describe(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse takes one run of names alone, and leaves the `b` of `generate a --force b`.
    if hasattr(arguments, "names") and not any(word.startswith("-") for word in rest):
        arguments.names = [*arguments.names, *rest]
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="persistor",
        description="Exact, reproducible golden test fixtures from TensorFlow models.",
        epilog="Exit status: 0 all is well; 1 something failed or could not run; 2 a wrong call.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        importlib.import_module(f"persistor.cli.{name}").add_parser(commands)
    return parser
