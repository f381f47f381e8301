"""Shows a job's results as they come, writes the reports, and gives the exit status."""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from persistor.errors import UsageError
from persistor.files import shown, write_atomically
from persistor.reports.html import html_report
from persistor.reports.json_report import json_report
from persistor.reports.junit import junit_report
from persistor.reports.terminal import is_noteworthy, result_text
from persistor.reports.wording import counts_text
from persistor.results import Result, Status
from persistor.workers.running import Results

STANDARD_OUTPUT = Path("-")
# Bounds the memory of a run in which everything fails, and the size of its page.
_RESULTS_WITH_PICTURES = 100


def report(job: Results, names: Sequence[str], arguments: argparse.Namespace) -> int:
    """`names` are those of the results to come, in the order in which the reports list them."""
    return exit_status(show(job, names, arguments), arguments)


def show(
    job: Results,
    names: Sequence[str],
    arguments: argparse.Namespace,
    faults: Sequence[Result] = (),
    *,
    runtimes: Sequence[str | None] = (None,),
    unreported: Callable[[], Iterable[Result]] = tuple,
) -> list[Result]:
    """Each name has a result on each runtime. `faults` belong to no fixture, and fail the run.

    After an interruption, `unreported` gives the results of work that is known to have been done.
    """
    refuse_unwritable_reports(arguments)
    out, started = terminal(arguments), time.perf_counter()
    results: list[Result] = []
    with_pictures = 0
    try:
        with (
            contextlib.closing(job),
            tqdm(
                total=len(names) * len(runtimes), unit=" fixtures", leave=False, disable=None
            ) as progress,
        ):
            for result in job:
                with_pictures += any(t.evidence and t.evidence.pictures for t in result.tensors)
                is_kept_whole = with_pictures <= _RESULTS_WITH_PICTURES
                results.append(result if is_kept_whole else _without_pictures(result))
                if arguments.verbose or is_noteworthy(result):
                    progress.write(result_text(result), out)
                    out.flush()
                progress.update()
    except KeyboardInterrupt:
        # An interrupted run's reports must not look like a clean one's.
        done = {(result.name, result.runtime): result for result in results}
        for result in unreported():
            known = done.get((result.name, result.runtime))
            if known is None or known.crashed:  # The signal may have reached its worker first.
                done[result.name, result.runtime] = result
                print(result_text(result), file=out)
        for name, runtime in itertools.product(names, runtimes):
            left = Result(name, Status.ERROR, "interrupted before it was done.", runtime=runtime)
            done.setdefault((name, runtime), left)
        write_reports(_in_order(list(done.values()), names), arguments, faults)
        raise
    results = _in_order(results, names)
    print(f"{counts_text(results)} in {time.perf_counter() - started:.1f} s", file=out)
    write_reports(results, arguments, faults)
    return results


def exit_status(results: Sequence[Result], arguments: argparse.Namespace) -> int:
    if all(result.status is Status.SKIPPED for result in results):
        print("persistor: no fixture was looked at.", file=sys.stderr)
        return 1
    return int(any(result.is_bad(arguments.strict) for result in results))


def terminal(arguments: argparse.Namespace) -> TextIO:
    return sys.stderr if arguments.json == STANDARD_OUTPUT else sys.stdout


def write_reports(
    results: Sequence[Result], arguments: argparse.Namespace, faults: Sequence[Result] = ()
) -> None:
    if arguments.json == STANDARD_OUTPUT:
        sys.stdout.writelines(chunk.decode() for chunk in json_report(results))
    elif arguments.json:
        _write(arguments.json, json_report(results))
    # These two show a status alone, and must not look green when the command exits 1.
    results = [replace(r, status=Status.FAILED) if r.unexpected_pass else r for r in results]
    results += faults
    if arguments.junit:
        _write(arguments.junit, [junit_report(results, strict=arguments.strict)])
    if arguments.html:
        _write(arguments.html, [html_report(results, strict=arguments.strict)])


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    if not _is_stream(path):
        write_atomically(path, chunks)
        return
    sys.stdout.flush()
    with path.open("ab") as stream:
        stream.writelines(chunks)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, must be written to and never replaced."""
    is_descriptor = path.as_posix().startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return is_descriptor or (path.exists() and not path.is_file())


def _in_order(results: list[Result], names: Sequence[str]) -> list[Result]:
    position = {name: index for index, name in enumerate(names)}
    return sorted(results, key=lambda result: (position[result.name], result.runtime or ""))


def _without_pictures(result: Result) -> Result:
    tensors = (
        replace(tensor, evidence=tensor.evidence and replace(tensor.evidence, pictures=()))
        for tensor in result.tensors
    )
    return replace(result, tensors=tuple(tensors))


def refuse_unwritable_reports(arguments: argparse.Namespace) -> None:
    """Now, rather than after a night's work."""
    manifest = getattr(arguments, "manifest", None)
    taken = {manifest.resolve(): "the manifest"} if manifest else {}
    for option in ("json", "junit", "html"):
        path = getattr(arguments, option)
        if path == STANDARD_OUTPUT and option != "json":
            raise UsageError(f"--{option} needs a file. Only --json can write to standard output.")
        if path is None or path == STANDARD_OUTPUT:
            continue
        if path.is_dir():
            raise UsageError(f"--{option}: {shown(path)} is a folder. Name a file.")
        if _is_stream(path):
            continue
        if other := taken.get(file := path.resolve()):
            raise UsageError(f"--{option}: {shown(path)} is {other}. Name another file.")
        taken[file] = f"the report of --{option}"
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=file.parent).close()
        except OSError as error:
            raise UsageError(
                f"--{option}: cannot write {shown(path)}: {error.strerror}."
            ) from error
