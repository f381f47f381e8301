"""Writes the reports that were asked for, each to its file."""

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

from persistor.errors import UsageError
from persistor.files import shown, write_atomically
from persistor.reports.html import html_report
from persistor.reports.json_report import json_report
from persistor.reports.junit import junit_report
from persistor.reports.markdown import markdown_report
from persistor.reports.wording import worded
from persistor.results import Result, Status
from persistor.suite.labels import Label

STANDARD_OUTPUT = Path("-")


@dataclass(frozen=True)
class ReportOptions:
    json: Path | None = None
    junit: Path | None = None
    html: Path | None = None
    strict: bool = False
    verbose: bool = False
    manifest: Path | None = None
    """No report may replace it."""
    creating_is_routine: bool = False
    """Whether a new fixture gets no line of its own, as in a suite of thousands."""
    labels: Mapping[str, Label] = field(default_factory=dict)
    """Of a suite's fixtures, by name. Their results are shown as a scoreboard."""
    markdown: Path | None = None
    command: str = ""
    """The summary is headed with it."""

    @property
    def terminal(self) -> TextIO:
        return sys.stderr if STANDARD_OUTPUT in (self.json, self.markdown) else sys.stdout


def write_reports(
    results: Sequence[Result], options: ReportOptions, faults: Sequence[Result] = ()
) -> None:
    results, faults = list(map(worded, results)), list(map(worded, faults))
    if options.json:
        write_report(options.json, json_report(results))
    # The others show a status alone, and must not look green when the command exits 1.
    results = [replace(r, status=Status.FAILED) if r.unexpected_pass else r for r in results]
    results += faults
    if options.junit:
        write_report(options.junit, [junit_report(results, strict=options.strict)])
    if options.html:
        page = html_report(results, strict=options.strict, labels=options.labels)
        write_report(options.html, [page])
    if options.markdown:
        summary = markdown_report(results, options.command, strict=options.strict)
        write_report(options.markdown, [summary])


def write_report(path: Path, chunks: Iterable[bytes]) -> None:
    if path == STANDARD_OUTPUT:
        sys.stdout.writelines(chunk.decode() for chunk in chunks)
    elif _is_job_summary(path):
        with path.open("ab") as summary:
            summary.writelines([b"\n", *chunks] if summary.tell() else chunks)
    elif _is_stream(path):
        sys.stdout.flush()
        with path.open("ab") as stream:
            stream.writelines(chunks)
    else:
        write_atomically(path, chunks)


def refuse_unwritable(options: ReportOptions) -> None:
    """Refuses a report path that cannot be written, before the work starts."""
    taken = {options.manifest.resolve(): "the manifest"} if options.manifest else {}
    if options.json == options.markdown == STANDARD_OUTPUT:
        raise UsageError("--json and --markdown cannot share standard output. Name a file for one.")
    for option in ("json", "junit", "html", "markdown"):
        path: Path | None = getattr(options, option)
        if path == STANDARD_OUTPUT and option not in ("json", "markdown"):
            raise UsageError(
                f"--{option} needs a file. Only --json and --markdown can write to standard output."
            )
        if path is None or path == STANDARD_OUTPUT:
            continue
        if path.is_dir():
            raise UsageError(f"--{option}: {shown(path)} is a folder. Name a file.")
        if _is_stream(path) or (option == "markdown" and _is_job_summary(path)):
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


def _is_job_summary(path: Path) -> bool:
    """GitHub Actions makes that file for a step, and each of the step's commands adds to it."""
    summary = Path(os.environ.get("GITHUB_STEP_SUMMARY", ""))
    return summary.is_file() and path.resolve() == summary.resolve()


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, must be written to and never replaced."""
    is_descriptor = path.as_posix().startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return is_descriptor or (path.exists() and not path.is_file())
